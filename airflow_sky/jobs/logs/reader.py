"""Reads a job's output for a log: each line once, and each stage's lines in order.

SkyPilot has no cursor. Every read starts at the top of one attempt of one stage, so we count what we have shown.
"""

from __future__ import annotations

import asyncio
import math
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property

import anyio

from airflow_sky.client.lines import lines_of
from airflow_sky.client.masking import HideAll
from airflow_sky.client.retry import DEFAULT_RETRY_TIMEOUT
from airflow_sky.errors import SkyError, SkyUnavailableError
from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.end_marks import EndMarks
from airflow_sky.jobs.logs import framing, redraws
from airflow_sky.jobs.logs.budget import LogLimits
from airflow_sky.jobs.logs.cursor import LogCursor, attempt_of, stage_key
from airflow_sky.jobs.logs.metrics import MetricCollector
from airflow_sky.jobs.logs.printer import DEFAULT_LIMIT, Line, LogPrinter, head, mask_and_cut
from airflow_sky.jobs.logs.result import ResultCollector, Results, is_misplaced
from airflow_sky.jobs.model import FAILED, SUCCEEDED, JobState, Stage
from airflow_sky.remote.metric_lines import METRIC, BadLine
from airflow_sky.remote.values import MARKER

ReadStates = Callable[[], Awaitable[list[JobState]]]

_TAIL_LINES, _TAIL_WIDTH = 20, 500
_STALE_AFTER = 10.0  # how long a stream may stay silent once its attempt is over
_LONGEST_PAUSE = 30.0
_FINAL_READ_SILENCE = 120.0  # it doubles each time that it passes, since the server may only be slow
_SLICE, _TURN = 8000, 0.002  # the event loop gets a turn after that many characters, or seconds
_SMALL_LOG, _SHORT_WAIT = 2_000_000, 3.0  # a triggerer reads an ended job's log up to this size, and this wait
_LAG = 10.0
_NO_QUEUE = nullcontext()


class _LogGone(SkyUnavailableError):
    """Raised when SkyPilot says that it does not have the log."""


class _LimitReached(Exception):
    """Ends a read that has reached a limit."""


@dataclass
class _Read:
    """How far one read of one attempt has got."""

    job: JobState
    stage: Stage
    key: str
    attempt: int
    marks: EndMarks
    own: int = 0
    other: int = 0
    prefix: str = ""  # the last that a line had
    started: bool = False
    ended: bool = False


