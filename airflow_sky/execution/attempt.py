"""One process's share of a job operator's try: launch or resume, wait or defer, and what to do when stopped."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from airflow_sky.client.masking import HideAll, Masker
from airflow_sky.compat import AirflowTaskTimeout, TaskDeferred, TaskKey, state
from airflow_sky.errors import (
    SkyConfigError,
    SkyError,
    SkyNotFoundError,
    SkyRequestError,
    SkyTimeoutError,
    SkyUnavailableError,
)
from airflow_sky.execution.conclusion import misses_result, summary
from airflow_sky.jobs.backends.base import JobBackend, JobHandle
from airflow_sky.jobs.backends.cluster import LostNode, release
from airflow_sky.jobs.background import background
from airflow_sky.jobs.launch.launcher import Launcher, LaunchState, StillLaunching, Superseded
from airflow_sky.jobs.launch.stop import stop
from airflow_sky.jobs.logs.cursor import LogCursor
from airflow_sky.jobs.logs.result import Results
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.watch.loop import WatchOptions, watch_to_completion
from airflow_sky.jobs.watch.outcome import Outcome
from airflow_sky.operators._link import LINK_KEY
from airflow_sky.operators._run import owner_of, waiting_of
from airflow_sky.runtime import arguments, settings
from airflow_sky.runtime.cancel_policy import CLEARED, FOR_GOOD, reason_for_a_worker
from airflow_sky.runtime.outage import await_connection, patience_of, persist, reason
from airflow_sky.runtime.record import RECORD_KEY, keep_for_the_ui
from airflow_sky.runtime.secrets import masker_for, secrets_in
from airflow_sky.triggers._handover import backstop, is_unwatched, raise_any_error, restore, restore_outcome
from airflow_sky.triggers._job import CURSOR_KEY, JobTrigger
from airflow_sky.triggers._launch import LaunchTrigger

if TYPE_CHECKING:
    from airflow.triggers.base import BaseTrigger

    from airflow_sky.compat import Context
    from airflow_sky.hooks._connector import BackendRef
    from airflow_sky.operators._base import JobOperatorBase, Work

T = TypeVar("T")

_KILL_TIME = 50.0  # a killed task has 60 s on Airflow 2. It has 5 s on Airflow 3, so the cancel goes out first.


class _Stopped(SkyError):
    """Airflow has told the process to stop."""


@contextmanager
def _retry_on_any_error() -> Iterator[None]:
    """Once a job runs, its input was good. A connection that fails now is an outage, and must not cost the job."""
    try:
        yield
    except SkyConfigError as error:
        raise SkyError(str(error)) from error


def _raise_if_given_up(launch: LaunchState, options: WatchOptions, event: Mapping[str, Any] | None) -> None:
    """Raise why a launch's trigger has ended early, unless it has only failed."""
    with _retry_on_any_error():
        raise_any_error(event or {})
    # The trigger's clock may be ahead of ours, so its word counts too.
    limits = [it for it in (launch.deadline, options.deadline) if it is not None and (event or it <= time.time())]
    if limits and min(limits) == launch.deadline:
        raise launch.timeout()
    if limits:
        raise SkyTimeoutError(
            f"Job {launch.name} was not launched within the task's execution_timeout ({options.execution_timeout:g} s)."
        )


