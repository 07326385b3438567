"""A worker's connection to its task's job, and what becomes of the job when the task stops early."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from airflow_sky.airflow_api import arguments, metrics, settings
from airflow_sky.airflow_api.cancel_policy import CLEARED, NO_RETRY, OUT_OF_TIME, reason_for_a_worker
from airflow_sky.airflow_api.outage import retry_blocking
from airflow_sky.airflow_api.record import TaskRecord, try_to_store, write_snapshots
from airflow_sky.attempt.conclusion import job_dict
from airflow_sky.client.masking import HideAll, Masker
from airflow_sky.compat import AirflowTaskTimeout, TaskKey
from airflow_sky.connections.connector import Connector
from airflow_sky.connections.gateway import OpenConnection
from airflow_sky.errors import SkyError, SkyNotFoundError, SkyRequestError, SkyTimeoutError
from airflow_sky.jobs.account import read_stopped
from airflow_sky.jobs.backends.base import JobBackend, LostNode
from airflow_sky.jobs.background import background, caller
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.launch.launcher import Launcher, LaunchState, Superseded
from airflow_sky.jobs.launch.stop import spare_shared_cluster, stop
from airflow_sky.jobs.logs.cursor import LogCursor
from airflow_sky.jobs.model import JobState
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.snapshot import JobSnapshot
from airflow_sky.jobs.watch.loop import WatchOptions, watch_to_completion
from airflow_sky.jobs.watch.outcome import Outcome
from airflow_sky.metrics.xcom import LiveMetrics
from airflow_sky.request.context import TaskContext
from airflow_sky.triggers._shared_limits import PlaceInRun

T = TypeVar("T")

_KILL_TIME = 50.0  # a killed task has 60 s on Airflow 2. It has 5 s on Airflow 3, so the cancel goes out first.


class Session:
    """Runs the async core for a task's main thread, and cancels the job or leaves it if the task ends first.

    :param has_been_replaced: Says whether a later try has started, or gives None if that is unknown.
    """

    opened: OpenConnection  # from `connected` on

    def __init__(
        self,
        connector: Connector,
        owner: Owner,
        task: TaskContext,
        deferrable: bool,
        has_been_replaced: Callable[[], bool | None],
    ) -> None:
        self._connector, self._owner, self._kill, self._log = connector, owner, task.kill, task.log
        self._deferrable, self._has_been_replaced = deferrable, has_been_replaced
        self.launcher: Launcher | None = None
        self._handle: JobHandle | None = None
        self._is_checked = False
        self.has_left_job = False  # whether the job was left running for the next try

    @property
    def backend(self) -> JobBackend:
        return self.opened.jobs

    def look_after(self, handle: JobHandle, is_checked: bool) -> None:
        """Take charge of the try's jobs. They are checked if this process has seen that their ids are ours."""
        self._handle, self._is_checked = handle, is_checked

    def job_so_far(self) -> dict[str, Any] | None:
        """Return the dict of a job whose end the try has not seen, if it has one."""
        handle, is_open = self._handle, hasattr(self, "opened")
        return job_dict(handle, self.backend.url(handle.job_ids[0]) if is_open else None) if handle else None

    @contextmanager
    def connected(self, mask: Masker | None, patience: float) -> Iterator[None]:
        """Open the backend for a block, and decide what becomes of the job if the block raises.

        With no ``mask``, the job's secrets are unknown, and its log is hidden. The connection is tried for ``patience``
        seconds, which is above 0 only where a job may depend on it.
        """
        connect = functools.partial(self._connector.open, self._log, mask or Masker(), has_worked=bool(patience))
        self.opened = self.retry_blocking(connect, "read the connection", patience)
        if mask is None:
            self.backend.mask = HideAll()
        with background(self.opened.aclose) as self._loop:
            try:
                yield
                self._kill.check()  # on Airflow 3, a killed task that returns has succeeded
            except (Superseded, SkyNotFoundError):
                raise
            except BaseException as error:
                self._leave_or_cancel(error)
                raise

    def run(self, work: Callable[[], Awaitable[T]], meanwhile: Callable[[], None] = lambda: None) -> T:
        """Wait for async work, unless the task is killed first. ``meanwhile`` is called often, on this thread."""

        def check() -> None:
            self._kill.check()
            meanwhile()

        self._kill.check()
        return self._loop.run(work, check=check)

    def watch(self, record: TaskRecord, handle: JobHandle, options: WatchOptions, cursor: LogCursor) -> Outcome:
        """Watch the try's jobs to their end."""
        live, place = LiveMetrics(TaskKey.of(self._owner)), PlaceInRun.of(self._owner, record, options)

        async def work() -> Outcome:
            ask = caller()
            return await watch_to_completion(
                *(self.backend, handle, options, cursor),
                on_run=self._note_run,
                meter=self.opened.meter,
                on_metrics=lambda attempts: ask(lambda: live.write(attempts)),
                shared=place.limits(self.opened, handle, options, record.credentials, ask) if place else (),
            )

        return self.run(work)

    async def _note_run(self, jobs: list[JobState]) -> None:
        """Record, from within `run`, that the jobs are running."""
        if handle := self._handle:
            await caller()(
                lambda: write_snapshots(TaskKey.of(self._owner), [JobSnapshot.of(job, handle) for job in jobs])
            )

    def retry_blocking(self, call: Callable[[], T], what: str, patience: float) -> T:
        """Repeat a call to Airflow for ``patience`` seconds, unless the task is killed first."""
        return retry_blocking(call, what, patience, self._log, self._kill.check)

    def new_launcher(self, state: LaunchState | None = None, may_defer: bool = False) -> Launcher:
        """Return a launcher for this try, which from now on is also the one that stops its launches."""
        self.launcher = Launcher(self.backend, self._owner, settings.retry_timeout(), state, may_defer)
        return self.launcher

    def release(self) -> bool:
        """Take down the task's own cluster, and return whether that was done."""
        return self.run(self._release)

    def keep_cluster_for(self, minutes: int) -> bool:
        """Have the task's own cluster go after that time, whatever runs on it, and return whether it will."""
        self.run(lambda: spare_shared_cluster(self.backend, self._owner.airflow_id))
        return self.run(lambda: self.backend.machines.keep_for(minutes))

    async def _release(self) -> bool:
        await spare_shared_cluster(self.backend, self._owner.airflow_id)
        return await self.backend.machines.release()

    def cancel_left_job(self) -> None:
        """Cancel the job that was left running, now that Airflow has decided against another try."""
        self.opened = self._connector.open(self._log, self.backend.mask, has_worked=True)
        if self.launcher:
            self.new_launcher(self.launcher.state)
        with background(self.opened.aclose) as self._loop:
            self._cancel(NO_RETRY, hurry=True)

    def _leave_or_cancel(self, error: BaseException) -> None:
        if self._handle is None and not (self.launcher and self.launcher.may_have_launched):
            if isinstance(error, SkyRequestError):  # a launch that failed can leave half a cluster
                self._loop.run(self._release)
        elif isinstance(error, LostNode):
            if not self._loop.run(self.backend.machines.release):
                self._log.warning("The cluster's other nodes are left up. A retry starts it again.")
        elif why := self._reason_to_cancel(error):
            launching = self._handle is None and self._deferrable and not self.backend.machines.are_own
            self._cancel(why, hurry=self._kill.is_set or isinstance(error, KeyboardInterrupt) or launching)
        else:
            self._log.warning("The task has stopped. Its job is left running, for the next try to attach to.")
            self.has_left_job = True

    def _reason_to_cancel(self, error: BaseException) -> str | None:
        if isinstance(error, AirflowTaskTimeout | SkyTimeoutError):
            return OUT_OF_TIME
        if arguments.is_bad_input(error) or isinstance(error, KeyboardInterrupt):
            return NO_RETRY
        return reason_for_a_worker(TaskKey.of(self._owner), self._log, self._is_the_last_try)

    def _is_the_last_try(self) -> bool:
        return not self._owner.may_retry and self._has_been_replaced() is False

    def _cancel(self, why: str, hurry: bool) -> None:
        limit = _KILL_TIME if hurry else settings.retry_timeout()
        options = {"keep_cluster": why == CLEARED, "checked": self._is_checked}

        async def cancel() -> None:
            await spare_shared_cluster(self.backend, self._owner.airflow_id)
            await stop(self.backend, self._handle, self.launcher, why, limit, **options)

        try:
            self._loop.run(cancel, timeout=limit)
        except (SkyError, TimeoutError) as failure:
            reason = str(failure) or f"SkyPilot is still working on it after {limit:g} s"
            self._log.warning("The job may still be running, as its cancel was not confirmed: %s", reason)
        else:
            if handle := self._handle:
                task = TaskKey.of(self._owner)
                account = self._loop.run(lambda: read_stopped(self.backend, self.opened.meter, handle))
                metrics.count_endings(account, task)
                try_to_store(lambda: write_snapshots(task, account.cancelled_by(f"Airflow, as {why}").jobs), self._log)
