"""Gets a connection from Airflow, through a hook."""

from __future__ import annotations

import json
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from airflow_sky.compat import AirflowNotFoundException
from airflow_sky.compat.triggerer import ask_airflow, check_lookup
from airflow_sky.errors import SkyConfigError, _MissingConnectionError
from airflow_sky.jobs.background import waiting_thread
from airflow_sky.provider_info import SKYLET_CONNECTION, SKYPILOT_CONNECTION

T = TypeVar("T")

SKYPILOT, SKYLET = "skypilot", "skylet"  # the types of connection


@dataclass(frozen=True)
class ConnectionReader:
    """Reads one connection. Each read is a blocking call to Airflow."""

    conn_id: str
    conn_type: str | None  # None: whichever type it has
    get_connection: Callable[[str], Any]  # a hook's
    retry_timeout: float  # for the calls of the clients that are made for it

    def read(self) -> Any:
        """Return the connection, and raise if it is missing or has the other of our types."""
        check_lookup(self.conn_id)
        try:
            connection = self.get_connection(self.conn_id)
        except AirflowNotFoundException:
            host = "a cluster's head node" if self.conn_type == SKYLET else "the API server's URL"
            raise _MissingConnectionError(
                f"Airflow has no connection {self.conn_id!r}. Create it, with the type `{self.conn_type or SKYPILOT}` "
                f"and {host} as its host. For a server to try things on, run `airflow-sky sandbox up`."
            ) from None
        if self.conn_type and connection.conn_type in {SKYPILOT, SKYLET} - {self.conn_type}:
            raise SkyConfigError(
                f"Connection {self.conn_id!r} has the type `{connection.conn_type}`, and this needs one of type "
                f"`{self.conn_type}`."
            )
        return connection

    async def reread(self, parse: Callable[[Any], T]) -> T:
        """Read the connection from an event loop, on a thread that may call Airflow."""
        return await (waiting_thread.get() or ask_airflow)(lambda: parse(self.read()))


def own_hook(conn_type: str | None) -> Any:
    """Return the provider's hook class for a type of connection, by the name under which Airflow has it."""
    return pkgutil.resolve_name((SKYLET_CONNECTION if conn_type == SKYLET else SKYPILOT_CONNECTION)["hook-class-name"])


def extras(connection: Any) -> dict[str, Any]:
    """The extras that are filled in. A form saves an empty field as ""."""
    try:
        stored = json.loads(connection.extra or "{}")
        return {key: value for key, value in stored.items() if value not in (None, "")}
    except (AttributeError, ValueError):
        raise SkyConfigError(f"The extra of connection {connection.conn_id!r} is not a JSON object.") from None
