"""Keeps jobs' output from flooding a triggerer, whose every trigger waits while one of them logs."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import anyio

BYTES_PER_SECOND = 64_000  # Airflow reads 4 kB of a triggerer's log in each turn of a loop that queries its database
_BURST = 4.0  # seconds' worth
_MOST_BACKLOG = 32_000  # the socket holds 208 kB, and one write can be 128 kB
_FINAL_READS, _CHECKS = 3, 4
_POLL, _LONGEST_DRAIN = 0.05, 60.0


class LogBudget:
    """Limits how fast the triggers of a process write to their logs.

    All of them share it. ``backlog`` counts the bytes logged that Airflow has not read.
    """

    def __init__(self, backlog: Callable[[], int]) -> None:
        self._backlog, self._turn = backlog, asyncio.Lock()
        self._paid_until = -float("inf")

    async def spend(self, size: int) -> None:
        """Wait until that many bytes may be logged."""
        async with self._turn:
            await anyio.sleep_until(self._paid_until - _BURST)
            while self._backlog() > _MOST_BACKLOG:
                await asyncio.sleep(_POLL)
            self._paid_until = max(self._paid_until, anyio.current_time()) + size / BYTES_PER_SECOND

    async def drain(self) -> None:
        """Wait until Airflow has read what has been logged so far. Other triggers may go on logging."""
        left = before = self._backlog()
        with anyio.move_on_after(_LONGEST_DRAIN):
            while left > 0:
                await asyncio.sleep(_POLL)
                now = self._backlog()
                left, before = left - max(0, before - now), now


@dataclass(frozen=True)
class LogLimits:
    """Limits how much a triggerer writes to logs, and how many logs it follows or reads whole at once."""

    budget: LogBudget
    live: asyncio.Semaphore | None = None
    final: asyncio.Semaphore | None = None
    silence: asyncio.Semaphore | None = None  # for the reads that no_output_timeout needs
    cost: asyncio.Semaphore | None = None  # and max_cost, which a log that hangs must not hold up


_limits: WeakKeyDictionary[asyncio.AbstractEventLoop, LogLimits] = WeakKeyDictionary()


def shared_log_limits(live_logs: int, backlog: Callable[[], int]) -> LogLimits:
    """Return the limits that all the triggers of this event loop share. ``backlog`` is as in `LogBudget`."""
    if (loop := asyncio.get_running_loop()) not in _limits:
        slots = map(asyncio.Semaphore, (live_logs, _FINAL_READS, _CHECKS, _CHECKS))
        _limits[loop] = LogLimits(LogBudget(backlog), *slots)
    return _limits[loop]
