"""Managed jobs, through the API server."""

from __future__ import annotations

import asyncio
import itertools
import random
import re
from collections.abc import AsyncGenerator, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import anyio

from airflow_sky.client.masking import Masker
from airflow_sky.client.rest import RestClient, Row
from airflow_sky.client.retry import Log
from airflow_sky.client.text import one_line
from airflow_sky.errors import SkyRequestError
from airflow_sky.jobs.lines import lines_of
from airflow_sky.jobs.model import MANAGED_STATUSES, JobState, Stage, is_final
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.pace import Hinted, Pace, Timer
from airflow_sky.jobs.prepare import prepare
from airflow_sky.spec.model import Spec

# Asking for no fields, or for the infra, makes the server load every cluster's handle.
FIELDS = (
    *("job_id", "task_id", "job_name", "task_name", "status", "schedule_state", "failure_reason", "details"),
    *("recovery_count", "submitted_at", "start_at", "end_at", "workspace", "user_hash", "pool", "metadata"),
    "is_primary_in_job_group",
)
_EXIT_CODES = re.compile(r"Job exited with exit codes? (-?\d+|\[[-\d, ]+\])")
_CONTROLLER_LINES = 30
_PAGE = 200
_ID_CHARACTERS = 12_000  # in one request: the server repeats the list in a shell command, which Linux caps at 128 kB


def jobs_from_rows(rows: Iterable[Row], mask: Masker) -> list[JobState]:
    """Group the queue's rows, one for each stage, into jobs by rising id."""
    ordered = sorted(rows, key=lambda row: (row["job_id"], row.get("task_id") or 0))
    return [_job(list(group), mask) for _, group in itertools.groupby(ordered, key=lambda row: row["job_id"])]


async def many_jobs(rows: list[Row], mask: Masker) -> list[JobState]:
    """A long table is read in a thread, so that a triggerer's loop stays free."""
    return await asyncio.to_thread(jobs_from_rows, rows, mask) if len(rows) > 100 else jobs_from_rows(rows, mask)


def _job(rows: list[Row], mask: Masker) -> JobState:
    first = rows[0]
    return JobState(
        job_id=first["job_id"],
        name=first.get("job_name") or "",
        stages=tuple(_stage(row, mask) for row in rows),
        owner=Owner.from_metadata(first.get("metadata")),
        user=first.get("user_hash"),
        workspace=first.get("workspace"),
        pool=first.get("pool"),
        handed_over=first.get("schedule_state") != "INACTIVE",
        # A job that is cancelled before a controller takes it may stay INACTIVE or WAITING for ever.
        cleaning_up=first.get("schedule_state") not in (None, "DONE", "INACTIVE", "WAITING"),
        user_name=first.get("user_name"),
    )


def _stage(row: Row, mask: Masker) -> Stage:
    status = str(row["status"])
    # A status that a newer server has added counts as live until the scheduler is done with the job.
    ended = is_final(status) or (status not in MANAGED_STATUSES and row.get("schedule_state") == "DONE")
    reason = (row.get("failure_reason") if ended else None) or row.get("details")
    codes = _EXIT_CODES.match(row.get("failure_reason") or "") if status in ("FAILED", "FAILED_SETUP") else None
    return Stage(
        index=row.get("task_id") or 0,
        name=row.get("task_name") or "",
        status=status,
        ended=ended,
        primary=bool(row.get("is_primary_in_job_group")),
        reason=one_line(mask(reason), 2000) if reason else None,
        exit_codes=tuple(map(int, re.findall(r"-?\d+", codes[1]))) if codes else None,
        recoveries=row.get("recovery_count") or 0,
        submitted_at=row.get("submitted_at"),
        started_at=row.get("start_at"),
        ended_at=row.get("end_at"),
        infra=None if row.get("infra") == "-" else row.get("infra"),
        resources=row.get("resources"),
        ran=row.get("job_duration"),
        links=links_of(row, mask),
    )


def links_of(row: Row, mask: Masker) -> tuple[tuple[str, str], ...]:
    links = row["links"].items() if isinstance(row.get("links"), dict) else ()
    return tuple((str(label), url) for label, url in links if isinstance(url, str) and mask(url) == url)


class ManagedSite:
    managed = True

    def __init__(self, client: RestClient) -> None:
        self.client, self.log, self.mask = client, client.log, client.mask
        self.workspace = client.identity.workspace

    @property
    def sharing_key(self) -> object:
        return self.client.server, self.client.identity

    def detach(self, log: Log, retry_timeout: float) -> None:
        """Stop being any one task's."""
        self.log = self.client.log = log
        self.mask = self.client.mask = Masker(self.client.server.secrets)
        self.client.retry_timeout = retry_timeout

    def pace(self, job_ids: Sequence[int], interval: float) -> Pace:
        """A job's events cost the server a tenth of what the queue does."""
        return Hinted(interval, lambda: self.client.events(job_ids[0], 1)) if len(job_ids) == 1 else Timer(interval)

    async def states(self, job_ids: Sequence[int]) -> list[JobState]:
        ids = sorted(job_ids)
        most = _ID_CHARACTERS // len(f"{max(ids, default=0)}, ")
        batches = (ids[start : start + most] for start in range(0, len(ids), most))
        return [job for batch in batches for job in await self._queue(job_ids=batch, all_users=True)]

    async def search(self, text: str, *, mine: bool) -> list[JobState]:
        # The server's match is a case-blind SQL pattern.
        return [job for job in await self._queue(name_match=text, all_users=not mine) if text in job.name]

    async def live(self, pool: str | None = None) -> list[JobState]:
        try:
            jobs = await self.peek(skip_finished=True, pool_match=pool)
        except SkyRequestError as error:
            if error.kind == "ClusterNotUpError":  # a controller stops only when it is idle, and should stay so
                return []
            raise
        return [job for job in jobs if not job.ended and pool in (None, job.pool)]

    async def peek(self, fields: Sequence[str] = FIELDS, **filters: Any) -> list[JobState]:
        """Everyone's jobs that pass the queue's filters. It leaves a stopped controller stopped."""
        return await self._queue(fields=fields, all_users=True, refresh=False, **filters)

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

    async def in_flight(self, key: str) -> bool:
        return any(label.endswith(key) for label in await self.client.launches_in_flight())

    async def cancel(self, job_ids: Sequence[int], workspace: str | None) -> None:
        await self.client.cancel(job_ids, workspace, wait=False)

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

    async def _queue(self, refresh: bool = True, fields: Sequence[str] = FIELDS, **filters: Any) -> list[JobState]:
        return await many_jobs((await self.client.queue(fields=fields, refresh=refresh, **filters))["jobs"], self.mask)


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
        task = spec.to_yaml(self.name, replace(owner, ranks=self.ranks).to_metadata())
        return await self.client.submit_launch(task, self.name, self.pool, blob_id, self.ranks)

    async def finish(self, receipt: str) -> list[int]:
        return await self.client.launched(receipt)

    async def _wait_for_room(self) -> None:
        """Launches share the server's workers with everyone's status calls and cancels."""
        give_up, pause = anyio.current_time() + self.client.retry_timeout, 1.0
        while self.most_in_flight and anyio.current_time() < give_up:
            if (count := len(await self.client.launches_in_flight())) < self.most_in_flight:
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
