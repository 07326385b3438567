"""The watch loop, with a sensor's goal as its stopping condition. Nothing here changes a job."""

from __future__ import annotations

import time
from dataclasses import replace
from datetime import timedelta

import anyio

from airflow_sky.errors import SkyNotFoundError, SkyVersionError
from airflow_sky.jobs.goals import MISSED, Goal, Verdict
from airflow_sky.jobs.managed import ManagedSite
from airflow_sky.jobs.model import FAILED, SUCCEEDED, JobState
from airflow_sky.jobs.output import OutputReader
from airflow_sky.jobs.pace import Timer, pace_of
from airflow_sky.jobs.pools import PoolSense
from airflow_sky.jobs.selection import Selection
from airflow_sky.jobs.site import Site
from airflow_sky.jobs.watch import Waiting, watch


def sense(site: Site, selection: Selection, goal: Goal) -> Sense | PoolSense:
    if goal.min_workers is None:
        return Sense(site, selection, goal)
    assert isinstance(site, ManagedSite)
    return PoolSense(site, str(selection.pool), goal.min_workers)


class Sense:
    def __init__(self, site: Site, selection: Selection, goal: Goal) -> None:
        goal.check(site.managed)
        self._site, self._selection, self._goal = site, selection, goal
        self._matched: list[int] | None = None
        self._read: dict[int, tuple[int, ...] | None] = {}
        self._verdict: Verdict | None = None

    async def wait(self, interval: float, timeout: float, *, once: bool = False) -> Verdict | None:
        """None if there is no verdict in ``timeout`` seconds, or with ``once`` after the first look that succeeds."""
        waiting = Waiting(poll_interval=interval, outage_timeout=float("inf"), owns_the_job=False)
        pace = Timer(interval) if once else pace_of(self._site, self._selection.job_ids, interval)
        with anyio.move_on_after(timeout):
            try:
                await watch(self._look, lambda jobs: once or self._verdict is not None, waiting, self._site.log, pace)
            except SkyNotFoundError as error:
                return Verdict(MISSED, str(error))
        return self._verdict

    async def _look(self) -> list[JobState]:
        jobs = await self._selection.current(self._site)
        if self._selection.job_ids is None and self._matched != [job.job_id for job in jobs]:
            self._matched = [job.job_id for job in jobs]
            self._announce(jobs)
        settled = [await self._with_codes(job) for job in jobs if job.settled]
        if jobs and (verdict := self._goal.verdict(jobs, settled)):
            telling = min([*settled, *jobs], key=lambda job: job.status == SUCCEEDED)
            self._verdict = replace(verdict, job=telling.to_record())
        return jobs

    def _announce(self, jobs: list[JobState]) -> None:
        if not jobs:
            recent = "" if self._selection.submitted_after is None else " since submitted_after"
            self._site.log.info("There is no job named %s on %s%s yet.", self._selection.name, self._site, recent)
            return
        created = jobs[0].created_at
        age = f"submitted {timedelta(seconds=max(0, round(time.time() - created)))} ago" if created else "not yet dated"
        self._site.log.info("The newest job of that name is %s, %s.", jobs[0], age)

    async def _with_codes(self, job: JobState) -> JobState:
        """Where the job table has no exit codes, SkyPilot's last line in the job's log has."""
        if self._goal.statuses is not None or job.status != FAILED or job.exit_codes:
            return job
        if job.job_id not in self._read:
            try:
                self._read[job.job_id] = await OutputReader(self._site, None).read_exit_codes(job)
            except SkyVersionError:  # a controller's skylet serves no logs
                self._read[job.job_id] = None
        return job.with_exit_codes(self._read[job.job_id])
