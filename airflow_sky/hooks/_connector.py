"""Where a task's job runs, in a form that a trigger can store."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from airflow_sky.client.masking import Masker
from airflow_sky.client.retry import Log
from airflow_sky.errors import SkyConfigError
from airflow_sky.hooks._connection import extras, find_connection, text
from airflow_sky.hooks.api_server import SkyHook
from airflow_sky.hooks.skylet import SkyletHook
from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.background import background

T = TypeVar("T")


@dataclass(frozen=True)
class BackendRef:
    """It names a connection and holds no credentials. It is a stored format, so fields are only ever added."""

    conn_id: str
    user_id: str | None = None
    user_name: str | None = None
    workspace: str | None = None
    conn_type: str | None = "skypilot"  # None: whichever the connection has
    cluster: str | None = None  # on an API server, this cluster's jobs in place of the managed ones
    managed: bool = False  # on a skylet, the managed jobs in place of its cluster's
    down: bool = False  # whether `cluster` goes when its task ends

    def open(self, log: Log, mask: Masker, has_worked: bool = False) -> JobBackend:
        """This asks Airflow for the connection, so on an event loop it belongs in a thread.

        If the connection ``has_worked``, a refusal of its credentials is an outage.
        """
        backend = self._open(log, mask)
        if has_worked:
            backend.client.expect_access()
        return backend

    def run(
        self, work: Callable[[Any], Awaitable[T]], log: Log, secrets: Sequence[str] = (), has_worked: bool = False
    ) -> T:
        """Connect, wait for ``work`` with the site, and close it."""
        backend = self.open(log, Masker(secrets), has_worked)
        with background(backend.aclose) as loop:
            return loop.run(lambda: work(backend))

    def _open(self, log: Log, mask: Masker) -> JobBackend:
        rest = SkyHook(self.conn_id, user_id=self.user_id, user_name=self.user_name, workspace=self.workspace)
        skylet = SkyletHook(self.conn_id)
        if self.conn_type:
            connection = (skylet if self.conn_type == "skylet" else rest)._connection()
        else:
            connection = find_connection(rest, self.conn_id, "skypilot")
        if (self.conn_type or connection.conn_type) == "skylet":
            return self._over_grpc(skylet, connection, log, mask)
        return self._over_rest(rest, connection, log, mask)

    def _over_grpc(self, hook: SkyletHook, connection: Any, log: Log, mask: Masker) -> JobBackend:
        from airflow_sky.jobs.backends.controller import ControllerBackend
        from airflow_sky.jobs.backends.skylet import SkyletBackend

        if self.cluster:
            raise SkyConfigError(f"Connection {self.conn_id!r} leads to one cluster's skylet, so leave out `cluster`.")
        client = hook._client(log, mask, connection)
        return ControllerBackend(client, text(self.workspace)) if self.managed else SkyletBackend(client)

    def _over_rest(self, hook: SkyHook, connection: Any, log: Log, mask: Masker) -> JobBackend:
        from airflow_sky.jobs.backends.cluster import ClusterBackend
        from airflow_sky.jobs.backends.managed import ManagedBackend

        if self.cluster and self.managed:
            raise SkyConfigError("`cluster` asks for a cluster's own job, so it cannot go with managed=True.")
        client = hook._client(log, mask, connection)
        if self.cluster:
            return ClusterBackend(client, self.cluster, self.down)
        if controller := text(extras(connection).get("controller_conn_id")):
            from airflow_sky.jobs.backends.controller import FastStatusBackend

            try:
                return FastStatusBackend(client, SkyletHook(controller)._client(log, mask))
            except SkyConfigError as error:  # a job must stay within reach of its task
                log.warning("Status comes from the API server, as controller_conn_id cannot be used. %s", error)
        return ManagedBackend(client)
