"""Gives a cost to the jobs on a page whose records have no final one. Each server is asked once for them all."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from airflow_sky.compat import ENDED_STATES
from airflow_sky.connections.gateway import OpenConnection
from airflow_sky.jobs.backends.base import BackendRef
from airflow_sky.jobs.cost.charges import Cost
from airflow_sky.jobs.cost.lookup import read_costs, read_tenants_costs
from airflow_sky.jobs.model import ENDED
from airflow_sky.ui import database, sky
from airflow_sky.ui.cache import Reading
from airflow_sky.ui.gather import read_sources
from airflow_sky.ui.lines import Key, Line
from airflow_sky.ui.tenants import tenant_of

_AGE, _WANTED_FOR = 30.0, 120.0
_wanted: dict[BackendRef, dict[Key, tuple[Line, float]]] = defaultdict(dict)  # with when a page last showed each
_lock = threading.Lock()


class _Answer(NamedTuple):
    cost: Cost
    had_ended: bool  # the job, when that was read


def with_costs(lines: Sequence[Line]) -> tuple[list[Line], list[Reading[Any]]]:
    """Return the lines with their costs so far, as far as those have been read, and the readings that gave them."""
    wanted, by_server = [line for line in lines if _is_to_be_read(line)], defaultdict(list)
    sources = Reading[list[database.Source]]()
    if not all(line.ref for line in wanted):  # users can write XComs, so a record counts only for its DAG's connections
        sources = read_sources()
    servers = {(it.dag_id, it.ref.conn_id): it.ref for it in sources.value or () if not it.is_missing}
    for line in wanted:
        if ref := line.ref or (line.recorded_at and servers.get((line.owner.dag_id, line.recorded_at.conn_id))):
            by_server[replace(ref, cluster=None)].append(line)
    readings: list[Reading[Any]] = [_read(ref, its) for ref, its in by_server.items()]
    answers = {key: it for reading in readings for key, it in (reading.value or {}).items()}
    waiting = [sources] if sources.pending and sources.value is None else []
    return [replace(line, cost=_shown(line, answers.get(line.key))) for line in lines], readings + waiting


def _is_final(line: Line) -> bool:
    """Return whether a job's record has all of its cost."""
    cost, was_seen_ended = line.cost, line.seen is None or line.seen.job.ended
    return cost is not None and cost.dollars is not None and not cost.is_open and was_seen_ended


def _is_to_be_read(line: Line) -> bool:
    if _is_final(line) or (line.recorded_at and line.recorded_at.conn_type == "skylet"):
        return False
    if line.ref:
        return bool(line.job.submitted_at or line.job.ended)
    return line.job.ended or (line.task_state in ENDED_STATES and tenant_of(line) is not None)


def _shown(line: Line, answer: _Answer | None) -> Cost | None:
    """Return a job's best known cost. One from before the job's end is only an estimate of what it came to."""
    if _is_final(line):
        return line.cost
    if answer and (line.cost is None or (answer.cost.dollars is not None and answer.had_ended >= line.job.ended)):
        cost, is_early = answer.cost, not answer.had_ended or line.job.status == ENDED  # nobody knows when
    elif line.cost:
        cost, is_early = line.cost, True
    else:
        return None
    if not (is_early and line.job.ended and cost.dollars is not None):
        return cost
    return replace(cost, is_estimate=True) if cost.dollars else None


def _read(ref: BackendRef, lines: list[Line]) -> Reading[dict[Key, _Answer]]:
    now = time.monotonic()
    with _lock:
        for server in list(_wanted):
            _wanted[server] = {key: it for key, it in _wanted[server].items() if now - it[1] < _WANTED_FOR}
            if not _wanted[server]:
                del _wanted[server]
        _wanted[ref] |= {line.key: (line, now) for line in lines}
        everyones = [line for line, _ in _wanted[ref].values()]

    async def read(opened: OpenConnection) -> dict[Key, _Answer]:
        tenants = {it.key: tenant for it in everyones if opened.meter and (tenant := tenant_of(it))}
        managed = [it for it in everyones if it.key not in tenants]
        since = min((it.owner.sent_at for it in managed), default=0.0)
        by_id = await read_costs(opened.meter, [it.job for it in managed], since)
        costs = {it.key: by_id[it.job.job_id] for it in managed}
        if tenants and opened.meter:
            costs |= zip(tenants, await read_tenants_costs(opened.meter, list(tenants.values())), strict=True)
        return {it.key: _Answer(costs[it.key], it.job.ended) for it in everyones}

    reading = sky.ask(ref, "costs", read, _AGE)
    known = reading.value
    is_behind = known is not None and any(it.key not in known or known[it.key].had_ended < it.job.ended for it in lines)
    if is_behind and not reading.error:
        sky.cache.expire((ref, "costs"))
        return sky.ask(ref, "costs", read, _AGE)
    return reading
