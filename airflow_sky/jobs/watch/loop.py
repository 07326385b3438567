"""The one watch loop. Blocking tasks, triggers and sensors all run this."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

import anyio

from airflow_sky.client.patience import answer_within
from airflow_sky.client.retry import DEFAULT_RETRY_TIMEOUT, Log, describe_error
from airflow_sky.errors import (
    SkyError,
    SkyNotFoundError,
    SkyProtocolError,
    SkyRequestError,
    SkyTimeoutError,
    SkyUnavailableError,
)
from airflow_sky.jobs.backends.base import JobBackend, LostNode
from airflow_sky.jobs.cancel import cancel_handle
from airflow_sky.jobs.cost.meter import Meter
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.limits import LimitReached, Limits, Stopped
from airflow_sky.jobs.logs.budget import LogLimits
from airflow_sky.jobs.logs.cursor import LogCursor
from airflow_sky.jobs.logs.metrics import OnMetrics
from airflow_sky.jobs.logs.printer import DEFAULT_LIMIT
from airflow_sky.jobs.logs.reader import LogReader, ReadStates
from airflow_sky.jobs.model import CLEAN_UP_WAIT, FAILED, SUCCEEDED, JobState, following_on, waiting_stages
from airflow_sky.jobs.polling.schedule import Expected, LogEndSchedule, PollSchedule
from airflow_sky.jobs.stored import Stored
from airflow_sky.jobs.watch.anomalies import AnomalyCheck
from airflow_sky.jobs.watch.beside import Beside
from airflow_sky.jobs.watch.limit_check import LimitCheck
from airflow_sky.jobs.watch.outcome import Outcome, judge
from airflow_sky.jobs.watch.shared_limit import SharedLimit
from airflow_sky.jobs.watch.silence import LogMarks
from airflow_sky.jobs.watch.waiting import WaitCheck
from airflow_sky.remote.values import FILE_CODES

T = TypeVar("T")
OnRun = Callable[[list[JobState]], Awaitable[None]]

_CANCEL_WAIT = 120.0
_LOG_WAIT, _NOTE_WAIT = 60.0, 10.0
_TRANSIENT_ERRORS = (SkyUnavailableError, SkyRequestError, SkyProtocolError)


@dataclass(frozen=True)
class WatchOptions(Stored):
    """How to wait for a job, and the limits on that wait. Points in time are seconds since the epoch."""

    stored_names: ClassVar[Mapping[str, str]] = {"waits_for_log_slot": "rationed"}

    poll_interval: float
    outage_timeout: float
    logs: str = "off"  # or "live" or "final"
    start_timeout: float | None = None
    execution_timeout: float | None = None
    deadline: float | None = None  # when the execution timeout runs out
    waits_for_log_slot: bool = False  # whether a live log counts against [skypilot] live_logs
    retry_timeout: float = DEFAULT_RETRY_TIMEOUT  # for which an ended job's log is read again
    log_limit: int = DEFAULT_LIMIT
    owns_the_job: bool = True  # then to give up may cost the job, so every failure to see it is an outage
    limits: Limits | None = None
    waits_for_cleanup: bool = True

    @property
    def slow_start_at(self) -> float:
        """When a launch that is still under way counts as a slow start."""
        return (self.limits or Limits()).slow_start_at()


async def watch(
    read_states: ReadStates,
    until: Callable[[list[JobState]], bool],
    options: WatchOptions,
    log: Log,
    schedule: PollSchedule,
    known: Sequence[JobState] = (),
) -> list[JobState]:
    """Poll jobs until they meet a condition, and log their progress from their ``known`` states on."""
    seen = {job.job_id: job for job in known}
    while True:
        await schedule(Expected.CLEAN_UP if seen and all(job.ended for job in seen.values()) else Expected.NOTHING)
        jobs = await retry_through_outage(read_states, options, log, schedule)
        for job in jobs:
            _report(seen.get(job.job_id), job, log, options.logs != "off")
            seen[job.job_id] = job
        if until(jobs):
            return jobs


async def retry_through_outage(
    read_states: Callable[[], Awaitable[T]],
    options: WatchOptions,
    log: Log,
    schedule: PollSchedule,
    may_be_slow: bool = False,
    of: str = "job",
) -> T:
    """Make one status check, repeated through an outage. The job goes on whether we can see it or not.

    If the check ``may_be_slow``, only failures that follow each other closely count as an outage.
    """
    problem, give_up_at = "the server did not answer", anyio.current_time() + options.outage_timeout
    with anyio.move_on_after(None if may_be_slow else options.outage_timeout):
        while anyio.current_time() < give_up_at:
            began = anyio.current_time()
            try:
                return await read_states()
            except (LostNode, SkyNotFoundError, SkyTimeoutError):
                raise
            except Exception as error:
                if not (options.owns_the_job or isinstance(error, _TRANSIENT_ERRORS)):
                    raise
                problem = describe_error(error)
                log.warning("The %s's status is not available, and the %s is left as it is. %s", of, of, problem)
            give_up_at += max(0.0, anyio.current_time() - began - 2 * options.retry_timeout)
            await schedule()
    raise SkyUnavailableError(
        f"The {of}'s status has been unavailable for {options.outage_timeout:g} s ([skypilot] outage_timeout): "
        f"{problem}"
    )


async def watch_to_completion(
    backend: JobBackend,
    handle: JobHandle,
    options: WatchOptions,
    cursor: LogCursor,
    log_limits: LogLimits | None = None,
    marks: LogMarks | None = None,
    on_run: OnRun | None = None,
    meter: Meter | None = None,
    on_metrics: OnMetrics | None = None,
    shared: Sequence[SharedLimit[Any]] = (),
) -> Outcome:
    """Watch a try's jobs to their end, with their output, and cancel them at a limit. It can raise `SlowStart`.

    ``on_run`` is given the jobs whenever they are seen to run a new stage or attempt. Its failure is ignored.
    So is that of ``on_metrics``, which is given those of a live log. ``max_cost`` needs a ``meter``.
    """
    reader = LogReader(backend, None if options.logs == "off" else cursor, log_limits, options.log_limit)
    limits = LimitCheck(
        backend, meter, handle, options.limits or Limits(), {} if marks is None else marks, log_limits, shared
    )
    late = limit = stop = None
    try:
        with limits:
            jobs = await _wait_for_end(backend, handle, options, reader, limits, on_run, on_metrics)
        if any(job.cleaning_up for job in jobs):
            jobs = await _wait_for_clean_up(backend, handle, options, reader, jobs)
    except SkyTimeoutError as error:
        jobs, late = await _stop(backend, handle, error)
        limit = error.name if late and isinstance(error, LimitReached) else None
        stop = error.stop if late and isinstance(error, Stopped) else None
    for job in _with_logs_to_read(jobs, options):
        await reader.finish(job, _LOG_WAIT if late else options.retry_timeout)
    explanation = [] if options.logs == "off" else await _explanation(backend, jobs)
    return replace(judge(jobs, reader, explanation, late), limit=limit, stop=stop)


async def _wait_for_end(
    backend: JobBackend,
    handle: JobHandle,
    options: WatchOptions,
    reader: LogReader,
    limits: LimitCheck,
    on_run: OnRun | None,
    on_metrics: OnMetrics | None,
) -> list[JobState]:
    told: object = None
    anomalies, waits, seen = AnomalyCheck(backend, handle), WaitCheck(backend), list[JobState]()
    max_recoveries, explained = (options.limits or Limits()).max_recoveries, list[JobState]()

    async def read_states() -> list[JobState]:
        jobs = seen[:] = following_on(seen, await handle.states(backend))
        reader.update(jobs[0])
        return jobs

    async def read_and_check() -> list[JobState]:
        nonlocal told
        jobs = await read_states()
        attempt = jobs[0].deciding.index, jobs[0].recoveries
        if on_run and attempt != told and any(job.is_running for job in jobs):
            told = attempt
            with anyio.move_on_after(_NOTE_WAIT), contextlib.suppress(Exception):
                await on_run(jobs)
        await anomalies.check(jobs)
        await limits.update(jobs)
        is_last_look = any(map(is_late, jobs)) or any(map(limits.has_too_many_recoveries, jobs))
        explained[:] = await waits.explained(jobs, afresh=is_last_look)
        return list(explained)

    def is_late(job: JobState) -> bool:
        limit = options.start_timeout
        return limit is not None and not (job.started or job.ended) and time.time() - handle.launched_at > limit

    def over(jobs: list[JobState]) -> bool:
        if all(job.ended for job in jobs):
            return True
        for job in jobs:
            waits.check(job, max_recoveries)
            if is_late(job):
                limit = options.start_timeout
                raise SkyTimeoutError(f"Job {job} did not start within start_timeout ({limit:g} s). {_it_was(job)}")
        limits.check(jobs)
        return False

    schedule, following = backend.poll_schedule(handle.job_ids, options.poll_interval), None
    if options.logs == "live":
        schedule = LogEndSchedule(schedule, reader.log_ended_at)
        following = reader.follow(read_states, schedule.cut_short, options.waits_for_log_slot)
    listening = limits.silence.follow() if limits.silence else None
    telling = reader.metrics(handle.job_ids[0]).keep_telling(on_metrics) if following and on_metrics else None
    async with Beside(backend.log, following, listening, telling):
        left = None if options.deadline is None else options.deadline - time.time()
        with contextlib.closing(waits), anyio.move_on_after(left):
            return await watch(read_and_check, over, options, backend.log, limits.hurrying(schedule))
    waiting = [_it_was(job) for job in explained if waiting_stages(job)]
    raise SkyTimeoutError(" ".join([str(execution_timeout(handle, options.execution_timeout)), *waiting[:1]]))


def _it_was(job: JobState) -> str:
    stage = job.deciding
    return f"It was {stage.status} ({stage.reason.rstrip('.')})." if stage.reason else f"It was {stage.status}."


async def _wait_for_clean_up(
    backend: JobBackend, handle: JobHandle, options: WatchOptions, reader: LogReader, jobs: list[JobState]
) -> list[JobState]:
    """Wait while SkyPilot saves the logs of ended jobs and takes their clusters down, and read the logs meanwhile.

    A failed clean-up changes a job's status. A pool's job has no cluster, so only its log is waited for.
    """
    give_up_at, seen = anyio.current_time() + CLEAN_UP_WAIT, list(jobs)

    async def read_states() -> list[JobState]:
        seen[:] = following_on(seen, await handle.states(backend))
        return list(seen)

    async def has_logs() -> bool:
        for job in _with_logs_to_read(seen, options):  # in order of rank
            if not await reader.finish_early(job):
                return False
        return True

    schedule = backend.poll_schedule(handle.job_ids, options.poll_interval)
    while any(job.cleaning_up for job in seen) and anyio.current_time() < give_up_at:
        reading = asyncio.create_task(has_logs())
        try:
            if not (options.waits_for_cleanup and any(not job.pool for job in seen)) and await reading:
                break
            await watch(read_states, lambda jobs: True, options, backend.log, schedule, known=seen)
            await reading
        finally:
            reading.cancel()
    return seen


def execution_timeout(handle: JobHandle, seconds: float | None) -> SkyTimeoutError:
    """Return the error for a job that has not ended within the task's ``execution_timeout``."""
    return SkyTimeoutError(
        f"Job {handle.job_ids[0]} ({handle.name}) did not end within the task's execution_timeout ({seconds:g} s)."
    )


