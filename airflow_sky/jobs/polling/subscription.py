"""One watcher's use of a poller, and the budget within which a few watchers may look sooner than it is due."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, NamedTuple

import anyio

from airflow_sky.client.retry import Log
from airflow_sky.errors import SkyError
from airflow_sky.jobs.polling.poller import Answer, K, Poller, V
from airflow_sky.jobs.polling.schedule import Expected, PollSchedule

FEW = 8  # among more jobs than this one is always changing, so nobody hurries
_SOON = 3.0  # the interval for status checks that cannot wait, such as the one that confirms a cancel
_EARLY_POLLS = 5  # at once, which is enough for the whole life of a short job


class Ration:
    """Lets ``burst`` callers go at once, and after that one every ``gap`` seconds."""

    def __init__(self, gap: float, burst: int = 1) -> None:
        self._gap, self._credit = gap, gap * (burst - 1)
        self._used_until, self._turn = -float("inf"), asyncio.Lock()

    async def take(self) -> None:
        """Wait for a turn. A caller that is cancelled meanwhile uses none."""
        async with self._turn:
            await anyio.sleep_until(self._used_until - self._credit)
            self._used_until = max(self._used_until, anyio.current_time()) + self._gap


class Hurry(NamedTuple):
    """What lets a watcher bring a poll forward."""

    is_allowed: Callable[[], bool]
    hints: PollSchedule  # its pause ends when a look is worth while
    polls: Ration


def early_polls() -> Ration:
    """Return a budget for one poller's polls that come before they are due."""
    return Ration(_SOON, _EARLY_POLLS)


class Subscription(Generic[K, V]):
    """Waits for a poller's next answer, and hands it to the read that follows."""

    def __init__(self, poller: Poller[K, V], log: Log) -> None:
        self._poller: Poller[K, V] = poller
        self._log, self._since = log, anyio.current_time()
        self._fresh: tuple[Sequence[K], Answer[K, V]] | None = None

    def schedule(self, keys: Sequence[K], interval: float, hurry: Hurry | None = None) -> PollSchedule:
        """Return a schedule whose every pause ends with a poll."""

        async def next_poll(expected: Expected = Expected.NOTHING) -> None:
            if hurry and hurry.is_allowed():
                self._fresh = keys, await self._ask_sooner_at_a_hint(keys, interval, hurry, expected)
            else:
                self._fresh = keys, await self._ask(keys, interval)

        return next_poll

    @property
    def has_answer(self) -> bool:
        """Whether a pause has just ended with an answer, which has not been read."""
        return self._fresh is not None

    async def read(self, keys: Sequence[K]) -> Mapping[K, V]:
        """Return the values from the poll that has just ended a pause, or else from one that comes soon."""
        fresh, self._fresh = self._fresh, None
        answer = fresh[1] if fresh and list(fresh[0]) == list(keys) else await self._ask(keys, _SOON)
        for note in answer.notes:
            self._log.warning("%s", note)
        if isinstance(answer.error, SkyError):  # a copy, since each watcher adds to its traceback
            raise copy.copy(answer.error)
        if answer.error:
            raise RuntimeError("The status could not be read.") from answer.error
        return answer.values

    async def _ask(self, keys: Sequence[K], interval: float) -> Answer[K, V]:
        return await self._poller.ask(keys, interval, self._since)

    async def _ask_sooner_at_a_hint(
        self, keys: Sequence[K], interval: float, hurry: Hurry, expected: Expected
    ) -> Answer[K, V]:
        waiting: anyio.CancelScope = anyio.CancelScope()

        async def await_hint() -> None:
            await hurry.hints(expected)
            await hurry.polls.take()
            waiting.cancel()

        with waiting:
            hinting = asyncio.create_task(await_hint())
            try:
                return await self._ask(keys, interval)
            finally:
                hinting.cancel()
        return await self._ask(keys, 0)  # a poll that was under way may be older than the hint
