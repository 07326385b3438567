"""Decides when the watch loop makes its next status check."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Awaitable, Callable
from typing import Protocol

import anyio

from airflow_sky.errors import SkyError

_HURRIED = 2.0
_HINTS_PER_CHECK, _HINT_PATIENCE = 4, 10.0


class PollSchedule(Protocol):
    """Waits between two status checks."""

    async def __call__(self, hurry: bool) -> None:
        """Return when a status check is due. ``hurry`` says that the jobs have ended, and are only cleaning up."""


class FixedSchedule:
    """Makes the first status check due at once, and the later ones about ``interval`` apart."""

    def __init__(self, interval: float) -> None:
        self._interval, self._first = interval, True

    async def __call__(self, hurry: bool) -> None:
        if not self._first:
            await asyncio.sleep((min(self._interval, _HURRIED) if hurry else self._interval) * random.uniform(0.9, 1))
        self._first = False


class EventSchedule(FixedSchedule):
    """Polls a cheap ``hint``, and makes the expensive status check due when that changes, or every few intervals.

    A young job is asked about more often, so that a short one is not waited for longer than it ran.
    """

    def __init__(self, interval: float, hint: Callable[[], Awaitable[object]]) -> None:
        super().__init__(interval)
        self._hint, self._began = hint, anyio.current_time()
        self._last: object = None

    async def __call__(self, hurry: bool) -> None:
        if self._first or hurry or not self._last:
            await super().__call__(hurry)
            self._last = self._last if hurry or self._last == [] else await self._ask()  # empty: the server keeps none
            return
        due = anyio.current_time() + _HINTS_PER_CHECK * self._interval
        before = self._last
        while self._last == before and anyio.current_time() < due:
            age = anyio.current_time() - self._began
            await asyncio.sleep(min(self._interval, max(1.0, age / 20)) * random.uniform(0.9, 1))
            self._last = await self._ask()

    async def _ask(self) -> object:
        with anyio.move_on_after(_HINT_PATIENCE):
            try:
                return await self._hint()
            except SkyError:
                pass
        return None