async def _stop(backend: JobBackend, handle: JobHandle, timeout: SkyTimeoutError) -> tuple[list[JobState], str | None]:
    """Cancel jobs that have reached a limit. Ones that turn out to have ended first keep their own result."""
    try:
        with answer_within(2 * _CANCEL_WAIT, "the server did not answer"):
            jobs = await handle.states(backend)
            if all(job.ended for job in jobs):
                return jobs, None
            await cancel_handle(backend, handle, "the task has given up on it", _CANCEL_WAIT, checked=False)
            jobs = following_on(jobs, await handle.states(backend))
            return jobs, None if all(job.status == SUCCEEDED for job in jobs) else f"{timeout} It has been cancelled."
    except SkyError as error:
        raise SkyTimeoutError(f"{timeout} Its cancel could not be confirmed: {error}") from None


def _with_logs_to_read(jobs: list[JobState], options: WatchOptions) -> list[JobState]:
    """List the jobs whose log is read at their end.

    With logs off, those are the failed ones of which only the log can say if they ask for a skip, or which file is at
    fault.
    """
    if options.logs != "off":
        return [job for job in jobs if job.ended]
    return [
        job for job in jobs if job.status == FAILED and not (job.exit_codes and FILE_CODES.isdisjoint(job.exit_codes))
    ]


