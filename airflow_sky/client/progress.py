"""Tells the log what SkyPilot is doing with a request that takes long."""

from __future__ import annotations

import re
from collections.abc import Callable
from datetime import timedelta

import anyio

from airflow_sky.client.retry import Log
from airflow_sky.client.text import one_line

LOG_TAIL = 50  # lines of the request's own log that are read at each look
_REMIND_AFTER = 300.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 10.0
_DOING = {"PENDING": "has queued", "WAITING": "has put off"}
_NOISE = re.compile(r"<sky-payload|Waiting for .* request to be scheduled")


class Progress:
    """The story of one request so far."""

    def __init__(self, what: str, log: Log, mask: Callable[[str], str]) -> None:
        self._what, self._log, self._mask = what, log, mask
        self._began = self._said_at = anyio.current_time()
        self._state: tuple[str, str] | None = None
        self._lines: list[str] = []

    @property
    def pause(self) -> float:
        """Seconds until the next look, which grow with the request's age."""
        return min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, (anyio.current_time() - self._began) / 30))

    def report(self, status: str, message: str, log_tail: str) -> None:
        """Log what is new, or every few minutes that nothing is."""
        now, state = anyio.current_time(), (status, one_line(self._mask(message)))
        if state != self._state or now - self._said_at > _REMIND_AFTER:
            self._state, self._said_at = state, now
            self._log.info(
                "SkyPilot %s the request to %s (%s so far)%s",
                _DOING.get(status, "is working on"),
                self._what,
                timedelta(seconds=round(now - self._began)),
                f": {state[1]}" if state[1] else ".",
            )
        lines = [line for raw in log_tail.splitlines() if not _NOISE.search(raw) and (line := self._clean(raw))]
        for line in _past_overlap(self._lines, lines):
            self._log.info("SkyPilot: %s", line)
        self._lines = lines or self._lines

    def _clean(self, line: str) -> str:
        return one_line(self._mask(line))


def _past_overlap(old: list[str], new: list[str]) -> list[str]:
    """What a later tail of a log adds to an earlier one."""
    size = next(size for size in range(min(len(old), len(new)), -1, -1) if old[len(old) - size :] == new[:size])
    return new[size:]
