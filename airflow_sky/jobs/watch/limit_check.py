"""Compares a try's jobs with their limits after each status check, and brings that check forward when one is due."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import Any

import anyio

from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.cost.meter import Meter
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.limits import MAX_RECOVERIES, LimitReached, Limits
from airflow_sky.jobs.logs.budget import LogLimits
from airflow_sky.jobs.model import JobState
from airflow_sky.jobs.polling.schedule import Expected, Pause, PollSchedule
from airflow_sky.jobs.watch.shared_limit import SharedLimit
from airflow_sky.jobs.watch.silence import LogMarks, SilenceCheck
from airflow_sky.jobs.watch.spending import SpendingCheck

_SOONEST = 1.0


class SlowStart(Exception):
    """Ends a watch, so that the task can call its ``on_slow_start_callback``. It then watches again."""


class LimitCheck:
    """Checks one try's jobs. The ``shared`` limits are measured during a ``with`` block.

    :param slots: Limits how many tasks of a process ask for a log or a price at once.
    """

    def __init__(
        self,
        backend: JobBackend,
        meter: Meter | None,
        handle: JobHandle,
        limits: Limits,
        marks: LogMarks,
        slots: LogLimits | None,
        shared: Sequence[SharedLimit[Any]] = (),
    ) -> None:
        self._shared = shared
        self._reached: LimitReached | None = None  # of those
        self._limits, self._slow_at = limits, limits.slow_start_at(handle.launched_at)
        self._due, self._pause = math.inf, Pause()
        self._spending = self.silence = None
        if limits.max_cost is not None:
            assert meter is not None, "max_cost is refused where there are no prices"
            self._spending = SpendingCheck(meter, handle, limits.max_cost, limits.spent, slots.cost if slots else None)
        if limits.no_output_timeout is not None:
            turn = slots.silence if slots else None
            self.silence = SilenceCheck(backend, limits.no_output_timeout, marks, turn, self._pause.cut_short)

    def __enter__(self) -> None:
        for limit in self._shared:
            limit.join(self._pause.cut_short)

    def __exit__(self, *error: object) -> None:
        for limit in self._shared:
            limit.leave()

    async def update(self, jobs: Sequence[JobState]) -> None:
        """Read whatever `check` needs besides the jobs' states."""
        if self.silence:
            self.silence.update(jobs)
        if self._spending:
            await self._spending.update(jobs)
        for limit in self._shared:
            self._reached = self._reached or await limit.update(jobs)

    def check(self, jobs: Sequence[JobState]) -> None:
        """Raise `LimitReached` or `SlowStart`, or else note when one of them can next be due."""
        if self._reached:
            raise self._reached
        live = [job for job in jobs if not job.ended]
        left = [self._run_time_left(job) for job in live]
        for job in live:
            self._check_recoveries(job)
            if self.silence:
                self.silence.check(job)
        if self._spending:
            left.append(self._spending.time_left(jobs))
        if not all(job.started for job in live):
            if time.time() >= self._slow_at:
                raise SlowStart
            left.append(self._slow_at - time.time())
        self._due = anyio.current_time() + max(_SOONEST, min(left))

    def has_too_many_recoveries(self, job: JobState) -> bool:
        """Return whether a job has been interrupted more often than ``max_recoveries`` allows."""
        return self._limits.max_recoveries is not None and job.interruptions > self._limits.max_recoveries

    def hurrying(self, schedule: PollSchedule) -> PollSchedule:
        """Return a schedule that waits no longer than until a limit is due."""

        async def pause(expected: Expected = Expected.NOTHING) -> None:
            due, self._due = self._due, math.inf
            await self._pause.take(schedule, expected, due)

        return schedule if self._limits == Limits() else pause

    def _run_time_left(self, job: JobState) -> float:
        limit = self._limits.run_timeout
        if limit is None or not job.is_running:
            return math.inf
        if job.run_time >= limit:
            raise LimitReached(
                "run_timeout", f"Job {job} has run for {job.run_time:.0f} s, which is over run_timeout ({limit:g} s)."
            )
        return limit - job.run_time

    def _check_recoveries(self, job: JobState) -> None:
        if self.has_too_many_recoveries(job):
            times = "once" if job.interruptions == 1 else f"{job.interruptions} times"
            limit = self._limits.max_recoveries
            raise LimitReached(
                MAX_RECOVERIES, f"Job {job} was preempted or restarted {times}, and max_recoveries is {limit}."
            )
