"""Gives a cost to the jobs on a page whose tasks have not recorded one. Each server is asked once for them all."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from airflow_sky.jobs.backends.base import BackendRef, JobBackend
from airflow_sky.jobs.cost.charges import Cost
from airflow_sky.jobs.cost.lookup import read_costs
from airflow_sky.ui import sky
from airflow_sky.ui.cache import Reading
from airflow_sky.ui.lines import Key, Line

_AGE, _WANTED_FOR = 30.0, 120.0
_wanted: dict[BackendRef, dict[Key, tuple[Line, float]]] = defaultdict(dict)  # with when a page last showed each
_lock = threading.Lock()


def with_costs(lines: Sequence[Line]) -> tuple[list[Line], list[Reading[dict[Key, Cost]]]]:
    """Return the lines with their costs so far, as far as those have been read, and the readings that gave them."""
    by_server = defaultdict(list)
    for line in lines:
        if line.ref and line.cost is None and (line.job.submitted_at or line.job.ended):
            owns_cluster = bool(line.recorded_at and line.recorded_at.down and line.ref.cluster)
            by_server[replace(line.ref, down=owns_cluster)].append(line)
    readings = [_read(ref, wanted) for ref, wanted in by_server.items()]
    known = {key: cost for reading in readings for key, cost in (reading.value or {}).items()}
    return [line if line.cost else replace(line, cost=known.get(line.key)) for line in lines], readings


def _read(ref: BackendRef, lines: list[Line]) -> Reading[dict[Key, Cost]]:
    now = time.monotonic()
    with _lock:
        for server in list(_wanted):
            _wanted[server] = {key: it for key, it in _wanted[server].items() if now - it[1] < _WANTED_FOR}
            if not _wanted[server]:
                del _wanted[server]
        _wanted[ref] |= {line.key: (line, now) for line in lines}
        everyones = [line for line, _ in _wanted[ref].values()]

    async def read(backend: JobBackend) -> dict[Key, Cost]:
        costs = await read_costs(backend, [it.job for it in everyones], min(it.owner.sent_at for it in everyones))
        return {line.key: costs[line.job.job_id] for line in everyones}

    reading = sky.ask(ref, "costs", read, _AGE)
    if reading.value is not None and not reading.error and any(line.key not in reading.value for line in lines):
        sky.cache.expire((ref, "costs"))
        return sky.ask(ref, "costs", read, _AGE)
    return reading
