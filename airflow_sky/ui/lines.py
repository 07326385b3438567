"""A job as the pages list it: what Airflow has recorded of it, with SkyPilot's own word laid over that."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from airflow_sky.airflow_api.record import JOB, TaskRecord
from airflow_sky.airflow_api.xcom_keys import RECORD_KEY, SEEN_KEY
from airflow_sky.client.server import Identity
from airflow_sky.compat import TaskKey
from airflow_sky.compat.state import as_dict
from airflow_sky.jobs.backends.base import BackendRef
from airflow_sky.jobs.cost.charges import Charge, Cost
from airflow_sky.jobs.cost.usage import FAILED, RECOVERY, WORK, Item, is_lost
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.model import ENDED, SUCCEEDED, JobState, Stage, job_cluster_name
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.snapshot import JobSnapshot, latest
from airflow_sky.jobs.stored import UnreadableValue

LAUNCHED = "LAUNCHED"  # not SkyPilot's: all that Airflow knows of a job that no task has seen run
Key = tuple[str, str, int]  # the same for a job whichever connection it is read through
_CLOCK_SKEW, _MOST_AMOUNT = 86_400, 1e12
_NOT_LISTED = ("files", "waiting", "launch", "buckets")  # of a record, and not worth decoding 20,000 times
_DEFAULT_USER = Identity()
_NAMES: dict[str | None, str] = {_DEFAULT_USER.id: _DEFAULT_USER.name}


@dataclass(frozen=True)
class Line:
    """One job, and what a page knows of it."""

    key: Key
    job: JobState
    owner: Owner
    as_of: float
    seen: JobSnapshot | None = None  # Airflow's record of it
    recorded_at: BackendRef | None = None  # where that says it is. Users can write XComs, so nothing is sent there.
    ref: BackendRef | None = None  # where SkyPilot has shown it, if `job` is SkyPilot's word
    url: str | None = None
    task_state: str | None = None
    is_orphan: bool = False  # the reaper would cancel it
    cost: Cost | None = None

    @classmethod
    def of_live(cls, job: JobState, owner: Owner, as_of: float, ref: BackendRef, url: str | None) -> Line:
        """Make the line of a job that SkyPilot has shown. Of one that is `ENDED`, there is nothing more to ask."""
        if job.status == ENDED:
            return cls(key_of(job, owner), job, owner, as_of)
        return cls(key_of(job, owner), job, owner, as_of, ref=ref, url=url)

    @cached_property
    def progress(self) -> tuple[int, ...]:
        """How far the job is known to have come. No page shows a job with less than it has shown before."""
        return () if self.job.status == LAUNCHED else self.job.progress

    @property
    def resources(self) -> str | None:
        """The machines as they were launched, or else as they were asked for."""
        return (self.cost and self.cost.resources) or self.job.deciding.resources

    @property
    def infra(self) -> str | None:
        return self.job.deciding.infra or (self.cost.infra if self.cost else None)

    @property
    def cluster(self) -> str | None:
        """The name of the cluster, or of the pool's worker, that the job runs on or has run on."""
        stage, at = self.job.deciding, self.recorded_at or self.ref
        known = (self.cost and self.cost.cluster) or stage.worker or (at and at.cluster)
        is_own = self.job.workspace and stage.submitted_at and not self.job.pool  # only managed jobs have a workspace
        return known or (job_cluster_name(stage.name, self.job.job_id) if is_own else None)

    @property
    def facets(self) -> dict[str, str | None]:
        """Its values for the filters that choose the money too."""
        return {"dag": self.owner.dag_id, "pool": self.job.pool, "user": self.job.who}

    @property
    def ended_at(self) -> float:
        return max(stage.ended_at or self.as_of for stage in self.job.stages)

    @cached_property
    def recorded_items(self) -> list[Item]:
        """An ended job's recorded cost, spread evenly over its life."""
        job, cost, end = self.job, self.cost, self.ended_at
        start = min(job.submitted_at or self.owner.sent_at, end - 1)
        dollars, used = (cost.dollars, cost.accelerator_seconds) if cost else (None, None)
        rates = None if dollars is None else dollars * 3600 / (end - start), used and used / (end - start)
        is_estimate = bool(cost and (cost.is_estimate or cost.is_open))
        whole = Charge(start, end, end - start, *rates, None, None, is_estimate=is_estimate)
        lost = cost.recovery_share if cost else 0.0
        shares = {FAILED: 1.0} if is_lost(job) else {WORK: 1 - lost, RECOVERY: lost}
        key = self.key if self.recorded_at and self.recorded_at.cluster else (job.name, job.job_id)
        whose = self.owner, job.user, job.user_name, job.pool
        return [Item(whole.scaled(share), purpose, key, *whose) for purpose, share in shares.items() if share]

    def over(self, recorded: Line) -> Line:
        """Lay SkyPilot's word over Airflow's record of the same job. The one that has come further gives the state.

        Their ages only break a tie, as they are from different clocks, and a record is written after its read.
        """
        if not ((last := vars(self).get("_last_laid")) and last[0] is recorded):  # each page asks this of every job
            last = vars(self)["_last_laid"] = recorded, self._laid_over(recorded)
        laid: Line = last[1]
        return laid

    def _laid_over(self, recorded: Line) -> Line:
        is_same_end = self.job.ended and self.job.status == recorded.job.status
        if not is_same_end and (recorded.progress, recorded.as_of) > (self.progress, self.as_of):
            job = _with_details(recorded.job, self.job)
            return replace(recorded, key=self.key, job=job, owner=self.owner, url=self.url, ref=self.ref)
        kept = recorded.seen, recorded.recorded_at, self.ref, self.url, recorded.task_state
        return Line(self.key, self.job, self.owner, self.as_of, *kept, cost=recorded.cost if self.job.ended else None)