async def _explanation(backend: JobBackend, jobs: list[JobState]) -> list[str]:
    """Read the controller's log of the first job that failed outside its own code. Its output cannot say why."""
    for job in jobs:
        if job.status.startswith("FAILED_") and job.status != "FAILED_SETUP":
            with anyio.move_on_after(_LOG_WAIT):
                try:
                    return list(map(backend.mask, await backend.diagnosis.controller_log(job)))
                except SkyError as error:
                    backend.log.warning("The controller's log of job %s could not be read: %s", job, error)
    return []


def _report(before: JobState | None, job: JobState, log: Log, shows_output: bool) -> None:
    stage = job.deciding
    if before is None and (job.user_name or job.workspace or job.pool):
        places = {"user": job.user_name, "workspace": job.workspace, "pool": job.pool}
        log.info("Job %s has %s.", job, ", ".join(f"{key} {value}" for key, value in places.items() if value))
    if job.recoveries > (before.recoveries if before else 0):
        lost = " SkyPilot keeps only its latest run's log, so earlier lines that are not above are lost." * shows_output
        log.info("Job %s has recovered (recovery %d).%s", job, job.recoveries, lost)
    was = before.deciding if before else None
    if was is None or (was.index, was.status, was.reason) != (stage.index, stage.status, stage.reason):
        where = f" in stage {stage.name}" if len(job.stages) > 1 and stage.status != "SUCCEEDED" else ""
        log.info("Job %s is %s%s%s", job, stage.status, where, f": {stage.reason}" if stage.reason else ".")
