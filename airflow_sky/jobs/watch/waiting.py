"""Says why a job does not run, in place of the job table's reason, and ends one that cannot get better by waiting."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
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
from airflow_sky.jobs.limits import NO_IMAGE, LimitReached
from airflow_sky.jobs.model import OOM_KILLED, JobState, Stage
from airflow_sky.jobs.polling.poller import Ration

T = TypeVar("T")

_PATIENCE, _HOLD_UP = 20.0, 5.0  # for one answer, and for how long of that a status check waits
_USUAL_WAIT = 20.0  # a start, or a wait for a pool's worker, is not asked about sooner
_LONGEST_PAUSE, _SHARED_FOR, _JUST_NOW = 300.0, 60.0, 10.0
_GAP, _BURST = 1.0, 8  # for the reads of jobs' events, by all the triggers that share a connection
_YOUNG_RUN = 600.0  # a run that is older has outlived whatever ended the earlier ones
_SEE_THE_LOG = "Its last launch has failed, and the job's controller log in SkyPilot's dashboard says why"
_WAITING = ("PENDING", "STARTING", "RECOVERING")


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


_NOTHING = Explanation()


def waiting_stages(job: JobState) -> list[Stage]:
    """List a managed job's stages for which SkyPilot has begun to look for machines, and that do not run."""
    return [it for it in job.stages if it.status in _WAITING and it.submitted_at is not None]


def situation(job: JobState) -> Hashable:
    """Return what must be the same for an explanation still to hold."""
    return job.job_id, job.name, job.interruptions, tuple((it.status, it.reason) for it in job.stages)


async def explain(backend: JobBackend, job: JobState, max_age: float = _JUST_NOW) -> Explanation:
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


@dataclass
class _Question:
    """The last that was asked about a job."""

    job: JobState
    asked_at: float
    answer: asyncio.Task[Explanation]
    pause: float  # before the next. It doubles while a wait goes on.


class WaitCheck:
    """Explains the waits of the jobs that one task watches. It asks when their state changes, and now and then."""

    def __init__(self, backend: JobBackend) -> None:
        self._backend, self._began = backend, anyio.current_time()
        self._asked: dict[int, _Question] = {}
        self._known: dict[int, Explanation] = {}
        self._new: set[int] = set()  # the jobs whose answer has come since the last status check
        self._killed: set[tuple[int, int, int]] = set()  # the job, stage and run of each OOM kill that the table showed

    async def explained(self, jobs: Sequence[JobState], afresh: bool = False) -> list[JobState]:
        """Return the jobs with their real reasons. ``afresh`` asks again, as before a job is given up."""
        if asked := [self._ask(job, afresh) for job in jobs if self._is_due(job, afresh)]:
            await asyncio.wait(asked, timeout=_PATIENCE if afresh else _HOLD_UP)
        answers = {job_id: it.answer.result() for job_id, it in self._asked.items() if it.answer.done()}
        self._new = {job_id for job_id, answer in answers.items() if answer is not self._known.get(job_id)}
        self._known |= answers
        for job in jobs:
            killed = (it for it in job.stages if it.status == "RECOVERING" and OOM_KILLED in (it.reason or ""))
            self._killed.update((job.job_id, it.index, it.recoveries) for it in killed)
        return [self._known.get(it.job_id, _NOTHING).applied_to(it, self._backend.mask) for it in jobs]

    def check(self, job: JobState, max_recoveries: int | None) -> None:
        """Raise `LimitReached` if an explained job has no image, or keeps running out of memory."""
        histories = self._known.get(job.job_id, _NOTHING).histories
        for stage in (it for it in job.stages if not it.ended and it.index in histories):
            history = histories[stage.index]
            is_current = job.job_id in self._new and stage.status == "PENDING" and not history.progress
            if is_current and history.failure and history.failure.lacks_its_image:
                said = one_line(self._backend.mask(str(history.failure)))
                raise LimitReached(
                    NO_IMAGE, f"Job {job} cannot start, as its image does not exist. {said}".rstrip(". ") + "."
                )
            if history.was_out_of_memory and (stage.status in _WAITING or _is_young(stage)):
                seen = sum(it[:2] == (job.job_id, stage.index) for it in self._killed)
                times = max(seen, history.oom_kills)
                if times > 1 or (max_recoveries is not None and job.interruptions > max_recoveries):
                    how_often = f"{times} times" if times > 1 else f"once, and max_recoveries is {max_recoveries}"
                    raise LimitReached(
                        OOM_KILLED,
                        f"Job {job} has run out of memory: Kubernetes reports its container {OOM_KILLED} {how_often}. "
                        "Raise its `memory` and any limit on it, or give the task a fallback on 137.",
                    )

    def close(self) -> None:
        """Withdraw the questions that are still open."""
        for question in self._asked.values():
            question.answer.cancel()

    def _is_due(self, job: JobState, afresh: bool) -> bool:
        if job.ended or not ((waiting := waiting_stages(job)) or job.interruptions):
            return False
        if afresh:
            return True
        last, now = self._asked.get(job.job_id), anyio.current_time()
        if last is None:
            is_usual = job.pool or all(it.status == "STARTING" for it in waiting)
            return bool(job.interruptions) or not is_usual or now > self._began + _USUAL_WAIT
        if not last.answer.done() or job.interruptions > last.job.interruptions:
            return last.answer.done()
        has_changed, age = situation(last.job) != situation(job), now - last.asked_at
        return bool(waiting) and age > (last.pause if has_changed else max(last.pause, _USUAL_WAIT))

    def _ask(self, job: JobState, afresh: bool) -> asyncio.Task[Explanation]:
        if last := self._asked.get(job.job_id):
            last.answer.cancel()
        pause = min(2 * last.pause, _LONGEST_PAUSE) if last and last.job.interruptions == job.interruptions else 1.0
        answer = asyncio.create_task(explain(self._backend, job, _JUST_NOW if afresh else _SHARED_FOR))
        self._asked[job.job_id] = _Question(job, anyio.current_time(), answer, pause)
        return answer


def _is_young(stage: Stage) -> bool:
    return time.time() - (stage.recovered_at or -math.inf) < _YOUNG_RUN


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
        return "SkyPilot cannot list the workers of just now"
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
    with anyio.move_on_after(_PATIENCE), contextlib.suppress(Exception):
        return await read()
    return None