class LogReader:
    """Copies jobs' output to the task's log, and collects their results, metrics, exit codes and last lines."""

    def __init__(
        self, backend: JobBackend, cursor: LogCursor | None, limits: LogLimits | None = None, limit: int = DEFAULT_LIMIT
    ) -> None:
        """Create a reader. With no cursor, nothing is shown and there are no results."""
        self._backend, self._cursor, self._limits = backend, {} if cursor is None else cursor, limits
        self._collector = None if cursor is None else ResultCollector(backend.log)
        self._limit, self._final_turn = limit, (limits and limits.final) or _NO_QUEUE
        self._tails: dict[str, deque[tuple[str, bool]]] = {}  # each line, and whether it is a redraw
        self._exit_codes: dict[str, tuple[int, ...]] = {}
        self._job: JobState | None = None
        self._changed: asyncio.Event | None = None  # while the log is followed
        self._following: tuple[tuple[int, int], anyio.CancelScope] | None = None
        self._heard_at, self._silence = 0.0, _FINAL_READ_SILENCE
        self._failing_since: float | None = None  # of final reads, whichever job's
        self._lags = self._warned = self._warned_of_metrics = False
        self._metrics: dict[int, MetricCollector] = {}  # by job id
        self._complete: tuple[tuple[int, int], float] | None = None  # the last attempt followed to its end, and when
        self._finished: set[str] = set()  # the stages whose log need not be read again
        self._reads: dict[tuple[str, bool], _Read] = {}  # each stage's last, by whether it was live
        self.left_to_worker = False  # whether `finish` has found more than a triggerer may copy

    @cached_property
    def _printer(self) -> LogPrinter:
        """Made at its first use, as most of a triggerer's thousands of jobs have no log to show yet."""
        return LogPrinter(self._backend, self._cursor, self._limit, self._limits.budget if self._limits else None)

    def tail(self, job: JobState) -> list[str]:
        """Return the last lines of the job's deciding stage, masked and cut."""
        lines = self._tails.get(stage_key(job, job.deciding), ())
        return [mask_and_cut(line, _TAIL_WIDTH, self._backend.mask) for line, _ in lines]

    def exit_codes(self, job: JobState) -> tuple[int, ...] | None:
        """Return the exit codes that SkyPilot printed in the log. Before 0.14 they are nowhere else."""
        return self._exit_codes.get(stage_key(job, job.deciding))

    def results(self, jobs: Sequence[JobState]) -> Results:
        return self._collector.results(jobs, self._backend.mask) if self._collector else Results()

    def has_read_all(self, job: JobState) -> bool:
        """Return whether the log of each stage that has run has been read to its end."""
        return self._collector is not None and self._collector.has_read_all(job)

    def metrics(self, job_id: int) -> MetricCollector:
        return self._metrics.get(job_id) or self._metrics.setdefault(job_id, MetricCollector())

    async def read_exit_codes(self, job: JobState) -> tuple[int, ...] | None:
        """Read the log to find the exit codes. None means that SkyPilot does not know them. A failed read raises."""
        with suppress(_LogGone):
            await self._read_whole(job, job.deciding)
        return self.exit_codes(job)

    def update(self, job: JobState) -> None:
        """Tell `follow` the job's latest state."""
        self._job = job
        if self._changed:
            self._changed.set()
        current = self._attempt(job, _current(job))
        if self._following and anyio.current_time() - self._heard_at > _STALE_AFTER:
            attempt, scope = self._following
            if attempt != current:
                scope.cancel()  # the server's link to a lost node can hang while its heartbeats go on

    def log_ended_at(self) -> float:
        """Return the loop's time at which `follow` saw the end of the job's latest attempt, or minus infinity."""
        if self._complete and self._job and self._complete[0] == self._attempt(self._job, _current(self._job)):
            return self._complete[1]
        return -math.inf

    async def follow(self, read_states: ReadStates, on_end: Callable[[], None], waits_for_slot: bool) -> None:
        """Show output as it is written, until cancelled or at the limit. ``on_end`` is called when a log ends."""
        self._changed = changed = asyncio.Event()
        while not (self._job and _current(self._job).has_output):
            changed.clear()
            await changed.wait()
        turn = self._limits.live if waits_for_slot and self._limits else None
        if turn and turn.locked():
            self._backend.log.info("The job's log comes when it ends, or when its turn does ([skypilot] live_logs).")
        async with turn or _NO_QUEUE:
            changed.set()
            writing = asyncio.create_task(self._printer.keep_up())
            try:
                await self._follow(read_states, on_end, changed)
            except _LimitReached:
                await self._printer.write()
                self._backend.log.info("The log is at [skypilot] max_log_mb. Its last lines come when the job ends.")
            finally:
                writing.cancel()

    async def _follow(self, read_states: ReadStates, on_end: Callable[[], None], changed: asyncio.Event) -> None:
        """Copy the job's live log. Each attempt of each stage gets a stream of its own."""
        pause = 1.0
        while True:
            await changed.wait()
            changed.clear()
            assert self._job is not None
            job, stage = self._job, _current(self._job)
            attempt = self._attempt(job, stage)
            if not stage.has_output or (self._complete and self._complete[0] == attempt):
                continue
            shown = self._printer.taken(stage_key(job, stage))
            with anyio.CancelScope() as scope:
                self._following, self._heard_at = (attempt, scope), anyio.current_time()
                try:
                    if await self._copy(job, stage, read_states):
                        self._complete = attempt, anyio.current_time()
                        on_end()
                        continue
                except SkyError as error:
                    self._backend.log.warning("The job's log broke off, and will be picked up again: %s", error)
            self._following = None
            pause = 1.0 if self._printer.taken(stage_key(job, stage)) != shown else min(pause * 2, _LONGEST_PAUSE)
            await asyncio.sleep(pause)

    def _was_followed_whole(self, job: JobState, stage: Stage) -> bool:
        """Return whether an ended job has run once, and its live log had the end of each node's output.

        SkyPilot's own closing line does not show that: it can come before a last line that is late or has no end.
        """
        live = self._reads.get((stage_key(job, stage), True))
        has_one_log = len(job.stages) == 1 and not (job.interruptions or self._attempt(job, stage)[1])
        # A failed job's exit codes are printed a while after its status is set.
        lacks_codes = stage.status != SUCCEEDED and self.exit_codes(job) is None
        if not (live and live.marks.are_complete and has_one_log) or lacks_codes:
            return False
        if self._collector:
            self._collector.end(job, stage)
        self._finished.add(stage_key(job, stage))
        return True

    async def finish(self, job: JobState, patience: float = DEFAULT_RETRY_TIMEOUT) -> None:
        """Show whatever of an ended job's output has not been shown. A log that cannot be read decides nothing."""
        await self._read_stages(job, lambda stage: self._finish(job, stage, patience))

    async def finish_early(self, job: JobState) -> bool:
        """Try to `finish` while SkyPilot cleans up, which is when it saves the log. Return whether that is done.

        After a restart, what SkyPilot has saved so far can be the log of an earlier attempt.
        """

        async def read(stage: Stage) -> None:
            async with self._final_turn:
                if not await self._read_whole(job, stage) or self._is_behind(job, stage):
                    raise _LogGone("SkyPilot has not saved it yet.")
            self._finished.add(stage_key(job, stage))

        if not (job.interruptions or any(self._attempt(job, it)[1] or self._is_behind(job, it) for it in job.stages)):
            with suppress(SkyError):
                await self._read_stages(job, read)
                return True
        return False

    def _is_behind(self, job: JobState, stage: Stage) -> bool:
        """Return whether an ended stage's log had fewer lines than its live one, as an external log store's can."""
        live, saved = (self._reads.get((stage_key(job, stage), is_live)) for is_live in (True, False))
        return bool(live and saved and saved.ended and saved.own < live.own)

    async def _read_stages(self, job: JobState, read: Callable[[Stage], Awaitable[None]]) -> None:
        self._printer.waited = 0.0
        try:
            for stage in () if self.left_to_worker else job.stages:
                has_run = stage.started_at is not None or stage.status == "FAILED_SETUP"
                if has_run and stage_key(job, stage) not in self._finished:
                    if not self._was_followed_whole(job, stage):
                        await read(stage)
                    await self._printer.end(self._backend.url(job.job_id) or f"job {job.job_id} on {self._backend}")
        except _LimitReached:
            self.left_to_worker = True
            self._backend.log.info("The job's log is more than a triggerer may copy. The task copies the rest, next.")

    async def _finish(self, job: JobState, stage: Stage, patience: float) -> None:
        """Read a stage's log until that works, SkyPilot says it has none, or reads have failed for ``patience``."""
        pause = 1.0
        while True:
            try:
                async with self._final_turn:
                    await self._read_whole(job, stage)
                self._failing_since = None
                return
            except SkyError as error:
                self._backend.log.warning("The log of job %s could not be read to its end: %s", job, error)
                if isinstance(error, _LogGone) and not job.cleaning_up:  # the clean-up is what saves it
                    if self._collector:
                        self._collector.give_up(job, stage)
                    return
            if self._failing_since is None:
                self._failing_since = anyio.current_time()
            if (left := self._failing_since + patience - anyio.current_time()) <= 0:
                return
            await asyncio.sleep(min(left, pause := min(pause * 2, _LONGEST_PAUSE)))

    async def _read_whole(self, job: JobState, stage: Stage) -> bool:
        """Read an ended stage's log, and return whether its end was seen. Raises if it should have been."""
        if is_whole := await self._copy(job, stage, None):
            if self._collector:
                self._collector.end(job, stage)
        elif stage.status == SUCCEEDED or (stage.status == FAILED and stage_key(job, stage) not in self._exit_codes):
            raise SkyUnavailableError("the server ended it early.")
        return is_whole

    async def _copy(self, job: JobState, stage: Stage, read_states: ReadStates | None) -> bool:
        """Show one attempt's log, live if ``read_states`` is given, and say whether its end was seen."""
        read = _Read(job, stage, stage_key(job, stage), self._attempt(job, stage)[1], EndMarks(job, stage))
        self._reads[read.key, bool(read_states)] = read
        clock, turn_ends = asyncio.get_running_loop().time, 0.0
        with anyio.move_on_after(None if read_states else self._silence) as silence:
            chunks = self._in_slices(self._backend.output(job, stage, follow=bool(read_states)), live=bool(read_states))
            lines = framing.without_driver_crash(lines_of(chunks, unfinished=not read_states, strip=False))
            async with aclosing(lines if read_states else redraws.restored(lines)) as lines:
                async for line in lines:
                    if (now := clock()) > self._heard_at + 1:
                        self._heard_at, silence.deadline = now, silence.deadline if read_states else now + self._silence
                    if now > turn_ends:
                        await asyncio.sleep(0)
                        turn_ends = clock() + _TURN
                    if (verdict := await self._take(read, line, read_states)) is not None:
                        return verdict
        if silence.cancelled_caught:
            self._silence *= 2
            raise SkyUnavailableError(f"the server sent nothing for {self._silence / 2:g} s")
        return read.started and read.ended

    async def _in_slices(self, chunks: AsyncGenerator[str, None], live: bool) -> AsyncGenerator[str, None]:
        """Pass a stream on so that it never holds the event loop for long."""
        size = 0
        async with aclosing(chunks):
            async for chunk in chunks:
                for start in range(0, len(chunk), _SLICE):
                    piece = chunk[start : start + _SLICE]
                    yield piece
                    if (size := size + len(piece)) % _SLICE < len(piece):
                        await asyncio.sleep(0)
                    self._check_amount(size, live)

    def _check_amount(self, size: int, live: bool) -> None:
        printer = self._printer
        if not live:
            if self._limits and self._collector and (size > _SMALL_LOG or printer.waited > _SHORT_WAIT):
                raise _LimitReached
        elif printer.is_at_limit:
            raise _LimitReached
        elif printer.waited > _LAG and not self._lags:
            self._lags = True
            self._backend.log.info(
                "This log is falling behind, to spare the triggerer. It catches up when the job ends."
            )

    async def _take(self, read: _Read, raw: str, read_states: ReadStates | None) -> bool | None:
        """Deal with one line. If the read is over, say whether the attempt's end was seen."""
        line = raw.rstrip()
        if is_own := framing.OWN_LINE.match(line):
            read.prefix = is_own[0]
        elif framing.START in line or line == framing.BROKEN:
            # A stream does not say whose log it carries. It is this attempt's if the job was in this
            # attempt both before the stream was opened and after it began.
            if read.started or (read_states and not await self._is_still_in(read, read_states)):
                return False
            read.started = line != framing.BROKEN
            self._begin(read)
            return None
        elif not (read.started or read_states) and framing.GONE.match(line):
            raise _LogGone("SkyPilot never saved it, or has cleaned it up.")
        # In a saved log, a last line that has no end runs straight into SkyPilot's closing line.
        end = None if is_own and read_states else framing.end_in(line)
        text = line[: end.start()].rstrip() if end else raw
        if read.started and text and (is_own or not framing.NOISE.match(text)):
            read.own, read.other = (read.own + 1, 0) if is_own else (read.own, read.other + 1)
            if not read.marks.take(text) and self._show(read, text):
                await self._printer.write()
        read.ended = bool(end) or (read.ended and not is_own)
        return (read.started or read_states is not None) if end and not is_own else None

    def _begin(self, read: _Read) -> None:
        self._tails[read.key] = deque(maxlen=_TAIL_LINES)
        self._printer.begin()
        if self._collector:
            self._collector.begin(read.job, read.stage)

    def _show(self, read: _Read, raw: str) -> bool:
        """Pass a line of the log on, and say whether it is time to write."""
        if read.other and (codes := framing.exit_codes_in(raw)):
            self._exit_codes[read.key], raw = codes, framing.without_cluster_job_id(raw)
        if self._collector is None or self._collector.takes(read.job, read.stage, raw, read.prefix):
            return False
        if METRIC in raw and self._takes_metrics(read, raw):
            return False
        line, is_redraw, tail = raw.rstrip(), redraws.is_redraw(raw), self._tails[read.key]
        if isinstance(self._backend.mask, HideAll) or (is_redraw and line == read.prefix):
            return False
        drawn_over = tail[-1][0].removeprefix(read.prefix) if read.other and tail and tail[-1][1] else None
        if read.other and (redraws.is_bar(raw) or (drawn_over and redraws.look_alike(drawn_over, line))):
            line = f"{read.prefix} {line}".lstrip()
        if is_redraw and tail and tail[-1][1]:
            tail.pop()
        tail.append((line if len(line) <= _TAIL_WIDTH else head(line, _TAIL_WIDTH), is_redraw))
        position: list[float] = [read.attempt, read.own, read.other]
        if position > self._printer.taken(read.key):
            self._printer.take(Line(line, read.key, position), read.prefix if is_redraw else None)
            if MARKER in line and not self._warned and is_misplaced(line):
                self._warned = True
                self._backend.log.warning("A line is not taken as the job's result: %s must start its line.", MARKER)
        return self._printer.is_full

    def _takes_metrics(self, read: _Read, raw: str) -> bool:
        """Collect the metrics in a line, and return whether it has nothing else to show."""
        is_meant, position = raw.removeprefix(read.prefix).lstrip().startswith(METRIC), (read.own, read.other)
        try:
            collector = self.metrics(read.job.job_id)
            collector.take(read.stage.index, read.attempt, position, raw, read.prefix, self._backend.mask)
        except BadLine as problem:
            is_new = (read.attempt, *position) > tuple(self._printer.taken(read.key))
            if is_meant and is_new and not self._warned_of_metrics:
                self._warned_of_metrics = True
                self._backend.log.warning("A line of metrics is not taken whole: %s. The job goes on.", problem)
            return False
        return is_meant

    def _attempt(self, job: JobState, stage: Stage) -> tuple[int, int]:
        return stage.index, attempt_of(job, stage, self._cursor)

    async def _is_still_in(self, read: _Read, read_states: ReadStates) -> bool:
        """Return whether the job is live and still in the attempt that is being read.

        Once a job has ended, its stream is the saved log of all its stages.
        """
        attempt = read.stage.index, read.attempt
        if attempt == (0, 0) and (is_first := await self._backend.diagnosis.is_in_first_attempt(read.job)) is not None:
            return is_first
        job = (await read_states())[0]
        return not job.ended and self._attempt(job, _current(job)) == attempt


def _current(job: JobState) -> Stage:
    """Return the stage that the server streams."""
    return next((stage for stage in job.stages if not stage.ended), job.stages[-1])
