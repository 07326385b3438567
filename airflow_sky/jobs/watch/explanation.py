"""Says why a job does not run, in place of the job table's reason, which is seldom more than "in backoff"."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import anyio

from airflow_sky.client.rest import RestClient
from airflow_sky.client.serve import is_unlisted
from airflow_sky.client.text import one_line
from airflow_sky.client.transport import Link
from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.backends.capacity import describe_free, kinds_in, read_gpus
from airflow_sky.jobs.backends.history import History
from airflow_sky.jobs.model import JobState, Stage
from airflow_sky.jobs.polling.poller import Ration

T = TypeVar("T")

PATIENCE = 20.0  # for one answer
JUST_NOW = 10.0
_GAP, _BURST = 1.0, 8  # for the reads of jobs' events, by all the triggers that share a connection
_SEE_THE_LOG = "Its last launch has failed, and the job's controller log in SkyPilot's dashboard says why"
WAITING = ("PENDING", "STARTING", "RECOVERING")


@dataclass
class _Shared:
    """What the jobs that wait on one connection ask together."""

    turns: Ration = field(default_factory=lambda: Ration(_GAP, _BURST))
    answers: dict[Hashable, tuple[float, asyncio.Task[Any]]] = field(default_factory=dict)  # with when each was asked


_shared: WeakKeyDictionary[Link, _Shared] = WeakKeyDictionary()


@dataclass(frozen=True)
class Explanation:
    """What SkyPilot has said of a job's stages, by their index. None of it is masked yet."""

    about: Hashable = None  # the job's `situation` at the time
    histories: Mapping[int, History] = field(default_factory=dict)
    remarks: Mapping[int, str | None] = field(default_factory=dict)  # on its pool, or on the GPUs that are free

    def applied_to(self, job: JobState, mask: Callable[[str], str]) -> JobState:
        """Return the job with the real reasons for its waits. If it has moved on, only the failures still hold."""
        reasons = {}
        for stage in waiting_stages(job):
            history, remark = self.histories.get(stage.index, History()), self.remarks.get(stage.index)
            if job.pool:
                parts = [stage.reason, f"It is waiting for pool {job.pool}" + (f", which {remark}" if remark else "")]
            elif self.about == situation(job):
                parts = [*_wait_for_machines(stage, history), remark]
            else:
                parts = _wait_for_machines(stage, replace(history, progress=None))
            said = (one_line(mask(it)).rstrip(".") for it in parts if it)
            reasons[stage.index] = ". ".join(filter(None, said)) or None
        stages = (replace(it, reason=reasons.get(it.index, it.reason)) for it in job.stages)
        return replace(job, stages=tuple(stages)) if reasons else job


def waiting_stages(job: JobState) -> list[Stage]:
    """List a managed job's stages for which SkyPilot has begun to look for machines, and that do not run."""
    return [it for it in job.stages if it.status in WAITING and it.submitted_at is not None]


def situation(job: JobState) -> Hashable:
    """Return what must be the same for an explanation still to hold."""
    return job.job_id, job.name, job.interruptions, tuple((it.status, it.reason) for it in job.stages)


async def explain(backend: JobBackend, job: JobState, max_age: float = JUST_NOW) -> Explanation:
    """Ask why a job waits, and what has interrupted it. What cannot be read soon is left out.

    ``max_age`` is that of an answer on pools or GPUs that another job has got.
    """
    if not (backend.pages_jobs and (client := backend.api_client)):
        return Explanation()
    histories: Mapping[int, History] = {}
    if job.interruptions or not job.pool:
        await _shared.setdefault(client.link, _Shared()).turns.take()
        histories = await _briefly(lambda: backend.histories(job)) or {}
    remarks = {}
    for stage in waiting_stages(job):
        if pool := job.pool:
            remarks[stage.index] = await _ask_once(client, pool, partial(_describe_pool, client, pool), max_age)
        elif _waits_for_a_node(histories.get(stage.index, History())) and (kinds := kinds_in(stage.resources)):
            gpus = await _ask_once(client, None, partial(read_gpus, client), max_age)
            remarks[stage.index] = describe_free(gpus or [], kinds)
    return Explanation(situation(job), histories, remarks)


async def explain_wait(backend: JobBackend, job: JobState) -> str:
    """Return the job's status and the reason for it, as sentences."""
    stage = (await explain(backend, job)).applied_to(job, backend.mask).deciding
    return f"Job {job} is {stage.status}" + (f": {stage.reason.rstrip('.')}." if stage.reason else ".")


def _wait_for_machines(stage: Stage, history: History) -> list[str | None]:
    """Return what SkyPilot does about a stage, and why its last attempt has failed."""
    failure = str(history.failure or "")
    if stage.status == "PENDING":
        is_in_backoff = history.failure or "backoff" in (stage.reason or "")
        return [stage.reason, failure or (_SEE_THE_LOG if is_in_backoff else None)]
    earlier = f"The last attempt has failed: {failure}" if failure and not history.has_machines else None
    if stage.status == "RECOVERING":
        return [stage.reason, history.progress, earlier]
    return [history.progress or stage.reason, earlier]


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
        answers[key] = now, asyncio.create_task(_briefly(read))
    answer: T | None = await asyncio.shield(answers[key][1])
    return answer


async def _briefly(read: Callable[[], Awaitable[T]]) -> T | None:
    """Read what only explains a wait. No failure of that may count as an outage."""
    with anyio.move_on_after(PATIENCE), contextlib.suppress(Exception):
        return await read()
    return None
