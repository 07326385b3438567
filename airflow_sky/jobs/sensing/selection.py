"""Which jobs a sensor or a cancel is about."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from airflow_sky.client.controllers import MayNotWake
from airflow_sky.errors import SkyConfigError, SkyNotFoundError, SkyUnavailableError
from airflow_sky.jobs.backends.base import JobBackend, require_jobs
from airflow_sky.jobs.model import UNREADABLE, JobState
from airflow_sky.jobs.polling.schedule import FixedSchedule, PollSchedule
from airflow_sky.jobs.stored import Stored


@dataclass(frozen=True)
class JobSelection(Stored):
    """Selects jobs by their ids, by a name or by a pool. A sensor can select a pool itself, or a service."""

    job_ids: list[int] | None = None
    name: str | None = None
    submitted_after: float | None = None
    pool: str | None = None
    names: dict[str, str] = field(default_factory=dict)  # what the jobs must be called, by id, where that is known
    service: str | None = None
    used: tuple[int, float | None] | None = None  # the id and the time of the job that an earlier run has had

    async def current(self, backend: JobBackend) -> list[JobState]:
        """Read the jobs with these ids, or the newest of this name if there is one yet."""
        if self.job_ids is not None:
            return await self._by_id(backend, self.job_ids)
        newest = [job for job in await self._named(backend) if self._recent(job)][-1:]
        return [job for job in newest if not self.has_used(job)]

    def has_used(self, job: JobState) -> bool:
        """Return whether an earlier run has had this job. A new job table hands out the same ids again."""
        return self.used in ((job.job_id, None), (job.job_id, job.submitted_at))

    def schedule(self, backend: JobBackend, interval: float) -> PollSchedule:
        """Return the cheapest way to wait between two calls of `current`."""
        if self.job_ids:
            return backend.poll_schedule(self.job_ids, interval)
        return backend.name_schedule(self.name, interval) if self.name else FixedSchedule(interval)

    def among(self, jobs: Mapping[int, JobState]) -> list[JobState]:
        """Return the jobs of a job table that match, by rising id."""
        if self.job_ids is None:
            return [job for _, job in sorted(jobs.items()) if job.name == self.name and self._recent(job)]
        found = (jobs[job_id] for job_id in self.job_ids if job_id in jobs)
        return [job for job in found if self.names.get(str(job.job_id), job.name) == job.name]

    async def live(self, backend: JobBackend) -> list[JobState]:
        """Read all the jobs that match and have not ended."""
        if self.job_ids is not None:
            return [job for job in await self._by_id(backend, self.job_ids) if not job.ended]
        if self.pool:
            return _in_workspace(await backend.live_on_pool(self.pool), backend)
        jobs = [job for job in await self._named(backend) if not job.ended]
        if len(users := {str(job.user) for job in jobs}) > 1:
            raise SkyConfigError(
                f"Several users ({', '.join(sorted(users))}) have a live job named {self.name}: "
                f"{', '.join(str(job.job_id) for job in jobs)}. Give job_id instead."
            )
        return jobs

    async def _by_id(self, backend: JobBackend, job_ids: list[int]) -> list[JobState]:
        jobs = await require_jobs(backend, job_ids)
        for job in jobs:
            if (name := self.names.get(str(job.job_id), job.name)) != job.name and job.status != UNREADABLE:
                raise SkyNotFoundError(
                    f"Job {job.job_id} on {backend} is {job.name}, not {name}. Check that this task has the "
                    "connection of the task that launched it. A job table that is rebuilt hands out its ids again."
                )
        return jobs

    async def _named(self, backend: JobBackend) -> list[JobState]:
        try:
            jobs = await backend.named(self.name) if self.name else []
        except MayNotWake as error:  # the launch that a sensor waits for will restart it
            raise SkyUnavailableError(str(error)) from None
        return _in_workspace(jobs, backend)

    def _recent(self, job: JobState) -> bool:
        # SkyPilot dates a managed job only when it starts it. One that still waits for that counts as new.
        time = job.created_at or job.deciding.ended_at
        return self.submitted_after is None or time is None or time > self.submitted_after


def _in_workspace(jobs: list[JobState], backend: JobBackend) -> list[JobState]:
    return [job for job in jobs if backend.workspace in (None, job.workspace)]
