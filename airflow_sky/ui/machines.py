"""What a DAG run's pools, services and kept clusters have cost. Their idle time is no job's, so no job's row has it."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from airflow_sky.jobs.backends.base import BackendRef
from airflow_sky.jobs.cost.usage import IDLE, Item, totals, within
from airflow_sky.ui import database
from airflow_sky.ui.access import Viewer
from airflow_sky.ui.lines import Line
from airflow_sky.ui.money import RANGES
from airflow_sky.ui.usage import place_of, places, usage


class Machine(NamedTuple):
    """One pool, service or cluster, with its `totals`."""

    title: str
    during: dict[str, Any]  # the run, with all jobs that the viewer may see
    idle: dict[str, Any] | None  # of that
    afterwards: dict[str, Any] | None


@dataclass
class Machines:
    """The values that the table's template shows."""

    rows: list[Machine] = field(default_factory=list)
    pending: bool = False
    is_unknown: bool = False  # SkyPilot has not answered for all of that time
    as_of: float | None = None


def machines_of(
    viewer: Viewer, dag_id: str, run_id: str, lines: Iterable[Line] = (), task_id: str | None = None
) -> Machines:
    """Add up the pools and services that a run's tasks name, or one of them, and the kept clusters of these jobs."""
    found, uses, lines = Machines(), database.sources(dag_id, run_id, task_id), list(lines)
    start, end = database.run_times(dag_id, run_id)
    start = min([start or math.inf, *(it.owner.sent_at for it in lines)])  # a clear resets a run's start
    kept = {(at.conn_id, at.cluster) for it in lines if (at := it.recorded_at) and at.cluster and not at.down}
    seconds = next((it for it in RANGES.values() if it >= time.time() - start), None)
    rows: dict[str, Machine] = {}
    for ref in _servers(uses, {conn_id for conn_id, _ in kept}) if seconds else ():
        reading = usage(ref, seconds or 0)
        found.pending |= reading.pending
        if reading.value is None or reading.value.since > start:
            found.is_unknown = True
            continue
        found.as_of = min(found.as_of or reading.at, reading.at)
        own, clusters = [it for it in uses if it.ref == ref], {name for conn, name in kept if conn == ref.conn_id}
        by_title: dict[str, list[Item]] = {it: [] for it in sorted(places(own, clusters))}
        for item in within(reading.value.visible(viewer, by_title), start):
            by_title.get(place_of(item), []).append(item)
        rows |= {title: _machine(title, items, end or math.inf) for title, items in by_title.items() if items}
    found.rows = list(rows.values())
    return found


def _servers(uses: Iterable[database.Source], with_clusters: set[str]) -> list[BackendRef]:
    named = (it for it in uses if it.pool or it.service or it.ref.conn_id in with_clusters)
    return sorted({it.ref for it in named if not (it.is_skylet or it.is_missing)}, key=repr)


def _machine(title: str, items: list[Item], end: float) -> Machine:
    during, afterwards = list(within(items, 0, end)), list(within(items, end))
    idle = [it for it in during if it.purpose == IDLE]
    return Machine(title, totals(during), totals(idle) if idle else None, totals(afterwards) if afterwards else None)
