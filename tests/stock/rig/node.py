"""A node: an sshd with an address and a home of its own, in its own PID, mount, UTS and IPC namespaces."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil

from tests.stock.rig.plugin import layout

_USER_ID = 61000
_BOOT = Path(__file__).with_name("boot.sh").resolve()
# SkyPilot's own installs do nothing, since its runtime is there. A job's go to a folder of wheels.
_UV = f"""#!/bin/sh
case "$*" in *airflow-sky*) UV_OFFLINE=1 UV_FIND_LINKS={layout.WHEELS} exec {layout.WHEELS}/uv "$@";; esac
"""
RAY_SETTINGS = {
    "RAY_raylet_start_wait_time_s": 60,  # SkyPilot starts a raylet that has died again only after this.
    # On a busy machine, Ray would give up on parts that are only slow.
    "RAY_agent_register_timeout_ms": 300_000,
    "RAY_worker_register_timeout_seconds": 300,
    "RAY_gcs_server_request_timeout_seconds": 300,
    "RAY_py_gcs_connect_timeout_s": 300,
    "RAY_enable_worker_prestart": 0,
    "RAY_prestart_worker_first_driver": 0,
    "RAY_memory_monitor_refresh_ms": 0,  # It would count the other nodes' memory as this one's.
}


class Node:
    def __init__(self, cluster, rank, number, public_key):
        self.cluster, self.rank, self.number = cluster, rank, number
        self.name, self.address = f"node-{number}", f"127.0.1.{number}"
        self.folder = Path(tempfile.mkdtemp(prefix=f"{cluster}-{rank}-", dir=layout.NODES))
        self.folder.chmod(0o755)
        self._process = None
        self._write_system_files()
        self._write_home(public_key)

    @property
    def running(self):
        return self._process is not None and self._process.poll() is None

    def describe(self):
        where = {"name": self.name, "address": self.address, "home": str(self.folder / "home")}
        return where | {"head": self.rank == 0, "running": self.running, "ports": layout.ports(self.number)}

    def boot(self):
        unshare = ["unshare", "--pid", "--mount-proc", "--uts", "--ipc", "--kill-child"]
        command = [*unshare, "bash", _BOOT, self.name, str(_USER_ID), layout.PYTHON, "" if self.rank else "head"]
        with open(self.folder / "boot.log", "ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            env = self._environment() | {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
            self._process = psutil.Popen(command, env=env, cwd=self.folder, start_new_session=True, **streams)

    def halt(self):
        """Cut the power. Every process on the node dies with its first."""
        if self.running:
            first = self._process.children()
            self._process.kill()
            self._process.wait()
            psutil.wait_procs(first, timeout=30)

    def destroy(self):
        self.halt()
        for kept in ("home/sky_logs", "home/.sky/skylet.log", "boot.log"):
            with contextlib.suppress(FileNotFoundError):
                os.renames(self.folder / kept, layout.LOGS / self.folder.name / kept)
        shutil.rmtree(self.folder, ignore_errors=True)

    def set_reachable(self, reachable):
        if reachable:
            (self.folder / "unreachable").unlink(missing_ok=True)
            return
        (self.folder / "unreachable").touch()
        for process in self._process.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.name().startswith("sshd"):
                    process.kill()

    def _environment(self):
        own = {"SKYPILOT_RAY_NODE_IP": self.address, **layout.ports(self.number), **RAY_SETTINGS}
        return layout.ENVIRONMENT | {name: str(value) for name, value in own.items()}

    def _write_system_files(self):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.folder / "host_key"], check=True)
        sshd = {
            "ListenAddress": self.address,
            "HostKey": self.folder / "host_key",
            "PidFile": "none",
            "UsePAM": "no",
            "AllowUsers": layout.USER,
            "AuthenticationMethods": "publickey",
            "KexAlgorithms": "curve25519-sha256,curve25519-sha256@libssh.org",
            "MaxSessions": 200,
            "MaxStartups": 200,
            "LogLevel": "ERROR",
            "SetEnv": " ".join(f"{name}={value}" for name, value in self._environment().items()),
        }
        user = f"{layout.USER}:*:{_USER_ID}:{_USER_ID}::{layout.NODE_HOME}:/bin/bash\n"
        files = {
            "sshd_config": "".join(f"{name} {value}\n" for name, value in sshd.items()),
            "passwd": Path("/etc/passwd").read_text() + user,
            "group": Path("/etc/group").read_text() + f"{layout.USER}:x:{_USER_ID}:\n",
            # With no route out, Ray takes the address of the host's name for its own.
            "hosts": f"127.0.0.1 localhost\n{self.address} {self.name}\n",
            "profile": f"export PATH={layout.NODE_HOME}/.local/bin:/usr/bin:/bin\n",
        }
        for name, text in files.items():
            (self.folder / name).write_text(text)

    def _write_home(self, public_key):
        """Leave what SkyPilot's installation of its runtime would."""
        home = self.folder / "home"
        programs = {
            ".local/bin/uv": _UV,
            ".local/bin/sudo": "#!/bin/sh\necho 'sudo: not on this node' >&2\nexit 1\n",
            ".sky/python": f'#!/bin/sh\nexec {layout.PYTHON} -IS {layout.LIB}/{layout.PACKAGE}/warm_client.py "$@"\n',
        }
        files = {
            ".bashrc": "",
            ".hushlogin": "",
            ".config/pip/pip.conf": f"[global]\nno-index = true\nfind-links = {layout.WHEELS}\n",
            ".ssh/authorized_keys": public_key,
            ".sky/python_path": f"{layout.NODE_HOME}/.sky/python",
            ".sky/ray_path": str(layout.RAY),
            ".sky/wheels/current_sky_wheel_hash": "rig",
        }
        for name, text in (programs | files).items():
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).write_text(text)
            (home / name).chmod(0o755 if name in programs else 0o644)
        (home / "skypilot-runtime").symlink_to(layout.VENV)
        subprocess.run(["chown", "-hR", f"{_USER_ID}:{_USER_ID}", home], check=True)
