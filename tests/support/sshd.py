"""A real OpenSSH server on loopback, which lets the current user in with a key made for it."""

import getpass
import os
import shutil
import socket
import subprocess
from contextlib import suppress

import psutil

from tests.support.waiting import free_port, wait_for


class Sshd:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        for name in ("host", "user", "stranger"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
        if os.getuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        self.start()

    def connection(self, key="user", host_key="host"):
        known = " ".join((self.folder / f"{host_key}.pub").read_text().split()[:2])
        extra = {"key_file": str(self.folder / key), "host_key": known, "look_for_keys": False}
        return {"conn_type": "ssh", "host": "127.0.0.1", "port": self.port, "login": getpass.getuser(), "extra": extra}

    def start(self):
        options = {
            **{"ListenAddress": f"127.0.0.1:{self.port}", "HostKey": self.folder / "host", "PidFile": "none"},
            **{"AuthorizedKeysFile": self.folder / "user.pub", "StrictModes": "no", "PermitOpen": "127.0.0.1:*"},
            "PasswordAuthentication": "no",
        }
        command = [shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin"), "-D", "-f", "/dev/null"]
        command += ["-E", self.folder / "log", *(f"-o{name}={value}" for name, value in options.items())]
        self._process = psutil.Popen(command)
        wait_for(self._listens, "sshd", 20, 0.05)

    def stop(self):
        for process in [*self._process.children(recursive=True), self._process]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()

    @property
    def logins(self):
        return (self.folder / "log").read_text().count("Accepted publickey")

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
