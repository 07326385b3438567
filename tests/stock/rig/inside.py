"""Fills the rig's new namespaces with a cloud, a bucket server and an API server, and runs a command beside them."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import airflow_sky
from tests.stock.rig import cloud, servers
from tests.stock.rig.plugin import layout


def require_namespaces():
    if [name for _, name in socket.if_nameindex()] != ["lo"] or os.getppid() != 1:
        sys.exit("The rig starts only in a PID namespace of its own, and a network that has nothing but loopback.")


def isolate(environment):
    os.umask(0o022)
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    Path("/proc/sys/net/ipv4/ip_local_port_range").write_text("47000 65000")  # Clear of every fixed port.
    subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "rig", "/run"], check=True)
    for folder in (layout.VENV, layout.NODES, layout.SHARED, layout.LOGS, layout.SERVER_HOME, Path("/run/sshd")):
        folder.mkdir(parents=True)
    layout.SHARED.chmod(0o777)
    subprocess.run(["mount", "--bind", "-o", "ro", environment, layout.VENV], check=True)
    if not any(Path(path).resolve().is_relative_to("/tmp") for path in (".", sys.prefix, sys.base_prefix)):
        subprocess.run(["mount", "-t", "tmpfs", "rig", "/tmp"], check=True)  # SkyPilot leaves files there.


def copy_plugins():
    """Put the rig's plugin where nodes can read it, with the sandbox's, whose cloud and import hook it builds on."""
    sandbox = Path(airflow_sky.__file__).parent / "sandbox/plugin"
    for name, source in {layout.PACKAGE: Path(layout.__file__).parent, "sky_sandbox": sandbox}.items():
        shutil.copytree(source, layout.LIB / name, ignore=shutil.ignore_patterns("__pycache__"))
    subprocess.run([layout.PYTHON, "-m", "compileall", "-q", layout.LIB], check=True)
    subprocess.run(["chmod", "-R", "a+rX", layout.LIB], check=True)


def run(command, logs):
    """Run the command, and keep the rig's logs in the folder `logs` if it fails."""
    if status := subprocess.call(command):
        shutil.rmtree(logs, ignore_errors=True)
        os.makedirs(logs)
        only_logs = ["--exclude=/venv", "--include=*/", "--include=*.log", "--exclude=*"]
        subprocess.run(["rsync", "-rmq", *only_logs, f"{layout.ROOT}/", logs], check=False)
        print(f"The logs of SkyPilot and its nodes are in {logs}")
    return status


def main(environment, *command):
    require_namespaces()
    isolate(environment)
    copy_plugins()
    cloud.serve()
    servers.start()
    return run(command, "build/stock/logs")


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
