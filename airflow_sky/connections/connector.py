"""Opens what an address leads to: through an operator's own hook, or through one that is built from the address."""

from __future__ import annotations

import pkgutil
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

from airflow_sky.airflow_api import settings
from airflow_sky.client.masking import Masker
from airflow_sky.client.rest import RestClient
from airflow_sky.client.retry import Log
from airflow_sky.connections.gateway import OpenConnection, gateway
from airflow_sky.connections.reader import SKYLET, ConnectionReader, own_hook
from airflow_sky.errors import SkyConfigError
from airflow_sky.jobs.backends.base import BackendRef
from airflow_sky.jobs.background import background

if TYPE_CHECKING:
    from airflow_sky.client.skylet import SkyletClient

T = TypeVar("T")


@dataclass(frozen=True)
class Connector:
    """A backend's address, and the way to its connection. Its methods call Airflow, so on a loop they need a thread."""

    ref: BackendRef
    get_connection: Callable[[str], Any] | None = None  # a hook's. None: one is built from the address.
    hook_path: str | None = None  # the import path of a user's own hook class
    retry_timeout: float | None = None  # in place of the setting

    def to(self, **fields: Any) -> Connector:
        """Return the connector with other fields of `BackendRef`."""
        return replace(self, ref=replace(self.ref, **fields))

    def trigger_arguments(self) -> dict[str, Any]:
        """Return what a trigger stores of this connector."""
        return {"target": self.ref.encode()} | ({"hook": self.hook_path} if self.hook_path else {})

    def connection(self) -> Any:
        """Read the connection."""
        return gateway().connection(self._reader())

    def store_url(self) -> Any:
        """Return the connection's extra ``store``, or None."""
        return gateway().store_url(self._reader())

    def open(self, log: Log, mask: Masker, has_worked: bool = False) -> OpenConnection:
        """Open the backend. If the connection ``has_worked``, a refusal of its credentials counts as an outage."""
        return gateway().open(self._reader(), self.ref, log, mask, has_worked)

    def run(
        self,
        work: Callable[[OpenConnection], Awaitable[T]],
        log: Log,
        has_worked: bool = False,
        check: Callable[[], None] | None = None,
    ) -> T:
        """Open the backend, wait for ``work``, and close the backend. ``check`` may raise to end the wait."""
        opened = self.open(log, Masker(), has_worked)
        with background(opened.aclose) as loop:
            return loop.run(lambda: work(opened), check=check)

    def api_client(self, log: Log, mask: Masker) -> RestClient:
        """Make a client for the connection's API server."""
        return gateway().api_client(reader := self._reader(), gateway().connection(reader), self.ref, log, mask)

    def skylet_client(self, log: Log, mask: Masker) -> SkyletClient:
        """Make a client for the connection's skylet."""
        return gateway().skylet_client(reader := self._reader(), gateway().connection(reader), log, mask)

    def call(self, work: Callable[[RestClient], Awaitable[T]], log: Log, secrets: Sequence[str] = ()) -> T:
        """Make a client for the API server, wait for ``work``, and close the client."""
        client = self.api_client(log, Masker(secrets))
        with background(client.aclose) as loop:
            return loop.run(lambda: work(client))

    def _reader(self) -> ConnectionReader:
        get_connection = self.get_connection or self._hook().get_connection
        return ConnectionReader(
            self.ref.conn_id, self.ref.conn_type, get_connection, self.retry_timeout or settings.retry_timeout()
        )

    def _hook(self) -> Any:
        if not self.hook_path:
            return own_hook(self.ref.conn_type)
        ref = self.ref
        user = {"user_id": ref.user_id, "user_name": ref.user_name, "workspace": ref.workspace}
        try:
            return pkgutil.resolve_name(self.hook_path)(ref.conn_id, **({} if ref.conn_type == SKYLET else user))
        except (AttributeError, ImportError, TypeError, ValueError) as error:
            raise SkyConfigError(
                f"The hook {self.hook_path} cannot be built here ({type(error).__name__}). Put it in a module that the "
                "triggerer can import, and keep the arguments of its base class."
            ) from None
