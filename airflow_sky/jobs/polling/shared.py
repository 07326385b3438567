"""Lets the triggers of one event loop share a connection or a poller for as long as any of them uses it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar
from weakref import WeakKeyDictionary

from airflow_sky.client.rest import RestClient
from airflow_sky.jobs.polling.poller import Notes


class _Closable(Protocol):
    async def aclose(self) -> None: ...


B = TypeVar("B")
C = TypeVar("C", bound=_Closable)

_FEW = 8  # among more jobs than this one is always changing, so nobody hurries
_POLLER_RETRY_TIMEOUT = 20.0  # after that the poller's watchers get an error, and each decides how long to wait


@dataclass
class _Shared:
    key: Hashable
    value: Any
    users: int = 0

    def has_few_users(self) -> bool:
        return self.users <= _FEW


_shared: WeakKeyDictionary[asyncio.AbstractEventLoop, dict[Hashable, _Shared]] = WeakKeyDictionary()


def _join(key: Hashable, create: Callable[[], _Closable]) -> _Shared:
    """Count one more user of the object of ``key``. The first user creates it."""
    entries = _shared.setdefault(asyncio.get_running_loop(), {})
    entry = entries[key] = entries.get(key) or _Shared(key, create())
    entry.users += 1
    return entry


async def _leave(entry: _Shared) -> None:
    """Count one user less. The last one closes the object."""
    entry.users -= 1
    if not entry.users:
        del _shared[asyncio.get_running_loop()][entry.key]
        await entry.value.aclose()


class Sharing(Generic[C, B]):
    """Gives a backend that shares its HTTP connections and its pollers, for an ``async with`` block.

    :param key: What the users of the same pollers share, besides the connection, its credentials and the user.
    :param new_backend: Takes the client, which is from now on on the shared link, the pollers, and a function that says
        whether they have few users.
    """

    def __init__(
        self,
        client: RestClient,
        key: Hashable,
        new_pollers: Callable[[RestClient], C],
        new_backend: Callable[[RestClient, C, Callable[[], bool]], B],
    ) -> None:
        self._client, self._key, self._new_pollers, self._new_backend = client, key, new_pollers, new_backend

    async def __aenter__(self) -> B:
        client = self._client
        key = client.conn_id, client.server, client.identity
        self._link = _join(key, lambda: client.link)
        self._link.value.has_worked |= client.link.has_worked
        client.link = self._link.value
        self._pollers = _join((self._key, key), lambda: self._new_pollers(client))
        return self._new_backend(client, self._pollers.value, self._pollers.has_few_users)

    async def __aexit__(self, *error: object) -> None:
        try:
            await _leave(self._pollers)
        finally:
            await _leave(self._link)


def for_a_poller(client: RestClient, notes: Notes) -> RestClient:
    """Return a client on the same connections that has no task's log or masks."""
    return client.with_log(notes, _POLLER_RETRY_TIMEOUT)


def for_a_hint(client: RestClient) -> RestClient:
    """Return a client that neither retries nor logs, for calls that only save a status check."""
    return client.with_log(Notes(), 0)
