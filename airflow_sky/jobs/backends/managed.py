"""Managed jobs, through the API server."""

from __future__ import annotations

import asyncio
import itertools
import random
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import anyio

from airflow_sky.client.label import Label
from airflow_sky.client.lines import lines_of
from airflow_sky.client.masking import Masker
from airflow_sky.client.replies import ControllerIdle
from airflow_sky.client.rest import JOB_LAUNCH, RestClient, Row
from airflow_sky.client.retry import Log
from airflow_sky.errors import SkyAuthError, SkyRequestError
from airflow_sky.jobs.backends.rows import FIELDS, parse_cluster_job, parse_managed_jobs_async
from airflow_sky.jobs.backends.upload import prepare
from airflow_sky.jobs.model import JobState, Stage
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.polling.schedule import EventSchedule, FixedSchedule, PollSchedule
from airflow_sky.spec.model import Spec

_CONTROLLER_LINES = 30
_PAGE = 200
_ID_CHARACTERS = 12_000  # in one request: the server repeats the list in a shell command, which Linux caps at 128 kB


class ManagedBackend:
    managed = True

    def __init__(self, client: RestClient) -> None:
        self.client, self.log, self.mask = client, client.log, client.mask
        self.workspace = client.identity.workspace

    @property
    def sharing_key(self) -> object:
        return self.client.conn_id, self.client.server, self.client.identity

    def detach(self, log: Log, retry_timeout: float) -> None:
        """Stop being any one task's."""
        self.log = self.client.log = log
        self.mask = self.client.mask = Masker(self.client.server.secrets)
        self.client.retry_timeout = retry_timeout

    def schedule(self, job_ids: Sequence[int], interval: float) -> PollSchedule:
        """A job's events cost the server a tenth of what the queue does."""
        return (
            EventSchedule(interval, lambda: self.client.events(job_ids[0], 1))
            if len(job_ids) == 1
            else FixedSchedule(interval)
        )

    async def states(self, job_ids: Sequence[int]) -> list[JobState]:
        ids = sorted(job_ids)
        most = _ID_CHARACTERS // len(f"{max(ids, default=0)}, ")
        batches = (ids[start : start + most] for start in range(0, len(ids), most))
        return [job for batch in batches for job in await self._queue(job_ids=batch, all_users=True)]

    async def search(self, text: str, *, mine: bool) -> list[JobState]:
        rows = await self._rows(name_match=text, all_users=not mine)  # the server's match is a case-blind SQL pattern
        labelled = {row.get("job_id") for row in rows if isinstance(row, dict) and Label.parse(row.get("entrypoint"))}
        jobs = [job for job in await parse_managed_jobs_async(rows, self.mask) if text in job.name]
        return [job for job in jobs if not mine or job.owner or job.job_id in labelled]

    async def live(self, pool: str | None = None) -> list[JobState]:
        try:
            jobs = await self.peek(skip_finished=True, pool_match=pool)
        except ControllerIdle:
            return []
        return [job for job in jobs if not job.ended and pool in (None, job.pool)]

    async def peek(self, fields: Sequence[str] = FIELDS, **filters: Any) -> list[JobState]:
        """Read everyone's jobs that pass the queue's filters. A stopped controller raises `ControllerIdle`."""
        return await self._queue(fields=fields, all_users=True, wake=False, **filters)

    async def newest(self, count: int, page: int = 1) -> list[JobState]:
        return await self.peek(limit=count, page=page)

    async def newer_than(self, job_id: int) -> list[JobState]:
        """A job that arrives between two pages only makes them overlap."""
        found: dict[int, JobState] = {}
        for page in itertools.count(1):
            jobs = await self.newest(_PAGE, page)
            found |= {job.job_id: job for job in jobs if job.job_id > job_id}
            if len(jobs) < _PAGE or jobs[0].job_id <= job_id:
                break
        return [found[key] for key in sorted(found)]

    async def launched(self, request_id: str) -> list[int]:
        return await self.client.launched(request_id)

    async def withdraw(self, request_id: str) -> None:
        await self.client.withdraw(request_id)

    async def rows_of_launch(self, job_ids: Sequence[int], key: str) -> list[JobState]:
        """Only a launch on a separate controller can meet a lock, and be run again."""
        return [] if await self._is_consolidated(job_ids[0]) else await self.search(key, mine=True)

    async def await_launches(self, key: str) -> None:
        await self.client.await_requests([JOB_LAUNCH], lambda name: name.endswith(key), "launch this task's job")

    async def wake(self, name: str) -> bool:
        return False  # a search restarts the controller by itself

    async def is_stranded(self, job: JobState) -> bool:
        """A launch hands its job over before it ends, but a separate controller does so later, in a job of its own."""
        if not await self._is_consolidated(job.job_id) and await self._may_be_handed_over(job):
            return False
        return not all(now.handed_over for now in await self.states([job.job_id]))

    async def cancel(self, job_ids: Sequence[int], workspace: str | None) -> None:
        await self.client.cancel(job_ids, workspace)

    async def is_being_cancelled(self, job: JobState) -> bool:
        return job.job_id in await self.client.recently_cancelled()

    def output(self, job: JobState, stage: Stage, *, follow: bool) -> AsyncGenerator[str, None]:
        # While a job is live, the server streams its current stage, and naming a stage can block until the job ends.
        index = stage.index if len(job.stages) > 1 and not follow else None
        return self.client.logs(job.job_id, follow=follow, stage=index)

    async def controller_log(self, job: JobState) -> list[str]:
        chunks = self.client.logs(job.job_id, follow=False, controller=True, tail=_CONTROLLER_LINES)
        return [self.mask(line) async for line in lines_of(chunks)]

    def url(self, job_id: int) -> str | None:
        return self.client.server.dashboard(f"jobs/{job_id}")

    async def aclose(self) -> None:
        await self.client.aclose()

    def __str__(self) -> str:
        return self.client.server.url

    async def _is_consolidated(self, job_id: int) -> bool:
        """Whether the jobs controller runs inside the API server, which only then has a job's events."""
        return bool(await self.client.events(job_id, 1))

    async def _may_be_handed_over(self, job: JobState) -> bool:
        try:
            if not (controller := await self.client.jobs_controller()) or controller["status"] != "UP":
                return True
            theirs = [
                parse_cluster_job(row) for row in await self.client.cluster_queue(controller["name"], all_users=True)
            ]
        except (SkyAuthError, SkyRequestError):
            return True
        return any(not it.ended and it.name == job.name and it.owner in (None, job.owner) for it in theirs)

    async def _queue(self, **filters: Any) -> list[JobState]:
        return await parse_managed_jobs_async(await self._rows(**filters), self.mask, filters.get("job_ids") or ())

    async def _rows(self, wake: bool = True, fields: Sequence[str] = FIELDS, **filters: Any) -> list[Row]:
        rows: list[Row] = (await self.client.queue(fields=fields, wake=wake, **filters))["jobs"]
        return rows


