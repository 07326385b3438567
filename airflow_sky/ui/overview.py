"""What the page in the navigation shows."""

from __future__ import annotations

import asyncio
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from airflow_sky.client.rest import Row
from airflow_sky.compat import TaskKey
from airflow_sky.jobs.backends.base import BackendRef
from airflow_sky.jobs.model import JobState
from airflow_sky.jobs.orphans import orphans
from airflow_sky.jobs.owner import Owner
from airflow_sky.runtime import settings
from airflow_sky.ui import database, sky
from airflow_sky.ui.access import Viewer

FILTERS = ("status", "dag", "pool", "user")
LIVE, ORPHANED = "live", "orphaned"  # besides SkyPilot's own statuses
PAGE_SIZE = 25
_SOURCES_AGE = 15.0


class Line(NamedTuple):
    """One job in the page's table."""

    job: JobState
    owner: Owner
    ref: BackendRef
    url: str | None
    task_state: str | None  # set if the reaper would cancel the job

    def facets(self) -> dict[str, str | None]:
        """Return the job's value for each filter."""
        return {"status": self.job.status, "dag": self.owner.dag_id, "pool": self.job.pool, "user": self.job.who}


@dataclass
class Overview:
    """The values that the page's template shows."""

    deployment: str
    chosen: dict[str, str]
    pending: bool = False
    loaded: bool = False
    read_at: float | None = None
    problems: list[str] = field(default_factory=list)
    choices: dict[str, list[str]] = field(default_factory=dict)
    live: int = 0
    orphaned: int = 0
    total: int = 0
    page: int = 1
    pages: int = 1
    lines: list[Line] = field(default_factory=list)
    pools: list[Row] = field(default_factory=list)
    hours: dict[str, list[tuple[str, dict[str, float]]]] = field(default_factory=dict)


def overview(viewer: Viewer, chosen: Mapping[str, str], page: int) -> Overview:
    """Build one page of the jobs that the viewer may see, with the ``chosen`` filters."""
    view = Overview(settings.deployment(), {name: chosen[name] for name in FILTERS if chosen.get(name)})
    lines = _gather(view, viewer)
    view.live, view.orphaned = sum(not it.job.ended for it in lines), sum(bool(it.task_state) for it in lines)
    faceted = [(line, line.facets()) for line in lines]
    for name in FILTERS:
        values = {facets[name] for _, facets in faceted} | {view.chosen.get(name)}
        view.choices[name] = sorted(it for it in values if it and (name != "status" or it not in (LIVE, ORPHANED)))
    lines = [line for line, facets in faceted if _matches(line, facets, view.chosen)]
    lines.sort(key=lambda line: (line.owner.sent_at, line.job.job_id), reverse=True)
    view.total, view.pages = len(lines), max(1, math.ceil(len(lines) / PAGE_SIZE))
    view.page = min(max(page, 1), view.pages)
    view.lines, view.hours = lines[(view.page - 1) * PAGE_SIZE :][:PAGE_SIZE], _hours(lines)
    return view


def _gather(view: Overview, viewer: Viewer) -> list[Line]:
    known = sky.cache.get("sources", lambda: asyncio.to_thread(database.sources), _SOURCES_AGE)
    view.pending, view.loaded = known.pending, known.value is not None
    view.problems += [f"Airflow's database: {known.error}"] if known.error else []
    uses: dict[BackendRef, list[database.Source]] = defaultdict(list)
    for source in known.value or ():
        if viewer.sees_tasks(source.dag_id):
            uses[source.ref].append(source)
    lines: dict[tuple[str, int], Line] = {}  # two connections can lead to one server
    pools: dict[tuple[str, str], Row] = {}
    for ref in sorted(uses, key=repr):
        reading = sky.listing(ref)
        view.pending |= reading.pending
        view.loaded &= bool(reading.value or reading.error)
        view.problems += [f"{ref.conn_id}: {reading.error}"] if reading.error else []
        if (listing := reading.value) and listing.table:
            view.read_at = min(view.read_at or reading.at, reading.at)
            dag_ids = {source.dag_id for source in uses[ref]}
            for line in _lines(listing, reading.at, ref, view.deployment, viewer):
                if (key := (listing.where, line.job.job_id)) not in lines or line.owner.dag_id in dag_ids:
                    lines[key] = line  # a cancel goes through a connection of the job's own DAG
            if names := {source.pool for source in uses[ref] if source.pool}:
                found = sky.pools(ref)
                view.pending |= found.pending
                view.problems += [f"The pools of {ref.conn_id}: {found.error}"] if found.error else []
                pools |= {(listing.where, it["name"]): it for it in found.value or () if it["name"] in names}
    view.pools = [pools[key] for key in sorted(pools)]
    return list(lines.values())


def _lines(listing: sky.Listing, read_at: float, ref: BackendRef, deployment: str, viewer: Viewer) -> list[Line]:
    owned = [
        (job, owner)
        for jobs in listing.by_task.values()
        for job in jobs
        if (owner := job.owner) and owner.deployment == deployment and viewer.sees_tasks(owner.dag_id)
    ]
    states = database.task_states({(owner.dag_id, owner.run_id) for job, owner in owned if not job.ended})

    def state_of(owner: Owner) -> str | None:
        """Return a task's state, or None if it ended after the table was read: it may have seen its job end."""
        state, ended = states.get(TaskKey.of(owner), (None, None))
        return None if ended and ended.timestamp() > read_at else state

    doomed = {it.job.job_id: it.task_state for it in orphans((job for job, _ in owned), deployment, state_of)}
    return [Line(job, owner, ref, listing.url(job.job_id), doomed.get(job.job_id)) for job, owner in owned]


def _matches(line: Line, facets: dict[str, str | None], chosen: dict[str, str]) -> bool:
    kinds = {LIVE: not line.job.ended, ORPHANED: bool(line.task_state)}
    return all(facets[name] == value or (name == "status" and kinds.get(value)) for name, value in chosen.items())


def _hours(lines: Iterable[Line]) -> dict[str, list[tuple[str, dict[str, float]]]]:
    """Sum accelerator hours by DAG and by user, the largest first, each split by kind of accelerator."""
    totals: dict[str, dict[str, dict[str, float]]] = {"DAG": {}, "user": {}}
    for line in lines:
        for stage in line.job.stages:
            if stage.ran and (held := stage.accelerators):
                for by, name in (("DAG", line.owner.dag_id), ("user", line.job.who or "unknown")):
                    totals[by].setdefault(name, defaultdict(float))[held[0]] += held[1] * stage.ran / 3600
    return {by: sorted(each.items(), key=lambda it: -sum(it[1].values())) for by, each in totals.items()}