class Attempt:
    def __init__(self, operator: JobOperatorBase, context: Context) -> None:
        self._operator, self._context, self._log = operator, context, operator.log
        self._ti: Any = context["ti"]
        self._task = TaskKey.of(self._ti)
        self._handle: JobHandle | None = None
        self._checked = False  # whether this process has seen that the ticket's ids are our jobs
        self._launcher: Launcher | None = None
        self._about: dict[str, Any] = {}  # what the record says of the work, which a resumed task does not read again
        self._is_recorded = False  # whether Airflow has the record as it is now
        self._may_defer = bool(operator.deferrable)
        self._patience = patience_of(self._ti)

    def start(self) -> Any:
        with arguments.no_retry_on_bad_input():
            if self._ti.try_number > 1:  # an earlier try may have left its job for this one
                self._keep()
            options, work = self._prepare()
            return self._launch_and_wait(options, Masker(work.secrets), lambda: self._launch(options))

    def resume(self, event: Mapping[str, Any] | None, error: Any, traceback: list[str] | None) -> Any:
        # A trigger that crashes or times out hands over nothing, and XCom outlives a deferral.
        self._patience = settings.outage_timeout()
        stored = self._operator._record = self._persist(lambda: state.xcom_get(self._task, RECORD_KEY), "read XCom")
        if not stored:
            raise SkyError(
                f"The task's XCom {RECORD_KEY} was deleted while it was deferred. A retry finds the job again."
            )
        self._about, self._is_recorded = {name: stored[name] for name in ("buckets", "secrets", "credentials")}, True
        if event is None:
            self._log.warning("The trigger has failed: %s.\n%s", error, "".join(traceback or ()))
            self._may_defer = False
        elif is_unwatched(event):
            self._log.warning("%s", event["message"])
            event = None
            self._may_defer = await_connection(self._target, self._patience, self._log, self._check_not_stopped)
        options = restore(WatchOptions, stored["waiting"])
        with arguments.no_retry_on_bad_input():
            if "launch" in stored:
                return self._resume_launch(restore(LaunchState, stored["launch"]), options, event)
            return self._resume_job(restore(JobHandle, stored["ticket"]), options, event)

    def _resume_launch(self, launch: LaunchState, options: WatchOptions, event: Mapping[str, Any] | None) -> Any:
        def go_on() -> JobHandle:
            launcher = self._launcher = self._new_launcher(launch)
            if not (event and event.get("launched")):
                _raise_if_given_up(launch, options, event)
            handle = self._run_launch(launcher.resume, options)
            return self._launched(handle, options) if handle else self._launch(options, launcher)

        return self._launch_and_wait(options, self._masker_again() or HideAll(), go_on)

    def _launch_and_wait(self, options: WatchOptions, mask: Masker, launch: Callable[[], JobHandle]) -> Any:
        with self._guarded(mask):
            handle = launch()
            if not self._operator.wait_for_completion:
                self._cancel_surplus(handle)
                return self._summary(handle, None)
            outcome = self._wait(handle, options, {})
        return self._conclude(outcome)

    def _resume_job(self, handle: JobHandle, options: WatchOptions, event: Mapping[str, Any] | None) -> Any:
        self._handle, goes_on = handle, event is None or "again" in event
        unread = bool(event and event.get("unread")) and options.logs != "off"
        mask = self._masker_again() if unread or (goes_on and not self._may_defer) else Masker()
        with self._guarded(mask or Masker()):
            self._backend.mask = self._backend.mask if mask else HideAll()
            if event is None or goes_on:
                outcome = self._wait(handle, options, event["cursor"] if event else self._stored_cursor(options))
            else:
                with _retry_on_any_error():
                    raise_any_error(event)
                outcome = self._outcome_of(event)
                if unread:
                    cursor = event["cursor"] if "cursor" in event else self._stored_cursor(options)
                    outcome = self._read_the_rest(handle, options, outcome, dict(cursor))
                self._after_watching(handle, outcome)
        return self._conclude(outcome)

    def _read_the_rest(self, handle: JobHandle, options: WatchOptions, seen: Outcome, cursor: LogCursor) -> Outcome:
        """Read the log that a trigger has left. The end that it has seen stands, even if the job has since gone."""
        final = replace(options, logs="final", deadline=None)
        try:
            read = self._run(lambda: watch_to_completion(self._backend, handle, final, cursor))
        except (LostNode, SkyNotFoundError, SkyUnavailableError) as error:
            self._log.warning("The rest of the job's log could not be read. %s", error)
            gone = not isinstance(error, SkyUnavailableError)
            return replace(seen, results=Results(unread=True, lost=seen.results.lost, gone=gone))
        return seen if seen.timed_out else read

    def _masker_again(self) -> Masker | None:
        """The spec is read again only if need be, so that a file that has since gone cannot fail a finished job."""
        references, credentials = self._about["secrets"], self._about["credentials"]

        def read() -> Masker:
            return Masker(self._work.secrets) if references is None else masker_for(references, credentials)

        try:
            return persist(read, "read the job's secrets", settings.retry_timeout(), self._log, self._check_input)
        except Exception as problem:
            self._log.warning("The job's log is not shown, as its secrets cannot be read to mask it: %s", problem)
            return None

    def _stored_cursor(self, options: WatchOptions) -> LogCursor:
        with suppress(Exception):  # the worst that follows is that lines repeat
            if options.logs == "live" and self._about["secrets"] is not None:
                return dict(state.xcom_get(self._task, CURSOR_KEY) or {})
        return {}

    def _outcome_of(self, event: Mapping[str, Any]) -> Outcome:
        outcome = restore_outcome(event["outcome"])
        if "results_key" not in event:
            return outcome
        texts = self._persist(lambda: state.xcom_get(self._task, event["results_key"], in_backend=True), "read XCom")
        results = replace(outcome.results, texts=texts) if texts else Results(unread=True, lost=True)
        return replace(outcome, results=results)

    def _prepare(self) -> tuple[WatchOptions, Work]:
        def read() -> tuple[WatchOptions, Work]:
            return waiting_of(self._operator, self._task, lambda: self._work.ranks), self._work

        try:
            return persist(read, "read the task", self._patience, self._log, self._check_input)
        except Exception:
            if self._ti.try_number == 1:
                raise
            with self._guarded(Masker()):
                self._launcher = self._new_launcher()
                raise

    def _launch(self, options: WatchOptions, launcher: Launcher | None = None) -> JobHandle:
        self._handle = None
        chosen = self._launcher = launcher or self._new_launcher()
        work, limit = self._work, options.start_timeout
        self._about = {"buckets": work.buckets, "secrets": work.references, "credentials": work.credentials}
        if limit is not None and not self._target.cluster:  # a managed job's machines come after its launch
            limit = max(limit, options.retry_timeout)
        sender = work.sender(self._backend, self._owner)
        self._keep()
        return self._launched(self._run_launch(lambda: chosen.launch(sender, limit), options), options)

    def _run_launch(self, step: Callable[[], Awaitable[T]], options: WatchOptions) -> T:
        """Run a step of the launch, and defer if SkyPilot takes long over it."""
        try:
            return self._run(step)
        except StillLaunching as pending:
            launch = pending.state
        self._keep(options=asdict(options), launch=asdict(launch))
        self._log.info("SkyPilot is still working on the launch, so the task waits for it in the triggerer.")
        secrets, credentials = self._about["secrets"], self._about["credentials"]
        trigger = LaunchTrigger(
            asdict(self._target), asdict(self._owner), asdict(launch), asdict(options), secrets, credentials
        )
        self._defer(trigger, min(filter(None, (options.deadline, launch.deadline)), default=None))

    def _launched(self, handle: JobHandle, options: WatchOptions) -> JobHandle:
        self._handle, self._checked = handle, True
        if url := self._backend.url(handle.job_ids[0]):
            self._log.info("The job in SkyPilot's dashboard: %s", url)
            self._try_to_store(lambda: state.xcom_set(self._task, LINK_KEY, url))
        self._keep(options=asdict(options), handle=asdict(handle), backend=str(self._backend))
        self._try_to_store(lambda: self._operator._publish({"job_id": handle.job_ids[0]}, self._context))
        return handle

    def _keep(self, **progress: Any) -> None:
        record = {"target": asdict(self._target), "owner": asdict(self._owner), **self._about, **progress}
        self._operator._record = record
        if not self._may_retry and self._has_been_replaced():
            return
        self._is_recorded = self._try_to_store(lambda: state.xcom_set(self._task, RECORD_KEY, record))

    def _try_to_store(self, store: Callable[[], None]) -> bool:
        try:
            store()
        except Exception as error:
            self._log.warning("The task goes on, although an XCom could not be stored. %s", reason(error))
            return False
        return True

    def _wait(self, handle: JobHandle, options: WatchOptions, cursor: LogCursor) -> Outcome:
        if self._may_defer:
            self._defer_to_job(handle, options, cursor)
        if self._operator.deferrable:
            self._log.info("The task waits for job %s on its worker.", handle.job_ids[0])
        with _retry_on_any_error():
            outcome = self._run(lambda: watch_to_completion(self._backend, handle, options, cursor))
        self._after_watching(handle, outcome)
        return outcome

    def _defer_to_job(self, handle: JobHandle, options: WatchOptions, cursor: LogCursor) -> NoReturn:
        secrets, credentials = self._about["secrets"], self._about["credentials"]
        if secrets is None and options.logs == "live":
            self._log.info(
                "The job's log will come at its end: a trigger cannot mask a secret that is not a reference."
            )
        elif options.logs == "live":  # also if it is empty, as Airflow logs an error for an XCom that is missing
            self._try_to_store(lambda: state.xcom_set(self._task, CURSOR_KEY, cursor))
        trigger = JobTrigger(asdict(self._target), asdict(handle), asdict(options), secrets, credentials)
        self._defer(trigger, options.deadline)

    def _defer(self, trigger: BaseTrigger, deadline: float | None) -> NoReturn:
        if not self._is_recorded:
            self._patience = settings.outage_timeout()
            self._persist(lambda: state.xcom_set(self._task, RECORD_KEY, self._operator._record), "store an XCom")
        self._check_not_stopped()
        timeout = None if deadline is None else backstop(deadline)
        raise TaskDeferred(trigger=trigger, method_name="resume_execution", timeout=timeout)

    def _after_watching(self, handle: JobHandle, outcome: Outcome) -> None:
        self._cancel_surplus(handle)
        unread = misses_result(outcome, self._operator._expects_result) and not outcome.results.gone
        if not (unread and self._may_retry):  # a cluster has the log that the retry will read
            self._run(lambda: release(self._backend))

    def _cancel_surplus(self, handle: JobHandle) -> None:
        if handle.in_doubt:
            try:
                launcher = self._launcher or self._new_launcher()
                self._run(lambda: launcher.cancel_surplus(handle))
            except _Stopped:
                raise
            except SkyError as error:  # the job's result stands
                self._log.warning("Could not check that no second job is running: %s", error)

    def _conclude(self, outcome: Outcome) -> Any:
        assert self._handle is not None
        ending = {"job": outcome.job, "message": outcome.message}
        keep_for_the_ui(self._task, {**(self._operator._record or {}), "ending": ending}, self._log)
        return self._operator._conclude(self._handle, outcome, self._summary(self._handle, outcome), self._context)

    def _summary(self, handle: JobHandle, outcome: Outcome | None) -> dict[str, Any]:
        return summary(handle, self._backend.url(handle.job_ids[0]), outcome)

    @contextmanager
    def _guarded(self, mask: Masker) -> Iterator[None]:
        """Connect, and decide what becomes of the job if the block does not see it to its end."""
        self._backend = self._open(mask)
        with background(self._backend.aclose) as self._loop:
            try:
                yield
                self._check_not_stopped()  # on Airflow 3, a killed task that returns has succeeded
            except (TaskDeferred, Superseded, SkyNotFoundError):
                raise
            except BaseException as error:
                self._leave_or_cancel(error)
                raise

    def _leave_or_cancel(self, error: BaseException) -> None:
        if self._handle is None and not (self._launcher and self._launcher.may_have_launched):
            if isinstance(error, SkyRequestError):  # a launch that failed can leave half a cluster
                self._loop.run(lambda: release(self._backend))
            return
        if isinstance(error, AirflowTaskTimeout | SkyTimeoutError):
            why: str | None = "it ran out of time"
        elif isinstance(error, LostNode):
            if not self._loop.run(lambda: release(self._backend)):
                self._log.warning("The cluster's other nodes are left up. A retry starts it again.")
            return
        elif arguments.is_bad_input(error) or isinstance(error, KeyboardInterrupt):
            why = FOR_GOOD
        else:
            why = reason_for_a_worker(self._task, self._log, self._is_the_last_try)
        if why:
            launching = self._handle is None and self._operator.deferrable and not self._target.down
            self._cancel(why, hurry=self._operator._killed or isinstance(error, KeyboardInterrupt) or launching)
        else:
            self._log.warning("The task has stopped. Its job is left running, for the next try to attach to.")
            if getattr(self._operator, "retry_policy", None):  # which can still decide that there is no next try
                self._operator.on_failure_callback = [self._cancel_after_all, *self._operator.on_failure_callback]

    def _is_the_last_try(self) -> bool:
        return not self._may_retry and self._has_been_replaced() is False

    def _has_been_replaced(self) -> bool | None:
        """Whether a later try has started, which deletes the record. Airflow reruns a try that it has lost track of."""
        if not self._is_recorded:
            return False
        try:
            record = state.xcom_get(self._task, RECORD_KEY)
        except Exception:
            return None
        return not record or record.get("owner", {}).get("try_number") not in (None, self._ti.try_number)

    def _cancel_after_all(self, context: Context) -> None:
        self._backend = self._target.open(self._log, self._backend.mask, True)
        self._launcher = self._launcher and self._new_launcher(self._launcher.state)
        with background(self._backend.aclose) as self._loop:
            self._cancel(FOR_GOOD, hurry=True)

    def _open(self, mask: Masker) -> JobBackend:
        return self._persist(lambda: self._target.open(self._log, mask, bool(self._patience)), "read the connection")

    def _persist(self, call: Callable[[], T], what: str) -> T:
        return persist(call, what, self._patience, self._log, self._check_not_stopped)

    def _cancel(self, why: str, hurry: bool) -> None:
        limit = _KILL_TIME if hurry else settings.retry_timeout()
        options = {"keep_cluster": why == CLEARED, "checked": self._checked}
        try:
            self._loop.run(
                lambda: stop(self._backend, self._handle, self._launcher, why, limit, **options), timeout=limit
            )
        except (SkyError, TimeoutError) as failure:
            reason = str(failure) or f"SkyPilot is still working on it after {limit:g} s"
            self._log.warning("The job may still be running, as its cancel was not confirmed: %s", reason)

    def _run(self, work: Callable[[], Awaitable[T]]) -> T:
        self._check_not_stopped()
        return self._loop.run(work, check=self._check_not_stopped)

    def _check_input(self, error: Exception) -> None:
        if arguments.is_bad_input(error):
            raise error
        self._check_not_stopped()

    def _check_not_stopped(self, error: Exception | None = None) -> None:
        if self._operator._killed:
            raise _Stopped("Airflow stopped the task.")

    @cached_property
    def _work(self) -> Work:
        work = self._operator._work(self._context)
        if (more := secrets_in(self._operator._lookups, self._context)) is None or work.references is None:
            return replace(work, references=None)
        return replace(work, secrets=[*work.secrets, *more.values()], references=[*work.references, *more])

    @cached_property
    def _target(self) -> BackendRef:
        return self._operator._target(self._task)

    @cached_property
    def _owner(self) -> Owner:
        return owner_of(self._context, bool(self._operator.wait_for_completion))

    @property
    def _may_retry(self) -> bool:
        return bool(self._ti.try_number <= self._ti.max_tries)

    def _new_launcher(self, launch: LaunchState | None = None) -> Launcher:
        return Launcher(self._backend, self._owner, settings.retry_timeout(), launch, self._may_defer)
