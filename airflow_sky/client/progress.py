"""Logs what SkyPilot is doing during a long wait."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable
from datetime import timedelta

import anyio

from airflow_sky.client.retry import Log
from airflow_sky.client.text import one_line

LOG_TAIL = 50  # lines of the request's own log that are read at each poll
_REMIND_AFTER = 300.0
_DOING = {"PENDING": "has queued", "WAITING": "has put off"}
_NOISE = re.compile(r"<sky-payload|Waiting for .* request to be scheduled")


class LongWait:
    """Spaces the polls of a long wait, and says when its state is worth a line of the log."""

    def __init__(self, shortest_pause: float, longest_pause: float) -> None:
        self._shortest, self._longest = shortest_pause, longest_pause
        self._began = self._said_at = anyio.current_time()
        self._said: object = None

    @property
    def age(self) -> timedelta:
        return timedelta(seconds=round(anyio.current_time() - self._began))

    def should_log(self, state: object) -> bool:
        """Return whether to log the state: it has changed, or was last logged some minutes ago."""
        if news := state != self._said or anyio.current_time() - self._said_at > _REMIND_AFTER:
            self._said, self._said_at = state, anyio.current_time()
        return news

    async def pause(self) -> None:
        """Sleep until the next poll, for longer as the wait grows older."""
        await asyncio.sleep(min(self._longest, max(self._shortest, self.age.total_seconds() / 30)))


class Progress(LongWait):
    """Follows one request while we wait for it, and logs its status and its new log lines if there is a log."""

    def __init__(self, what: str, log: Log | None, mask: Callable[[str], str]) -> None:
        super().__init__(1.0, 10.0)
        self._what, self._log, self._mask = what, log, mask
        self._lines: list[str] = []
        self.summary = ""  # of the last report

    def report(self, status: str, message: str, log_tail: str) -> None:
        """Log what is new, or every few minutes that nothing is."""
        doing, detail = _DOING.get(status, "is working on"), self._clean(message)
        lines = [line for raw in log_tail.splitlines() if not _NOISE.search(raw) and (line := self._clean(raw))]
        self.summary = f"SkyPilot {doing} the request to {self._what}. {detail or ''.join(lines[-1:])}".rstrip()
        if self._log is None:
            return
        if self.should_log((doing, detail)):
            end = f": {detail}" if detail else "."
            self._log.info("SkyPilot %s the request to %s (%s so far)%s", doing, self._what, self.age, end)
        for line in _past_overlap(self._lines, lines):
            self._log.info("SkyPilot: %s", line)
        self._lines = lines or self._lines

    def _clean(self, line: str) -> str:
        return one_line(self._mask(line))


def _past_overlap(old: list[str], new: list[str]) -> list[str]:
    """Return what a later tail of a log adds to an earlier one."""
    size = next(size for size in range(min(len(old), len(new)), -1, -1) if old[len(old) - size :] == new[:size])
    return new[size:]
