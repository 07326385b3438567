"""What the two hooks have in common: blocking methods over an async client."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from airflow_sky.compat import BaseHook
from airflow_sky.errors import SkyError

# Airflow imports every provider's hooks to list connection types, so the clients are imported where they are used.
if TYPE_CHECKING:
    from airflow_sky.client.masking import Masker
    from airflow_sky.client.rest import RestClient
    from airflow_sky.client.skylet import SkyletClient
    from airflow_sky.connections.connector import Connector
    from airflow_sky.jobs.background import BackgroundLoop

C = TypeVar("C", "RestClient", "SkyletClient")
T = TypeVar("T")

_TEST_TIMEOUT = 20.0


class SkyBaseHook(BaseHook, Generic[C]):
    """The base of the hooks."""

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
        # Airflow before 3.2 cannot read the form from the provider's description.
        from flask_appbuilder.fieldwidgets import BS3TextFieldWidget
        from wtforms import StringField

        return {
            name: StringField(field["label"], description=field["description"], widget=BS3TextFieldWidget())
            for name, field in cls._description["conn-fields"].items()
        }

    @classmethod
    def get_ui_field_behaviour(cls) -> dict[str, Any]:
        return {key.replace("-", "_"): value for key, value in cls._description["ui-field-behaviour"].items()}

    def connector(self, **user: Any) -> Connector:
        """Return the way to this hook's connection. A task's ``user`` applies where the hook has none of its own.

        :meta private:
        """
        from airflow_sky.connections.connector import Connector
        from airflow_sky.connections.reader import own_hook
        from airflow_sky.jobs.backends.base import BackendRef

        kind, ref = type(self), BackendRef(self.sky_conn_id, conn_type=self.conn_type, **user)
        path = None if kind is own_hook(self.conn_type) else f"{kind.__module__}:{kind.__qualname__}"
        return Connector(ref, self.get_connection, path)

    async def _probe(self, client: C) -> str:
        raise NotImplementedError

    def _client(self, mask: Masker) -> C:
        raise NotImplementedError

    @contextmanager
    def _session(self) -> Iterator[tuple[BackgroundLoop, C]]:
        from airflow_sky.client.masking import Masker
        from airflow_sky.jobs.background import background

        client = self._client(Masker())
        with background(client.aclose) as loop:
            yield loop, client

    def _call(self, call: Callable[[C], Awaitable[T]]) -> T:
        with self._session() as (loop, client):
            return loop.run(lambda: call(client))

    def _lines(self, chunks: Callable[[C], AsyncGenerator[str, None]]) -> Iterator[str]:
        from airflow_sky.client.lines import lines_of

        with self._session() as (loop, client):
            yield from map(client.mask, loop.iterate(lines_of(chunks(client))))
