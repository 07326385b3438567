"""Keeps the reasons for a task's waiting jobs current, and ends a job that cannot get better by waiting."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import anyio

from airflow_sky.client.text import one_line
from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.backends.managed_diagnosis import PATIENCE
from airflow_sky.jobs.limits import NO_IMAGE, LimitReached
from airflow_sky.jobs.model import OOM_KILLED, WAITING, JobState, Stage, waiting_stages
from airflow_sky.jobs.watch.explanation import JUST_NOW, Explanation, explain, situation

_HOLD_UP = 5.0  # for how long a status check waits for an answer
_USUAL_WAIT = 20.0  # a start, or a wait for a pool's worker, is not asked about sooner
_LONGEST_PAUSE, _SHARED_FOR = 300.0, 60.0
_YOUNG_RUN = 600.0  # a run that is older has outlived whatever ended the earlier ones
_NOTHING = Explanation()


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
            await asyncio.wait(asked, timeout=PATIENCE if afresh else _HOLD_UP)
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
            if history.was_out_of_memory and (stage.status in WAITING or _is_young(stage)):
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
        if not last.answer.done():
            return False
        if job.interruptions > last.job.interruptions:
            return True
        has_changed, age = situation(last.job) != situation(job), now - last.asked_at
        return bool(waiting) and age > (last.pause if has_changed else max(last.pause, _USUAL_WAIT))

    def _ask(self, job: JobState, afresh: bool) -> asyncio.Task[Explanation]:
        if last := self._asked.get(job.job_id):
            last.answer.cancel()
        pause = min(2 * last.pause, _LONGEST_PAUSE) if last and last.job.interruptions == job.interruptions else 1.0
        answer = asyncio.create_task(explain(self._backend, job, JUST_NOW if afresh else _SHARED_FOR))
        self._asked[job.job_id] = _Question(job, anyio.current_time(), answer, pause)
        return answer


def _is_young(stage: Stage) -> bool:
    return time.time() - (stage.recovered_at or -math.inf) < _YOUNG_RUN
