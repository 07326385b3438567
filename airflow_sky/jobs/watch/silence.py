"""Finds out whether a running job still prints, by reading the end of its log now and then.

SkyPilot gives neither a log's size nor the time of its last line. An end that has changed shows output. One that has
not proves nothing, since a job can print the same lines again. So when the timeout has passed, the whole log is read.
If it has those lines only once, it has not grown. If it has them more often, it must be the same a timeout later.
"""

from __future__ import annotations

import asyncio
import time
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import aclosing, nullcontext
from typing import NamedTuple

import anyio

from airflow_sky.client.lines import lines_of
from airflow_sky.client.retry import describe_error
from airflow_sky.errors import SkyUnavailableError
from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.limits import LimitReached
from airflow_sky.jobs.logs import framing
from airflow_sky.jobs.logs.cursor import stage_key
from airflow_sky.jobs.model import JobState, Stage

# It is stored in XCom. For each "<job id>/<stage index>", the fields of a `_Mark`.
LogMarks = dict[str, list[float]]

_TAIL, _CLOSING = 500, 20  # lines
_READS_PER_TIMEOUT, _LONGEST_PAUSE, _SHORTEST_PAUSE = 5, 300.0, 1.0
_PATIENCE = 120.0  # for the next lines
_LINES_PER_TURN = 200  # of the event loop


class _Mark(NamedTuple):
    """A stage's log as it was last read."""

    recoveries: float
    end: float  # a checksum of its last lines
    whole: float  # and of all of them, or -1 if they have not been read
    since: float  # when it was first seen like this


class _Read(NamedTuple):
    """What one read of a log has found."""

    checksum: int
    has_start: bool
    closing: tuple[int, ...]  # the checksums of its last few lines
    repeats: int  # how often it has the closing that was looked for


class SilenceCheck:
    """Enforces ``no_output_timeout``. ``on_silence`` is called when `check` may have something to raise."""

    def __init__(
        self,
        backend: JobBackend,
        timeout: float,
        marks: LogMarks,
        turn: asyncio.Semaphore | None,
        on_silence: Callable[[], None],
    ) -> None:
        self._backend, self._timeout, self._marks, self._turn = backend, timeout, marks, turn
        self._on_silence = on_silence
        self._running: dict[str, tuple[JobState, Stage]] = {}
        self._silent: set[str] = set()
        self._has_new_log, self._is_failing = asyncio.Event(), False

    def update(self, jobs: Sequence[JobState]) -> None:
        """Take the jobs' latest states. A recovery starts a new log, and so a new count."""
        before = {key: stage.recoveries for key, (_, stage) in self._running.items()}
        self._running = {stage_key(job, it): (job, it) for job in jobs for it in job.stages if it.has_output}
        now = {key: stage.recoveries for key, (_, stage) in self._running.items()}
        for key in [key for key, mark in self._marks.items() if now.get(key) != _Mark(*mark).recoveries]:
            del self._marks[key]
            self._silent.discard(key)
        if now.items() - before.items():
            self._has_new_log.set()

    def check(self, job: JobState) -> None:
        """Raise if no running stage of the job has printed anything for the timeout."""
        keys = {stage_key(job, stage) for stage in job.stages if stage.has_output}
        if keys and keys <= self._silent:
            raise LimitReached(
                "no_output_timeout", f"Job {job} has printed nothing for no_output_timeout ({self._timeout:g} s)."
            )

    async def follow(self) -> None:
        """Read the running stages' logs at intervals, until cancelled."""
        while True:
            marks = (_Mark(*mark) for mark in self._marks.values())
            left = [wait for it in marks if (wait := it.since + self._timeout - time.time()) > 0]
            pause = max(_SHORTEST_PAUSE, min([self._timeout / _READS_PER_TIMEOUT, _LONGEST_PAUSE, *left]))
            with anyio.move_on_after(pause):
                await self._has_new_log.wait()
            self._has_new_log.clear()
            for key in list(self._running):
                await self._try_to_read(key)

    async def _try_to_read(self, key: str) -> None:
        try:
            async with self._turn or nullcontext():
                if key in self._running:
                    await self._judge(key, *self._running[key])
            self._is_failing = False
        except Exception as error:
            self._silent.discard(key)
            if key in self._running and not self._is_failing:
                self._is_failing = True
                message = "no_output_timeout waits until the job's log can be read. %s"
                self._backend.log.warning(message, describe_error(error))

    async def _judge(self, key: str, job: JobState, stage: Stage) -> None:
        began, before = time.time(), _Mark(*self._marks.get(key, (stage.recoveries, -1, -1, 0)))
        end = await self._read(job, stage, _TAIL)
        if end.checksum != before.end:
            self._note_output(key, _Mark(stage.recoveries, end.checksum, -1, time.time()))
            return
        if began < before.since + self._timeout or key in self._silent:
            return
        whole = end if end.has_start else await self._read(job, stage, None, end.closing)
        is_unique = whole.closing == end.closing and whole.repeats == 1
        if not (end.has_start or is_unique or whole.checksum == before.whole):
            self._note_output(key, before._replace(whole=whole.checksum, since=time.time()))
        elif key in self._marks and key not in self._silent:
            self._silent.add(key)
            self._on_silence()

    def _note_output(self, key: str, mark: _Mark) -> None:
        self._marks[key] = list(mark)
        self._silent.discard(key)

    async def _read(self, job: JobState, stage: Stage, tail: int | None, wanted: tuple[int, ...] = ()) -> _Read:
        checksum, count, repeats, has_start, closing = 0, 0, 0, False, deque[int](maxlen=_CLOSING)
        with anyio.move_on_after(_PATIENCE) as patience:
            async with aclosing(lines_of(self._backend.output_so_far(job, stage, tail))) as lines:
                async for line in lines:
                    is_own = framing.OWN_LINE.match(line)
                    has_start |= not is_own and framing.START in line
                    if not (is_own or ((has_start or count) and not framing.NOISE.match(line))):
                        continue
                    closing.append(zlib.crc32(text := line.encode(errors="replace")))
                    checksum, count = zlib.crc32(text, checksum), count + 1
                    repeats += bool(wanted) and closing[-1] == wanted[-1] and tuple(closing) == wanted
                    if count % _LINES_PER_TURN == 0:
                        patience.deadline = anyio.current_time() + _PATIENCE
                        await asyncio.sleep(0)
        if patience.cancelled_caught or not count:
            raise SkyUnavailableError("SkyPilot has not sent it.")
        return _Read(checksum, has_start, tuple(closing), repeats)
