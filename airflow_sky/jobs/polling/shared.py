"""Lets the triggers of one event loop share a connection or a poller for as long as any of them uses it."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar
from weakref import WeakKeyDictionary

from airflow_sky.client.rest import RestClient
from airflow_sky.jobs.polling.collector import freezer
from airflow_sky.jobs.polling.poller import Notes


class _Closable(Protocol):
    async def aclose(self) -> None: ...


C = TypeVar("C", bound=_Closable)

_POLLER_RETRY_TIMEOUT = 20.0  # after that the poller's watchers get an error, and each decides how long to wait


@dataclass
class _Shared:
    value: Any
    users: int = 0


_shared: WeakKeyDictionary[asyncio.AbstractEventLoop, dict[Hashable, _Shared]] = WeakKeyDictionary()


@contextlib.asynccontextmanager
async def share(key: Hashable, create: Callable[[], C]) -> AsyncIterator[C]:
    """Give every user of ``key`` the same object. The first user creates it, and the last one closes it."""
    entries = _shared.setdefault(asyncio.get_running_loop(), {})
    entry = entries[key] = entries.get(key) or _Shared(create())
    entry.users += 1
    try:
        yield entry.value
    finally:
        entry.users -= 1
        if not entry.users:
            del entries[key]
            await entry.value.aclose()


def users_of(key: Hashable) -> int:
    """Count those who share the object of ``key`` now."""
    return _shared[asyncio.get_running_loop()][key].users


def sharing_key(client: RestClient) -> Hashable:
    """Return what two clients must have in common to share anything: the connection, its credentials and the user."""
    return client.conn_id, client.server, client.identity


@contextlib.asynccontextmanager
async def shared_client(client: RestClient) -> AsyncIterator[RestClient]:
    """Give a client that has the log and the masks of ``client``, and shares its HTTP connections."""
    async with share(sharing_key(client), lambda: client.link) as link:
        link.has_worked |= client.link.has_worked
        with freezer:
            yield client.on_link(link, client.log, client.mask, client.retry_timeout)


def for_a_poller(client: RestClient, notes: Notes) -> RestClient:
    """Return a client on the same connections that has no task's log or masks."""
    return client.on_link(client.link, notes, None, _POLLER_RETRY_TIMEOUT)
