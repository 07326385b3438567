"""Takes one try of a job operator from its launch plan to its outcome, on the worker or through triggers."""

from __future__ import annotations

import functools
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn, TypeVar

from airflow.triggers.base import BaseTrigger

from airflow_sky.client.masking import HideAll, Masker
from airflow_sky.client.retry import Log
from airflow_sky.compat import TaskDeferred, TaskKey, state
from airflow_sky.errors import SkyConfigError, SkyError, SkyNotFoundError, SkyTimeoutError, SkyUnavailableError
from airflow_sky.execution.cache import Entry
from airflow_sky.execution.conclusion import job_dict, misses_result
from airflow_sky.execution.earlier_ids import EarlierIds
from airflow_sky.execution.files import files_record, output_urls
from airflow_sky.execution.memory import Memory
from airflow_sky.execution.record_keeper import RecordKeeper
from airflow_sky.execution.session import Session, TaskKilled
from airflow_sky.execution.slow_start import SlowStartAlert
from airflow_sky.execution.task_store import TaskStore
from airflow_sky.hooks._connector import Connector
from airflow_sky.hooks.api_server import SkyHook
from airflow_sky.jobs.backends.base import LostNode
from airflow_sky.jobs.backends.upload import pinned
from airflow_sky.jobs.background import waiting_thread
from airflow_sky.jobs.cost.charges import Cost
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.launch.earlier_tries import EarlierTries
from airflow_sky.jobs.launch.launcher import Launcher, LaunchState, StillLaunching
from airflow_sky.jobs.limits import Limits
from airflow_sky.jobs.logs.cursor import LogCursor
from airflow_sky.jobs.logs.result import Results
from airflow_sky.jobs.model import SUCCEEDED
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.jobs.sighting import Sighting, latest
from airflow_sky.jobs.watch.limit_check import SlowStart
from airflow_sky.jobs.watch.loop import WatchOptions, watch_to_completion
from airflow_sky.jobs.watch.outcome import Outcome
from airflow_sky.runtime import arguments, metrics, settings
from airflow_sky.runtime.accounting import Account, read_account
from airflow_sky.runtime.identity import Identity
from airflow_sky.runtime.outage import await_connection, patience_at_start, retry_blocking
from airflow_sky.runtime.record import JOB, Ending, FilesRecord, TaskRecord, write_record_for_ui, write_sightings
from airflow_sky.runtime.secrets import masker_for
from airflow_sky.runtime.xcom_keys import CURSOR_KEY, LINK_KEY, MARKS_KEY, RECORD_KEY
from airflow_sky.spec.buckets import buckets
from airflow_sky.triggers._handover import TriggerResult, trigger_timeout
from airflow_sky.triggers._job import JobTrigger
from airflow_sky.triggers._launch import LaunchTrigger

T = TypeVar("T")


@dataclass(frozen=True)
class JobTask:
    """All that an operator tells its try. The plan is read late, because a resumed try seldom needs it."""

    connector: Connector
    hook: SkyHook
    owner: Owner
    identity: Identity
    read_plan: Callable[[], LaunchPlan]
    add_files: Callable[[LaunchPlan], LaunchPlan]
    read_options: Callable[[LaunchPlan], WatchOptions]
    deferrable: bool
    expects_result: bool
    was_cleared: bool
    on_launch: Callable[[JobHandle], None]
    slow_start_callbacks: Sequence[Any]
    context: Mapping[str, Any]
    is_killed: Callable[[], bool]
    log: Log


class AttemptResult(NamedTuple):
    """What a try has launched, and how that ended. There is no outcome if the task did not wait."""

    handle: JobHandle
    url: str | None
    outcome: Outcome | None
    account: Account = Account()
    outputs: Mapping[str, Any] = {}
    cached: bool = False


class _Cached(Exception):
    """Ends a launch whose result the cache has. Its arguments are the entry and the plan."""


