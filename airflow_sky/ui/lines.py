"""A job as the pages list it: what Airflow has recorded of it, with SkyPilot's own word laid over that."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from airflow_sky.compat import TaskKey
from airflow_sky.jobs.backends.base import BackendRef
from airflow_sky.jobs.cost.charges import Cost
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.model import SUCCEEDED, JobState, Stage
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.sighting import Sighting, latest
from airflow_sky.runtime.record import JOB, TaskRecord

LAUNCHED = "LAUNCHED"  # not SkyPilot's: all that Airflow knows of a job that no task has seen run
Key = tuple[str, str, int]  # the same for a job whichever connection it is read through


@dataclass(frozen=True)
class Line:
    """One job, and what a page knows of it."""

    key: Key
    job: JobState
    owner: Owner
    as_of: float
    seen: Sighting | None = None  # Airflow's record of it
    recorded_at: BackendRef | None = None  # where that says it is. Users can write XComs, so nothing is sent there.
    ref: BackendRef | None = None  # where SkyPilot has shown it, if `job` is SkyPilot's word
    url: str | None = None
    task_state: str | None = None
    is_orphan: bool = False  # the reaper would cancel it
    cost: Cost | None = None

    @classmethod
    def of_live(cls, job: JobState, owner: Owner, as_of: float, ref: BackendRef, url: str | None) -> Line:
        """Make the line of a job that SkyPilot has shown."""
        return cls(key_of(job, owner), job, owner, as_of, ref=ref, url=url)

    @property
    def resources(self) -> str | None:
        """The machines as they were launched, or else as they were asked for."""
        return (self.cost and self.cost.resources) or self.job.deciding.resources

    @property
    def infra(self) -> str | None:
        return self.job.deciding.infra or (self.cost.infra if self.cost else None)

    @property
    def cluster(self) -> str | None:
        known = (self.cost and self.cost.cluster) or self.job.deciding.worker
        return known or (self.recorded_at.cluster if self.recorded_at else None)

    def over(self, recorded: Line) -> Line:
        """Lay SkyPilot's word over Airflow's record of the same job, unless the record is newer."""
        if recorded.as_of > self.as_of and recorded.job.status != LAUNCHED and not self.job.ended:
            return replace(recorded, url=self.url, ref=self.ref)
        kept = recorded.seen, recorded.recorded_at, self.ref, self.url, recorded.task_state
        return Line(self.key, self.job, self.owner, self.as_of, *kept, cost=recorded.cost if self.job.ended else None)


def key_of(job: JobState, owner: Owner) -> Key:
    """Return what tells a job from all others."""
    return job.name, owner.send_id, job.job_id


def job_query(job: JobState) -> str:
    """Return the value of ``job`` in a tab's URL. Each of a task's own clusters has a job 1, so it names the try."""
    return f"{job.job_id}.{job.owner.try_number}" if job.owner else str(job.job_id)


def recorded_lines(
    task: TaskKey, record: TaskRecord, seen: Iterable[Sighting], deployment: str, task_state: str | None = None
) -> list[Line]:
    """List the jobs in a task's record and in its other sightings, oldest first."""
    if record.kind not in (None, JOB):
        return []
    stand_ins = _stand_ins(record, record.handle) if record.handle else []
    lines = []
    for it in latest([*stand_ins, *record.jobs, *seen]):
        owner = Owner(deployment, *task, 0.0, 0, it.try_number, send_id=it.send_id, sent_at=it.sent_at)
        job = replace(it.job, owner=owner, user_name=it.job.user_name or record.user_name)
        known = it.seen_at, it, record.backend
        lines.append(Line(key_of(job, owner), job, owner, *known, task_state=task_state, cost=it.cost))
    return lines


def _stand_ins(record: TaskRecord, handle: JobHandle) -> Sequence[Sighting]:
    """Make sightings of a launch's jobs from what every record has. Release 0.1.0 kept only the deciding job's end."""
    if any(it.send_id == handle.send_id for it in record.jobs):
        return []
    ended = record.ending.job if record.ending else None
    stage = Stage(0, handle.name, LAUNCHED, ended=False, resources=record.hardware)
    try_number = handle.try_number or (record.owner.try_number if record.owner else 1)
    sightings = []
    for job_id in handle.job_ids:
        job, seen_at = JobState(job_id, handle.name, (stage,), None, None, handle.workspace, record.pool), 0.0
        if ended and (ended.job_id == job_id or ended.status == SUCCEEDED):
            job, seen_at = replace(Sighting.of(ended, handle).job, job_id=job_id), ended.deciding.ended_at or 0.0
        sightings.append(Sighting(job, try_number, handle.send_id, handle.waited_since, seen_at or handle.launched_at))
    return sightings
