"""Managed jobs, through the API server."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import AsyncGenerator, Callable, Hashable, Sequence
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import anyio

from airflow_sky.client.label import Label
from airflow_sky.client.patience import ask_briefly
from airflow_sky.client.replies import ControllerIdle
from airflow_sky.client.rest import RestClient, Row
from airflow_sky.client.transport import Link
from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.backends.managed_diagnosis import ManagedDiagnosis
from airflow_sky.jobs.backends.managed_launches import ManagedLaunches
from airflow_sky.jobs.backends.rows import FIELDS, parse_managed_jobs_async
from airflow_sky.jobs.end_marks import EndMarks
from airflow_sky.jobs.model import MANAGED_STATUSES, SUCCEEDED, JobState, Stage
from airflow_sky.jobs.polling.names import NameIndex
from airflow_sky.jobs.polling.poller import Notes, Poller, RateLimiter
from airflow_sky.jobs.polling.schedule import EventSchedule, FixedSchedule, PollSchedule
from airflow_sky.jobs.polling.shared import Sharing, for_a_hint, for_a_poller
from airflow_sky.jobs.polling.subscription import Subscription

_WITH_USER = (*FIELDS, "user_name")
_PAGE = 200
_ID_CHARACTERS = 12_000  # in one request: the server repeats the list in a shell command, which Linux caps at 128 kB
_SHORT_LOG, _WORKER_PATIENCE, _WORKER_RETRY = 1_000_000, 20.0, 300.0  # for a log from a pool's worker
_HINT_GAP = 0.4  # between two calls for events, from all the triggers that share a poller

_failed_workers: WeakKeyDictionary[Link, dict[str, float]] = WeakKeyDictionary()  # with when each gave no log


class ManagedBackend(JobBackend):
    job_kind, statuses = "A managed job", MANAGED_STATUSES
    limits_log_streams = True

    def __init__(self, client: RestClient) -> None:
        self._client, self.log, self.mask, self.workspace = client, client.log, client.mask, client.identity.workspace
        self.launches, self.diagnosis = ManagedLaunches(self, client), ManagedDiagnosis(client)

    def poll_schedule(self, job_ids: Sequence[int], interval: float) -> PollSchedule:
        if len(job_ids) > 1:
            return FixedSchedule(interval)
        return EventSchedule(interval, partial(self._client.events, job_ids[0], 1))  # a tenth of the queue's cost

    async def states(self, job_ids: Sequence[int]) -> list[JobState]:
        ids = sorted(job_ids)
        most = _ID_CHARACTERS // len(f"{max(ids, default=0)}, ")
        batches = (ids[start : start + most] for start in range(0, len(ids), most))
        return [job for batch in batches for job in await self._queue(job_ids=batch, all_users=True)]

    async def search(self, text: str, *, mine: bool) -> list[JobState]:
        # The server's match is a case-blind SQL pattern.
        if mine and (is_own := await self._client.own_users()):
            table = await self._client.as_caller().queue(wake=True, fields=_WITH_USER, name_match=text, all_users=True)
            rows = [row for row in table["jobs"] if is_own(row.get("user_hash"), row.get("user_name"))]
        else:
            rows = await self._rows(name_match=text, all_users=not mine)
        labelled = {row.get("job_id") for row in rows if isinstance(row, dict) and Label.parse(row.get("entrypoint"))}
        jobs = [job for job in await parse_managed_jobs_async(rows, self.mask) if text in job.name]
        return [job for job in jobs if not mine or job.owner or job.job_id in labelled]

    async def live(self) -> list[JobState]:
        return await self._live()

    async def live_on_pool(self, pool: str) -> list[JobState]:
        return [job for job in await self._live(pool_match=pool) if job.pool == pool]

    async def peek(self, fields: Sequence[str] = FIELDS, **filters: Any) -> list[JobState]:
        """Read everyone's jobs that pass the queue's filters. A stopped controller raises `ControllerIdle`."""
        return await self._queue(fields=fields, all_users=True, wake=False, **filters)

    async def newest(self, count: int, page: int = 1) -> list[JobState]:
        """Read one page of everyone's jobs. The first page has the newest ``count`` jobs."""
        return await self.peek(limit=count, page=page)

    async def newer_than(self, job_id: int) -> list[JobState]:
        """Read everyone's jobs with a higher id. A job that arrives between two pages only makes them overlap."""
        found: dict[int, JobState] = {}
        for page in itertools.count(1):
            jobs = await self.newest(_PAGE, page)
            found |= {job.job_id: job for job in jobs if job.job_id > job_id}
            if len(jobs) < _PAGE or jobs[0].job_id <= job_id:
                break
        return [found[key] for key in sorted(found)]

    async def cancel(self, job_ids: Sequence[int], workspace: str | None) -> None:
        await self._client.cancel(job_ids, workspace)

    async def output(self, job: JobState, stage: Stage, *, follow: bool) -> AsyncGenerator[str, None]:
        if text := await self._log_on_worker(job, stage):
            yield text
            return
        # While a job is live, the server streams its current stage, and naming a stage can block until the job ends.
        index = stage.index if len(job.stages) > 1 and not follow else None
        async with contextlib.aclosing(self._client.logs(job.job_id, follow=follow, stage=index)) as chunks:
            async for chunk in chunks:
                yield chunk

    def output_so_far(self, job: JobState, stage: Stage, tail: int | None) -> AsyncGenerator[str, None]:
        return self._client.logs(
            job.job_id, follow=False, stage=stage.index if len(job.stages) > 1 else None, tail=tail
        )

    def url(self, job_id: int) -> str | None:
        return self._client.server.dashboard(f"jobs/{job_id}")

    def shared(self) -> contextlib.AbstractAsyncContextManager[JobBackend]:
        return Sharing(self._client, self._poller_key(), partial(_Pollers, self._through), PolledBackend)

    async def aclose(self) -> None:
        await self.close_own()
        await self._client.aclose()

    async def close_own(self) -> None:
        """Close what it has opened besides its client."""
        return None

    def __str__(self) -> str:
        return self._client.server.url

    def _poller_key(self) -> Hashable:
        return "managed"

    def _through(self, client: RestClient) -> ManagedBackend:
        """Return the same jobs, read through another client and with its log."""
        return ManagedBackend(client)

    async def _log_on_worker(self, job: JobState, stage: Stage) -> str | None:
        """Read the short log of a pool's job that has succeeded from its worker, with no wait for SkyPilot to save it.

        Another cluster can have the worker's name, so only the job's own end marks make the text its log.
        """
        failed, worker = _failed_workers.setdefault(self._client.link, {}), stage.worker
        for name in [name for name, at in failed.items() if anyio.current_time() > at + _WORKER_RETRY]:
            del failed[name]
        if not (job.owner and stage.status == SUCCEEDED and worker and stage.id_on_worker) or worker in failed:
            return None
        chunks = for_a_hint(self._client).cluster_logs(worker, stage.id_on_worker, follow=False)
        if (text := await ask_briefly(partial(_if_short, chunks), _WORKER_PATIENCE)) is None:
            failed[worker] = anyio.current_time()
            return None
        (marks := EndMarks(job, stage)).take(text)
        return text if marks.are_complete and f"Job finished (status: {SUCCEEDED})" in text else None

    async def _live(self, **filters: Any) -> list[JobState]:
        try:
            return [job for job in await self.peek(skip_finished=True, **filters) if not job.ended]
        except ControllerIdle:
            return []

    async def _queue(self, **filters: Any) -> list[JobState]:
        return await parse_managed_jobs_async(await self._rows(**filters), self.mask, filters.get("job_ids") or ())

    async def _rows(self, wake: bool = True, fields: Sequence[str] = FIELDS, **filters: Any) -> list[Row]:
        rows: list[Row] = (await self._client.queue(fields=fields, wake=wake, **filters))["jobs"]
        return rows


