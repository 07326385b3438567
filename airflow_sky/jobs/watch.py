"""The one watch loop. Blocking tasks, triggers and sensors all run this."""

from __future__ import annotations

import asyncio
import contextlib
import time
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

import anyio

from airflow_sky.client.retry import DEFAULT_RETRY_TIMEOUT, Log
from airflow_sky.errors import (
    SkyError,
    SkyNotFoundError,
    SkyProtocolError,
    SkyRequestError,
    SkyTimeoutError,
    SkyUnavailableError,
)
from airflow_sky.jobs.attempts import Cursor
from airflow_sky.jobs.cancel import cancel_ticket
from airflow_sky.jobs.cluster import LostNode
from airflow_sky.jobs.model import CLEAN_UP_WAIT, FAILED, JobState
from airflow_sky.jobs.oddities import Oddities
from airflow_sky.jobs.outcome import Outcome, judge
from airflow_sky.jobs.output import Look, OutputReader, Ration
from airflow_sky.jobs.pace import Pace, pace_of
from airflow_sky.jobs.printer import DEFAULT_LIMIT
from airflow_sky.jobs.site import Site, Ticket

T = TypeVar("T")

_CANCEL_WAIT = 120.0
_LOG_WAIT = 60.0
_PASSING = (SkyUnavailableError, SkyRequestError, SkyProtocolError)


@dataclass(frozen=True)
class Waiting:
    """How to wait. It is stored in triggers, so fields are only ever added. Times are seconds since the epoch."""

    poll_interval: float
    outage_timeout: float
    logs: str = "off"  # or "live" or "final"
    start_timeout: float | None = None
    execution_timeout: float | None = None
    deadline: float | None = None  # when the execution timeout runs out
    rationed: bool = False  # whether a live log waits its turn in a triggerer
    retry_timeout: float = DEFAULT_RETRY_TIMEOUT  # for which an ended job's log is read again
    log_limit: int = DEFAULT_LIMIT
    owns_the_job: bool = True  # then to give up may cost the job, so every failure to see it is an outage


async def watch(
    look: Look, until: Callable[[list[JobState]], bool], waiting: Waiting, log: Log, pace: Pace
) -> list[JobState]:
    """Look at jobs until they meet a condition, and tell the log how they get on."""
    seen: dict[int, JobState] = {}
    while True:
        await pace(bool(seen) and all(job.ended for job in seen.values()))
        jobs = await patiently(look, waiting, log, pace)
        for job in jobs:
            _report(seen.get(job.job_id), job, log)
            seen[job.job_id] = job
        if until(jobs):
            return jobs


async def patiently(
    look: Callable[[], Awaitable[T]], waiting: Waiting, log: Log, pace: Pace, may_be_slow: bool = False
) -> T:
    """Make one look, repeated through an outage. The job goes on whether we can see it or not.

    If the look ``may_be_slow``, only failures that follow each other closely count as an outage.
    """
    problem, give_up_at = "the server did not answer", anyio.current_time() + waiting.outage_timeout
    with anyio.move_on_after(None if may_be_slow else waiting.outage_timeout):
        while anyio.current_time() < give_up_at:
            began = anyio.current_time()
            try:
                return await look()
            except (LostNode, SkyNotFoundError, SkyTimeoutError):
                raise
            except Exception as error:
                if not (waiting.owns_the_job or isinstance(error, _PASSING)):
                    raise
                problem = describe_error(error)
                log.warning("The job's status is not available, and the job is left as it is. %s", problem)
            give_up_at += max(0.0, anyio.current_time() - began - 2 * waiting.retry_timeout)
            await pace(False)
    raise SkyUnavailableError(
        f"The job's status has been unavailable for {waiting.outage_timeout:g} s ([skypilot] outage_timeout): {problem}"
    )


def describe_error(error: BaseException) -> str:
    """Say what went wrong. Only our own errors are known to quote no secret, so any other gives its kind and place."""
    if isinstance(error, SkyError):
        return str(error)
    cause = error.__cause__ or error
    places = [
        f" in {frame.name} ({frame.filename}:{frame.lineno})" for frame in traceback.extract_tb(cause.__traceback__)
    ]
    return f"{type(cause).__name__}{''.join(places[-1:])}."


async def see_through(
    site: Site, ticket: Ticket, waiting: Waiting, cursor: Cursor, ration: Ration | None = None
) -> Outcome:
    """Watch a try's jobs to their end, with their output, and cancel them if they run out of time."""
    reader = OutputReader(site, None if waiting.logs == "off" else cursor, ration, waiting.log_limit)
    try:
        jobs, late = await _wait_for_end(site, ticket, waiting, reader), None
    except SkyTimeoutError as error:
        jobs, late = await _stop(site, ticket, error)
    explanation: list[str] = []
    patience = _LOG_WAIT if late else waiting.retry_timeout
    if waiting.logs != "off":
        for job in jobs:
            if job.ended:
                await reader.finish(job, patience)
        explanation = await _explanation(site, jobs)
    else:
        await _read_exit_codes(jobs, reader, patience)
    return judge(jobs, reader, explanation, late)


