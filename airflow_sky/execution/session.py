"""A worker's connection to its task's job, and what becomes of the job when the task stops early."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from airflow_sky.client.masking import Masker
from airflow_sky.client.retry import Log
from airflow_sky.compat import AirflowTaskTimeout, TaskDeferred, TaskKey
from airflow_sky.errors import SkyError, SkyNotFoundError, SkyRequestError, SkyTimeoutError
from airflow_sky.execution.record_keeper import RecordKeeper
from airflow_sky.hooks._connector import Connector
from airflow_sky.jobs.backends.base import JobBackend, LostNode
from airflow_sky.jobs.background import background, waiting_thread
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.launch.launcher import Launcher, LaunchState, Superseded
from airflow_sky.jobs.launch.stop import stop
from airflow_sky.jobs.model import JobState
from airflow_sky.jobs.orphans import spare_shared_cluster
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.sighting import Sighting
from airflow_sky.runtime import arguments, settings
from airflow_sky.runtime.accounting import count_stopped
from airflow_sky.runtime.cancel_policy import CLEARED, NO_RETRY, OUT_OF_TIME, reason_for_a_worker
from airflow_sky.runtime.outage import retry_blocking
from airflow_sky.runtime.record import write_sightings

T = TypeVar("T")

_KILL_TIME = 50.0  # a killed task has 60 s on Airflow 2. It has 5 s on Airflow 3, so the cancel goes out first.


class TaskKilled(SkyError):
    """Airflow has told the process to stop."""


class Session:
    """Runs the async core for a task's main thread, and cancels the job or leaves it if the task ends first.

    :param is_killed: Says whether Airflow has told the task to stop.
    """

    backend: JobBackend  # while `connected`

    def __init__(
        self,
        connector: Connector,
        owner: Owner,
        records: RecordKeeper,
        log: Log,
        is_killed: Callable[[], bool],
        deferrable: bool,
    ) -> None:
        self._connector, self._owner, self._records, self._log = connector, owner, records, log
        self._is_killed, self._deferrable = is_killed, deferrable
        self.launcher: Launcher | None = None
        self.handle: JobHandle | None = None
        self.handle_is_checked = False  # whether this process has seen that the handle's ids are our jobs
        self.has_left_job = False  # whether the job was left running for the next try

    @contextmanager
    def connected(self, mask: Masker, patience: float) -> Iterator[None]:
        """Open the backend for a block, and decide what becomes of the job if the block raises.

        The connection is tried for ``patience`` seconds. That is above 0 only where a job may depend on it.
        """

        def open_backend() -> JobBackend:
            return self._connector.open(self._log, mask, has_worked=bool(patience))

        self.backend = self.retry_blocking(open_backend, "read the connection", patience)
        with background(self.backend.aclose) as self._loop:
            try:
                yield
                self.check_not_killed()  # on Airflow 3, a killed task that returns has succeeded
            except (TaskDeferred, Superseded, SkyNotFoundError):
                raise
            except BaseException as error:
                self._leave_or_cancel(error)
                raise

    def run(self, work: Callable[[], Awaitable[T]], meanwhile: Callable[[], None] = lambda: None) -> T:
        """Wait for async work, unless the task is killed first. ``meanwhile`` is called often, on this thread."""

        def check() -> None:
            self.check_not_killed()
            meanwhile()

        self.check_not_killed()
        return self._loop.run(work, check=check)

    async def note_run(self, jobs: list[JobState]) -> None:
        """Record, from within `run`, that the jobs are running."""
        if (ask := waiting_thread.get()) and (handle := self.handle):
            await ask(lambda: write_sightings(TaskKey.of(self._owner), [Sighting.of(job, handle) for job in jobs]))

    def retry_blocking(self, call: Callable[[], T], what: str, patience: float) -> T:
        """Repeat a call to Airflow for ``patience`` seconds, unless the task is killed first."""
        return retry_blocking(call, what, patience, self._log, self.check_not_killed)

    def check_not_killed(self, error: Exception | None = None) -> None:
        """Raise if Airflow has told the task to stop."""
        if self._is_killed():
            raise TaskKilled("Airflow stopped the task.")

    def new_launcher(self, state: LaunchState | None = None, may_defer: bool = False) -> Launcher:
        """Return a launcher for this try, which from now on is also the one that stops its launches."""
        self.launcher = Launcher(self.backend, self._owner, settings.retry_timeout(), state, may_defer)
        return self.launcher

    def release(self) -> bool:
        """Take down the task's own cluster, and return whether that was done."""
        return self.run(self._release)

    async def _release(self) -> bool:
        await spare_shared_cluster(self.backend, self._owner.airflow_id)
        return await self.backend.release()

    def cancel_left_job(self) -> None:
        """Cancel the job that was left running, now that Airflow has decided against another try."""
        self.backend = self._connector.open(self._log, self.backend.mask, has_worked=True)
        if self.launcher:
            self.new_launcher(self.launcher.state)
        with background(self.backend.aclose) as self._loop:
            self._cancel(NO_RETRY, hurry=True)

    def _leave_or_cancel(self, error: BaseException) -> None:
        if self.handle is None and not (self.launcher and self.launcher.may_have_launched):
            if isinstance(error, SkyRequestError):  # a launch that failed can leave half a cluster
                self._loop.run(self._release)
        elif isinstance(error, LostNode):
            if not self._loop.run(self.backend.release):
                self._log.warning("The cluster's other nodes are left up. A retry starts it again.")
        elif why := self._reason_to_cancel(error):
            launching = self.handle is None and self._deferrable and not self.backend.owns_cluster
            self._cancel(why, hurry=self._is_killed() or isinstance(error, KeyboardInterrupt) or launching)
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
        return not self._owner.may_retry and self._records.has_been_replaced() is False

    def _cancel(self, why: str, hurry: bool) -> None:
        limit = _KILL_TIME if hurry else settings.retry_timeout()
        options = {"keep_cluster": why == CLEARED, "checked": self.handle_is_checked}

        async def cancel() -> None:
            await spare_shared_cluster(self.backend, self._owner.airflow_id)
            await stop(self.backend, self.handle, self.launcher, why, limit, **options)

        try:
            self._loop.run(cancel, timeout=limit)
        except (SkyError, TimeoutError) as failure:
            reason = str(failure) or f"SkyPilot is still working on it after {limit:g} s"
            self._log.warning("The job may still be running, as its cancel was not confirmed: %s", reason)
        else:
            if handle := self.handle:
                task = TaskKey.of(self._owner)
                account = self._loop.run(lambda: count_stopped(self.backend, handle, task))
                self._records.try_to_store(
                    lambda: write_sightings(task, account.cancelled_by(f"Airflow, as {why}").jobs)
                )
