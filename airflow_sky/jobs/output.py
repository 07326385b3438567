"""Copies a job's output to a log: each line once, and each stage's lines in order.

SkyPilot has no cursor. Every read starts at the top of one attempt of one stage, so we count what we have shown.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, nullcontext, suppress
from typing import NamedTuple

import anyio

from airflow_sky.client.masking import Withholder
from airflow_sky.client.retry import DEFAULT_RETRY_TIMEOUT
from airflow_sky.errors import SkyError, SkyUnavailableError
from airflow_sky.jobs import framing
from airflow_sky.jobs.attempts import Cursor, attempt_of, stage_key
from airflow_sky.jobs.lines import lines_of
from airflow_sky.jobs.model import FAILED, RUNNING, SUCCEEDED, JobState, Stage
from airflow_sky.jobs.result import Collector, Results, is_misplaced
from airflow_sky.jobs.site import Site
from airflow_sky.remote.values import MARKER

Look = Callable[[], Awaitable[list[JobState]]]

_TAIL_LINES, _TAIL_WIDTH = 20, 500
_STALE_AFTER = 10.0  # how long a stream may stay silent once its attempt is over
_LONGEST_PAUSE = 30.0
_FINAL_READ_SILENCE = 120.0  # it doubles each time that it passes, since the server may only be slow


class _LogGone(SkyUnavailableError):
    """SkyPilot says that it does not have the log."""


class Ration(NamedTuple):
    """How many logs a process may follow, and how many it may read whole, at once."""

    live: asyncio.Semaphore
    final: asyncio.Semaphore


class OutputReader:
    def __init__(self, site: Site, cursor: Cursor | None, ration: Ration | None = None) -> None:
        """With no cursor, nothing is shown and there are no results."""
        self._site, self._cursor, self._ration = site, {} if cursor is None else cursor, ration
        self._collector = None if cursor is None else Collector(site.log)
        self._tails: dict[str, deque[str]] = {}
        self._exit_codes: dict[str, tuple[int, ...]] = {}
        self._job: JobState | None = None
        self._changed = asyncio.Event()
        self._following: tuple[tuple[int, int], anyio.CancelScope] | None = None
        self._heard_at, self._silence = 0.0, _FINAL_READ_SILENCE
        self._failing_since: float | None = None  # of final reads, whichever job's

    def tail(self, job: JobState) -> list[str]:
        return list(self._tails.get(stage_key(job, job.deciding), ()))

    def exit_codes(self, job: JobState) -> tuple[int, ...] | None:
        """The codes that SkyPilot printed. Before 0.14 they are nowhere else."""
        return self._exit_codes.get(stage_key(job, job.deciding))

    def results(self, jobs: Sequence[JobState]) -> Results:
        return self._collector.results(jobs, self._site.mask) if self._collector else Results()

    async def read_exit_codes(self, job: JobState) -> tuple[int, ...] | None:
        """Read the log for them. None means that SkyPilot does not know them, and a read that fails raises."""
        with suppress(_LogGone):
            await self._read_whole(job, job.deciding)
        return self.exit_codes(job)

    def update(self, job: JobState) -> None:
        """Tell `follow` the job's latest state."""
        self._job = job
        self._changed.set()
        current = self._attempt(job, _current(job))
        if self._following and anyio.current_time() - self._heard_at > _STALE_AFTER:
            attempt, scope = self._following
            if attempt != current:
                scope.cancel()  # the server's link to a lost node can hang while its heartbeats go on

    async def follow(self, look: Look, rationed: bool = False) -> None:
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

    async def _follow(self, look: Look) -> None:
        """Each attempt of each stage gets a stream of its own."""
        complete, pause = None, 1.0
        while True:
            await self._changed.wait()
            self._changed.clear()
            assert self._job is not None
            job, stage = self._job, _current(self._job)
            if not _has_output(stage) or (attempt := self._attempt(job, stage)) == complete:
                continue
            shown = self._cursor.get(stage_key(job, stage))
            with anyio.CancelScope() as scope:
                self._following, self._heard_at = (attempt, scope), anyio.current_time()
                try:
                    if await self._copy(job, stage, look):
                        complete = attempt
                        continue
                except SkyError as error:
                    self._site.log.warning("The job's log broke off, and will be picked up again: %s", error)
            self._following = None
            pause = 1.0 if self._cursor.get(stage_key(job, stage)) != shown else min(pause * 2, _LONGEST_PAUSE)
            await asyncio.sleep(pause)

    async def finish(self, job: JobState, patience: float = DEFAULT_RETRY_TIMEOUT) -> None:
        """Show whatever of an ended job's output has not been shown. A log that cannot be read decides nothing."""
        for stage in job.stages:
            if stage.started_at is not None or stage.status == "FAILED_SETUP":
                await self._finish(job, stage, patience)

    async def _finish(self, job: JobState, stage: Stage, patience: float) -> None:
        """Read a stage's log until that works, SkyPilot says it has none, or reads have failed for ``patience``."""
        pause = 1.0
        while True:
            try:
                async with self._ration.final if self._ration else nullcontext():
                    await self._read_whole(job, stage)
                self._failing_since = None
                return
            except SkyError as error:
                self._site.log.warning("The log of job %s could not be read to its end: %s", job, error)
                if isinstance(error, _LogGone) and not job.cleaning_up:  # the clean-up is what saves it
                    if self._collector:
                        self._collector.give_up(job, stage)
                    return
            if self._failing_since is None:
                self._failing_since = anyio.current_time()
            if (left := self._failing_since + patience - anyio.current_time()) <= 0:
                return
            await asyncio.sleep(min(left, pause := min(pause * 2, _LONGEST_PAUSE)))

    async def _read_whole(self, job: JobState, stage: Stage) -> None:
        if await self._copy(job, stage, None):
            if self._collector:
                self._collector.end(job, stage)
        elif stage.status == SUCCEEDED or (stage.status == FAILED and stage_key(job, stage) not in self._exit_codes):
            raise SkyUnavailableError("the server ended it early.")

    async def _copy(self, job: JobState, stage: Stage, look: Look | None) -> bool:
        """Read one attempt's log, live if ``look`` is given, and say whether its end was seen."""
        chunks, attempt = self._site.output(job, stage, follow=look is not None), self._attempt(job, stage)
        lines = framing.mended(lines_of(chunks, unfinished=look is None, strip=False))
        own = other = 0
        started, ended, prefix = False, False, ""
        with anyio.move_on_after(None if look else self._silence) as silence:
            async with aclosing(lines):
                async for raw in lines:
                    line, self._heard_at = raw.rstrip(), anyio.current_time()
                    if look is None:
                        silence.deadline = self._heard_at + self._silence
                    if is_own := framing.OWN_LINE.match(line):
                        prefix = is_own[0]
                    elif framing.START in line or line == framing.BROKEN:
                        # A stream does not say whose log it carries. It is this attempt's if the job was in this
                        # attempt both before the stream was opened and after it began.
                        if started or (look and not self._still_in(attempt, (await look())[0])):
                            return False
                        started = line != framing.BROKEN
                        self._begin(job, stage)
                        continue
                    elif not (started or look) and framing.GONE.match(line):
                        raise _LogGone("SkyPilot never saved it, or has cleaned it up.")
                    # In a saved log, a last line that has no end runs straight into SkyPilot's closing line.
                    end = framing.END.search(line, max(0, len(line) - 300)) if not (is_own and look) else None
                    text = line[: end.start()].rstrip() if end else raw
                    if started and text and not framing.NOISE.match(text):
                        own, other = (own + 1, 0) if is_own else (own, other + 1)
                        self._show(job, stage, text, prefix, [attempt[1], own, other])
                    if end and not is_own:
                        return started or look is not None
                    ended = bool(end) or (ended and not is_own)
        if silence.cancelled_caught:
            self._silence *= 2
            raise SkyUnavailableError(f"the server sent nothing for {self._silence / 2:g} s")
        return started and ended

    def _begin(self, job: JobState, stage: Stage) -> None:
        self._tails[stage_key(job, stage)] = deque(maxlen=_TAIL_LINES)
        if self._collector:
            self._collector.begin(job, stage)

    def _show(self, job: JobState, stage: Stage, line: str, prefix: str, position: list[float]) -> None:
        key = stage_key(job, stage)
        if codes := framing.exit_codes_in(line):
            self._exit_codes[key] = codes
        if self._collector is None or self._collector.takes(job, stage, line, prefix):
            return
        if isinstance(self._site.mask, Withholder):
            return
        line = self._site.mask(line.rstrip())
        self._tails[key].append(line if len(line) <= _TAIL_WIDTH else line[:_TAIL_WIDTH] + "...")
        if position > self._cursor.get(key, []):
            self._site.log.info("%s", line)
            self._cursor[key] = position
            if MARKER in line and is_misplaced(line):
                self._site.log.warning("That is not taken as the job's result: %s must start its line.", MARKER)

    def _attempt(self, job: JobState, stage: Stage) -> tuple[int, int]:
        return stage.index, attempt_of(job, stage, self._cursor)

    def _still_in(self, attempt: tuple[int, int], job: JobState) -> bool:
        """Once a job has ended, its stream is the saved log of all its stages."""
        return not job.ended and self._attempt(job, _current(job)) == attempt


def _current(job: JobState) -> Stage:
    """The stage that the server streams."""
    return next((stage for stage in job.stages if not stage.ended), job.stages[-1])


def _has_output(stage: Stage) -> bool:
    return stage.status in (RUNNING, "SETTING_UP")
