"""Reads what a try's jobs have used, once they have ended. A failure here never decides a task."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import anyio

from airflow_sky.client.retry import describe_error
from airflow_sky.compat import TaskKey
from airflow_sky.errors import SkyError, SkyNotFoundError
from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.cost.charges import Cost
from airflow_sky.jobs.cost.lookup import read_cost
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.model import CANCELLED, CANCELLING, SUCCEEDED, JobState, Stage, following_on
from airflow_sky.runtime import metrics

_PATIENCE, _QUICK_LOOK = 60.0, 20.0


@dataclass(frozen=True)
class Account:
    """A try's jobs as they ended, and their cost."""

    jobs: Sequence[JobState] = ()
    sent_at: float = 0.0
    cost: Cost = field(default_factory=Cost)

    @property
    def queue_time(self) -> float | None:
        """The longest that one of the jobs waited."""
        return max((it for job in self.jobs if (it := job.queue_time(self.sent_at)) is not None), default=None)

    def count(self, task: TaskKey | None) -> None:
        """Send it as metrics."""
        metrics.count_endings(self.jobs, self.sent_at, self.cost, task)


async def read_account(backend: JobBackend, handle: JobHandle, deciding: JobState) -> Account:
    """Read the account of the jobs of which ``deciding`` has decided the outcome."""
    jobs, problem = [deciding], "The server did not answer."
    with anyio.move_on_after(_PATIENCE):
        try:
            jobs = following_on(jobs, await handle.states(backend)) if len(handle.job_ids) > 1 else jobs
            return Account(jobs, handle.waited_since, await read_cost(backend, jobs, deciding, handle.waited_since))
        except Exception as error:
            problem = describe_error(error)
    backend.log.warning("The cost of job %s is unknown. %s", deciding, problem)
    return Account(jobs, handle.waited_since, Cost(cluster=backend.cluster or deciding.deciding.worker))


async def count_stopped(backend: JobBackend, handle: JobHandle, task: TaskKey | None) -> None:
    """Send the metrics of jobs that were stopped with their task. A success is left to the try that attaches to it."""
    with anyio.move_on_after(_PATIENCE):
        try:
            jobs = await handle.states(backend)
        except SkyNotFoundError:  # with the task's own cluster
            jobs = [JobState(handle.job_ids[0], handle.name, (Stage(0, handle.name, CANCELLED, ended=True),))]
        except SkyError:
            return
        if all(job.ended for job in jobs) and any(job.status != SUCCEEDED for job in jobs):
            (await read_account(backend, handle, jobs[0])).count(task)


async def count_uncancelled(backend: JobBackend, handle: JobHandle | None) -> int:
    """Return how many of a try's jobs are known to be live, with no cancel on its way."""
    with anyio.move_on_after(_QUICK_LOOK), contextlib.suppress(SkyError):
        jobs = await handle.states(backend) if handle else []
        live = [job for job in jobs if not job.ended and job.status != CANCELLING]
        return 0 if not live or await backend.is_being_cancelled(live[0]) else len(live)
    return 0
