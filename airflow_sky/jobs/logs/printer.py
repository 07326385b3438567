"""Writes a job's lines to a task's log: masked, cut, with few redraws, in bulk if need be, and up to a limit."""

from __future__ import annotations

import asyncio
import math
from collections import deque
from typing import NamedTuple

import anyio

from airflow_sky.client.lines import cut_label
from airflow_sky.client.masking import Masker
from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.logs.budget import LogBudget
from airflow_sky.jobs.logs.cursor import LogCursor

DEFAULT_LIMIT = 100_000_000  # characters
WIDTH = 32_000
_COPIED = "#"  # the cursor's key for how many characters the try has copied
_TAIL_LINES, _TAIL_WIDTH = 1000, 1000
_LONGEST_SECRET = 16_000  # of one line
_BATCH_LINES, _BATCH_SIZE = 200, 16_000
_FEW = 20  # lines that come together and still get a record each
_RECORD_SIZE = 400  # what Airflow adds to each
_GATHER, _REDRAW_INTERVAL = 0.1, 5.0


class Line(NamedTuple):
    """A line to write, and its position in its stage's log."""

    text: str
    stage: str  # its key in the cursor
    position: list[float]


def head(text: str, width: int) -> str:
    """Return as much of a line as `mask_and_cut` reads."""
    return text[: width + _LONGEST_SECRET + 1]


def mask_and_cut(text: str, width: int, mask: Masker) -> str:
    """Mask a line and then cut it, so that no half of a secret is left."""
    shown = mask(head(text, width))
    keep = width if len(text) <= width + _LONGEST_SECRET else max(0, min(width, len(shown) - _LONGEST_SECRET))
    return shown if len(shown) <= keep else shown[:keep] + cut_label(width)


class LogPrinter:
    """Writes a job's lines to the task's log in batches.

    ``cursor`` moves on when a line has been written, and not when it is taken.
    """

    def __init__(self, backend: JobBackend, cursor: LogCursor, limit: int, budget: LogBudget | None) -> None:
        self._backend, self._cursor, self._limit, self._budget = backend, cursor, limit, budget
        self._taken: LogCursor = {}
        self._copied = int(cursor.get(_COPIED, [0])[0])
        self._batch: deque[Line] = deque()
        self._batch_size = 0
        self._redraws: dict[str, Line] = {}  # the latest of each node, by prefix
        self._redrawn_at = -math.inf
        self._tail: deque[str] = deque(maxlen=_TAIL_LINES)
        self._past_limit = 0  # lines
        self._has_lines, self._writing = asyncio.Event(), asyncio.Lock()
        self.waited = 0.0  # seconds, for the budget

    @property
    def is_at_limit(self) -> bool:
        """Whether the try has copied as much of the log as it may."""
        return self._copied >= self._limit

    @property
    def is_full(self) -> bool:
        """Whether the current batch is large enough to write."""
        return len(self._batch) >= _BATCH_LINES or self._batch_size >= _BATCH_SIZE

    def taken(self, stage: str) -> list[float]:
        """Return the position of the stage's last line that has been taken, here or by an earlier process."""
        return self._taken.get(stage) or self._cursor.get(stage, [])

    def begin(self) -> None:
        """Note that a log is read from its top again."""
        self._tail.clear()
        self._past_limit = 0

    def take(self, line: Line, redraws: str | None = None) -> None:
        """Take a line that is new. If it is a progress bar's, ``redraws`` is its node's prefix."""
        if self._copied >= self._limit:
            self._tail.append(head(line.text, _TAIL_WIDTH))
            self._past_limit += 1
            return
        self._taken[line.stage] = line.position
        self._has_lines.set()
        if redraws is None:
            if self._redraws:
                self._release_redraws()
            self._queue(line)
            return
        self._redraws.pop(redraws, None)
        self._redraws[redraws] = line
        if asyncio.get_running_loop().time() >= self._redrawn_at + _REDRAW_INTERVAL:
            self._release_redraws()

    async def keep_up(self) -> None:
        """Write lines soon after they are taken, until cancelled."""
        while True:
            due = self._redrawn_at + _REDRAW_INTERVAL - anyio.current_time() if self._redraws else None
            with anyio.move_on_after(due):
                await self._has_lines.wait()
            await asyncio.sleep(_GATHER)
            self._has_lines.clear()
            if anyio.current_time() >= self._redrawn_at + _REDRAW_INTERVAL:
                self._release_redraws()
            await self.write()

    async def write(self) -> None:
        """Write the lines that have been taken, except redraws that are not due."""
        async with self._writing:
            while self._batch:
                lines = self._next_lines()
                texts = [line.text for line in lines]
                records = list(map(self._backend.mask, texts if len(texts) <= _FEW else ["\n".join(texts)]))
                await self._wait_for_budget(records)
                for record in records:
                    self._backend.log.info("%s", record)
                size = sum(len(self._batch.popleft().text) for _ in lines)
                self._batch_size -= size
                self._cursor.update((line.stage, line.position) for line in lines if line.stage)
                self._cursor[_COPIED] = [self._cursor.get(_COPIED, [0])[0] + size]

    async def end(self, where: str) -> None:
        """Write all that is held back of a log that has been read. ``where`` says where the whole of it is."""
        self._release_redraws()
        await self.write()
        if left_out := self._past_limit - len(self._tail):
            self._backend.log.warning(
                "%s lines are left out here, as a task copies %g MB ([skypilot] max_log_mb). The whole log: %s",
                *(f"{left_out:,}", self._limit / 1e6, where),
            )
        while self._tail:
            self._queue(Line(self._tail.popleft(), "", []), _TAIL_WIDTH)
        await self.write()
        self.begin()

    def _release_redraws(self) -> None:
        if self._redraws:
            self._redrawn_at = anyio.current_time()
            for line in self._redraws.values():
                self._queue(line)
            self._redraws.clear()

    def _queue(self, line: Line, width: int = WIDTH) -> None:
        if len(line.text) > width:
            line = line._replace(text=mask_and_cut(line.text, width, self._backend.mask))
        self._batch.append(line)
        self._batch_size += len(line.text)
        self._copied += len(line.text)

    def _next_lines(self) -> list[Line]:
        lines, size = list[Line](), 0
        for line in self._batch:
            if lines and (len(lines) >= _BATCH_LINES or size + len(line.text) > 2 * _BATCH_SIZE):
                break
            lines.append(line)
            size += len(line.text)
        return lines

    async def _wait_for_budget(self, records: list[str]) -> None:
        if self._budget:
            began = anyio.current_time()
            await self._budget.spend(sum(len(record.encode(errors="replace")) + _RECORD_SIZE for record in records))
            self.waited += anyio.current_time() - began
