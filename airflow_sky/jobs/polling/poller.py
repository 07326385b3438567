"""Makes one request for all that a process watches on a server. It costs the same for 1 job and 1,000."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import anyio

from airflow_sky.errors import SkyUnavailableError

K = TypeVar("K", int, str)
V = TypeVar("V")

SOON = 3.0  # the interval for status checks that cannot wait, such as the one that confirms a cancel
_EARLY_POLLS = 5  # at once, which is enough for the whole life of a short job
_GATHER = 0.2  # how long a poll that is due waits for more watchers to join it
_SLICE = 50  # watchers woken at once, since the loop serves nobody else until they have all run
_TELL_AFTER = 120.0  # while a poll is slow, its watchers hear of it this often, and each decides how long to wait
_GIVE_UP_AFTER = 3600.0


@dataclass
class Answer(Generic[K, V]):
    """The values or the error from one poll, and the lines that it logged."""

    values: Mapping[K, V] = field(default_factory=dict)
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


class RateLimiter:
    """Lets ``burst`` callers go at once, and after that one every ``gap`` seconds."""

    def __init__(self, gap: float, burst: int = 1) -> None:
        self._gap, self._credit = gap, gap * (burst - 1)
        self._used_until, self._turn = -float("inf"), asyncio.Lock()

    async def take(self) -> None:
        """Wait for a turn. A caller that is cancelled meanwhile uses none."""
        async with self._turn:
            await anyio.sleep_until(self._used_until - self._credit)
            self._used_until = max(self._used_until, anyio.current_time()) + self._gap


Askers = dict[asyncio.Future[Answer[K, V]], tuple[Sequence[K], float]]


class Poller(Generic[K, V]):
    """Calls ``read`` once for the keys of all its watchers, such as their jobs' ids."""

    def __init__(self, read: Callable[[list[K]], Awaitable[Mapping[K, V]]], notes: Notes) -> None:
        self._read: Callable[[list[K]], Awaitable[Mapping[K, V]]] = read
        self._notes = notes
        self.early_polls = RateLimiter(SOON, _EARLY_POLLS)  # the budget for polls that come before they are due
        self._waiting: Askers[K, V] = {}
        self._due, self._sooner = float("inf"), asyncio.Event()
        self._began = self._ended = -float("inf")  # the last poll
        self._task: asyncio.Task[None] | None = None

    async def ask(self, keys: Sequence[K], interval: float, since: float) -> Answer[K, V]:
        """Wait for the next poll's answer. If the server keeps up, polls start at most ``interval`` apart.

        :param since: When the watcher came. A poll that began earlier may lack its job.
        """
        loop = asyncio.get_running_loop()
        due = max(self._began + interval, self._ended + interval / 10, loop.time() + min(interval, _GATHER))
        if due < self._due:
            self._due = due
            self._sooner.set()
        if self._task is None:
            self._task = contextvars.Context().run(loop.create_task, self._run())  # not in this caller's log context
        future = loop.create_future()
        self._waiting[future] = keys, since
        try:
            answer: Answer[K, V] = await future
            return answer
        finally:
            self._waiting.pop(future, None)

    async def aclose(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task], timeout=5)

    async def _run(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            while (left := self._due - loop.time()) > 0.001:
                self._sooner.clear()
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._sooner.wait(), min(left, 3600))
            batch, self._waiting, self._due = self._waiting, {}, float("inf")
            if not batch:
                continue
            self._began = loop.time()
            keys = {key for own, _ in batch.values() for key in own}
            poll = asyncio.create_task(self._poll(sorted(keys)))
            try:
                await self._await_poll(poll, batch, keys)
            finally:
                poll.cancel()

    async def _await_poll(self, poll: asyncio.Task[Answer[K, V]], batch: Askers[K, V], keys: set[K]) -> None:
        """Answer the batch. Watchers who hear that the poll is slow ask again, and get its answer when it comes."""
        loop, slow = asyncio.get_running_loop(), False
        while not (await asyncio.wait([poll], timeout=_TELL_AFTER))[0]:
            age, slow = loop.time() - self._began, True
            error = SkyUnavailableError(f"SkyPilot has been working on the status request for {age:.0f} s.")
            await _give(Answer(error=error, notes=self._notes.take()), [*batch, *self._waiting])
            if age > _GIVE_UP_AFTER:
                return
        again: list[asyncio.Future[Any]]
        waiting = self._waiting.items() if slow else ()
        again = [future for future, (own, since) in waiting if since <= self._began and keys.issuperset(own)]
        self._ended = loop.time()
        await _give(poll.result(), [*batch, *again])

    async def _poll(self, keys: list[K]) -> Answer[K, V]:
        answer: Answer[K, V] = Answer()
        try:
            answer.values = await self._read(keys)
        except Exception as error:
            answer.error = error
        answer.notes = self._notes.take()
        return answer


async def _give(answer: Answer[Any, Any], futures: list[asyncio.Future[Any]]) -> None:
    for count, future in enumerate(futures, 1):
        if not future.done():
            future.set_result(answer)
        if count % _SLICE == 0:
            await asyncio.sleep(0)
