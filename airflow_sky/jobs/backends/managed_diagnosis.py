"""Reads why a managed job waits or was interrupted: from its events, its controller's log, its pool and the GPUs."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import anyio

from airflow_sky.client.lines import lines_of
from airflow_sky.client.patience import ask_briefly
from airflow_sky.client.rest import RestClient, Row
from airflow_sky.client.serve import is_unlisted
from airflow_sky.client.transport import Link
from airflow_sky.jobs.backends.base import Diagnosis, Remarks
from airflow_sky.jobs.backends.capacity import describe_free, kinds_in, read_gpus
from airflow_sky.jobs.backends.history import History
from airflow_sky.jobs.model import RUNNING, JobState, is_final, waiting_stages
from airflow_sky.jobs.polling.poller import RateLimiter
from airflow_sky.jobs.polling.schedule import HINT_PATIENCE
from airflow_sky.jobs.polling.shared import for_a_hint

T = TypeVar("T")

PATIENCE = 20.0  # for one answer. It only explains a wait, so no failure of it may count as an outage.
_GAP, _BURST = 1.0, 8  # for the reads of jobs' events, by all the triggers that share a connection
_CONTROLLER_LINES, _LATEST_EVENTS = 30, 20
_HISTORY_LINES, _HISTORY_EVENTS = 400, 200


@dataclass
class _Shared:
    """What the jobs that wait on one connection ask together."""

    turns: RateLimiter = field(default_factory=lambda: RateLimiter(_GAP, _BURST))
    answers: dict[Hashable, tuple[float, asyncio.Task[Any]]] = field(default_factory=dict)  # with when each was asked


_shared: WeakKeyDictionary[Link, _Shared] = WeakKeyDictionary()


class ManagedDiagnosis(Diagnosis):
    """What an API server knows of its managed jobs."""

    def __init__(self, client: RestClient) -> None:
        self._client = client

    async def events(self, job: JobState, limit: int | None = None) -> list[Row]:
        return await self._client.events(job.job_id, limit)

    async def is_in_first_attempt(self, job: JobState) -> bool | None:
        if len(job.stages) > 1:
            return None
        read = partial(for_a_hint(self._client).events, job.job_id, _LATEST_EVENTS)
        events = await ask_briefly(read, HINT_PATIENCE) or []
        statuses = [str(event.get("new_status")) for event in events]  # newest first
        if statuses and is_final(statuses[0]):
            return False
        is_first = statuses[:1] == [RUNNING] and {"PENDING", "SUBMITTED", "STARTING"}.issuperset(statuses[1:])
        return True if is_first and len(statuses) < _LATEST_EVENTS else None

    async def histories(self, job: JobState) -> Mapping[int, History]:
        events, deciding = await self._client.events(job.job_id, _HISTORY_EVENTS, of_clusters=True), job.deciding
        found = {stage.index: History.of_events(events, stage.index) for stage in job.stages}
        failure = found[deciding.index].failure
        # A separate controller keeps the events to itself, and none gives the cause of a failure on the machines.
        if (failure and not failure.text) or (not events and (deciding.status != "STARTING" or job.interruptions)):
            chunks = self._client.logs(job.job_id, follow=False, controller=True, tail=_HISTORY_LINES)
            logged = History.of_log([line async for line in lines_of(chunks)])
            found[deciding.index] = replace(found[deciding.index], failure=logged.failure) if events else logged
        return found

    async def controller_log(self, job: JobState) -> list[str]:
        chunks = self._client.logs(job.job_id, follow=False, controller=True, tail=_CONTROLLER_LINES)
        return [line async for line in lines_of(chunks)]

    async def why_it_waits(self, job: JobState, max_age: float) -> tuple[Mapping[int, History], Remarks]:
        client, remarks = self._client, {}
        histories: Mapping[int, History] = {}
        if job.interruptions or not job.pool:
            await _shared.setdefault(client.link, _Shared()).turns.take()
            histories = await ask_briefly(lambda: self.histories(job), PATIENCE, Exception) or {}
        for stage in waiting_stages(job):
            if pool := job.pool:
                remarks[stage.index] = await _ask_once(client, pool, partial(_describe_pool, client, pool), max_age)
            elif _waits_for_a_node(histories.get(stage.index, History())) and (kinds := kinds_in(stage.resources)):
                gpus = await _ask_once(client, None, partial(read_gpus, client), max_age)
                remarks[stage.index] = describe_free(gpus or [], kinds)
        return histories, remarks


def _waits_for_a_node(history: History) -> bool:
    """Return whether a stage's pods have no node. Once they have one, they hold some of its GPUs themselves."""
    failure, progress = history.failure.text if history.failure else "", (history.progress or "").lower()
    is_short = "Kubernetes" in failure and "ErrImage" not in failure
    return not history.has_machines and (is_short or "kubernetes" in progress or "queue" in progress)


async def _describe_pool(client: RestClient, name: str) -> str:
    """Say why a pool takes no job, as the end of a sentence about it."""
    pools = [pool for pool in await client.pool_status([name]) if pool["name"] == name]
    if any(map(is_unlisted, pools)):
        return "SkyPilot cannot describe just now"
    statuses = sorted(str(worker["status"]) for pool in pools for worker in pool["replica_info"])
    if "READY" in statuses:
        return f"has no free worker that fits it ({statuses.count('READY')} READY)"
    return f"has no READY worker ({', '.join(statuses) or 'it has none at all'})" if pools else "does not exist"


async def _ask_once(client: RestClient, key: Hashable, read: Callable[[], Awaitable[T]], max_age: float) -> T | None:
    """Return an answer that all jobs on a connection share. The key is a pool's name, or None for the GPUs."""
    answers, now = _shared.setdefault(client.link, _Shared()).answers, anyio.current_time()
    if key not in answers or (answers[key][1].done() and now >= answers[key][0] + max_age):
        answers[key] = now, asyncio.create_task(ask_briefly(read, PATIENCE, Exception))
    answer: T | None = await asyncio.shield(answers[key][1])
    return answer
