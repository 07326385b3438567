"""Collects the jobs and pools that a viewer may see: first from Airflow's records, then from each server."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from airflow_sky.airflow_api import identity
from airflow_sky.client.rest import Row
from airflow_sky.client.serve import POOL
from airflow_sky.compat import ENDED_STATES, TaskKey
from airflow_sky.compat.database import task_states
from airflow_sky.jobs.backends.base import BackendRef
from airflow_sky.ui import database, sky
from airflow_sky.ui.access import Viewer
from airflow_sky.ui.cache import Reading
from airflow_sky.ui.lines import Key, Line

T = TypeVar("T")

_SOURCES_AGE = 15.0
_MOST_CLUSTERS = 25  # each needs a status call of its own


@dataclass(frozen=True)
class Served:
    """The record of a pool or a service, and how far it can be trusted."""

    record: Row
    as_of: float
    is_stale: bool

    @classmethod
    def all_in(cls, reading: Reading[dict[str, Row]]) -> list[Served]:
        return [cls(record, reading.at, reading.is_stale) for record in (reading.value or {}).values()]


@dataclass
class Gathered:
    """Jobs and pools, and the state of the reads behind them."""

    lines: dict[Key, Line] = field(default_factory=dict)
    pools: list[Served] = field(default_factory=list)
    servers: dict[BackendRef, list[database.Source]] = field(default_factory=dict)  # API servers, with their uses
    pending: bool = False  # whether more is on its way
    loaded: bool = False  # whether each server has answered or failed
    read_at: float | None = None  # of the oldest answer from SkyPilot
    problems: list[str] = field(default_factory=list)

    def use(self, reading: Reading[T], what: str | None = None) -> Reading[T]:
        """Note a reading that the page shows. Its failure is reported if ``what`` names it."""
        self.pending |= reading.pending
        if what and reading.error and (problem := f"{what}: {reading.error}") not in self.problems:
            self.problems.append(problem)
        if what and reading.value is not None:
            self.read_at = min(self.read_at or reading.at, reading.at)
        return reading


def read_sources() -> Reading[list[database.Source]]:
    """Return from the cache what all DAGs use."""
    return sky.cache.get("sources", lambda: asyncio.to_thread(database.sources), _SOURCES_AGE)


def recorded_only(viewer: Viewer, recorded: Iterable[Line]) -> Gathered:
    return Gathered({line.key: line for line in recorded if viewer.sees_tasks(line.owner.dag_id)})


def gather(viewer: Viewer, recorded: Iterable[Line], run: tuple[str, str] | None = None) -> Gathered:
    """Lay what the DAGs' servers say over the recorded jobs. ``run`` is a DAG id and a run id to keep to."""
    found = recorded_only(viewer, recorded)
    known = read_sources()
    found.pending, found.loaded = known.pending, known.value is not None
    found.problems += [f"Airflow's database: {known.error}"] if known.error else []
    sources = [it for it in known.value or () if viewer.sees_tasks(it.dag_id) and (not run or it.dag_id == run[0])]
    # A connection that is missing, and has never launched a job, is a slip in one run.
    launched_through = {line.recorded_at.conn_id for line in found.lines.values() if line.recorded_at}
    uses = defaultdict(list)
    for it in sources:
        if not it.is_skylet and (it.ref.conn_id in launched_through or not it.is_missing):
            uses[it.ref].append(it)
    found.servers = {ref: uses[ref] for ref in sorted(uses, key=repr)}
    for ref in found.servers:
        reading = found.use(sky.listing(ref), ref.conn_id)
        found.loaded &= bool(reading.value or reading.error)
        _lay_over(found, reading.value, {it.dag_id for it in uses[ref]}, viewer, run)
        if not run and (names := {it.pool for it in uses[ref] if it.pool}):
            _add_pools(found, ref, names, reported=not reading.error)
    unfinished = []
    for ref, keys in _clusters_with_live_jobs(found, sources).items():
        if listing := sky.last_listing(ref):
            _lay_over(found, listing, set(), viewer, run)
            found.lines |= {key: listing.concluded(found.lines[key]) for key in keys}
        unfinished += [ref] if any(not found.lines[key].job.ended for key in keys) else []
    for ref in unfinished[:_MOST_CLUSTERS]:
        found.use(sky.listing(ref))
    _mark_orphans(found)
    return found


def is_live(line: Line) -> bool:
    """Return whether a job is taken to be live. With no word from SkyPilot, it is not if its task has ended."""
    return not line.job.ended and (line.ref is not None or line.task_state not in ENDED_STATES)


def _lay_over(
    found: Gathered, listing: sky.Listing | None, dag_ids: set[str], viewer: Viewer, run: tuple[str, str] | None
) -> None:
    this = identity.of_server()
    for line in listing.lines if listing else ():
        owner = line.owner
        if not this.owns(owner) or run not in (None, (owner.dag_id, owner.run_id)):
            continue
        if (before := found.lines.get(line.key)) is None:
            if viewer.sees_tasks(owner.dag_id):
                found.lines[line.key] = line
        elif before.owner.dag_id == owner.dag_id and (before.ref is None or owner.dag_id in dag_ids):
            found.lines[line.key] = line.over(before)  # a cancel goes through a connection of the job's own DAG


def _add_pools(found: Gathered, ref: BackendRef, names: set[str], reported: bool) -> None:
    def sameness(pool: Served) -> object:  # two connections can lead to one server
        return pool.record["name"], pool.record["spec_hash"], [it["launched_at"] for it in pool.record["replica_info"]]

    reading = found.use(sky.served(ref, POOL), f"The pools of {ref.conn_id}" if reported else None)
    known = list(map(sameness, found.pools))
    found.pools += [it for it in Served.all_in(reading) if it.record["name"] in names and sameness(it) not in known]


def _clusters_with_live_jobs(found: Gathered, sources: Sequence[database.Source]) -> dict[BackendRef, list[Key]]:
    """List the clusters and skylets with jobs that no task has seen end, on servers that their own DAGs use."""
    servers = {(it.dag_id, it.ref.conn_id): it for it in sources}
    refs = defaultdict(list)
    for line in sorted((it for it in found.lines.values() if not it.job.ended), key=lambda it: -it.owner.sent_at):
        at = line.recorded_at
        if at and (source := servers.get((line.owner.dag_id, at.conn_id))) and (at.cluster or source.is_skylet):
            refs[replace(source.ref, cluster=None if source.is_skylet else at.cluster)].append(line.key)
    return refs


def _mark_orphans(found: Gathered) -> None:
    live = [line for line in found.lines.values() if line.ref and not line.job.ended]
    unsure = [line for line in live if line.task_state is None or line.task_state in ENDED_STATES]
    states = task_states({(line.owner.dag_id, line.owner.run_id) for line in unsure})
    for line in unsure:
        state, changed_at = states.get(TaskKey.of(line.owner), (None, 0.0))
        has_ended = state in ENDED_STATES and changed_at <= line.as_of  # or it saw its job end
        if has_ended and line.owner.waited:
            found.lines[line.key] = replace(line, task_state=state, is_orphan=True)
