"""Preparing, starting and probing the API server and the controller skylet."""

from __future__ import annotations

import os
import secrets
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import httpx
import psutil

from airflow_sky.errors import SkySandboxError
from airflow_sky.sandbox.folder import State
from airflow_sky.sandbox.plugin import ports, processes
from airflow_sky.sandbox.plugin.layout import HOST, PACKAGE, QUEUE_PORT_VAR, Layout, base_environment, write_private

_START_SECONDS = 180
_CONFIG = "".join(f"{name}:\n  controller:\n    consolidation_mode: true\n" for name in ("jobs", "serve"))


def url(state: State) -> str:
    return f"http://{HOST}:{state.port}"


def prepare(layout: Layout, state: State, python: Path) -> None:
    """Lay out an empty SkyPilot, in place of whatever the last run left."""
    if layout.run.exists():
        subprocess.run(["chmod", "-R", "u+rwX", str(layout.run)], check=False)  # A job may leave read-only folders.
        shutil.rmtree(layout.run)
    layout.run.mkdir(mode=0o700)
    for folder in (layout.home / ".sky", layout.nodes, layout.tmp):
        folder.mkdir(parents=True)
    # A copy, so that SkyPilot sees nothing else of this environment, and an upgrade cannot change a running sandbox.
    source = Path(__file__).with_name("plugin")
    shutil.copytree(source, layout.lib / PACKAGE, ignore=shutil.ignore_patterns("__pycache__"))
    (layout.lib / PACKAGE).chmod(0o700)
    (layout.home / ".bashrc").touch()
    (layout.home / ".sky/config.yaml").write_text(_CONFIG)
    (layout.home / ".sky/python_path").write_text(str(python))
    if state.auth:
        write_private(layout.admin_password, secrets.token_urlsafe(18))
        write_private(layout.internal_key, secrets.token_urlsafe(32))


def tool_path() -> str:
    """Return the caller's PATH without the virtual environment that holds Airflow."""
    ours = {os.environ.get("VIRTUAL_ENV"), sys.prefix if sys.prefix != sys.base_prefix else None}
    hidden = {os.path.realpath(f"{prefix}/bin") for prefix in ours if prefix}
    entries = [*os.environ.get("PATH", "").split(os.pathsep), *os.defpath.split(os.pathsep)]
    return os.pathsep.join(dict.fromkeys(e for e in entries if os.path.isabs(e) and os.path.realpath(e) not in hidden))


def spawn(layout: Layout, state: State, module: str, log: Path, queue_port: int = 0) -> int:
    """Start one of the plugin's programs in the server's home, with none of the caller's environment."""
    env = base_environment(layout, layout.home, layout.tmp, tool_path()) | {
        "IS_SKYPILOT_SERVER": "true",
        "SKYPILOT_API_SERVER_LOCAL_PORT": str(state.port),
        "SKYPILOT_ENABLE_GRPC": str(int(state.grpc)),
    }
    if queue_port:
        env[QUEUE_PORT_VAR] = str(queue_port)
    if state.auth:
        env |= {"ENABLE_BASIC_AUTH": "true", "ENABLE_SERVICE_ACCOUNTS": "true"}
    python = (layout.home / ".sky/python_path").read_text()
    return processes.detach([python, "-m", f"{PACKAGE}.{module}"], env, layout.home, log)


def server_processes(layout: Layout, state: State) -> list[psutil.Process]:
    """List the API server and its request workers. Controllers and nodes run in sessions of their own."""
    return [process for process in processes.find(layout) if processes.session(process) == state.server_pid]


def is_healthy(layout: Layout, state: State) -> bool:
    """Return whether the sandbox's own API server listens, and passes its health check."""
    # Whoever answers on the port must be our server, and not a program that took the port first.
    if not _listens(layout, state):
        return False
    try:
        return httpx.get(f"{url(state)}/api/health", timeout=30, trust_env=False, verify=False).is_success
    except httpx.TransportError:
        return False


def lost_its_port(layout: Layout, state: State) -> bool:
    """Tell whether another program listens where the API server is meant to."""
    # The second check rules out that the listener was our server, which has just died.
    return ports.has_listener(state.port) and not _listens(layout, state) and ports.has_listener(state.port)


def _listens(layout: Layout, state: State) -> bool:
    if not processes.is_ours(layout, state.server_pid):
        return False
    try:
        sockets = psutil.Process(state.server_pid).net_connections("tcp4")
    except psutil.Error:
        return False
    return any(each.status == psutil.CONN_LISTEN and each.laddr[1:] == (state.port,) for each in sockets)


def wait_for(what: str, ready: Callable[[], object], layout: Layout, pid: int, log: Path) -> None:
    """Wait until a process is ``ready``. If it exits or takes too long, raise with the end of its log."""
    deadline = time.monotonic() + _START_SECONDS
    while not ready():
        if not processes.is_running(pid) or time.monotonic() > deadline:
            ending = "\n".join(log.read_text(errors="replace").splitlines()[-15:])
            raise SkySandboxError(f"The {what} in {layout.root} did not start. {log} ends:\n{ending}")
        time.sleep(0.1)


def create_token(layout: Layout, state: State) -> None:
    """Create a service account token, and store it in the sandbox's folder."""
    try:
        reply = httpx.post(
            f"{url(state)}/users/service-account-tokens",
            json={"token_name": "airflow", "expires_in_days": 0},
            auth=("admin", layout.admin_password.read_text()),
            timeout=60,
            trust_env=False,
        ).raise_for_status()
    except httpx.HTTPError as error:
        raise SkySandboxError(f"The server gave no service account token ({error}). See {layout.log}.") from error
    write_private(layout.token, reply.json()["token"])