async def _if_short(chunks: AsyncGenerator[str, None]) -> str:
    """Return a log's text, or nothing if it is too long to hold."""
    text = ""
    async with contextlib.aclosing(chunks):
        async for chunk in chunks:
            if len(text := text + chunk) > _SHORT_LOG:
                return ""
    return text


class _Pollers:
    """What the triggers of an event loop share on one server, as one user."""

    def __init__(self, new_backend: Callable[[RestClient], ManagedBackend], client: RestClient) -> None:
        notes = Notes()
        self._backend = new_backend(for_a_poller(client, notes))
        self.states: Poller[int, JobState] = Poller(self._states_by_id, notes)
        self.names: Poller[str, list[JobState]] = Poller(NameIndex(self._backend).read, notes)
        self.hints = RateLimiter(_HINT_GAP)

    async def aclose(self) -> None:
        await self.states.aclose()
        await self.names.aclose()
        await self._backend.close_own()

    async def _states_by_id(self, job_ids: list[int]) -> dict[int, JobState]:
        return {job.job_id: job for job in await self._backend.states(job_ids)}


class PolledBackend(ManagedBackend):
    """Managed jobs whose states come from the pollers that an event loop's triggers share."""

    def __init__(self, client: RestClient, pollers: _Pollers, may_hurry: Callable[[], bool]) -> None:
        super().__init__(client)
        self._pollers, self._may_hurry = pollers, may_hurry

    def poll_schedule(self, job_ids: Sequence[int], interval: float) -> PollSchedule:
        made: PollSchedule | None = None

        def hints() -> PollSchedule | None:
            nonlocal made
            if not self._may_hurry():
                made = None
            elif made is None and len(job_ids) > 1:
                made = FixedSchedule(math.inf)
            elif made is None:
                made = EventSchedule(interval, partial(self._latest_event, job_ids[0]), only_hints=True)
            return made

        return self._states.schedule(job_ids, interval, hints)

    def name_schedule(self, name: str, interval: float) -> PollSchedule:
        return self._names.schedule([name], interval)

    async def states(self, job_ids: Sequence[int]) -> list[JobState]:
        jobs = await self._states.read(job_ids)
        return [jobs[job_id].masked(self.mask) for job_id in sorted(set(job_ids)) if job_id in jobs]

    async def named(self, name: str) -> list[JobState]:
        return [job.masked(self.mask) for job in (await self._names.read([name]))[name]]

    @cached_property
    def _states(self) -> Subscription[int, JobState]:
        return Subscription(self._pollers.states, self.log)

    @cached_property
    def _names(self) -> Subscription[str, list[JobState]]:
        return Subscription(self._pollers.names, self.log)

    async def _latest_event(self, job_id: int) -> list[Row]:
        await self._pollers.hints.take()
        return await for_a_hint(self._client).events(job_id, 1)
