"""Managed jobs, through the API server."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import math
import random
from collections.abc import AsyncGenerator, Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import anyio

from airflow_sky.client.label import Label
from airflow_sky.client.lines import lines_of
from airflow_sky.client.replies import ControllerIdle
from airflow_sky.client.rest import JOB_LAUNCH, RestClient, Row
from airflow_sky.client.serve import POOL, SERVICE, Kind
from airflow_sky.errors import SkyAuthError, SkyRequestError
from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.backends.history import History
from airflow_sky.jobs.backends.rows import FIELDS, parse_cluster_job, parse_managed_jobs_async
from airflow_sky.jobs.backends.upload import prepare
from airflow_sky.jobs.model import CANCELLED, CANCELLING, MANAGED_STATUSES, RUNNING, JobState, Stage, is_final
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.jobs.polling.names import NameIndex
from airflow_sky.jobs.polling.poller import Notes, Poller, Ration
from airflow_sky.jobs.polling.schedule import EventSchedule, FixedSchedule, PollSchedule, ask_briefly
from airflow_sky.jobs.polling.shared import Sharing, for_a_poller
from airflow_sky.jobs.polling.subscription import Subscription

_CONTROLLER_LINES, _LATEST_EVENTS = 30, 20
_HISTORY_LINES, _HISTORY_EVENTS = 400, 200
_WITH_USER = (*FIELDS, "user_name")
_PAGE = 200
_ID_CHARACTERS = 12_000  # in one request: the server repeats the list in a shell command, which Linux caps at 128 kB
_HINT_GAP = 0.4  # between two calls for events, from all the triggers that share a poller
_FIRST_WAIT, _LONGEST_WAIT = 0.5, 3.0  # for room to launch


class ManagedBackend(JobBackend):
    """The managed jobs of an API server."""

    job_kind, statuses = "A managed job", MANAGED_STATUSES
    schedules_after_launch = limits_log_streams = pages_jobs = True
    client: RestClient

    def __init__(self, client: RestClient) -> None:
        self.client = self.api_client = client
        self.log, self.mask, self.workspace = client.log, client.mask, client.identity.workspace

    def poll_schedule(self, job_ids: Sequence[int], interval: float) -> PollSchedule:
        if len(job_ids) > 1:
            return FixedSchedule(interval)
        return EventSchedule(interval, partial(self.client.events, job_ids[0], 1))  # a tenth of the queue's cost

    async def states(self, job_ids: Sequence[int]) -> list[JobState]:
        ids = sorted(job_ids)
        most = _ID_CHARACTERS // len(f"{max(ids, default=0)}, ")
        batches = (ids[start : start + most] for start in range(0, len(ids), most))
        return [job for batch in batches for job in await self._queue(job_ids=batch, all_users=True)]

    async def search(self, text: str, *, mine: bool) -> list[JobState]:
        # The server's match is a case-blind SQL pattern.
        if mine and (is_own := await self.client.own_users()):
            table = await self.client.as_caller().queue(wake=True, fields=_WITH_USER, name_match=text, all_users=True)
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

    async def submit(self, plan: LaunchPlan, owner: Owner) -> str:
        name = owner.job_name(plan.name_prefix)
        await self._warn_of_surprises(plan, name)
        spec, blob_id = await prepare(self.client, plan.spec, str(plan), bool(plan.shared_machine))
        await self._wait_for_room(plan.launches_in_flight)
        metadata = replace(owner, ranks=plan.ranks).to_metadata()
        task, label = spec.to_yaml(name, metadata), Label(name, metadata)
        return await self.client.submit_launch(task, label, plan.pool, blob_id, plan.ranks, spec.config)

    async def launched(self, request_id: str) -> list[int]:
        return await self.client.launched(request_id)

    async def withdraw(self, request_id: str) -> None:
        await self.client.withdraw(request_id)

    async def rows_of_launch(self, job_ids: Sequence[int], key: str) -> list[JobState]:
        # Only a launch on a separate controller can meet a lock, and be run again.
        return [] if await self._is_consolidated(job_ids[0]) else await self.search(key, mine=True)

    async def await_launches(self, key: str) -> None:
        await self.client.await_requests([JOB_LAUNCH], lambda name: name.endswith(key), "launch this task's job")

    async def is_stranded(self, job: JobState) -> bool:
        # A launch hands its job over before it ends, but a separate controller does so later, in a job of its own.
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

    def output_so_far(self, job: JobState, stage: Stage, tail: int | None) -> AsyncGenerator[str, None]:
        return self.client.logs(job.job_id, follow=False, stage=stage.index if len(job.stages) > 1 else None, tail=tail)

    async def is_in_first_attempt(self, job: JobState) -> bool | None:
        if len(job.stages) > 1:
            return None
        events = await ask_briefly(partial(self._once().events, job.job_id, _LATEST_EVENTS)) or []
        statuses = [str(event.get("new_status")) for event in events]  # newest first
        if statuses and is_final(statuses[0]):
            return False
        is_first = statuses[:1] == [RUNNING] and {"PENDING", "SUBMITTED", "STARTING"}.issuperset(statuses[1:])
        return True if is_first and len(statuses) < _LATEST_EVENTS else None

    async def was_recovering(self, job: JobState) -> bool:
        statuses = (event.get("new_status") for event in await self.client.events(job.job_id, _LATEST_EVENTS))
        return next((it for it in statuses if it not in (CANCELLED, CANCELLING)), None) in ("RECOVERING", "PENDING")

    async def histories(self, job: JobState) -> Mapping[int, History]:
        events, deciding = await self.client.events(job.job_id, _HISTORY_EVENTS, of_clusters=True), job.deciding
        found = {stage.index: History.of_events(events, stage.index) for stage in job.stages}
        failure = found[deciding.index].failure
        # A separate controller keeps the events to itself, and none gives the cause of a failure on the machines.
        if (failure and not failure.text) or (not events and (deciding.status != "STARTING" or job.interruptions)):
            chunks = self.client.logs(job.job_id, follow=False, controller=True, tail=_HISTORY_LINES)
            logged = History.of_log([line async for line in lines_of(chunks)])
            found[deciding.index] = replace(found[deciding.index], failure=logged.failure) if events else logged
        return found

    async def controller_log(self, job: JobState) -> list[str]:
        chunks = self.client.logs(job.job_id, follow=False, controller=True, tail=_CONTROLLER_LINES)
        return [self.mask(line) async for line in lines_of(chunks)]

    def url(self, job_id: int) -> str | None:
        return self.client.server.dashboard(f"jobs/{job_id}")

    def shared(self) -> contextlib.AbstractAsyncContextManager[JobBackend]:
        return Sharing(self.client, self._poller_key(), self._new_pollers, PolledBackend)

    async def close_own(self) -> None:
        """Close what it has opened besides its client."""
        return None

    def __str__(self) -> str:
        return self.client.server.url

    def _poller_key(self) -> Hashable:
        return "managed"

    def _once(self) -> RestClient:
        """Return a client that neither retries nor logs, for calls that only save a status check."""
        return self.client.on_link(self.client.link, Notes(), None, 0)

    def _new_pollers(self, client: RestClient) -> _Pollers:
        return _Pollers(lambda notes: self._through(for_a_poller(client, notes)))

    def _through(self, client: RestClient) -> ManagedBackend:
        """Return the same jobs, read through another client and with its log."""
        return ManagedBackend(client)

    async def _live(self, **filters: Any) -> list[JobState]:
        try:
            return [job for job in await self.peek(skip_finished=True, **filters) if not job.ended]
        except ControllerIdle:
            return []

    async def _is_consolidated(self, job_id: int) -> bool:
        """Return whether the jobs controller runs inside the API server, which only then has a job's events."""
        return bool(await self.client.events(job_id, 1))

    async def _may_be_handed_over(self, job: JobState) -> bool:
        try:
            if not (controller := await self.client.controller()) or controller["status"] != "UP":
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

    async def _wait_for_room(self, most_in_flight: int | None) -> None:
        """Wait until few launches are in flight. They share the server's workers with all status calls and cancels."""
        give_up, pause = anyio.current_time() + self.client.retry_timeout, _FIRST_WAIT
        while most_in_flight and anyio.current_time() < give_up:
            if (count := len(await self.client.in_flight(JOB_LAUNCH))) < most_in_flight:
                return
            if pause == _FIRST_WAIT:
                self.client.log.info("Waiting to launch: SkyPilot is still working on %d others of ours.", count)
            await asyncio.sleep(pause * random.uniform(0.5, 1.5))
            pause = min(pause * 1.5, _LONGEST_WAIT)

    async def _warn_of_surprises(self, plan: LaunchPlan, name: str) -> None:
        """Warn where SkyPilot will silently do something other than what was asked."""
        info, asked, log = await self.client.info(), self.client.identity, self.client.log
        if info.ignores(asked):
            log.warning(
                "SkyPilot files this job under %s (%s), whom the connection's credentials name, and not under %s. "
                "To act as that user, set the connection's extra `impersonate`.",
                *(info.user_name, info.user_id, asked.name),
            )
        if plan.spec.header.get("execution") == "parallel" and f"-0.{plan.spec.name}" in str(plan.spec.tasks):
            log.warning(
                "The group is launched as %s, so its members' addresses do not end in .%s. "
                "Write ${SKYPILOT_JOBGROUP_NAME} for that.",
                *(name, plan.spec.name),
            )