@dataclass
class ManagedSender:
    client: RestClient
    spec: Spec
    name: str
    pool: str | None = None
    ranks: int = 1
    most_in_flight: int | None = None

    @property
    def digest(self) -> str:
        return self.spec.digest + (f"x{self.ranks}" if self.ranks > 1 else "")

    async def submit(self, owner: Owner) -> str:
        await self._warn()
        spec, blob_id = await prepare(self.client, self.spec)
        await self._wait_for_room()
        metadata = replace(owner, ranks=self.ranks).to_metadata()
        task, label = spec.to_yaml(self.name, metadata), Label(self.name, metadata)
        return await self.client.submit_launch(task, label, self.pool, blob_id, self.ranks)

    async def _wait_for_room(self) -> None:
        """Launches share the server's workers with everyone's status calls and cancels."""
        give_up, pause = anyio.current_time() + self.client.retry_timeout, 1.0
        while self.most_in_flight and anyio.current_time() < give_up:
            if (count := len(await self.client.in_flight(JOB_LAUNCH))) < self.most_in_flight:
                return
            if pause == 1:
                self.client.log.info("Waiting to launch: SkyPilot is still working on %d others of ours.", count)
            await asyncio.sleep(pause * random.uniform(0.5, 1.5))
            pause = min(pause * 1.5, 10)

    async def _warn(self) -> None:
        """Say where SkyPilot will, in silence, do something other than what was asked."""
        info, asked, log = await self.client.info(), self.client.identity, self.client.log
        if info.authenticated and (asked.user_id or asked.user_name) and asked.id != info.user_id:
            log.warning(
                "SkyPilot files this job under %s (%s), whom the connection's credentials name, and not under %s.",
                *(info.user_name, info.user_id, asked.name),
            )
        if self.spec.header.get("execution") == "parallel" and f"-0.{self.spec.name}" in str(self.spec.tasks):
            log.warning(
                "The group is launched as %s, so its members' addresses do not end in .%s. "
                "Write ${SKYPILOT_JOBGROUP_NAME} for that.",
                *(self.name, self.spec.name),
            )
        ignored = [key for key in ("setup", "file_mounts") if any(task.get(key) for task in self.spec.tasks)]
        if self.pool and ignored:
            log.warning(
                "SkyPilot ignores the `%s` of a job that runs on a pool. What the job needs belongs in pool %s itself.",
                *("` and `".join(ignored), self.pool),
            )
