"""Reads what a try's jobs have used, once they have ended. A failure here never decides a task."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import anyio

from airflow_sky.client.patience import answer_within
from airflow_sky.client.retry import describe_error
from airflow_sky.errors import SkyError, SkyNotFoundError
from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.cost.charges import Cost
from airflow_sky.jobs.cost.lookup import read_costs
from airflow_sky.jobs.cost.meter import Meter
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.model import CANCELLED, SUCCEEDED, JobState, Stage
from airflow_sky.jobs.snapshot import JobSnapshot

_PATIENCE, _QUICK_LOOK = 60.0, 20.0
_MOST_EVENTS = 40


@dataclass(frozen=True)
class Account:
    """A try's jobs as they ended, and their cost."""

    jobs: Sequence[JobSnapshot] = ()
    cost: Cost = field(default_factory=Cost)

    @property
    def queue_time(self) -> float | None:
        """The longest that one of the jobs waited."""
        waits = (it.job.queue_time(it.sent_at) for it in self.jobs)
        return max((wait for wait in waits if wait is not None), default=None)

    def cancelled_by(self, who: str) -> Account:
        """Return the account with who has cancelled its jobs. SkyPilot knows only the connection's user."""
        return replace(
            self, jobs=[replace(it, cancelled_by=who) if it.job.status == CANCELLED else it for it in self.jobs]
        )


async def read_account(backend: JobBackend, meter: Meter | None, handle: JobHandle, deciding: JobState) -> Account:
    """Read the account of the jobs of which ``deciding`` has decided the outcome."""
    jobs = [deciding]
    try:
        with answer_within(_PATIENCE, "The server did not answer."):
            if len(handle.job_ids) > 1:
                jobs = [deciding if it.job_id == deciding.job_id else it for it in await handle.states(backend)]
            costs = await read_costs(meter, jobs, handle.waited_since)
    except Exception as error:
        backend.log.warning("The cost of job %s is unknown. %s", deciding, describe_error(error))
        costs = {job.job_id: Cost(cluster=backend.cluster or job.deciding.worker) for job in jobs}
    seen = {job.job_id: JobSnapshot.of(job, handle, costs[job.job_id]) for job in jobs}
    with anyio.move_on_after(_QUICK_LOOK), contextlib.suppress(SkyError):
        seen[deciding.job_id] = await _in_more_detail(backend, seen[deciding.job_id])
    return Account(list(seen.values()), costs[deciding.job_id].with_others(costs.values()))


async def read_stopped(backend: JobBackend, meter: Meter | None, handle: JobHandle) -> Account:
    """Read the account of jobs that were stopped with their task. A success is left to the try that attaches to it."""
    with anyio.move_on_after(_PATIENCE), contextlib.suppress(SkyError):
        try:
            jobs = await handle.states(backend)
        except SkyNotFoundError:  # with the task's own cluster
            jobs = [JobState(handle.job_ids[0], handle.name, (Stage(0, handle.name, CANCELLED, ended=True),))]
        if all(job.ended for job in jobs) and any(job.status != SUCCEEDED for job in jobs):
            return await read_account(backend, meter, handle, jobs[0])
    return Account()


async def _in_more_detail(backend: JobBackend, seen: JobSnapshot) -> JobSnapshot:
    """Add when a managed job has recovered."""
    job = seen.job
    events = await backend.diagnosis.events(job) if job.started and job.interruptions else []
    changes = [(it.get("task_id"), it["new_status"], str(it["timestamp"])) for it in reversed(events)]
    changes = [it for it in changes if it[1] in ("RUNNING", "RECOVERING")]
    firsts = (it for at, it in enumerate(changes) if not at or it[:2] != changes[at - 1][:2])
    return replace(seen, events=tuple(firsts)[:_MOST_EVENTS])
