"""The trigger that a job operator defers to. Its class path and its arguments are stored formats."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import functools
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

import anyio

from airflow_sky.airflow_api import metrics
from airflow_sky.airflow_api.cancel_policy import OUT_OF_TIME
from airflow_sky.airflow_api.record import write_snapshots
from airflow_sky.airflow_api.xcom_keys import CURSOR_KEY, MARKS_KEY, RESULTS_KEY
from airflow_sky.client.masking import HideAll, Masker
from airflow_sky.client.retry import best_effort
from airflow_sky.compat import TaskKey, state
from airflow_sky.compat.triggerer import ask_airflow, log_outlives_the_triggerer
from airflow_sky.connections.gateway import OpenConnection
from airflow_sky.jobs.account import read_stopped
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.launch.stop import stop
from airflow_sky.jobs.logs.budget import LogLimits
from airflow_sky.jobs.logs.cursor import LogCursor, recoveries_in
from airflow_sky.jobs.logs.metrics import Attempts
from airflow_sky.jobs.model import JobState
from airflow_sky.jobs.snapshot import JobSnapshot
from airflow_sky.jobs.watch.beside import Beside
from airflow_sky.jobs.watch.limit_check import SlowStart
from airflow_sky.jobs.watch.loop import watch_to_completion
from airflow_sky.jobs.watch.outcome import Outcome
from airflow_sky.jobs.watch.shared_limit import SharedLimit
from airflow_sky.jobs.watch.silence import LogMarks
from airflow_sky.metrics.xcom import LiveMetrics
from airflow_sky.triggers._base import AttemptTrigger
from airflow_sky.triggers._shared_limits import PlaceInRun
from airflow_sky.waiting.events import Ended, Sent, StartIsSlow, WatchAgain

# The jobs whose log this process has begun to show. A triggerer that gets a trigger back overwrites its own log of it.
_begun: set[tuple[str, float]] = set()

_SAVE_INTERVAL = 1.0


class JobTrigger(AttemptTrigger):
    """Watches a try's jobs to their end.

    ``ticket`` is an encoded `JobHandle`, and ``place`` an encoded `PlaceInRun`. The other arguments are those of
    `AttemptTrigger`.
    """

    def __init__(self, ticket: dict[str, Any], place: dict[str, Any] | None = None, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._handle = JobHandle.decode(ticket)
        self._place = PlaceInRun.decode(place) if place else None
        self._airflow_id = self._handle.airflow_id

    def serialize(self) -> tuple[str, dict[str, Any]]:
        own = {"ticket": self._handle.encode()} | ({"place": self._place.encode()} if self._place else {})
        return "airflow_sky.triggers._job.JobTrigger", self._arguments() | own

    def _firing(self) -> None:
        super()._firing()
        _begun.discard(self._key)

    async def _stop(self, opened: OpenConnection, why: str, keep_cluster: bool) -> None:
        await stop(opened.jobs, self._handle, None, why, self._cancel_time, keep_cluster=keep_cluster)
        if why != OUT_OF_TIME:  # then the task resumes, and counts it
            metrics.count_endings(account := await read_stopped(opened.jobs, opened.meter, self._handle), self._task)
            with contextlib.suppress(Exception):
                if task := self._task:
                    await ask_airflow(write_snapshots, task, account.cancelled_by(f"Airflow, as {why}").jobs)

    async def _note_run(self, jobs: list[JobState]) -> None:
        if task := self._task:
            await ask_airflow(write_snapshots, task, [JobSnapshot.of(job, self._handle) for job in jobs])

    async def _note_metrics(self, attempts: Attempts) -> None:
        await ask_airflow(self._live_metrics.write, attempts)

    @functools.cached_property
    def _live_metrics(self) -> LiveMetrics:
        assert self._task is not None
        return LiveMetrics(self._task)

    def _shared_limits(self, opened: OpenConnection) -> Sequence[SharedLimit[Any]]:
        place = self._place
        return place.limits(opened, self._handle, self._options, self._credentials, ask_airflow) if place else ()

    @property
    def _key(self) -> tuple[str, float]:
        return self._handle.name, self._handle.launched_at

    async def _watch(self, opened: OpenConnection, mask: Masker | None) -> Sent:
        cursor = await self._load_cursor() if mask is not None and self._options.logs == "live" else {}
        task = self._task if self._options.limits and self._options.limits.no_output_timeout else None
        marks = await self._load_marks(task) if task else {}
        try:
            async with Beside(self.log, self._save(task, MARKS_KEY, marks) if task else None):
                if mask is not None:
                    return await self._watch_with_log(opened, cursor, marks)
                opened.jobs.mask, quiet = HideAll(), replace(self._options, logs="off")
                rest = replace(self._limits, live=None, final=None), marks, self._note_run, opened.meter
                shared = self._shared_limits(opened)
                outcome = await watch_to_completion(opened.jobs, self._handle, quiet, {}, *rest, shared=shared)
                return Ended(outcome, unread=True)
        except SlowStart:
            return StartIsSlow(cursor=cursor)

    async def _watch_with_log(self, opened: OpenConnection, cursor: LogCursor, marks: LogMarks) -> Sent:
        limits = self._limits if opened.jobs.limits_log_streams else LogLimits(self._limits.budget)
        watch = watch_to_completion(
            *(opened.jobs, self._handle, self._options, cursor, limits, marks, self._note_run, opened.meter),
            on_metrics=self._note_metrics if self._task else None,
            shared=self._shared_limits(opened),
        )
        if not (self._task and self._options.logs == "live"):
            return await self._event(await watch, cursor)
        with anyio.CancelScope() as watching:
            async with Beside(self.log, self._keep_the_log_safe(self._task, cursor, watching)):
                return await self._event(await watch, cursor)
        return WatchAgain(cursor=cursor)

    @staticmethod
    async def _load_marks(task: TaskKey) -> LogMarks:
        """Read the marks of ``no_output_timeout`` from XCom, so that its count goes on in a trigger that takes over."""
        with contextlib.suppress(Exception):  # the worst that follows is that the count starts again
            return dict(await ask_airflow(state.xcom_get, task, MARKS_KEY) or {})
        return {}

    async def _event(self, outcome: Outcome, cursor: LogCursor) -> Sent:
        """Build the trigger's event. Airflow writes that into the task's log, so results and metrics go by XCom."""
        if self._task and outcome.metrics:
            with contextlib.suppress(Exception):
                await self._note_metrics(outcome.metrics)
                outcome = replace(outcome, metrics={})
        bare = replace(outcome, results=replace(outcome.results, texts=[]))
        if outcome.log_is_left:
            return Ended(bare, unread=True, cursor=cursor)
        if (task := self._task) and any(outcome.results.texts):
            key = f"{RESULTS_KEY}_{self._handle.send_id}"  # the trigger of a cleared try may still be running
            with contextlib.suppress(Exception):
                await ask_airflow(lambda: state.xcom_set(task, key, outcome.results.texts, in_backend=True))
                return Ended(bare, results_key=key)
        return Ended(outcome)

    async def _load_cursor(self) -> LogCursor:
        if self._key in _begun and log_outlives_the_triggerer():
            return {}
        _begun.add(self._key)
        with best_effort(self.log, "Lines of the job's log may repeat, as our place in it could not be read."):
            return dict((self._task and await ask_airflow(state.xcom_get, self._task, CURSOR_KEY)) or {})
        return {}

    async def _keep_the_log_safe(self, task: TaskKey, cursor: LogCursor, watching: anyio.CancelScope) -> None:
        """Make sure that a trigger which takes over from this one loses no line."""
        if log_outlives_the_triggerer():
            await self._save(task, CURSOR_KEY, cursor)
        # The next trigger reads the log again from where this one began. After a recovery, SkyPilot no longer has
        # that log, so the trigger ends, and Airflow uploads what it has shown.
        before = recoveries_in(cursor)
        while recoveries_in(cursor) <= before or time.time() >= self._deadline:
            await asyncio.sleep(_SAVE_INTERVAL)
        self.log.info("The job has recovered. The task defers again, so that Airflow uploads the log so far.")
        watching.cancel()

    async def _save(self, task: TaskKey, key: str, cursor: LogCursor) -> NoReturn:
        """Save our place in the log whenever it moves. It trails what Airflow has written."""
        saved = copy.deepcopy(cursor)
        while True:
            await asyncio.sleep(_SAVE_INTERVAL)
            if cursor != saved:
                with contextlib.suppress(Exception):  # the worst that follows is that lines repeat
                    place = copy.deepcopy(cursor)
                    await self._limits.budget.drain()
                    await ask_airflow(state.xcom_set, task, key, place)
                    saved = place
