"""One watcher's use of a poller."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Generic

import anyio

from airflow_sky.client.retry import Log
from airflow_sky.errors import SkyError
from airflow_sky.jobs.polling.poller import SOON, Answer, K, Poller, V
from airflow_sky.jobs.polling.schedule import Expected, PollSchedule


class Subscription(Generic[K, V]):
    """Waits for a poller's next answer, and hands it to the read that follows."""

    def __init__(self, poller: Poller[K, V], log: Log) -> None:
        self._poller: Poller[K, V] = poller
        self._log, self._since = log, anyio.current_time()
        self._fresh: tuple[Sequence[K], Answer[K, V]] | None = None

    def schedule(
        self, keys: Sequence[K], interval: float, hints: Callable[[], PollSchedule | None] | None = None
    ) -> PollSchedule:
        """Return a schedule whose every pause ends with a poll.

        :param hints: Gives a schedule whose pause ends when an early look is worth while, if the watcher may hurry.
        """

        async def next_poll(expected: Expected = Expected.NOTHING) -> None:
            if hints and (hint := hints()):
                self._fresh = keys, await self._ask_sooner_at_a_hint(keys, interval, hint, expected)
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
        answer = fresh[1] if fresh and list(fresh[0]) == list(keys) else await self._ask(keys, SOON)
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
        self, keys: Sequence[K], interval: float, hint: PollSchedule, expected: Expected
    ) -> Answer[K, V]:
        waiting: anyio.CancelScope = anyio.CancelScope()

        async def await_hint() -> None:
            await hint(expected)
            await self._poller.early_polls.take()
            waiting.cancel()

        with waiting:
            hinting = asyncio.create_task(await_hint())
            try:
                return await self._ask(keys, interval)
            finally:
                hinting.cancel()
        return await self._ask(keys, 0)  # a poll that was under way may be older than the hint