async def _wait_for_end(site: Site, ticket: Ticket, waiting: Waiting, reader: OutputReader) -> list[JobState]:
    ended_at: float | None = None
    oddities = Oddities(site, ticket)

    async def look() -> list[JobState]:
        jobs = await ticket.look(site)
        reader.update(jobs[0])
        return jobs

    async def look_closely() -> list[JobState]:
        jobs = await look()
        await oddities.check(jobs)
        return jobs

    def over(jobs: list[JobState]) -> bool:
        nonlocal ended_at
        if all(job.ended for job in jobs):
            limit.deadline = float("inf")
            ended_at = ended_at or anyio.current_time()
            return not any(job.cleaning_up for job in jobs) or anyio.current_time() - ended_at > CLEAN_UP_WAIT
        waited = time.time() - ticket.launched_at
        stuck = [job for job in jobs if not job.started and not job.ended]
        if stuck and waiting.start_timeout is not None and waited > waiting.start_timeout:
            stage = stuck[0].deciding
            raise SkyTimeoutError(
                f"Job {stuck[0]} did not start within start_timeout ({waiting.start_timeout:g} s). "
                f"It was {stage.status}{f' ({stage.reason})' if stage.reason else ''}."
            )
        return False

    async with beside(reader.follow(look, waiting.rationed) if waiting.logs == "live" else None, site.log):
        with anyio.move_on_after(None if waiting.deadline is None else waiting.deadline - time.time()) as limit:
            pace = pace_of(site, ticket.job_ids, waiting.poll_interval)
            return await watch(look_closely, over, waiting, site.log, pace)
    raise execution_timeout(ticket, waiting.execution_timeout)


def execution_timeout(ticket: Ticket, seconds: float | None) -> SkyTimeoutError:
    return SkyTimeoutError(
        f"Job {ticket.job_ids[0]} ({ticket.name}) did not end within the task's execution_timeout ({seconds:g} s)."
    )


async def _stop(site: Site, ticket: Ticket, timeout: SkyTimeoutError) -> tuple[list[JobState], str | None]:
    """Cancel jobs that ran out of time. Ones that turn out to have ended first keep their own result."""
    problem = "the server did not answer"
    with anyio.move_on_after(2 * _CANCEL_WAIT):
        try:
            jobs = await ticket.look(site)
            if all(job.ended for job in jobs):
                return jobs, None
            await cancel_ticket(site, ticket, "the task has given up on it", _CANCEL_WAIT, checked=False)
            return await ticket.look(site), f"{timeout} It has been cancelled."
        except SkyError as error:
            problem = str(error)
    raise SkyTimeoutError(f"{timeout} Its cancel could not be confirmed: {problem}")


async def _read_exit_codes(jobs: list[JobState], reader: OutputReader, patience: float) -> None:
    """Where the job table has no exit codes, only the log can tell a failure from a skip."""
    for job in jobs:
        if job.status == FAILED and not job.exit_codes:
            await reader.finish(job, patience)


async def _explanation(site: Site, jobs: list[JobState]) -> list[str]:
    """For a job that failed outside its own code, the controller's log has what its output cannot."""
    for job in jobs:
        if job.status.startswith("FAILED_") and job.status != "FAILED_SETUP":
            with anyio.move_on_after(_LOG_WAIT):
                try:
                    return await site.controller_log(job)
                except SkyError as error:
                    site.log.warning("The controller's log of job %s could not be read: %s", job, error)
    return []


def _report(before: JobState | None, job: JobState, log: Log) -> None:
    stage = job.deciding
    if before is None and (job.user or job.pool):
        places = {"user": job.user, "workspace": job.workspace, "pool": job.pool}
        log.info("Job %s has %s.", job, ", ".join(f"{key} {value}" for key, value in places.items() if value))
    if job.recoveries > (before.recoveries if before else 0):
        log.info("Job %s has recovered from a preemption or a restart (recovery %d).", job, job.recoveries)
    was = before.deciding if before else None
    if was is None or (was.index, was.status, was.reason) != (stage.index, stage.status, stage.reason):
        where = f" in stage {stage.name}" if len(job.stages) > 1 and stage.status != "SUCCEEDED" else ""
        log.info("Job %s is %s%s%s", job, stage.status, where, f": {stage.reason}" if stage.reason else ".")


@contextlib.asynccontextmanager
async def beside(work: Coroutine[Any, Any, None] | None, log: Log) -> AsyncIterator[None]:
    """Run ``work`` for as long as the block does. Its failure is logged, and is not the block's."""
    if work is None:
        yield
        return
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task], timeout=5)
        if task.done() and not task.cancelled() and task.exception():
            log.warning("Work beside the watch stopped early: %r", task.exception())
