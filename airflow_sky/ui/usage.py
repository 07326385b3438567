"""Each server's machine time, within a viewer's rights. All pages and time ranges cut theirs from one answer."""

from __future__ import annotations

import asyncio
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from airflow_sky.airflow_api import identity
from airflow_sky.connections.gateway import OpenConnection
from airflow_sky.jobs.backends.base import BackendRef
from airflow_sky.jobs.cost.usage import Item, read_usage
from airflow_sky.ui import sky
from airflow_sky.ui.access import Viewer
from airflow_sky.ui.cache import Reading
from airflow_sky.ui.database import Source
from airflow_sky.ui.tenants import read_tenants

_AGE, _WANTED_FOR = 60.0, 600.0
_wanted: dict[BackendRef, dict[int, float]] = defaultdict(dict)  # when a page last showed each length of time
_lock = threading.Lock()


class Usage(NamedTuple):
    """Everyone's machine time on one server."""

    since: float
    items: list[Item]

    def visible(self, viewer: Viewer, used: Collection[str]) -> Iterator[Item]:
        """Yield the jobs of the viewer's DAGs, and the time that is no job's on the `places` that those have used."""
        this = identity.of_server()
        for it in self.items:
            is_ours = it.owner and this.owns(it.owner) and viewer.sees_tasks(it.owner.dag_id)
            if is_ours or (it.job is None and place_of(it) in used):
                yield it


def places(uses: Collection[Source], clusters: Iterable[str | None]) -> set[str]:
    """Return the titles of the pools and the services that tasks name, and of these clusters."""
    served = {f"Pool {it.pool}" for it in uses if it.pool} | {f"Service {it.service}" for it in uses if it.service}
    return served | {f"Cluster {it}" for it in clusters if it}


def place_of(item: Item) -> str:
    """Return the title of where an item's time was spent."""
    if item.pool or item.service:
        return f"Pool {item.pool}" if item.pool else f"Service {item.service}"
    return f"Cluster {item.charge.cluster}"


def usage(ref: BackendRef, seconds: int) -> Reading[Usage]:
    """Return a server's machine time from the cache. It goes as far back as any page has lately asked for."""
    now, listing = time.monotonic(), sky.listing(ref)
    if listing.value is None and not listing.error:
        return Reading(pending=True)
    with _lock:
        _wanted[ref] = {length: at for length, at in _wanted[ref].items() if now - at < _WANTED_FOR} | {seconds: now}
        since = time.time() - max(_wanted[ref])

    async def read(opened: OpenConnection) -> Usage:
        assert opened.meter is not None
        table = listing.value.jobs.values() if listing.value and not listing.is_stale else None
        recorded = await asyncio.to_thread(read_tenants, since)
        return Usage(since, await read_usage(opened.meter, since, table, recorded))

    reading = sky.ask(ref, "usage", read, _AGE)
    if reading.value and not reading.error and reading.value.since > time.time() - seconds:
        sky.cache.expire((ref, "usage"))
        return sky.ask(ref, "usage", read, _AGE)
    return reading
