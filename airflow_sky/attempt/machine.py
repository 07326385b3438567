"""Takes one try of a job operator from its request to its outcome, on the worker or through triggers."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from airflow.triggers.base import BaseTrigger

from airflow_sky.airflow_api import metrics, settings
from airflow_sky.airflow_api.identity import Identity
from airflow_sky.airflow_api.outage import patience_at_start
from airflow_sky.airflow_api.record import Ending, TaskRecord, try_to_store
from airflow_sky.airflow_api.xcom_keys import CURSOR_KEY, LINK_KEY, MARKS_KEY, RECORD_KEY
from airflow_sky.attempt.conclusion import AttemptResult
from airflow_sky.attempt.earlier_ids import EarlierIds
from airflow_sky.attempt.plans import Plans
from airflow_sky.attempt.record_keeper import RecordKeeper
from airflow_sky.attempt.retry_state import RetryState
from airflow_sky.attempt.session import Session
from airflow_sky.attempt.slow_start import SlowStartAlert
from airflow_sky.attempt.states import AwaitedJobs, AwaitedLaunch, HasJobs, Launching, New, State, Watching, WindingUp
from airflow_sky.attempt.wind_up import WindUp
from airflow_sky.budget.launches import report_cluster_job, require_budget
from airflow_sky.cache.entries import Entry
from airflow_sky.cache.task_cache import TaskCache
from airflow_sky.client.masking import HideAll, Masker
from airflow_sky.compat import TaskKey
from airflow_sky.compat import state as airflow
from airflow_sky.errors import SkyConfigError, SkyError, SkyTimeoutError
from airflow_sky.jobs.account import Account
from airflow_sky.jobs.background import caller
from airflow_sky.jobs.cost.charges import Cost
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.launch.earlier_tries import EarlierTries
from airflow_sky.jobs.launch.launcher import Launcher, LaunchState, StillLaunching
from airflow_sky.jobs.limits import Limits
from airflow_sky.jobs.logs.cursor import LogCursor
from airflow_sky.jobs.logs.result import Results
from airflow_sky.jobs.model import SUCCEEDED
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.jobs.snapshot import latest
from airflow_sky.jobs.watch.limit_check import SlowStart
from airflow_sky.jobs.watch.loop import WatchOptions
from airflow_sky.jobs.watch.outcome import Outcome
from airflow_sky.metrics.task_metrics import TaskMetrics
from airflow_sky.metrics.xcom import read_attempts
from airflow_sky.request.context import TaskContext
from airflow_sky.request.job import JobRequest
from airflow_sky.store.outputs import output_urls
from airflow_sky.store.planning import files_record
from airflow_sky.store.task_store import TaskStore
from airflow_sky.triggers._job import JobTrigger
from airflow_sky.triggers._launch import LaunchTrigger
from airflow_sky.triggers._shared_limits import PlaceInRun
from airflow_sky.waiting.events import Ended, Event, Failed, Launched, StartIsSlow, TimeIsUp, WatchAgain
from airflow_sky.waiting.waiter import Defer, Finished, Waiter

Step = State | Finished[AttemptResult] | Defer


class _Cached(Exception):
    """Ends a launch whose result the cache has. Its arguments are the entry and the plan."""


class Attempt:
    """One process's part of a try, as a machine with the states of `states.py`. It alone changes the try's record.

    :param airflow_id: The id under which it launches. That is an earlier one of ``this`` while a job of that goes on.
    """

    def __init__(self, request: JobRequest, task: TaskContext, this: Identity, airflow_id: str | None) -> None:
        self._owner = owner = task.owner(airflow_id, request.waits)
        self._request, self._task, self._key, self._log = request, task, TaskKey.of(owner), task.log
        connector = request.connector.to(cluster=owner.cluster_name()) if request.has_own_cluster else request.connector
        self._connector, self._connection = connector, ExitStack()
        self._records = RecordKeeper(connector.ref, owner, task.kill, task.log)
        self._session = Session(connector, owner, task, request.deferrable, self._records.has_been_replaced)
        self._waiter = Waiter(connector, request.deferrable, task.kill, task.log)
        self._store = TaskStore(task.kill, task.log)
        was_cleared = owner.try_number > 1 and owner.max_tries != task.retries  # a clear adds the tries so far
        self._metrics = TaskMetrics(owner, task.context, task.log)
        self._cache = TaskCache(connector, self._store, owner, was_cleared, self._metrics.trials, task.log)
        self._plans = Plans(request, task, owner, self._cache)
        self._retry_state = RetryState(task.context, owner, task.log)
        self._alert = SlowStartAlert(request.slow_start_callbacks, task, self._session, self._retry_state)
        self._ids = EarlierIds(this, owner, self._session)
        self._wind_up = WindUp(self._session, owner, request, task.log)
        self._sent: LaunchPlan | None = None
        self.job_so_far, self.cancel_left_job = self._session.job_so_far, self._session.cancel_left_job

    @property
    def record(self) -> TaskRecord:
        return self._records.record

    @property
    def has_left_job(self) -> bool:
        """Whether the try has failed, and has left its job running for the next one."""
        return self._session.has_left_job

    def is_deferred(self) -> bool:
        """Return whether the record shows that the task was deferred by us, and not by a subclass's own code."""
        record = self._records.load()
        return bool(record and (record.launch or (record.handle and self._owner.waited and not record.ending)))

    def run(self, event: Event | None) -> Finished[AttemptResult] | Defer:
        """Start the try, or go on after its trigger's event. If this raises, the session has decided about the job."""
        step: Step = New() if event is None else self._resumed(event)
        with self._connection:
            while not isinstance(step, Finished | Defer):
                step = self._next(step)
        return step if isinstance(step, Defer) or step.value.cached else Finished(self._recorded(step.value))

    def add_to_cache(self, result: AttemptResult) -> None:
        """Record a success or a stop in the cache, if the task has one."""
        if result.outcome and not result.cached:
            self._cache.add(self.record, result.url, result.outcome, result.metrics, self._plans.bare)

    def _next(self, state: State) -> Step:
        match state:
            case New():
                return self._start()
            case Launching(options, launcher):
                return self._launch(options, launcher)
            case AwaitedLaunch(options, launch, event):
                return self._go_on_with_launch(options, launch, event)
            case HasJobs(options, handle):
                return self._record_jobs(options, handle)
            case Watching():
                return self._watch(state)
            case AwaitedJobs(options, handle, event):
                return self._go_on_with_jobs(options, handle, event)
            case WindingUp(handle, outcome):
                return Finished(self._finish(handle, outcome))

    def _resumed(self, event: Event) -> State:
        """Return the state in which the task was deferred. The record says that, since a trigger may have crashed."""
        if not ((record := self._records.load()) and record.options):
            raise SkyError(
                f"The task's XCom {RECORD_KEY} was deleted while it was deferred. A retry finds the job again."
            )
        if record.owner:
            self._ids.go_on_as(record.owner, 0.0 if isinstance(event, Failed) else settings.outage_timeout())
        if isinstance(event, Failed) and event.error in ("SkyAuthError", "SkyConfigError"):
            event = replace(event, connection_unreadable=True)  # which is how release 0.1.0 said that
        event = self._waiter.receive(event, settings.outage_timeout())
        if record.launch:
            return AwaitedLaunch(record.options, record.launch, event)
        assert record.handle is not None
        self._session.look_after(record.handle, is_checked=False)
        return AwaitedJobs(record.options, record.handle, event)

    def _start(self) -> Step:
        owner, session = self._owner, self._session
        is_retry, patience = owner.try_number > 1, patience_at_start(owner.try_number, owner.max_tries)
        if is_retry:  # an earlier try may have left its job for this one
            self._records.keep(jobs=self._retry_state.jobs())
        may_have_launched = self._ids.look(self._task.context, patience) or is_retry
        try:
            plan, options = self._plans.read(patience), self._request.launch.get().watch
        except Exception:
            if is_retry:  # the session decides about an earlier try's job
                self._connect(Masker(), patience)
                session.new_launcher()
            raise
        try:
            if not (entry := self._cache.find(self._plans.keyed())):
                self._store.upload(self._plans.keyed())
        except SkyError as error:
            if not is_retry:
                raise
            self._connect(Masker(plan.secrets), patience)
            return HasJobs(options, self._attach_or_raise(plan, error))
        if may_have_launched or not entry:
            self._connect(Masker(plan.secrets), patience)
        if not entry:
            state = LaunchState(in_doubt=may_have_launched)
            return Launching(options, session.new_launcher(state, self._waiter.may_defer))
        if may_have_launched:
            launcher = session.new_launcher()
            session.run(lambda: launcher.abandon("no longer needed, as the cache has its result"))
            session.release()
        return self._cached(entry, self._plans.keyed())

    def _attach_or_raise(self, plan: LaunchPlan, problem: SkyError) -> JobHandle:
        """Go on with an earlier try's job. Without the store's answer, that is neither cancelled nor launched anew."""
        launcher = self._session.new_launcher()
        if not (handle := self._session.run(lambda: launcher.attach(plan))):
            raise problem
        self._log.warning("This try goes on without the store. %s", problem)
        self._records.note_plan(plan)
        return handle

    def _cached(self, entry: Entry, plan: LaunchPlan) -> Finished[AttemptResult]:
        self._task.kill.check()
        ending = Ending(None, f"The cache had the result of {entry.origin}.")
        self._records.keep(files=files_record(plan, entry.owner), ending=ending)
        found = entry.handle, entry.url, entry.outcome, Account(cost=Cost(0.0)), entry.outputs
        return Finished(AttemptResult(*found, cached=True, metrics=self._metrics.take_over(entry.metrics, plan)))

    def _launch(self, options: WatchOptions, launcher: Launcher) -> Step:
        plan, limit = self._plans.keyed(), options.start_timeout
        if limit is not None and not self._session.backend.launches.include_provisioning:
            limit = max(limit, options.retry_timeout)

        def keyed_anew(plan: LaunchPlan) -> LaunchPlan:
            if entry := self._cache.find(plan := self._cache.with_key(plan)):
                raise _Cached(entry, plan)
            self._records.note(files=files_record(plan))
            return plan

        async def to_send() -> LaunchPlan:
            adjusted = await self._earlier_tries(options).adjust(self._plans.pinned())
            if adjusted.fallback and adjusted.cache_version:
                adjusted = await caller()(lambda: keyed_anew(adjusted))
            if (budget := options.limits and options.limits.max_run_cost) and (meter := self._session.opened.meter):
                await require_budget(meter, adjusted, self._owner, budget, options.poll_interval, caller())
            self._sent = adjusted if adjusted.fallback else plan
            return self._sent

        self._sent = plan
        self._records.note_plan(plan)
        self._records.keep()
        try:
            return self._follow_launch(options, launcher, lambda: launcher.launch(plan, limit, to_send))
        except _Cached as cached:
            return self._cached(*cached.args)

    def _go_on_with_launch(self, options: WatchOptions, launch: LaunchState, event: Event) -> Step:
        self._connect(self._plans.masker(self.record) or HideAll(), settings.outage_timeout())
        launcher = self._session.new_launcher(launch, self._waiter.may_defer)
        if not isinstance(event, Launched | StartIsSlow):
            _raise_if_given_up(launch, options, event)
        return self._follow_launch(options, launcher, launcher.resume)

    def _follow_launch(
        self, options: WatchOptions, launcher: Launcher, work: Callable[[], Awaitable[JobHandle | None]]
    ) -> Step:
        """Wait for a step of the launch, and defer if SkyPilot takes long over it."""
        launch = None
        try:
            handle = self._session.run(work, lambda: self._alert.check_launch(options))
        except StillLaunching as pending:
            handle, launch, options = None, pending.state, self._alert.updated(options)
        if sent := self._sent:
            self._plans.keep_replay(self._records, sent)
        if launch is None:
            return HasJobs(options, handle) if handle else Launching(options, launcher)
        self._records.keep_launch(options=options, launch=launch)
        self._log.info("SkyPilot is still working on the launch, so the task waits for it in the triggerer.")
        trigger = LaunchTrigger(owner=self._owner.encode(), launch=launch.encode(), **self._for_trigger(options))
        return self._defer(trigger, min(filter(None, (options.deadline, launch.deadline)), default=None))

    def _record_jobs(self, options: WatchOptions, handle: JobHandle) -> State:
        session, options, earlier = self._session, self._alert.updated(options), self._earlier_tries(options)
        session.look_after(handle, is_checked=True)
        if not handle.adopted:
            metrics.count_launches(len(handle.job_ids), self._key)
        if limits := options.limits:
            options = replace(options, limits=replace(limits, spent=session.run(lambda: earlier.spent(handle))))
        if limits and limits.no_output_timeout and self._waiter.may_defer:
            self._set_xcom(MARKS_KEY, {})  # Airflow logs an error for an XCom that is missing
        if url := session.backend.url(handle.job_ids[0]):
            self._log.info("The job in SkyPilot's dashboard: %s", url)
            self._set_xcom(LINK_KEY, url)
        names = {"backend_name": str(session.backend), "user_name": session.opened.user_name}
        self._records.keep_launch(options=options, launch=None, handle=handle, **names)
        if self._task.pushes_xcoms:
            try_to_store(lambda: self._task.context["ti"].xcom_push(key="job_id", value=handle.job_ids[0]), self._log)
        if others := session.run(lambda: earlier.snapshots(handle)):
            self._records.keep(jobs=latest([*self.record.jobs, *others]))
        return Watching(options, handle, {}) if self._owner.waited else WindingUp(handle, None)

    def _watch(self, state: Watching) -> Step:
        session, options, handle, cursor = self._session, state.options, state.handle, state.cursor
        if state.is_slow:
            self._alert.check_job(handle)
            self._records.keep(options=(options := self._alert.updated(options)))
        if self._waiter.may_defer:
            if options.logs == "live" and self.record.secret_references is None:
                self._log.info(
                    "The job's log will come at its end: a trigger cannot mask a secret that is not a reference."
                )
            elif options.logs == "live":  # also if it is empty, as Airflow logs an error for an XCom that is missing
                self._set_xcom(CURSOR_KEY, cursor)
            ticket = replace(handle, airflow_id=self._owner.airflow_id).encode()
            place = PlaceInRun.of(self._owner, self.record, options)
            trigger = JobTrigger(ticket, place.encode() if place else None, **self._for_trigger(options))
            return self._defer(trigger, options.deadline)
        if self._request.deferrable:
            self._log.info("The task waits for job %s on its worker.", handle.job_ids[0])
        try:
            with _retry_on_any_error():
                return WindingUp(handle, session.watch(self.record, handle, options, cursor))
        except SlowStart:
            return Watching(options, handle, cursor, is_slow=True)

    def _go_on_with_jobs(self, options: WatchOptions, handle: JobHandle, event: Event) -> State:
        if not isinstance(event, Ended | Failed):
            is_slow = isinstance(event, StartIsSlow)
            self._reconnect(shows_log=is_slow or not self._waiter.may_defer)
            return Watching(options, handle, self._cursor(options, event), is_slow)
        has_log_left = isinstance(event, Ended) and event.unread and options.logs != "off"
        self._reconnect(shows_log=has_log_left)
        if isinstance(event, Failed):
            with _retry_on_any_error():
                raise event.as_error()
        outcome = event.outcome
        if key := event.results_key:
            texts = self._records.insist(lambda: airflow.xcom_get(self._key, key, in_backend=True), "read XCom")
            results = replace(outcome.results, texts=texts) if texts else Results(unread=True, lost=True)
            outcome = replace(outcome, results=results)
        if outcome.metrics == {}:
            outcome = replace(
                outcome, metrics=dict(self._records.insist(lambda: read_attempts(self._key), "read XCom"))
            )
        if has_log_left:
            outcome = self._wind_up.read_rest_of_log(handle, options, outcome, self._cursor(options, event))
        return WindingUp(handle, outcome)

    def _finish(self, handle: JobHandle, outcome: Outcome | None) -> AttemptResult:
        with _retry_on_any_error():
            self._wind_up.cancel_second_job(handle)
            if outcome is None:
                return AttemptResult(handle, self._session.backend.url(handle.job_ids[0]), None)
            outcome = self._metrics.with_lost_stop(self.record, handle, outcome)
            masker = functools.partial(self._plans.masker, self.record)
            outcome = self._store.complete(self.record, handle, outcome, self._request.expects_result, masker)
            if outcome.status != SUCCEEDED and not self.record.has_replay:
                self._plans.keep_replay(self._records)
            return self._wind_up.finish(handle, outcome)

    def _recorded(self, result: AttemptResult) -> AttemptResult:
        """Record how the jobs have ended, and return the result with their outputs."""
        if outcome := result.outcome:
            result = result._replace(metrics=self._metrics.conclude(self.record, outcome))
            self._records.end(result, outcome)
            options, dollars = self.record.options, result.account.cost.dollars
            if options and options.limits and options.limits.max_run_cost and self._connector.ref.cluster and dollars:
                report_cluster_job(self._owner, result.handle, dollars, self._log)
            self._retry_state.keep_jobs([it.by(self.record.user_name) for it in self.record.jobs])
            is_final = not self._wind_up.is_left_to_a_retry(outcome)
            if is_final and self._retry_state.is_new("counted", result.handle.send_id):
                metrics.count_endings(result.account, self._key)
            if outcome.status != SUCCEEDED:
                return result
        return result._replace(outputs=output_urls(self.record.files, result.handle))

    def _connect(self, mask: Masker | None, patience: float) -> None:
        """Open the session until the end of `run`."""
        self._connection.enter_context(self._session.connected(mask, patience))

    def _reconnect(self, shows_log: bool) -> None:
        self._connect(self._plans.masker(self.record) if shows_log else Masker(), settings.outage_timeout())

    def _defer(self, trigger: BaseTrigger, deadline: float | None) -> Defer:
        self._records.require_stored()
        return Defer(trigger, deadline)

    def _for_trigger(self, options: WatchOptions) -> dict[str, Any]:
        secrets = {"secrets": self.record.secret_references, "credentials": self.record.credentials}
        return {**self._connector.trigger_arguments(), "waiting": options.encode(), **secrets}

    def _earlier_tries(self, options: WatchOptions) -> EarlierTries:
        opened, limits = self._session.opened, options.limits or Limits()
        return EarlierTries(opened.jobs, opened.meter, self._owner, limits, options.start_timeout)

    def _cursor(self, options: WatchOptions, event: Event) -> LogCursor:
        if isinstance(event, Ended | StartIsSlow | WatchAgain) and event.cursor is not None:
            return event.cursor
        with suppress(Exception):  # the worst that follows is that lines repeat
            if options.logs == "live" and self.record.secret_references is not None:
                return dict(airflow.xcom_get(self._key, CURSOR_KEY) or {})
        return {}

    def _set_xcom(self, key: str, value: object) -> None:
        try_to_store(lambda: airflow.xcom_set(self._key, key, value), self._log)


@contextmanager
def _retry_on_any_error() -> Iterator[None]:
    """Let Airflow retry even a configuration error. Once a job runs, its input was good, and this is an outage."""
    try:
        yield
    except SkyConfigError as error:
        raise SkyError(str(error)) from error


def _raise_if_given_up(launch: LaunchState, options: WatchOptions, event: Event) -> None:
    """Raise the reason why a launch's trigger has ended early, unless the trigger has only crashed."""
    if isinstance(event, Failed):
        with _retry_on_any_error():
            raise event.as_error()
    now = math.inf if isinstance(event, TimeIsUp) else time.time()  # the trigger's clock may be ahead of ours
    limits = [it for it in (launch.deadline, options.deadline) if it is not None and it <= now]
    if limits and min(limits) == launch.deadline:
        raise launch.timeout()
    if limits:
        raise SkyTimeoutError(
            f"Job {launch.name} was not launched within the task's execution_timeout ({options.execution_timeout:g} s)."
        )
