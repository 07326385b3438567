"""The ``Sandbox`` class: up, status, set, preempt, down."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import psutil

from airflow_sky.errors import SkySandboxError
from airflow_sky.sandbox import environment, folder, server, settings
from airflow_sky.sandbox.plugin import conditions, nodes, ports, processes
from airflow_sky.sandbox.plugin.layout import Layout

# Not SkyPilot's own 46580, where the user's `sky` command would take the sandbox for its server.
DEFAULT_PORT = 46680
_GRACEFUL_STOP_SECONDS = 90
_PORT_ATTEMPTS = 3


@dataclasses.dataclass(frozen=True)
class SandboxStatus:
    """Where a running sandbox listens, and what is ``set``.

    ``clusters`` maps names to their skylets' ``host:port``. ``store`` is the URL for the connection's extra.
    """

    url: str
    controller_skylet: str
    clusters: dict[str, str]
    token: str | None = dataclasses.field(default=None, repr=False)
    provision_delay: float = 0
    out_of_stock: tuple[str, ...] = ()
    store: str | None = None


class Sandbox:
    """A SkyPilot that lives in one folder. It outlives this object and this process, until ``down``.

    :param directory: The sandbox's folder. The default is ``sandbox`` in airflow-sky's cache.
    :param progress: Is called with a line of text at each slow step, such as installing SkyPilot.
    """

    def __init__(self, directory: Path | None = None, progress: Callable[[str], None] | None = None) -> None:
        self.directory = Path(directory or environment.cache_directory() / "sandbox").expanduser().resolve()
        self._layout = Layout(self.directory)
        self._progress = progress or (lambda message: None)

    @property
    def admin_password(self) -> str | None:
        """The basic auth password of the user ``admin``, if the sandbox was started with ``auth``."""
        return _read(self._layout.admin_password)

    def up(
        self, auth: bool = False, grpc: bool = True, port: int | None = None, sky_version: str | None = None
    ) -> SandboxStatus:
        """Start whatever is not running. Until ``down``, the sandbox keeps its jobs and its first settings.

        :param auth: Refuse callers who have no token or password.
        :param grpc: Reach the nodes over gRPC. If False, use shell commands, which is SkyPilot's slower default.
        :param port: The API server's port, if it is free. 0 takes any port.
        :param sky_version: The SkyPilot release to run. The default is the newest that is supported.
        :return: The same as `status`.
        """
        if sys.platform != "linux":
            raise SkySandboxError("The sandbox runs on Linux only, since SkyPilot's nodes need GNU tools.")
        if port is not None and not 0 <= port <= 65535:
            raise SkySandboxError(f"{port} is not a port number.")
        if sky_version not in (None, environment.NIGHTLY, *(known := environment.SKYPILOT_VERSIONS)):
            raise SkySandboxError(f"The sandbox runs SkyPilot {', '.join(known)}, and not {sky_version}.")
        if sky_version == environment.NIGHTLY:
            environment.require_isolation()
        folder.claim(self._layout)
        with self._lock():
            state = folder.load(self._layout)
            if not state.active:
                wanted = DEFAULT_PORT if port is None else port
                self._create(folder.State(True, auth, grpc, wanted, sky_version=sky_version or known[0]))
            elif (auth and not state.auth) or (state.grpc and not grpc) or sky_version not in (None, state.sky_version):
                raise SkySandboxError(
                    f"The sandbox in {self.directory} was started with SkyPilot {state.sky_version}, "
                    f"auth={state.auth} and grpc={state.grpc}. Take it down first to change that."
                )
            else:
                if state.sky_version == environment.NIGHTLY:
                    environment.require_isolation()
                self._start(state)
            (self._layout.store / "runs").mkdir(parents=True, exist_ok=True)  # Airflow may know it from before
        return self.status()

    def status(self) -> SandboxStatus:
        """Return where the sandbox listens, and what is set. Raises `SkySandboxError` if it is not up."""
        layout = self._layout
        state = folder.load(layout)
        controller = nodes.skylet_address(layout, layout.home)
        if not (state.active and controller and server.is_healthy(layout, state)):
            raise self._not_up()
        clusters = {node.cluster: address for node in nodes.every(layout) if (address := node.address)}
        now = conditions.load(layout)
        token, store = _read(layout.token), f"file://{layout.store}"
        return SandboxStatus(
            server.url(state), controller, clusters, token, now.provision_delay, now.out_of_stock, store
        )

    def set(self, *, provision_delay: float | None = None, out_of_stock: str | Iterable[str] | None = None) -> None:
        """Make machines slow or impossible to get, from now until ``down``. What is left out stays as it is.

        :param provision_delay: The seconds that a new or restarted cluster takes to appear. 0 undoes it.
        :param out_of_stock: All the accelerators that cannot be had, in any case. An empty list undoes it.
        """
        delay = None if provision_delay is None else settings.checked_delay(provision_delay)
        names = None if out_of_stock is None else settings.checked_accelerators(out_of_stock)
        if not self._layout.lock.exists():
            raise self._not_up()
        with self._lock():
            if not folder.load(self._layout).active:
                raise self._not_up()
            now = conditions.load(self._layout)
            delay = now.provision_delay if delay is None else delay
            names = now.out_of_stock if names is None else names
            conditions.save(self._layout, conditions.Conditions(delay, names))

    def preempt(self, cluster: str) -> None:
        """Take a cluster's machines away without warning, as a cloud takes a spot instance.

        :param cluster: The name of a running cluster.
        """
        running = {node.cluster: node for node in nodes.every(self._layout) if node.address}
        if cluster not in running:
            raise SkySandboxError(f"No cluster {cluster!r} is running. Running: {', '.join(running) or 'none'}.")
        running[cluster].destroy()

    def stop_server(self, kill: bool = False) -> None:
        """End the API server and its request workers, and nothing else. ``up`` brings them back.

        :param kill: Kill the server at once, instead of letting it shut down.
        """
        state = folder.load(self._layout)
        if not processes.is_ours(self._layout, state.server_pid):
            raise SkySandboxError(f"No API server is running in {self.directory}.")
        with self._lock():
            if not kill:
                with contextlib.suppress(psutil.NoSuchProcess):
                    psutil.Process(state.server_pid).terminate()
                processes.wait_until_gone(state.server_pid, _GRACEFUL_STOP_SECONDS)
            processes.end(lambda: server.server_processes(self._layout, state))

    def down(self) -> None:
        """End every process. Logs stay in the folder until the next ``up``, which starts from nothing."""
        if self._layout.lock.exists():
            with self._lock():
                self._end()

    def _not_up(self) -> SkySandboxError:
        return SkySandboxError(f"No sandbox is up in {self.directory}. Start it with `airflow-sky sandbox up`.")

    def _lock(self) -> contextlib.AbstractContextManager[None]:
        return folder.locked(self._layout.lock, lambda: self._progress("Waiting for another sandbox command to finish"))

    def _end(self) -> None:
        layout = self._layout
        if survivors := processes.end(lambda: processes.find(layout)):
            raise SkySandboxError(f"These processes of the sandbox could not be ended: {survivors}.")
        for file in (layout.token, layout.admin_password, layout.internal_key, layout.conditions):
            file.unlink(missing_ok=True)
        folder.save(layout, folder.State())

    def _create(self, state: folder.State) -> None:
        python = environment.ensure_environment(self._progress, state.sky_version)
        self._end()
        try:
            server.prepare(self._layout, state, python)
            self._start(state)
        except BaseException:
            self._end()
            raise

    def _start(self, state: folder.State) -> None:
        for _ in range(_PORT_ATTEMPTS):
            if self._try_to_start(state):
                break
        else:
            raise SkySandboxError(f"Other programs took the API server's port {_PORT_ATTEMPTS} times as it started.")
        if state.auth and not self._layout.token.exists():
            server.create_token(self._layout, state)

    def _try_to_start(self, state: folder.State) -> bool:
        """Start the API server and the controller skylet. Return False if another program took the port meanwhile."""
        layout = self._layout
        with contextlib.ExitStack() as held:
            if not server.is_healthy(layout, state):
                self._spawn_server(state, held)
            skylet = None
            if not nodes.skylet_address(layout, layout.home):
                skylet = server.spawn(layout, state, "skylet", layout.skylet_log)
            server.wait_for(
                "API server",
                lambda: server.is_healthy(layout, state) or server.lost_its_port(layout, state),
                layout,
                state.server_pid,
                layout.log,
            )
            if server.lost_its_port(layout, state):
                processes.end(lambda: processes.find(layout, node=""))
                return False
        if skylet:
            server.wait_for(
                "controller skylet",
                lambda: nodes.skylet_address(layout, layout.home),
                layout,
                skylet,
                layout.skylet_log,
            )
        return True

    def _spawn_server(self, state: folder.State, held: contextlib.ExitStack) -> None:
        layout = self._layout
        processes.end(lambda: server.server_processes(layout, state))  # Workers outlive a server that crashed.
        wanted, state.port = state.port, held.enter_context(ports.reserved(state.port))
        if wanted not in (0, state.port):
            self._progress(f"Port {wanted} is busy; using {state.port}")
            # Controllers know only the old port. The server starts new ones, which take over the running jobs.
            processes.end(lambda: processes.find(layout, node=""))
        self._progress(f"Starting SkyPilot {state.sky_version} in {self.directory}")
        folder.save(layout, state)  # The server's processes read the port from it.
        state.server_pid = server.spawn(layout, state, "api_server", layout.log, held.enter_context(ports.reserved()))
        folder.save(layout, state)


def _read(path: Path) -> str | None:
    return path.read_text() if os.path.exists(path) else None
