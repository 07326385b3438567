"""Copies a job's output to a log: each line once, and each stage's lines in order.

SkyPilot has no cursor. Every read starts at the top of one attempt of one stage, so we count what we have shown.
"""

from __future__ import annotations

import asyncio
import re
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, nullcontext
from typing import NamedTuple

import anyio

from airflow_sky.client.masking import Withholder
from airflow_sky.errors import SkyError
from airflow_sky.jobs.lines import lines_of
from airflow_sky.jobs.model import RUNNING, SUCCEEDED, JobState, Stage
from airflow_sky.jobs.result import Collector, Results, is_misplaced
from airflow_sky.jobs.site import Site
from airflow_sky.remote.values import MARKER

# For each "<job id>/<stage index>": [the attempt, the job's own lines shown, other lines shown since then].
# Noise from a broken link appears in one read and not in the next. Counted apart, it cannot hide a line of the job's.
Cursor = dict[str, list[int]]

_OWN_LINE = re.compile(r"\([^()]*\bpid=\d+[^()]*\)")
_START = "Waiting for task resources on "
_END = re.compile(r"[✓\ufffd]+ (?:Job finished|Task \S+ finished|Managed job finished: \d+) \(status: \w+\)\.$")
_BROKEN = "The job cluster is preempted or failed."
_FRAMING = re.compile(r"\W*Job started\. Streaming logs|Shared connection to \S+ closed|Connection to \S+ closed")
_EXIT_CODES = re.compile(
    r"ERROR: Job \d+(?: failed with return code list: \[([-\d, ]+)\]|'s setup failed.*?code[= ](\d+))"
)

_TAIL_LINES, _TAIL_WIDTH = 20, 500
_STALE_AFTER = 10.0  # how long a stream may stay silent once its attempt is over
_LONGEST_PAUSE = 30.0
_FINAL_READ_ATTEMPTS, _FINAL_READ_SILENCE = 3, 120.0


class Ration(NamedTuple):
    """How many logs a process may follow, and how many it may read whole, at once."""

    live: asyncio.Semaphore
    final: asyncio.Semaphore


