"""A job as a task has seen it, for Airflow to keep. It holds none of the job's own text, and so no secret."""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

from airflow_sky.jobs.cost.charges import Cost
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.model import JobState
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.stored import Stored


@dataclass(frozen=True)
class JobSnapshot(Stored):
    """Enough to draw a job's row and its tab without SkyPilot. Points in time are seconds since the epoch."""

    job: JobState
    try_number: int  # of the try that launched it
    send_id: str
    sent_at: float
    seen_at: float
    cost: Cost | None = None
    cancelled_by: str | None = None  # if that was the task
    events: tuple[tuple[int | None, str, str], ...] = ()  # if it has recovered: each one's stage, status and time

    @classmethod
    def of(cls, job: JobState, launch: JobHandle | Owner, cost: Cost | None = None) -> JobSnapshot:
        """Note a job as it is now."""
        bare = replace(job, owner=None, stages=tuple(replace(it, reason=None, links=()) for it in job.stages))
        sent_at = launch.waited_since if isinstance(launch, JobHandle) else launch.sent_at
        return cls(bare, launch.try_number, launch.send_id, sent_at, round(time.time(), 3), cost, job.cancelled_by)

    def by(self, user_name: str | None) -> JobSnapshot:
        """Return the snapshot with its user's name, which a task's status calls do not ask for."""
        return replace(self, job=replace(self.job, user_name=self.job.user_name or user_name))

    @property
    def key(self) -> tuple[str, int]:
        """What tells it from the task's other jobs. Each of a task's own clusters numbers its jobs from 1."""
        return self.send_id, self.job.job_id


def latest(snapshots: Iterable[JobSnapshot]) -> list[JobSnapshot]:
    """Return the furthest snapshot of each job, oldest job first. Of its end, the first with a cost knows most."""
    found: dict[tuple[str, int], JobSnapshot] = {}
    for it in sorted(snapshots, key=lambda it: (it.job.progress, it.seen_at)):
        was = found.get(it.key)
        if not (was and was.job.ended and was.cost and was.job.status == it.job.status):
            found[it.key] = it
    return sorted(found.values(), key=lambda it: (it.sent_at, it.job.job_id))
