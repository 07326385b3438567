"""Gives the rig cgroups below the caller's own, which are all that its kubelet can see."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
_NAME = "airflow-sky-rig"
_JOIN = 'while [ "$1" != -- ]; do echo $$ > "$1/cgroup.procs" || exit; shift; done; shift; exec "$@"'


def require_v1():
    if "memory" not in _hierarchies():
        sys.exit("`make test-kubernetes` needs cgroup v1. Boot with systemd.unified_cgroup_hierarchy=0, as in a VM.")


@contextlib.contextmanager
def own():
    """Make the cgroups, and give the start of a command line that runs the rest of it in them."""
    folders = {name: ROOT / name.removeprefix("name=") / path[1:] / _NAME for name, path in _hierarchies().items()}
    if not _remove(folders.values(), patience=0):  # A rig that was killed leaves them, empty.
        sys.exit("Another rig is running. End it with `make kubernetes-down`.")
    try:
        for name, folder in folders.items():
            folder.mkdir()
            for setting in ("cpuset.cpus", "cpuset.mems") if name == "cpuset" else ():
                (folder / setting).write_text((folder.parent / setting).read_text())
            if "cpu" in name.split(","):  # By default, the whole rig would count as one process.
                (folder / "cpu.shares").write_text("8192")
        yield ["sh", "-c", _JOIN, "join", *folders.values(), "--"]
    finally:
        _remove(folders.values(), patience=60)


def mount():
    """Mount the hierarchies anew. In a cgroup namespace, their roots are then the rig's own cgroups."""
    subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "rig", ROOT], check=True)
    for name in _hierarchies():
        (folder := ROOT / name.removeprefix("name=")).mkdir()
        options = f"none,{name}" if name.startswith("name=") else name
        subprocess.run(["mount", "-t", "cgroup", "-o", options, "cgroup", folder], check=True)


def _hierarchies():
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return {name: path for _, name, path in lines if name}


def _remove(folders, patience):
    """Remove cgroups and those below them, and return whether they are gone. One with a live process stays."""
    deadline = time.monotonic() + patience
    while True:
        for inner in (inner for folder in folders for inner, _, _ in os.walk(folder, topdown=False)):
            with contextlib.suppress(OSError):
                os.rmdir(inner)
        if (gone := not any(folder.exists() for folder in folders)) or time.monotonic() > deadline:
            return gone
        time.sleep(0.5)