class OutputReader:
    def __init__(self, site: Site, cursor: Cursor | None, ration: Ration | None = None) -> None:
        """With no cursor, nothing is shown and there are no results."""
        self._site, self._cursor, self._ration = site, {} if cursor is None else cursor, ration
        self._collector = None if cursor is None else Collector()
        self._tails: dict[str, deque[str]] = {}
        self._exit_codes: dict[str, tuple[int, ...]] = {}
        self._job: JobState | None = None
        self._changed = asyncio.Event()
        self._following: tuple[tuple[int, int], anyio.CancelScope] | None = None
        self._heard_at = 0.0

    def tail(self, job: JobState) -> list[str]:
        return list(self._tails.get(_key(job, job.deciding), ()))

    def exit_codes(self, job: JobState) -> tuple[int, ...] | None:
        """The codes that SkyPilot printed. Before 0.14 they are nowhere else."""
        return self._exit_codes.get(_key(job, job.deciding))

    def results(self, jobs: Sequence[JobState]) -> Results:
        return self._collector.results(jobs, self._site.mask) if self._collector else Results()

    async def read_exit_codes(self, job: JobState) -> tuple[int, ...] | None:
        await self._copy(job, job.deciding, None)
        return self.exit_codes(job)

    def update(self, job: JobState) -> None:
        """Tell `follow` the job's latest state."""
        self._job = job
        self._changed.set()
        if self._following and anyio.current_time() - self._heard_at > _STALE_AFTER:
            attempt, scope = self._following
            if attempt != _attempt(_current(job)):
                scope.cancel()  # the server's link to a lost node can hang while its heartbeats go on

    async def follow(self, look: Callable[[], Awaitable[list[JobState]]], rationed: bool = False) -> None:
        """Show output as it is written, until cancelled."""
        if not (rationed and self._ration):
            return await self._follow(look)
        while not (self._job and _has_output(_current(self._job))):
            self._changed.clear()
            await self._changed.wait()
        if self._ration.live.locked():
            self._site.log.info("The job's log comes when it ends, or when its turn does ([skypilot] live_logs).")
        async with self._ration.live:
            self._changed.set()
            await self._follow(look)

    async def _follow(self, look: Callable[[], Awaitable[list[JobState]]]) -> None:
        """Each attempt of each stage gets a stream of its own."""
        complete, pause = None, 1.0
        while True:
            await self._changed.wait()
            self._changed.clear()
            assert self._job is not None
            job, stage = self._job, _current(self._job)
            if not _has_output(stage) or _attempt(stage) == complete:
                continue
            shown = self._cursor.get(_key(job, stage))
            with anyio.CancelScope() as scope:
                self._following, self._heard_at = (_attempt(stage), scope), anyio.current_time()
                try:
                    if await self._copy(job, stage, look):
                        complete = _attempt(stage)
                        continue
                except SkyError as error:
                    self._site.log.warning("The job's log broke off, and will be picked up again: %s", error)
            self._following = None
            pause = 1.0 if self._cursor.get(_key(job, stage)) != shown else min(pause * 2, _LONGEST_PAUSE)
            await asyncio.sleep(pause)

    async def finish(self, job: JobState) -> None:
        """Show whatever of an ended job's output has not been shown. A log that cannot be read decides nothing."""
        for stage in job.stages:
            if stage.started_at is None and stage.status != "FAILED_SETUP":
                continue
            for attempt in range(1, _FINAL_READ_ATTEMPTS + 1):
                try:
                    async with self._ration.final if self._ration else nullcontext():
                        whole = await self._copy(job, stage, None)
                    if whole and self._collector:
                        self._collector.end(job, stage)
                    elif not whole and stage.status == SUCCEEDED:
                        raise SkyError("the server ended it early, or no longer has it.")
                    break
                except SkyError as error:
                    self._site.log.warning("The log of job %s could not be read to its end: %s", job, error)
                    if attempt < _FINAL_READ_ATTEMPTS:
                        await asyncio.sleep(2 * attempt)

    async def _copy(self, job: JobState, stage: Stage, look: Callable[[], Awaitable[list[JobState]]] | None) -> bool:
        """Read one attempt's log, live if ``look`` is given, and say whether its end was seen."""
        lines = lines_of(self._site.output(job, stage, follow=look is not None), unfinished=look is None)
        own = other = 0
        started = ended = False
        with anyio.CancelScope() as silence:
            async with aclosing(lines):
                if look is None:
                    silence.deadline = anyio.current_time() + _FINAL_READ_SILENCE
                async for line in lines:
                    self._heard_at = anyio.current_time()
                    if look is None:
                        silence.deadline = self._heard_at + _FINAL_READ_SILENCE
                    is_own = _OWN_LINE.match(line) is not None
                    if not is_own and (_START in line or line == _BROKEN):
                        # A stream does not say whose log it carries. It is this attempt's if the job was in this
                        # attempt both before the stream was opened and after it began.
                        if started or (look and not _still_in(stage, (await look())[0])):
                            return False
                        started = line != _BROKEN
                        self._begin(job, stage)
                        continue
                    # In a saved log, a last line that has no end runs straight into SkyPilot's closing line.
                    end = _END.search(line, max(0, len(line) - 300)) if not (is_own and look) else None
                    text = line[: end.start()].rstrip() if end else line
                    if started and text and not _FRAMING.match(text):
                        own, other = (own + 1, 0) if is_own else (own, other + 1)
                        self._show(job, stage, text, [stage.recoveries, own, other])
                    if end and not is_own:
                        return started or look is not None
                    ended = bool(end) or (ended and not is_own)
        if silence.cancelled_caught:
            raise SkyError(f"the server sent nothing for {_FINAL_READ_SILENCE:g} s")
        return started and ended

    def _begin(self, job: JobState, stage: Stage) -> None:
        self._tails[_key(job, stage)] = deque(maxlen=_TAIL_LINES)
        if self._collector:
            self._collector.begin(job, stage)

    def _show(self, job: JobState, stage: Stage, line: str, position: list[int]) -> None:
        key = _key(job, stage)
        if codes := _EXIT_CODES.match(line):
            self._exit_codes[key] = tuple(int(code) for code in (codes[1] or codes[2]).split(","))
        marked = MARKER in line
        if self._collector is None or (marked and self._collector.takes(job, stage, line)):
            return
        if isinstance(self._site.mask, Withholder):
            return
        line = self._site.mask(line)
        self._tails[key].append(line if len(line) <= _TAIL_WIDTH else line[:_TAIL_WIDTH] + "...")
        if position > self._cursor.get(key, []):
            self._site.log.info("%s", line)
            self._cursor[key] = position
            if marked and is_misplaced(line):
                self._site.log.warning("That is not taken as the job's result: %s must start its line.", MARKER)


def _key(job: JobState, stage: Stage) -> str:
    return f"{job.job_id}/{stage.index}"


def _current(job: JobState) -> Stage:
    """The stage that the server streams."""
    return next((stage for stage in job.stages if not stage.ended), job.stages[-1])


def _attempt(stage: Stage) -> tuple[int, int]:
    return stage.index, stage.recoveries


def _still_in(stage: Stage, job: JobState) -> bool:
    """Once a job has ended, its stream is the saved log of all its stages."""
    return not job.ended and _attempt(_current(job)) == _attempt(stage)


def _has_output(stage: Stage) -> bool:
    return stage.status in (RUNNING, "SETTING_UP")
