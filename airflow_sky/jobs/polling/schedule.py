"""Decides when the watch loop makes its next status check."""

from __future__ import annotations

import asyncio
import enum
import math
import random
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

import anyio

from airflow_sky.client.patience import ask_briefly
from airflow_sky.jobs.model import is_final

Events = list[dict[str, Any]]

_SOONEST, _HURRIED = 0.25, 2.0  # pauses double from the one to the other while a change is expected
_HINTS_PER_CHECK, HINT_PATIENCE, _HURRIED_HINT = 4, 10.0, 0.5
_END_SHOWS_WITHIN = 30.0  # a controller looks at its job every 15 s
_MOST_RECHECKS = 2  # the end may be that of a pipeline's stage


class Expected(enum.Enum):
    """What should happen to a job within seconds."""

    NOTHING = enum.auto()
    END = enum.auto()  # its log has ended, and its status has yet to
    CLEAN_UP = enum.auto()  # it has ended. No event marks the end of its clean-up.


class PollSchedule(Protocol):
    """Waits between two status checks."""

    async def __call__(self, expected: Expected = Expected.NOTHING) -> None:
        """Return when a status check is due."""


class FixedSchedule:
    """Makes the first status check due at once, and the later ones about ``interval`` apart."""

    def __init__(self, interval: float) -> None:
        self._interval, self._first = interval, True
        self._expected, self._pause = Expected.NOTHING, 0.0

    async def __call__(self, expected: Expected = Expected.NOTHING) -> None:
        self._pause = min(2 * self._pause, _HURRIED) if expected is self._expected else _SOONEST
        self._expected = expected
        if not self._first:
            pause = self._interval if expected is Expected.NOTHING else min(self._interval, self._pause)
            await asyncio.sleep(pause * random.uniform(0.9, 1))
        self._first = False


class Pause:
    """A wait between two status checks, which another task can cut short."""

    _scope: anyio.CancelScope | None = None

    async def take(self, schedule: PollSchedule, expected: Expected, deadline: float = math.inf) -> bool:
        """Wait for the schedule, at most until the loop's time ``deadline``. Return whether its pause ran out."""
        with anyio.CancelScope(deadline=deadline) as self._scope:
            await schedule(expected)
            return True
        return False

    def cut_short(self) -> None:
        """End the pause that is under way, if there is one."""
        if self._scope:
            self._scope.cancel()


class LogEndSchedule(Pause):
    """Has a schedule expect a job's end for a while after its log has ended. Call `cut_short` when the log does."""

    def __init__(self, schedule: PollSchedule, log_ended_at: Callable[[], float]) -> None:
        self._schedule, self._log_ended_at = schedule, log_ended_at

    async def __call__(self, expected: Expected = Expected.NOTHING) -> None:
        has_just_ended = anyio.current_time() < self._log_ended_at() + _END_SHOWS_WITHIN
        if has_just_ended or not await self.take(self._schedule, expected):
            await self._schedule(Expected.END)


class EventSchedule(FixedSchedule):
    """Polls a cheap ``hint``, and makes the expensive status check due when that changes, or every few intervals.

    A young job is asked about more often, so that a short one is not waited for longer than it ran. With
    ``only_hints``, someone else makes the regular checks.
    """

    def __init__(self, interval: float, hint: Callable[[], Awaitable[Events]], only_hints: bool = False) -> None:
        super().__init__(math.inf if only_hints else interval)
        self._hint, self._only_hints = hint, only_hints
        self._longest_pause, self._began = interval, anyio.current_time()
        self._last: Events | None = None  # empty if the server keeps no events
        self._rechecks = 0

    async def __call__(self, expected: Expected = Expected.NOTHING) -> None:
        if self._last is None and self._only_hints and not self._first:  # the last hint has failed
            self._last = await ask_briefly(self._hint, HINT_PATIENCE)
        if expected is not Expected.CLEAN_UP and self._shows_an_end() and self._rechecks < _MOST_RECHECKS:
            self._rechecks += 1  # SkyPilot writes an event before the status, so the last check may have missed it
            await super().__call__(Expected.END)
            return
        if self._first or expected is Expected.CLEAN_UP or not self._last:
            await super().__call__(expected)
            if expected is not Expected.CLEAN_UP and self._last != []:
                self._last = await ask_briefly(self._hint, HINT_PATIENCE)
            return
        await self._await_change(is_ending=expected is Expected.END)

    async def _await_change(self, is_ending: bool) -> None:
        """Poll the hint until it changes, or a status check is due all the same."""
        before = self._last
        due = anyio.current_time() + self._interval * (1 if is_ending else _HINTS_PER_CHECK)
        pause = 0.0 if is_ending else self._usual_pause()
        while self._last == before and anyio.current_time() < due:
            await asyncio.sleep(pause * random.uniform(0.9, 1))
            self._last = await ask_briefly(self._hint, HINT_PATIENCE)
            pause = _HURRIED_HINT if is_ending else self._usual_pause()
        self._rechecks = self._rechecks if self._last == before else 0

    def _shows_an_end(self) -> bool:
        return any(is_final(str(event.get("new_status"))) for event in self._last or ())

    def _usual_pause(self) -> float:
        return min(self._longest_pause, max(1.0, (anyio.current_time() - self._began) / 20))
