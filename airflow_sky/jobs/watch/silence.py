"""Finds out whether a running job still prints, by reading the end of its log now and then.

SkyPilot gives neither a log's size nor the time of its last line. An end that has changed shows output. One that has
not shows nothing, since a job can print the same lines for ever. So only two equal reads of the whole log, a timeout
apart, prove silence.
"""

from __future__ import annotations

import asyncio
import time
import zlib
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

_TAIL = 500  # lines
_READS_PER_TIMEOUT, _LONGEST_PAUSE, _SHORTEST_PAUSE = 5, 300.0, 1.0
_PATIENCE = 600.0
_LINES_PER_TURN = 200  # of the event loop


class _Mark(NamedTuple):
    """A stage's log as it was last read."""

    recoveries: float
    end: float  # a checksum of its last lines
    whole: float = 0.0  # and of all of them
    since: float = 0.0  # when the whole was first seen like this, or 0 if it has not been read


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
        self._has_started, self._is_failing = asyncio.Event(), False

    def update(self, jobs: Sequence[JobState]) -> None:
        """Take the jobs' latest states. A recovery starts a new log, and so a new count."""
        self._running = {stage_key(job, it): (job, it) for job in jobs for it in job.stages if it.has_output}
        for key in list(self._marks):
            if key not in self._running or self._running[key][1].recoveries != _Mark(*self._marks[key]).recoveries:
                del self._marks[key]
                self._silent.discard(key)
        if self._running:
            self._has_started.set()

    def check(self, job: JobState) -> None:
        """Raise if no running stage of the job has printed anything for the timeout."""
        keys = {stage_key(job, stage) for stage in job.stages if stage.has_output}
        if keys and keys <= self._silent:
            raise LimitReached(
                "no_output_timeout", f"Job {job} has printed nothing for no_output_timeout ({self._timeout:g} s)."
            )

    async def follow(self) -> None:
        """Read the running stages' logs at intervals, until cancelled."""
        await self._has_started.wait()
        while True:
            for key in list(self._running):
                await self._try_to_read(key)
            marks = (_Mark(*mark) for mark in self._marks.values())
            left = [wait for it in marks if it.since and (wait := it.since + self._timeout - time.time()) > 0]
            await asyncio.sleep(max(_SHORTEST_PAUSE, min([self._timeout / _READS_PER_TIMEOUT, _LONGEST_PAUSE, *left])))

    async def _try_to_read(self, key: str) -> None:
        problem = "The server did not answer."
        async with self._turn or nullcontext():
            with anyio.move_on_after(_PATIENCE):
                try:
                    if key in self._running:
                        await self._read(key, *self._running[key])
                    self._is_failing = False
                    return
                except Exception as error:
                    problem = describe_error(error)
        self._silent.discard(key)
        if key in self._running and not self._is_failing:
            self._is_failing = True
            self._backend.log.warning("no_output_timeout waits until the job's log can be read. %s", problem)

    async def _read(self, key: str, job: JobState, stage: Stage) -> None:
        began, before = time.time(), _Mark(*self._marks.get(key, (stage.recoveries, -1)))
        end, is_whole = await self._checksum(job, stage, _TAIL)
        if is_whole:
            mark = _Mark(stage.recoveries, end, end, time.time())
        elif end != before.end:
            mark = _Mark(stage.recoveries, end)
        elif not before.since or began >= before.since + self._timeout:
            mark = _Mark(stage.recoveries, end, (await self._checksum(job, stage, None))[0], time.time())
        else:
            return
        if not (before.since and mark.since and mark.whole == before.whole):
            self._marks[key] = list(mark)
            self._silent.discard(key)
        elif began >= before.since + self._timeout and key in self._marks and key not in self._silent:
            self._silent.add(key)
            self._on_silence()

    async def _checksum(self, job: JobState, stage: Stage, tail: int | None) -> tuple[int, bool]:
        """Return a checksum of what the job has printed, and whether the read had the log's start."""
        checksum, count, has_start = 0, 0, False
        async with aclosing(lines_of(self._backend.output_so_far(job, stage, tail))) as lines:
            async for line in lines:
                is_own = framing.OWN_LINE.match(line)
                has_start |= not is_own and framing.START in line
                if is_own or ((has_start or count) and not framing.NOISE.match(line)):
                    checksum, count = zlib.crc32(line.encode(errors="replace"), checksum), count + 1
                    if count % _LINES_PER_TURN == 0:
                        await asyncio.sleep(0)
        if not count:
            raise SkyUnavailableError("SkyPilot has sent none of it.")
        return checksum, has_start
