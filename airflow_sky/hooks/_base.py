"""What the two hooks have in common: blocking methods over an async client."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from airflow_sky.compat import BaseHook
from airflow_sky.errors import SkyConfigError, SkyError

# Airflow imports every provider's hooks to list connection types, so the clients are imported where they are used.
if TYPE_CHECKING:
    from airflow_sky.client.masking import Masker
    from airflow_sky.client.rest import RestClient
    from airflow_sky.client.retry import Log
    from airflow_sky.client.skylet import SkyletClient
    from airflow_sky.jobs.backends.base import BackendRef, JobBackend
    from airflow_sky.jobs.background import BackgroundLoop

C = TypeVar("C", "RestClient", "SkyletClient")
H = TypeVar("H", bound="SkyBaseHook[Any]")
T = TypeVar("T")

_TEST_TIMEOUT = 20.0


class SkyBaseHook(BaseHook, Generic[C]):
    """The base of the hooks. Methods that are marked ``:meta private:`` are for the provider's own use."""

    conn_name_attr = "sky_conn_id"
    conn_type: ClassVar[str]
    _description: ClassVar[dict[str, Any]]

    def __init__(self, sky_conn_id: str) -> None:
        super().__init__()
        self.sky_conn_id = sky_conn_id

    def test_connection(self) -> tuple[bool, str]:
        """Try the connection once. It does not raise for a connection that does not work.

        :return: Whether the connection works, and a message that says what answered or what is wrong.
        """
        try:
            with self._session() as (loop, client):
                client.retry_timeout = 0
                return True, loop.run(lambda: self._probe(client), timeout=_TEST_TIMEOUT)
        except SkyError as error:
            return False, str(error)
        except TimeoutError:
            return False, f"The server did not answer within {_TEST_TIMEOUT:g} s."

    @classmethod
    def get_connection_form_widgets(cls) -> dict[str, Any]:
        from airflow_sky.hooks._connection import form_widgets

        return form_widgets(cls._description)

    @classmethod
    def get_ui_field_behaviour(cls) -> dict[str, Any]:
        from airflow_sky.hooks._connection import field_behaviour

        return field_behaviour(cls._description)

    async def _probe(self, client: C) -> str:
        raise NotImplementedError

    def create_client(self, log: Log, mask: Masker, connection: Any = None) -> C:
        """Make a client for the connection. Unless that is given, it is read with a blocking call to Airflow.

        :meta private:
        """
        raise NotImplementedError

    def open_backend(self, ref: BackendRef, log: Log, mask: Masker) -> JobBackend:
        """Read the connection, and return the job table that an address means there.

        :meta private:
        """
        raise NotImplementedError

    def backend_ref(self, **options: Any) -> BackendRef:
        """Return the address from which `from_ref` builds this hook again. ``options`` are its other fields.

        :meta private:
        """
        from airflow_sky.jobs.backends.base import BackendRef

        return BackendRef(self.sky_conn_id, conn_type=self.conn_type, **options)

    def with_defaults(self: H, user_id: str | None, user_name: str | None, workspace: str | None) -> H:
        """Return a hook that has this user and this workspace, unless it has its own or needs none.

        :meta private:
        """
        return self

    @classmethod
    def from_ref(cls: type[H], ref: BackendRef) -> H:
        """Build the hook for an address.

        :meta private:
        """
        return cls(ref.conn_id)

    def _connection(self) -> Any:
        from airflow_sky.hooks._connection import find_connection

        connection = find_connection(self, self.sky_conn_id, self.conn_type)
        if connection.conn_type in {"skypilot", "skylet"} - {self.conn_type}:
            raise SkyConfigError(
                f"Connection {self.sky_conn_id!r} has the type `{connection.conn_type}`, and this needs one of type "
                f"`{self.conn_type}`."
            )
        return connection

    async def _reread(self, parse: Callable[[Any], T]) -> T:
        """Read the connection from an event loop, on a thread that may call Airflow."""
        from airflow_sky.compat.triggerer import ask_airflow
        from airflow_sky.jobs.background import waiting_thread

        return await (waiting_thread.get() or ask_airflow)(lambda: parse(self._connection()))

    @contextmanager
    def _session(self, secrets: Sequence[str] = (), log: Log | None = None) -> Iterator[tuple[BackgroundLoop, C]]:
        from airflow_sky.client.masking import Masker
        from airflow_sky.jobs.background import background

        client = self.create_client(log or self.log, Masker(secrets))
        with background(client.aclose) as loop:
            yield loop, client

    def run_with_client(
        self, call: Callable[[C], Awaitable[T]], secrets: Sequence[str] = (), log: Log | None = None
    ) -> T:
        """Open a client, wait for an async call with it, and close it.

        :meta private:
        """
        with self._session(secrets, log) as (loop, client):
            return loop.run(lambda: call(client))

    def _lines(self, chunks: Callable[[C], AsyncGenerator[str, None]]) -> Iterator[str]:
        from airflow_sky.client.lines import lines_of

        with self._session() as (loop, client):
            yield from map(client.mask, loop.iterate(lines_of(chunks(client))))
