"""Makes one request for all the jobs that a process watches on a server. It costs the same for 1 job and 1,000."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from airflow_sky.errors import SkyUnavailableError
from airflow_sky.jobs.model import JobState

_GATHER = 0.2  # how long a poll that is due waits for more watchers to join it
_SLICE = 50  # watchers woken at once, since the loop serves nobody else until they have all run
_TELL_AFTER = 120.0  # while a poll is slow, its watchers hear of it this often, and each decides how long to wait
_GIVE_UP_AFTER = 3600.0


@dataclass
class Answer:
    """The jobs or the error from one poll, and the lines that it logged."""

    jobs: dict[int, JobState] = field(default_factory=dict)
    error: Exception | None = None
    notes: list[str] = field(default_factory=list)


class Notes:
    """The poller's log. A line that it wrote itself would land in one task's log, so each watcher is handed them."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def info(self, message: str, /, *args: Any) -> None:
        self.lines.append(message % args)

    warning = info

    def take(self) -> list[str]:
        """Return the lines so far, and forget them."""
        lines, self.lines = self.lines, []
        return lines


Askers = dict[asyncio.Future[Answer], Sequence[int]]


class StatusPoller:
    """Reads the states of all its watchers' jobs in one request. ``close`` closes what ``states`` has opened."""

    def __init__(
        self,
        states: Callable[[Sequence[int]], Awaitable[list[JobState]]],
        notes: Notes,
        close: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self._states, self._notes, self._close = states, notes, close
        self._waiting: Askers = {}
        self._due, self._sooner = float("inf"), asyncio.Event()
        self._began = self._ended = -float("inf")  # the last poll
        self._task: asyncio.Task[None] | None = None

    async def ask(self, job_ids: Sequence[int], interval: float) -> Answer:
        """Wait for the next poll's answer. If the server keeps up, polls start at most ``interval`` apart."""
        loop = asyncio.get_running_loop()
        due = max(self._began + interval, self._ended + interval / 10, loop.time() + _GATHER)
        if due < self._due:
            self._due = due
            self._sooner.set()
        if self._task is None:
            self._task = contextvars.Context().run(loop.create_task, self._run())  # not in this caller's log context
        future = loop.create_future()
        self._waiting[future] = job_ids
        try:
            answer: Answer = await future
            return answer
        finally:
            self._waiting.pop(future, None)

    async def aclose(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task], timeout=5)
        if self._close:
            await self._close()

    async def _run(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            while (left := self._due - loop.time()) > 0:
                self._sooner.clear()
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._sooner.wait(), min(left, 3600))
            batch, self._waiting, self._due = self._waiting, {}, float("inf")
            if not batch:
                continue
            self._began = loop.time()
            job_ids = {job_id for ids in batch.values() for job_id in ids}
            poll = asyncio.create_task(self._poll(sorted(job_ids)))
            try:
                await self._await_poll(poll, batch, job_ids)
            finally:
                poll.cancel()

    async def _await_poll(self, poll: asyncio.Task[Answer], batch: Askers, job_ids: set[int]) -> None:
        """Answer the batch. Watchers who hear that the poll is slow ask again, and get its answer when it comes."""
        loop, slow = asyncio.get_running_loop(), False
        while not (await asyncio.wait([poll], timeout=_TELL_AFTER))[0]:
            age, slow = loop.time() - self._began, True
            error = SkyUnavailableError(f"SkyPilot has been working on the status request for {age:.0f} s.")
            await _give(Answer(error=error, notes=self._notes.take()), [*batch, *self._waiting])
            if age > _GIVE_UP_AFTER:
                return
        again = [future for future, ids in self._waiting.items() if job_ids.issuperset(ids)] if slow else []
        self._ended = loop.time()
        await _give(poll.result(), [*batch, *again])

    async def _poll(self, job_ids: list[int]) -> Answer:
        answer = Answer()
        try:
            answer.jobs = {job.job_id: job for job in await self._states(job_ids)}
        except Exception as error:
            answer.error = error
        answer.notes = self._notes.take()
        return answer


async def _give(answer: Answer, futures: list[asyncio.Future[Answer]]) -> None:
    for count, future in enumerate(futures, 1):
        if not future.done():
            future.set_result(answer)
        if count % _SLICE == 0:
            await asyncio.sleep(0)
