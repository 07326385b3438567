"""Runs the watch loop until a sensor's condition is decided. Nothing here changes a job."""

from __future__ import annotations

import contextlib
import time
from dataclasses import replace
from datetime import datetime, timedelta, timezone

import anyio

from airflow_sky.errors import SkyNotFoundError, SkyVersionError
from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.logs.reader import LogReader
from airflow_sky.jobs.model import FAILED, SUCCEEDED, JobState
from airflow_sky.jobs.polling.schedule import FixedSchedule
from airflow_sky.jobs.sensing.condition import MISSED, JobCondition, SensorResult
from airflow_sky.jobs.sensing.selection import JobSelection
from airflow_sky.jobs.watch.explanation import Explanation
from airflow_sky.jobs.watch.loop import WatchOptions, watch
from airflow_sky.jobs.watch.waiting import WaitCheck


class JobCheck:
    """Waits until the selected jobs meet a sensor's condition, or can no longer meet it."""

    def __init__(self, backend: JobBackend, selection: JobSelection, condition: JobCondition) -> None:
        condition.check(backend)
        self._backend, self._selection, self._condition = backend, selection, condition
        self._matched: list[int] | None = None
        self._read: dict[int, tuple[int, ...] | None] = {}
        self._result: SensorResult | None = None

    async def wait(self, interval: float, timeout: float, *, once: bool = False) -> SensorResult | None:
        """Wait for the sensor result.

        Return None if there is none in ``timeout`` seconds, or with ``once`` after the first status check that
        succeeds.
        """
        options = WatchOptions(poll_interval=interval, outage_timeout=float("inf"), owns_the_job=False)
        schedule = FixedSchedule(interval) if once else self._selection.schedule(self._backend, interval)
        waits = WaitCheck(self._backend)

        async def check() -> list[JobState]:
            jobs = await self._check()
            if once or self._result:  # a poke would ask anew each time
                return [Explanation().applied_to(job, self._backend.mask) for job in jobs]
            return await waits.explained(jobs)

        with contextlib.closing(waits), anyio.move_on_after(timeout):
            try:
                await watch(check, lambda jobs: once or self._result is not None, options, self._backend.log, schedule)
            except SkyNotFoundError as error:
                return SensorResult(MISSED, str(error))
        return self._result

    async def _check(self) -> list[JobState]:
        jobs = await self._selection.current(self._backend)
        if self._selection.job_ids is None and self._matched != [job.job_id for job in jobs]:
            self._matched = [job.job_id for job in jobs]
            self._announce(jobs)
        settled = [await self._with_codes(job) for job in jobs if job.settled]
        if jobs and (decision := self._condition.decide(jobs, settled)):
            telling = min([*settled, *jobs], key=lambda job: job.status == SUCCEEDED)
            self._result = replace(decision, job=telling.for_record())
        return jobs

    def _announce(self, jobs: list[JobState]) -> None:
        if not jobs:
            selection = self._selection
            since = selection.submitted_after and datetime.fromtimestamp(selection.submitted_after, timezone.utc)
            recent = f" since {since:%Y-%m-%d %H:%M} UTC" if since else ""
            used = f" An earlier run has had job {selection.used[0]}." if selection.used else ""
            self._backend.log.info(
                "There is no job named %s on %s%s yet.%s", selection.name, self._backend, recent, used
            )
            return
        created = jobs[0].created_at
        age = f"submitted {timedelta(seconds=max(0, round(time.time() - created)))} ago" if created else "not yet dated"
        self._backend.log.info("The newest job of that name is %s, %s.", jobs[0], age)

    async def _with_codes(self, job: JobState) -> JobState:
        """Return the job with its exit codes. If the job table has none, SkyPilot's last line in the log has them."""
        if self._condition.statuses is not None or job.status != FAILED or job.exit_codes:
            return job
        if job.job_id not in self._read:
            try:
                self._read[job.job_id] = await LogReader(self._backend, None).read_exit_codes(job)
            except SkyVersionError:  # a controller's skylet serves no logs
                self._read[job.job_id] = None
        return job.with_exit_codes(self._read[job.job_id])