def is_chosen(facets: Mapping[str, str | None], chosen: Mapping[str, str]) -> bool:
    """Return whether these values pass the filters of the same names, as far as those are set."""
    return all(chosen.get(name, value) == value for name, value in facets.items())


def _with_details(job: JobState, earlier: JobState) -> JobState:
    """Return a recorded job with what only SkyPilot's word has, and what stays true as the job goes on."""
    before = {it.index: it for it in earlier.stages}
    pairs = ((it, before.get(it.index, it)) for it in job.stages)
    stages = tuple(replace(it, infra=it.infra or was.infra, links=was.links) for it, was in pairs)
    return replace(job, stages=stages, owner=earlier.owner, user_name=earlier.user_name or job.user_name)


def ended_unseen(job: JobState) -> JobState:
    """Return what is known of a job whose table has gone: it has ended, in the way that was seen or in some other."""
    if job.ended:
        return job
    return replace(job, stages=tuple(replace(it, status=ENDED, ended=True, links=()) for it in job.stages))


def of_a_skylet(job: JobState) -> JobState:
    """Return a skylet's job without its user's id. Ours are filed under whoever ran the cluster's first job."""
    name = _NAMES.get(job.user)
    return replace(job, user=job.user if name else None, user_name=name) if job.owner else job


def key_of(job: JobState, owner: Owner) -> Key:
    """Return what tells a job from all others."""
    return job.name, owner.send_id, job.job_id


def job_query(job: JobState) -> str:
    """Return the value of ``job`` in a tab's URL. Each of a task's own clusters has a job 1, so it names the try."""
    return f"{job.job_id}.{job.owner.try_number}" if job.owner else str(job.job_id)


def recorded_lines(
    task: TaskKey, record: TaskRecord, seen: Iterable[JobSnapshot], deployment: str, task_state: str | None = None
) -> list[Line]:
    """List the jobs in a task's record and in its other snapshots, oldest first."""
    if record.kind not in (None, JOB):
        return []
    stand_ins = _stand_ins(record, record.handle) if record.handle else []
    lines = []
    for it in latest([*stand_ins, *record.jobs, *seen]):
        owner = Owner(deployment, *task, 0.0, 0, it.try_number, send_id=it.send_id, sent_at=it.sent_at)
        job = replace(it.job, owner=owner, user_name=it.job.user_name or _NAMES.get(it.job.user) or record.user_name)
        job = of_a_skylet(job) if record.backend and record.backend.conn_type == "skylet" else job
        known = it.seen_at, it, record.backend
        lines.append(Line(key_of(job, owner), job, owner, *known, task_state=task_state, cost=it.cost))
    return lines


def _stand_ins(record: TaskRecord, handle: JobHandle) -> Sequence[JobSnapshot]:
    """Make snapshots of a launch's jobs from what every record has. Release 0.1.0 kept only the deciding job's end."""
    if any(it.send_id == handle.send_id for it in record.jobs):
        return []
    ended = record.ending.job if record.ending else None
    stage = Stage(0, handle.name, LAUNCHED, ended=False, resources=record.hardware)
    try_number = handle.try_number or (record.owner.try_number if record.owner else 1)
    snapshots = []
    for job_id in handle.job_ids:
        job, seen_at = JobState(job_id, handle.name, (stage,), None, None, handle.workspace, record.pool), 0.0
        if ended and (ended.job_id == job_id or ended.status == SUCCEEDED):
            job, seen_at = replace(JobSnapshot.of(ended, handle).job, job_id=job_id), ended.deciding.ended_at or 0.0
        snapshots.append(
            JobSnapshot(job, try_number, handle.send_id, handle.waited_since, seen_at or handle.launched_at)
        )
    return snapshots


def decoded_lines(task: TaskKey, values: dict[str, Any], deployment: str, state: str | None) -> list[Line]:
    """Return the jobs in a task's XComs, which are given by key. A record that is damaged has none."""
    with contextlib.suppress(UnreadableValue, IndexError, TypeError, ValueError):
        seen = values.get(SEEN_KEY) or []
        snapshots = [JobSnapshot.decode(it) for it in (json.loads(seen) if isinstance(seen, str) else seen)]
        stored = {key: it for key, it in as_dict(values.get(RECORD_KEY)).items() if key not in _NOT_LISTED}
        lines = recorded_lines(task, TaskRecord.decode(stored), snapshots, deployment, state)
        return [line for line in lines if _is_plausible(line)]
    return []


def _is_plausible(line: Line) -> bool:
    """Return whether a job's times and amounts can be drawn and added up. Users can write any number in an XCom."""
    cost, stages = line.cost or Cost(), line.job.stages
    times: list[float | None] = [line.owner.sent_at, line.as_of]
    times += [at for it in stages for at in (it.submitted_at, it.started_at, it.recovered_at, it.ended_at, it.ran)]
    amounts = [cost.dollars, cost.accelerator_seconds]
    bounds = (times, time.time() + _CLOCK_SKEW), (amounts, _MOST_AMOUNT), ([cost.recovery_share], 1)
    return bool(stages) and all(0 <= (it or 0) <= most for numbers, most in bounds for it in numbers)