class _Pollers:
    """What the triggers of an event loop share on one server, as one user. ``new_backend`` takes a poller's log."""

    def __init__(self, new_backend: Callable[[Notes], ManagedBackend]) -> None:
        notes = Notes()
        self._backend = new_backend(notes)
        self.states: Poller[int, JobState] = Poller(self._states_by_id, notes)
        self.names: Poller[str, list[JobState]] = Poller(NameIndex(self._backend).read, notes)
        self.served = {kind: self._serve_poller(kind, Notes()) for kind in (POOL, SERVICE)}
        self.hints = Ration(_HINT_GAP)

    async def aclose(self) -> None:
        await self.states.aclose()
        await self.names.aclose()
        for poller in self.served.values():
            await poller.aclose()
        await self._backend.close_own()

    def _serve_poller(self, kind: Kind, notes: Notes) -> Poller[str, Row]:
        return Poller(partial(for_a_poller(self._backend.client, notes).serve_status, kind), notes)

    async def _states_by_id(self, job_ids: list[int]) -> dict[int, JobState]:
        return {job.job_id: job for job in await self._backend.states(job_ids)}


class PolledBackend(ManagedBackend):
    """Managed jobs, pools and services whose states come from the pollers that an event loop's triggers share."""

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

    def serve_schedule(self, kind: Kind, name: str, interval: float) -> PollSchedule:
        return self._served[kind].schedule([name], interval)

    async def states(self, job_ids: Sequence[int]) -> list[JobState]:
        jobs = await self._states.read(job_ids)
        return [jobs[job_id].masked(self.mask) for job_id in sorted(set(job_ids)) if job_id in jobs]

    async def named(self, name: str) -> list[JobState]:
        return [job.masked(self.mask) for job in (await self._names.read([name]))[name]]

    async def serve_records(self, kind: Kind, names: Sequence[str]) -> dict[str, Row]:
        records = await self._served[kind].read(names)
        return {name: records[name] for name in names if name in records}

    @cached_property
    def _states(self) -> Subscription[int, JobState]:
        return Subscription(self._pollers.states, self.log)

    @cached_property
    def _names(self) -> Subscription[str, list[JobState]]:
        return Subscription(self._pollers.names, self.log)

    @cached_property
    def _served(self) -> dict[Kind, Subscription[str, Row]]:
        return {kind: Subscription(poller, self.log) for kind, poller in self._pollers.served.items()}

    async def _latest_event(self, job_id: int) -> list[Row]:
        await self._pollers.hints.take()
        return await self._once().events(job_id, 1)
