"""Managed jobs, through the skylet of a jobs controller. It answers in milliseconds, but launches nothing."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable, Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import anyio

from airflow_sky.client.patience import answer_within
from airflow_sky.client.rest import RestClient
from airflow_sky.client.skylet import SkyletClient
from airflow_sky.errors import SkyError
from airflow_sky.jobs.backends.base import JobBackend, Launches
from airflow_sky.jobs.backends.managed import ManagedBackend
from airflow_sky.jobs.backends.rows import FIELDS, parse_managed_jobs_async
from airflow_sky.jobs.model import MANAGED_STATUSES, JobState, Stage
from airflow_sky.jobs.polling.schedule import FixedSchedule, PollSchedule

_PATIENCE = 10.0  # the API server is there to fall back on
_RETRY_AFTER = 60.0
_MOST_CONFIRMED = 50_000  # a triggerer's backend can live for months


class ControllerBackend(JobBackend):
    job_kind, statuses = "A managed job", MANAGED_STATUSES

    def __init__(self, client: SkyletClient, workspace: str | None = None) -> None:
        self._client, self.log, self.mask, self.workspace = client, client.log, client.mask, workspace
        self.launches = Launches(self)

    async def states(self, job_ids: Sequence[int]) -> list[JobState]:
        return await self._table(job_ids=list(job_ids))

    async def search(self, text: str, *, mine: bool) -> list[JobState]:
        return [job for job in await self._table(name_match=text) if text in job.name]

    async def live(self) -> list[JobState]:
        return [job for job in await self._table(skip_finished=True) if not job.ended]

    async def live_on_pool(self, pool: str) -> list[JobState]:
        jobs = await self._table(skip_finished=True, pool_match=pool)
        return [job for job in jobs if not job.ended and job.pool == pool]

    async def cancel(self, job_ids: Sequence[int], workspace: str | None) -> None:
        await self._client.cancel_managed_jobs(workspace or "default", job_ids)

    def output(self, job: JobState, stage: Stage, *, follow: bool) -> AsyncGenerator[str, None]:
        return self._client.managed_logs(job.job_id, follow=follow)

    async def aclose(self) -> None:
        await self._client.aclose()

    def __str__(self) -> str:
        return f"the managed job table of {self._client}"

    async def _table(self, **filters: Any) -> list[JobState]:
        return await parse_managed_jobs_async(
            (await self._client.job_table(fields=FIELDS, **filters))["jobs"], self.mask
        )


class FastStatusBackend(ManagedBackend):
    """The API server's managed jobs, with their status from the controller's skylet whenever that can be believed.

    Ids are small numbers that every job table has. So a row counts only once the API server has shown the same job.
    """

    def __init__(self, client: RestClient, skylet: SkyletClient) -> None:
        super().__init__(client)
        skylet.retry_timeout = 0
        self._skylet, self._controller = skylet, ControllerBackend(skylet)
        self._confirmed: dict[int, tuple[object, str | None]] = {}  # each job's identity, and its workspace's name
        self._retry_at = 0.0

    def poll_schedule(self, job_ids: Sequence[int], interval: float) -> PollSchedule:
        return FixedSchedule(interval)

    async def states(self, job_ids: Sequence[int]) -> list[JobState]:
        slow = super().states
        return await self._read(lambda: self._controller.states(job_ids), lambda: slow(job_ids), len(set(job_ids)))

    async def search(self, text: str, *, mine: bool) -> list[JobState]:
        slow = super().search
        if mine:  # a launch depends on this
            return await slow(text, mine=True)
        return await self._read(lambda: self._controller.search(text, mine=False), lambda: slow(text, mine=False), 1)

    async def close_own(self) -> None:
        await self._controller.aclose()

    def _poller_key(self) -> Hashable:
        return super()._poller_key(), str(self._controller)

    def _through(self, client: RestClient) -> ManagedBackend:
        return FastStatusBackend(client, self._skylet.with_log(client.log, client.mask))

    async def _read(
        self, fast: Callable[[], Awaitable[list[JobState]]], slow: Callable[[], Awaitable[list[JobState]]], least: int
    ) -> list[JobState]:
        jobs = await self._try(fast) if self._confirmed else None
        if jobs and len(jobs) >= least and all(map(self._is_confirmed, jobs)):
            return [self._named(job) for job in jobs]
        jobs = await slow()
        if len(self._confirmed) > _MOST_CONFIRMED:
            self._confirmed = {}
        self._confirmed |= {job.job_id: (_identity(job), job.workspace) for job in jobs}
        if jobs and (theirs := await self._try(fast)) is not None:
            self._compare(jobs, {job.job_id: job for job in theirs})
        return jobs

    def _is_confirmed(self, job: JobState) -> bool:
        return job.job_id in self._confirmed and self._confirmed[job.job_id][0] == _identity(job)

    def _named(self, job: JobState) -> JobState:
        """Return the job with its workspace's name. From SkyPilot 0.14.3, a controller knows only its id."""
        workspace = self._confirmed[job.job_id][1]
        return job if workspace == job.workspace else replace(job, workspace=workspace)

    async def _try(self, read: Callable[[], Awaitable[list[JobState]]]) -> list[JobState] | None:
        if anyio.current_time() < self._retry_at:
            return None
        try:
            with answer_within(_PATIENCE, f"There was no answer in {_PATIENCE:g} s."):
                return await read()
        except SkyError as error:
            self._retry_at = anyio.current_time() + _RETRY_AFTER
            self.log.warning("Status comes from the API server while the controller's skylet is unreachable. %s", error)
            return None

    def _compare(self, jobs: list[JobState], theirs: dict[int, JobState]) -> None:
        for job in jobs:
            other = theirs.get(job.job_id)
            # The skylet was read last, so a job may have got its time of submission in between.
            if other is None or _identity(job) not in (_identity(other), _identity(other, dated=False)):
                self._retry_at = float("inf")
                self.log.warning(
                    "Job %s is not in %s, so that is not this server's jobs controller, and status comes from the API "
                    "server. Correct or remove the connection's controller_conn_id.",
                    *(job, self._controller),
                )
                return


def _identity(job: JobState, dated: bool = True) -> object:
    """Return what makes a job differ from others with its id.

    An owner names one launch request. Any other job differs from those of the same name by when it was submitted.
    """
    return job.name, job.user, job.owner or (job.submitted_at if dated else None)
