"""Reads strace's record of a process tree, and picks out what reached beyond loopback or the allowed folders."""

import os
import re

_NETWORK = ("connect", "bind", "sendto", "sendmsg", "sendmmsg")
_OPENS = ("open", "openat", "openat2")
_CHANGES = ("creat", "truncate", "mkdir", "mkdirat", "rmdir", "unlink", "unlinkat", "mknodat", "chmod", "fchmodat")
_MOVES = ("rename", "renameat", "renameat2")
_LINKS = ("link", "linkat", "symlink", "symlinkat")
_CALLS = _NETWORK + _OPENS + _CHANGES + _MOVES + _LINKS
# Devices, /proc and POSIX semaphores, which are unlinked at once, store nothing.
_NOT_FILES = re.compile(r"/dev/(null|tty|shm/sem\.[^/]+)$|/proc/")


def strace(output):
    calls = ",".join(f"?{name}" for name in _CALLS)
    return [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-y",
        "-s0",
        "-e",
        f"trace={calls}",
        "-e",
        "signal=none",
        "-o",
        output,
    ]


def escapes(lines, folders):
    """Each address or path that the traced processes should not have tried, whether or not they succeeded."""
    found = set()
    for line in lines:
        if not (match := re.match(r"\d+ +(\w+)\((.*)", line)):
            continue
        call, arguments = match.groups()
        if call in _NETWORK:
            port = re.search(r"port=htons\((\d+)\)", arguments)
            for host in re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', arguments):
                # A query to a resolver on loopback would be passed on.
                if host.removeprefix("::ffff:") not in ("127.0.0.1", "::1") or port[1] == "53":
                    found.add(f"{call} {host}:{port[1]}")
        elif call not in _OPENS or re.search(r"O_(WRONLY|RDWR|CREAT)", arguments):
            paths = re.findall(r'(?:<([^>]*)>, )?"([^"]*)"', arguments)
            for base, name in paths[-1:] if call in _LINKS else paths:
                path = os.path.normpath(os.path.join(base, name))
                inside = any(f"{path}/".startswith(f"{folder}/") for folder in folders)
                # strace may put a call's result on a later line, so an existing folder is also told by its name.
                existed = "EEXIST" in arguments or (call.startswith("mkdir") and path in ("/tmp", "/dev"))
                if os.path.isabs(path) and not inside and not _NOT_FILES.match(path) and not existed:
                    found.add(f"write {path}")
    return found