class Attempt:
    """One process's part of a try. Each of its entry points returns, raises, or defers the task."""

    def __init__(self, task: JobTask) -> None:
        self._task, self._key, self._log = task, TaskKey.of(task.owner), task.log
        self._read_plan = functools.cache(task.read_plan)
        self._may_defer = task.deferrable
        self._about = TaskRecord(JOB, task.connector.ref, task.owner)  # the part of the record that lasts
        self.records = RecordKeeper(task.owner, task.log)
        self.session = Session(task.connector, task.owner, self.records, task.log, task.is_killed, task.deferrable)
        self._store = TaskStore(task.hook, task.owner, task.was_cleared, task.log, self.session.check_not_killed)
        self._memory = Memory(task.context, task.owner, task.log)
        self._alert = SlowStartAlert(task.slow_start_callbacks, task.context, self.session, self._memory, task.log)
        self._ids = EarlierIds(task.identity, task.owner, self.session)
        self._in_doubt = task.owner.try_number > 1  # whether the task may have launched before
        self._is_settled = True  # whether it has certainly left nothing
        self._plan_with_files = functools.cache(lambda: task.add_files(self._read_plan()))
        self._pinned_plan = functools.cache(lambda: replace(plan := self._plan_with_files(), spec=pinned(plan.spec)))
        self._keyed_plan = functools.cache(lambda: self._store.with_cache_key(self._pinned_plan()))

    def start(self) -> AttemptResult:
        """Launch the job, or attach to the job of an earlier try, and wait for it."""
        owner = self._task.owner
        patience = patience_at_start(owner.try_number, owner.max_tries)
        if owner.try_number > 1:  # an earlier try may have left its job for this one
            self._about = replace(self._about, jobs=self._memory.jobs())
            self.records.keep(self._about)
        self._in_doubt |= self._ids.look(self._task.context, patience)
        plan, options = self._prepare(patience)
        entry, problem = None, None
        try:
            entry = self._store.find(self._keyed_plan())
            if not entry:
                self._store.upload(self._keyed_plan())
        except SkyError as error:
            if owner.try_number == 1:
                raise
            problem = error
        if entry:
            return self._take_from_cache(entry, self._keyed_plan(), patience)
        with self.session.connected(Masker(plan.secrets), patience):
            result = self._wait(self._attach_or_raise(plan, problem), options) if problem else self._launch(options)
        return self._record_ending(result)

    def is_deferred(self) -> bool:
        """Return whether the record shows that the task was deferred by us, and not by a subclass's own code."""
        record = self._load_record()
        return bool(record and (record.launch or (record.handle and self._task.owner.waited and not record.ending)))

    def resume(self, payload: Mapping[str, Any] | None, failure: str = "") -> AttemptResult:
        """Go on after a trigger. One that crashed or timed out has no payload, so the record in XCom is our state."""
        record = self._load_record()
        if not (record and record.options):
            raise SkyError(
                f"The task's XCom {RECORD_KEY} was deleted while it was deferred. A retry finds the job again."
            )
        if record.owner:
            has_waited = bool(payload and payload.get("error"))
            self._ids.go_on_as(record.owner, 0.0 if has_waited else settings.outage_timeout())
        self._note(record, record.buckets, record.files)
        self._about = replace(self._about, pool=record.pool, hardware=record.hardware, jobs=record.jobs)
        event = self._usable_event(payload, failure)
        if record.launch:
            return self._record_ending(self._resume_launch(record.launch, record.options, event))
        assert record.handle is not None
        self.session.handle = record.handle
        if event is None or event.again:
            return self._record_ending(self._watch_again(record.handle, record.options, event))
        return self._record_ending(self._take_outcome(record.handle, record.options, event))

    def job_so_far(self) -> dict[str, Any] | None:
        """Return the dict of a job whose end the try has not seen, if it has one."""
        handle, backend = self.session.handle, getattr(self.session, "backend", None)
        return job_dict(handle, backend.url(handle.job_ids[0]) if backend else None) if handle else None

    def add_to_cache(self, result: AttemptResult) -> None:
        """Record a success in the cache, if the task has one."""
        if result.outcome and not result.cached:
            self._store.add(self._about, result.handle, result.url, result.outcome, result.outputs, self._read_plan)

    # The cache

    def _take_from_cache(self, entry: Entry, plan: LaunchPlan, patience: float) -> AttemptResult:
        if self._in_doubt:
            with self.session.connected(Masker(plan.secrets), patience):
                launcher = self.session.new_launcher()
                self.session.run(lambda: launcher.abandon("no longer needed, as the cache has its result"))
                self.session.release()
        return self._cached(entry, plan)

    def _cached(self, entry: Entry, plan: LaunchPlan) -> AttemptResult:
        self.session.check_not_killed()
        ending = Ending(None, f"The cache had the result of {entry.origin}.")
        self.records.keep(replace(self._about, files=files_record(plan, entry.owner), ending=ending))
        return AttemptResult(
            entry.handle, entry.url, entry.outcome, Account(cost=Cost(0.0)), entry.outputs, cached=True
        )

    def _with_fallback(self, plan: LaunchPlan) -> LaunchPlan:
        """Give a plan that has a fallback the key of what it now runs. Raises `_Cached` if that has a result."""
        if entry := self._store.find(plan := self._store.with_cache_key(plan)):
            raise _Cached(entry, plan)
        self._about = replace(self._about, files=files_record(plan))
        return plan

    def _attach_or_raise(self, plan: LaunchPlan, problem: SkyError) -> JobHandle:
        """Go on with an earlier try's job. Without the store's answer, that is neither cancelled nor launched anew."""
        launcher = self.session.new_launcher()
        if not (handle := self.session.run(lambda: launcher.attach(plan))):
            raise problem
        self._log.warning("This try goes on without the store. %s", problem)
        self._note_plan(plan)
        return handle

    # Launching

    def _prepare(self, patience: float) -> tuple[LaunchPlan, WatchOptions]:
        try:
            plan = retry_blocking(self._read_plan, "read the task", patience, self._log, self._check_input)
            options = self._task.read_options(plan)
            plan = retry_blocking(self._plan_with_files, "read the connection", patience, self._log, self._check_input)
            return plan, options
        except Exception:
            if self._task.owner.try_number == 1:
                raise
            with self.session.connected(Masker(), patience):  # the session decides about an earlier try's job
                self.session.new_launcher()
                raise

    def _launch(self, options: WatchOptions, launcher: Launcher | None = None) -> AttemptResult:
        chosen = launcher or self.session.new_launcher(LaunchState(in_doubt=self._in_doubt), self._may_defer)
        plan, limit = self._keyed_plan(), options.start_timeout
        self._note_plan(plan)
        if limit is not None and not self.session.backend.provisions_in_launch:
            limit = max(limit, options.retry_timeout)
        self.records.keep(self._about)
        try:
            handle = self._run_or_defer(lambda: chosen.launch(plan, limit, lambda: self._to_send(options)), options)
        except _Cached as cached:
            return self._cached(*cached.args)
        return self._wait(handle, options)

    async def _to_send(self, options: WatchOptions) -> LaunchPlan:
        plan = await self._earlier_tries(options).adjust(self._pinned_plan())
        if plan.fallback and plan.cache_version and (ask := waiting_thread.get()):
            return await ask(lambda: self._with_fallback(plan))
        return plan if plan.fallback else self._keyed_plan()

    def _earlier_tries(self, options: WatchOptions) -> EarlierTries:
        return EarlierTries(self.session.backend, self._task.owner, options.limits or Limits(), options.start_timeout)

    def _run_or_defer(self, step: Callable[[], Awaitable[T]], options: WatchOptions) -> T:
        """Run a step of the launch, and defer if SkyPilot takes long over it."""
        try:
            return self.session.run(step, lambda: self._alert.check_launch(options))
        except StillLaunching as pending:
            launch, options = pending.state, self._alert.updated(options)
        self.records.keep(replace(self._about, options=options, launch=launch))
        self._log.info("SkyPilot is still working on the launch, so the task waits for it in the triggerer.")
        trigger = LaunchTrigger(owner=self._task.owner.encode(), launch=launch.encode(), **self._for_trigger(options))
        self._defer(trigger, min(filter(None, (options.deadline, launch.deadline)), default=None))

    def _resume_launch(self, launch: LaunchState, options: WatchOptions, event: TriggerResult | None) -> AttemptResult:
        with self.session.connected(self._masker_again() or HideAll(), settings.outage_timeout()):
            launcher = self.session.new_launcher(launch, self._may_defer)
            if not (event and (event.launched or event.slow_start)):
                _raise_if_given_up(launch, options, event)
            handle = self._run_or_defer(launcher.resume, options)
            return self._wait(handle, options) if handle else self._launch(options, launcher)

    def _note_launch(self, handle: JobHandle, options: WatchOptions) -> WatchOptions:
        """Record the try's jobs, and return the options for watching them."""
        backend = self.session.backend
        self.session.handle, self.session.handle_is_checked = handle, True
        if not handle.adopted:
            metrics.count_launches(len(handle.job_ids), self._key)
        if limits := options.limits:
            spent = self.session.run(lambda: self._earlier_tries(options).spent(handle))
            options = replace(options, limits=replace(limits, spent=spent))
        if limits and limits.no_output_timeout and self._may_defer:  # Airflow logs an error for an XCom that is missing
            self.records.try_to_store(lambda: state.xcom_set(self._key, MARKS_KEY, {}))
        if url := backend.url(handle.job_ids[0]):
            self._log.info("The job in SkyPilot's dashboard: %s", url)
            self.records.try_to_store(lambda: state.xcom_set(self._key, LINK_KEY, url))
        info = backend.api_client.link.info if backend.api_client else None
        record = replace(self._about, options=options, handle=handle, backend_name=str(backend))
        self.records.keep(record := replace(record, user_name=info.user_name if info else None))
        self.records.try_to_store(lambda: self._task.on_launch(handle))
        if earlier := self.session.run(lambda: self._earlier_tries(options).sightings(handle)):
            self.records.keep(replace(record, jobs=latest([*record.jobs, *earlier])))
        return options

    # Watching

    def _wait(self, handle: JobHandle, options: WatchOptions) -> AttemptResult:
        options = self._note_launch(handle, self._alert.updated(options))
        if self._task.owner.waited:
            return self._watch(handle, options, {})
        return self._clean_up(handle, None)

    def _watch(self, handle: JobHandle, options: WatchOptions, cursor: LogCursor) -> AttemptResult:
        if self._may_defer:
            self._defer_to_job(handle, options, cursor)
        if self._task.deferrable:
            self._log.info("The task waits for job %s on its worker.", handle.job_ids[0])
        with _retry_on_any_error(), suppress(SlowStart):
            outcome = self.session.run(
                lambda: watch_to_completion(self.session.backend, handle, options, cursor, on_run=self.session.note_run)
            )
            return self._clean_up(handle, outcome)
        return self._watch_after_alert(handle, options, cursor)

    def _watch_after_alert(self, handle: JobHandle, options: WatchOptions, cursor: LogCursor) -> AttemptResult:
        self._alert.check_job(handle)
        options = self._alert.updated(options)
        self.records.keep(replace(self.records.record or self._about, options=options))
        return self._watch(handle, options, cursor)

    def _watch_again(self, handle: JobHandle, options: WatchOptions, event: TriggerResult | None) -> AttemptResult:
        """Go on watching a job that its trigger has not seen end."""
        is_slow = bool(event and event.slow_start)
        with self._reconnected(shows_log=is_slow or not self._may_defer):
            return (self._watch_after_alert if is_slow else self._watch)(handle, options, self._cursor(options, event))

    def _take_outcome(self, handle: JobHandle, options: WatchOptions, event: TriggerResult) -> AttemptResult:
        """Take the outcome that a trigger has seen, and read whatever it has left of the job's log."""
        has_log_left = event.unread and options.logs != "off"
        with self._reconnected(shows_log=has_log_left):
            with _retry_on_any_error():
                event.raise_error()
            outcome = self._outcome_of(event)
            if has_log_left:
                outcome = self._read_rest_of_log(handle, options, outcome, self._cursor(options, event))
            return self._clean_up(handle, outcome)

    def _outcome_of(self, event: TriggerResult) -> Outcome:
        assert event.outcome is not None
        if not (key := event.results_key):
            return event.outcome
        texts = self._retry_blocking(lambda: state.xcom_get(self._key, key, in_backend=True), "read XCom")
        results = replace(event.outcome.results, texts=texts) if texts else Results(unread=True, lost=True)
        return replace(event.outcome, results=results)

    def _read_rest_of_log(self, handle: JobHandle, options: WatchOptions, seen: Outcome, cursor: LogCursor) -> Outcome:
        """Read the log that a trigger has left. The end that it has seen stands, even if the job has since gone."""
        final = replace(options, logs="final", deadline=None, limits=None)
        try:
            read = self.session.run(lambda: watch_to_completion(self.session.backend, handle, final, cursor))
        except (LostNode, SkyNotFoundError, SkyUnavailableError) as error:
            self._log.warning("The rest of the job's log could not be read. %s", error)
            gone = not isinstance(error, SkyUnavailableError)
            return replace(seen, results=Results(unread=True, lost=seen.results.lost, gone=gone))
        return seen if seen.timed_out else read

    def _clean_up(self, handle: JobHandle, outcome: Outcome | None) -> AttemptResult:
        """Cancel any second job, and after the job's end take down the task's own cluster."""
        session = self.session
        if handle.in_doubt:
            try:
                launcher = session.launcher or session.new_launcher()
                session.run(lambda: launcher.cancel_surplus(handle))
            except TaskKilled:
                raise
            except SkyError as error:  # the job's result stands
                self._log.warning("Could not check that no second job is running: %s", error)
        if outcome and outcome.job and session.backend.owns_cluster:  # SkyPilot's word goes with the cluster
            ending = [Sighting.of(outcome.job, handle)]
            self.records.try_to_store(lambda: write_sightings(self._key, ending))
        if outcome:
            outcome = self._store.complete(self._about, handle, outcome, self._task.expects_result, self._masker_again)
            # The cluster has the log that a retry will read.
            is_released = not self._is_left_to_a_retry(outcome) and session.release()
            self._is_settled = (is_released or not session.backend.owns_cluster) and not outcome.timed_out
        job, url = outcome.job if outcome else None, session.backend.url(handle.job_ids[0])
        account = session.run(lambda: read_account(session.backend, handle, job)) if job else Account()
        if outcome and outcome.timed_out:
            account = account.cancelled_by(f"the task, at {outcome.limit or 'its timeout'}")
        return AttemptResult(handle, url, outcome, account)

    def _is_left_to_a_retry(self, outcome: Outcome) -> bool:
        unread = misses_result(outcome, self._task.expects_result) and not outcome.results.gone
        return unread and self._task.owner.may_retry

    def _record_ending(self, result: AttemptResult) -> AttemptResult:
        if result.cached:
            return result
        if result.outcome:
            record, ending = self.records.record or self._about, Ending(result.outcome.job, result.outcome.message)
            jobs = latest([*record.jobs, *result.account.jobs])
            unsettled = result.handle.in_doubt or not self._is_settled or None
            write_record_for_ui(self._key, replace(record, ending=ending, jobs=jobs, unsettled=unsettled), self._log)
            self._memory.keep_jobs([it.by(record.user_name) for it in jobs])
            if not self._is_left_to_a_retry(result.outcome) and self._memory.is_new("counted", result.handle.send_id):
                result.account.count(self._key)
        if result.outcome and result.outcome.status != SUCCEEDED:
            return result
        return result._replace(outputs=output_urls(self._about.files, result.handle))

    # Deferring and resuming

    def _defer_to_job(self, handle: JobHandle, options: WatchOptions, cursor: LogCursor) -> NoReturn:
        if self._about.secret_references is None and options.logs == "live":
            self._log.info(
                "The job's log will come at its end: a trigger cannot mask a secret that is not a reference."
            )
        elif options.logs == "live":  # also if it is empty, as Airflow logs an error for an XCom that is missing
            self.records.try_to_store(lambda: state.xcom_set(self._key, CURSOR_KEY, cursor))
        ticket = replace(handle, airflow_id=self._task.owner.airflow_id).encode()
        self._defer(JobTrigger(ticket=ticket, **self._for_trigger(options)), options.deadline)

    def _defer(self, trigger: BaseTrigger, deadline: float | None) -> NoReturn:
        if not self.records.is_stored:
            self._retry_blocking(self.records.store, "store an XCom")
        self.session.check_not_killed()
        timeout = None if deadline is None else trigger_timeout(deadline)
        raise TaskDeferred(trigger=trigger, method_name="resume_execution", timeout=timeout)

    def _for_trigger(self, options: WatchOptions) -> dict[str, Any]:
        secrets = {"secrets": self._about.secret_references, "credentials": self._about.credentials}
        return {**self._task.connector.trigger_arguments(), "waiting": options.encode(), **secrets}

    def _note_plan(self, plan: LaunchPlan) -> None:
        self._note(plan, [bucket._asdict() for bucket in buckets(plan.spec)], files_record(plan))
        self._about = replace(self._about, pool=plan.pool, hardware="; ".join(plan.spec.describe()))

    def _note(self, source: LaunchPlan | TaskRecord, mounted: list[dict[str, Any]], files: FilesRecord | None) -> None:
        secrets: dict[str, Any] = {"secret_references": source.secret_references, "credentials": source.credentials}
        self._about = replace(self._about, buckets=mounted, files=files, **secrets)

    def _load_record(self) -> TaskRecord | None:
        return self.records.record or self._retry_blocking(self.records.load, "read XCom")

    def _usable_event(self, payload: Mapping[str, Any] | None, failure: str) -> TriggerResult | None:
        """Decode a trigger's event. If the trigger could not do its work, decide whether another one may try."""
        if payload is None:
            self._log.warning("The trigger has failed: %s", failure)
            self._may_defer = False
            return None
        if not (event := TriggerResult.decode(payload)).lacks_connection:
            return event
        self._log.warning("%s", event.message)
        connect = functools.partial(self._task.connector.open, self._log, Masker())
        # If the worker too has to wait for the connection, the trouble was not the triggerer's alone.
        self._may_defer = await_connection(connect, settings.outage_timeout(), self._log, self.session.check_not_killed)
        return None

    @contextmanager
    def _reconnected(self, shows_log: bool) -> Iterator[None]:
        mask = self._masker_again() if shows_log else Masker()
        with self.session.connected(mask or Masker(), settings.outage_timeout()):
            if mask is None:
                self.session.backend.mask = HideAll()
            yield

    def _masker_again(self) -> Masker | None:
        """Read the job's secrets again, from their references if they have any: the task file may since have gone."""
        references, credentials = self._about.secret_references, self._about.credentials

        def read() -> Masker:
            return Masker(self._read_plan().secrets) if references is None else masker_for(references, credentials)

        try:
            return retry_blocking(
                read, "read the job's secrets", settings.retry_timeout(), self._log, self._check_input
            )
        except Exception as problem:
            self._log.warning("The job's log is not shown, as its secrets cannot be read to mask it: %s", problem)
            return None

    def _cursor(self, options: WatchOptions, event: TriggerResult | None) -> LogCursor:
        if event and event.cursor is not None:
            return event.cursor
        with suppress(Exception):  # the worst that follows is that lines repeat
            if options.logs == "live" and self._about.secret_references is not None:
                return dict(state.xcom_get(self._key, CURSOR_KEY) or {})
        return {}

    def _retry_blocking(self, call: Callable[[], T], what: str) -> T:
        return self.session.retry_blocking(call, what, settings.outage_timeout())

    def _check_input(self, error: Exception) -> None:
        if arguments.is_bad_input(error):
            raise error
        self.session.check_not_killed()


@contextmanager
def _retry_on_any_error() -> Iterator[None]:
    """Let Airflow retry even a configuration error. Once a job runs, its input was good, and this is an outage."""
    try:
        yield
    except SkyConfigError as error:
        raise SkyError(str(error)) from error


def _raise_if_given_up(launch: LaunchState, options: WatchOptions, event: TriggerResult | None) -> None:
    """Raise the reason why a launch's trigger has ended early, unless the trigger has only crashed."""
    if event:
        with _retry_on_any_error():
            event.raise_error()
    # The trigger's clock may be ahead of ours, so an event also counts as proof that the time is up.
    limits = [it for it in (launch.deadline, options.deadline) if it is not None and (event or it <= time.time())]
    if limits and min(limits) == launch.deadline:
        raise launch.timeout()
    if limits:
        raise SkyTimeoutError(
            f"Job {launch.name} was not launched within the task's execution_timeout ({options.execution_timeout:g} s)."
        )
