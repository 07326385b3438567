"""One process's share of a job operator's try: launch or resume, wait or defer, and what to do when stopped."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from airflow_sky import _arguments as arguments
from airflow_sky import _settings
from airflow_sky._policy import CLEARED, reason_to_cancel
from airflow_sky._record import RECORD_KEY, keep_for_the_ui
from airflow_sky.client.masking import Masker, Withholder
from airflow_sky.compat import (
    AirflowTaskTimeout,
    TaskDeferred,
    TaskKey,
    xcom_get,
    xcom_set,
)
from airflow_sky.errors import (
    SkyConfigError,
    SkyError,
    SkyNotFoundError,
    SkyRequestError,
    SkyTimeoutError,
)
from airflow_sky.jobs.background import background
from airflow_sky.jobs.cluster import LostNode, release
from airflow_sky.jobs.launch import Launcher, LaunchState, StillLaunching, Superseded
from airflow_sky.jobs.model import CANCELLED
from airflow_sky.jobs.outcome import Outcome
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.result import Results
from airflow_sky.jobs.site import Ticket
from airflow_sky.jobs.stop import stop
from airflow_sky.jobs.watch import Waiting, execution_timeout, see_through
from airflow_sky.operators._conclusion import misses_result, summary
from airflow_sky.operators._link import LINK_KEY
from airflow_sky.operators._run import owner_of, waiting_of
from airflow_sky.triggers._events import backstop, raise_any_error, restore, restore_outcome
from airflow_sky.triggers._job import CURSOR_KEY, JobTrigger
from airflow_sky.triggers._launch import LaunchTrigger

if TYPE_CHECKING:
    from airflow.triggers.base import BaseTrigger

    from airflow_sky.compat import Context
    from airflow_sky.hooks._target import Target
    from airflow_sky.operators._base import JobOperatorBase, Work

T = TypeVar("T")

_KILL_TIME = 50.0  # a killed task has 60 s on Airflow 2. It has 5 s on Airflow 3, so the cancel goes out first.
_CANCEL_SHOWS_WITHIN = 300.0  # 15 s for the controller to notice, and then the cluster has to go


class _Stopped(SkyError):
    """Airflow has told the process to stop."""


@contextmanager
def _retry_on_any_error() -> Iterator[None]:
    """Once a job runs, its input was good. A connection that fails now is an outage, and must not cost the job."""
    try:
        yield
    except SkyConfigError as error:
        raise SkyError(str(error)) from error


def _was_doomed(ticket: Ticket, outcome: Outcome) -> bool:
    """Whether a job that this try attached to had already been cancelled. A later cancel is someone's decision."""
    soon = outcome.ended_at is None or outcome.ended_at < ticket.attached_at + _CANCEL_SHOWS_WITHIN
    return ticket.adopted and outcome.status == CANCELLED and not outcome.timed_out and soon


class Attempt:
    def __init__(self, operator: JobOperatorBase, context: Context) -> None:
        self._operator, self._context, self._log = operator, context, operator.log
        self._ti: Any = context["ti"]
        self._task = TaskKey.of(self._ti)
        self._ticket: Ticket | None = None
        self._checked = False  # whether this process has seen that the ticket's ids are our jobs
        self._launcher: Launcher | None = None
        self._about: dict[str, Any] = {}  # what the record says of the work, which a resumed task does not read again

    def start(self) -> Any:
        with arguments.no_retry_on_bad_input():
            waiting, work = self._prepare()
            return self._launch_and_wait(waiting, Masker(work.secrets), lambda: self._launch(waiting))

    def resume(self, event: Mapping[str, Any] | None, error: Any, traceback: list[str] | None) -> Any:
        # A trigger that crashes or times out hands over nothing, and XCom outlives a deferral.
        stored = self._operator._record = xcom_get(self._task, RECORD_KEY)
        if not stored:
            raise SkyError(
                f"The task's XCom {RECORD_KEY} was deleted while it was deferred. A retry finds the job again."
            )
        if traceback:
            self._log.error("The trigger failed:\n%s", "".join(traceback))
        if "launch" in stored:
            return self._resume_launch(stored, event, error)
        return self._resume_job(stored, event, error)

    def _resume_launch(self, stored: Mapping[str, Any], event: Mapping[str, Any] | None, error: Any) -> Any:
        state, waiting = restore(LaunchState, stored["launch"]), restore(Waiting, stored["waiting"])
        self._about = {name: stored[name] for name in ("buckets", "secrets", "credentials")}

        def go_on() -> Ticket:
            launcher = self._launcher = self._new_launcher(state)
            if not (event and event.get("launched")):
                self._launch_trigger_failed(state, waiting, event, error)
            ticket = self._run_launch(launcher.resume, waiting)
            return self._launched(ticket, waiting) if ticket else self._launch(waiting, launcher)

        with arguments.no_retry_on_bad_input():
            work = self._work_for_masking()
            return self._launch_and_wait(waiting, Masker(work.secrets) if work else Withholder(), go_on)

    def _launch_and_wait(self, waiting: Waiting, mask: Masker, launch: Callable[[], Ticket]) -> Any:
        with self._guarded(mask):
            ticket = launch()
            if not self._operator.wait_for_completion:
                self._cancel_surplus(ticket)
                return self._summary(ticket, None)
            outcome = self._wait(ticket, waiting)
        return self._conclude(outcome)

    def _resume_job(self, stored: Mapping[str, Any], event: Mapping[str, Any] | None, error: Any) -> Any:
        ticket, waiting = restore(Ticket, stored["ticket"]), restore(Waiting, stored["waiting"])
        self._ticket = ticket
        # The spec is read again only if it is needed, so that a file that has since gone cannot fail a finished job.
        unread = bool(event and event.get("unread")) and waiting.logs != "off"
        relaunch = bool(event and "outcome" in event and _was_doomed(ticket, restore_outcome(event["outcome"])))
        with arguments.no_retry_on_bad_input():
            work = self._work if relaunch else self._work_for_masking() if unread else None
            with self._guarded(Masker(work.secrets if work else ())):
                if event is None:
                    self._trigger_failed(ticket, waiting, error)
                with _retry_on_any_error():
                    raise_any_error(event)
                outcome = self._outcome_of(event)
                if unread:
                    self._site.mask = self._site.mask if work else Withholder()
                    told = replace(waiting, logs="final", deadline=None)
                    read = self._run(lambda: see_through(self._site, ticket, told, {}))
                    outcome = outcome if outcome.timed_out else read
                outcome = self._after_watching(ticket, waiting, outcome)
            return self._conclude(outcome)

    def _work_for_masking(self) -> Work | None:
        try:
            return self._work
        except Exception as problem:
            self._log.warning("The job's log is not shown, as its secrets cannot be read to mask it: %s", problem)
            return None

    def _outcome_of(self, event: Mapping[str, Any]) -> Outcome:
        outcome = restore_outcome(event["outcome"])
        if "results_key" not in event:
            return outcome
        texts = xcom_get(self._task, event["results_key"])
        results = replace(outcome.results, texts=texts) if texts else Results(unread=True, lost=True)
        return replace(outcome, results=results)

    def _prepare(self) -> tuple[Waiting, Work]:
        try:
            return waiting_of(self._operator, self._task, lambda: self._work.ranks), self._work
        except Exception:
            if self._ti.try_number == 1:
                raise
            with self._guarded(Masker()):  # an earlier try may have left its job for this one
                self._launcher = self._new_launcher()
                raise

    def _launch(self, waiting: Waiting, launcher: Launcher | None = None) -> Ticket:
        self._ticket = None
        chosen = self._launcher = launcher or self._new_launcher()
        work, limit = self._work, waiting.start_timeout
        self._about = {"buckets": work.buckets, "secrets": work.references, "credentials": work.credentials}
        if limit is not None and not self._target.cluster:  # a managed job's machines come after its launch
            limit = max(limit, waiting.retry_timeout)
        sender = work.sender(self._site, self._owner)
        return self._launched(self._run_launch(lambda: chosen.launch(sender, limit), waiting), waiting)

    def _run_launch(self, step: Callable[[], Awaitable[T]], waiting: Waiting) -> T:
        """Run a step of the launch, and defer if SkyPilot takes long over it."""
        try:
            return self._run(step)
        except StillLaunching as pending:
            state = pending.state
        self._keep(waiting, launch=asdict(state))
        self._log.info("SkyPilot is still working on the launch, so the task waits for it in the triggerer.")
        secrets, credentials = self._about["secrets"], self._about["credentials"]
        trigger = LaunchTrigger(
            asdict(self._target), asdict(self._owner), asdict(state), asdict(waiting), secrets, credentials
        )
        self._defer(trigger, min(filter(None, (waiting.deadline, state.deadline)), default=None))

    def _launched(self, ticket: Ticket, waiting: Waiting) -> Ticket:
        self._ticket, self._checked = ticket, True
        if url := self._site.url(ticket.job_ids[0]):
            self._log.info("The job in SkyPilot's dashboard: %s", url)
            xcom_set(self._task, LINK_KEY, url)
        self._keep(waiting, ticket=asdict(ticket))
        self._operator._publish({"job_id": ticket.job_ids[0]}, self._context)
        return ticket

    def _keep(self, waiting: Waiting, **progress: Any) -> None:
        where = {"target": asdict(self._target), "waiting": asdict(waiting), "site": str(self._site)}
        self._operator._record = where | self._about | progress
        xcom_set(self._task, RECORD_KEY, self._operator._record)

    def _wait(self, ticket: Ticket, waiting: Waiting) -> Outcome:
        if self._operator.deferrable:
            self._defer_to_job(ticket, waiting)
        with _retry_on_any_error():
            outcome = self._run(lambda: see_through(self._site, ticket, waiting, {}))
        return self._after_watching(ticket, waiting, outcome)

    def _defer_to_job(self, ticket: Ticket, waiting: Waiting) -> NoReturn:
        secrets, credentials = self._about["secrets"], self._about["credentials"]
        if secrets is None and waiting.logs == "live":
            self._log.info(
                "The job's log will come at its end: a trigger cannot mask a secret that is not a reference."
            )
        elif waiting.logs == "live":
            xcom_set(self._task, CURSOR_KEY, {})  # Airflow logs an error when the trigger asks for one that is missing
        trigger = JobTrigger(asdict(self._target), asdict(ticket), asdict(waiting), secrets, credentials)
        self._defer(trigger, waiting.deadline)

    def _defer(self, trigger: BaseTrigger, deadline: float | None) -> NoReturn:
        self._check_not_stopped()
        timeout = None if deadline is None else backstop(deadline)
        raise TaskDeferred(trigger=trigger, method_name="resume_execution", timeout=timeout)

    def _after_watching(self, ticket: Ticket, waiting: Waiting, outcome: Outcome) -> Outcome:
        if _was_doomed(ticket, outcome):
            self._log.info("The job had been cancelled before this try attached to it, so a new one is launched.")
            return self._wait(self._launch(waiting), waiting)
        self._cancel_surplus(ticket)
        unread = misses_result(outcome, self._operator._expects_result) and not outcome.results.gone
        if not (unread and self._may_retry):  # a cluster has the log that the retry will read
            self._run(lambda: release(self._site))
        return outcome

    def _trigger_failed(self, ticket: Ticket, waiting: Waiting, error: Any) -> NoReturn:
        if waiting.deadline is not None and time.time() >= waiting.deadline:
            raise execution_timeout(ticket, waiting.execution_timeout)
        raise SkyError(f"The trigger that watched job {ticket.job_ids[0]} ({ticket.name}) failed: {error}.")

    @staticmethod
    def _launch_trigger_failed(
        state: LaunchState, waiting: Waiting, event: Mapping[str, Any] | None, error: Any
    ) -> NoReturn:
        with _retry_on_any_error():
            raise_any_error(event or {})
        # The trigger's clock may be ahead of ours, so its word counts too.
        limits = [it for it in (state.deadline, waiting.deadline) if it is not None and (event or it <= time.time())]
        if not limits:
            raise SkyError(f"The trigger that watched the launch of job {state.name} failed: {error}.")
        if min(limits) == state.deadline:
            raise state.timeout()
        raise SkyTimeoutError(
            f"Job {state.name} was not launched within the task's execution_timeout ({waiting.execution_timeout:g} s)."
        )

    def _cancel_surplus(self, ticket: Ticket) -> None:
        if ticket.in_doubt:
            try:
                launcher = self._launcher or self._new_launcher()
                self._run(lambda: launcher.cancel_surplus(ticket))
            except _Stopped:
                raise
            except SkyError as error:  # the job's result stands
                self._log.warning("Could not check that no second job is running: %s", error)

    def _conclude(self, outcome: Outcome) -> Any:
        assert self._ticket is not None
        ending = {"job": outcome.job, "message": outcome.message}
        keep_for_the_ui(self._task, {**(self._operator._record or {}), "ending": ending}, self._log)
        return self._operator._conclude(self._ticket, outcome, self._summary(self._ticket, outcome), self._context)

    def _summary(self, ticket: Ticket, outcome: Outcome | None) -> dict[str, Any]:
        return summary(ticket, self._site.url(ticket.job_ids[0]), outcome)

    @contextmanager
    def _guarded(self, mask: Masker) -> Iterator[None]:
        """Connect, and decide what becomes of the job if the block does not see it to its end."""
        self._site = self._target.open(self._log, mask)
        with background(self._site.aclose) as self._loop:
            try:
                yield
                self._check_not_stopped()  # on Airflow 3, a killed task that returns has succeeded
            except (TaskDeferred, Superseded, SkyNotFoundError):
                raise
            except BaseException as error:
                self._leave_or_cancel(error)
                raise

    def _leave_or_cancel(self, error: BaseException) -> None:
        if self._ticket is None and not (self._launcher and self._launcher.may_have_launched):
            if isinstance(error, SkyRequestError):  # a launch that failed can leave half a cluster
                self._loop.run(lambda: release(self._site))
            return
        if isinstance(error, AirflowTaskTimeout | SkyTimeoutError):
            why: str | None = "it ran out of time"
        elif isinstance(error, LostNode):
            if not self._loop.run(lambda: release(self._site)):
                self._log.warning("The cluster's other nodes are left up. A retry starts it again.")
            return
        elif arguments.is_bad_input(error) or isinstance(error, KeyboardInterrupt) or not self._may_retry:
            why = "the task has stopped, and will not be retried"
        else:
            why = reason_to_cancel(self._task, self._log)
        if why:
            launching = self._ticket is None and self._operator.deferrable and not self._target.down
            self._cancel(why, hurry=self._operator._killed or isinstance(error, KeyboardInterrupt) or launching)
        else:
            self._log.warning("The task has stopped. Its job is left running, for the next try to attach to.")

    def _cancel(self, why: str, hurry: bool) -> None:
        limit = _KILL_TIME if hurry else _settings.retry_timeout()
        options = {"keep_cluster": why == CLEARED, "checked": self._checked}
        try:
            self._loop.run(lambda: stop(self._site, self._ticket, self._launcher, why, limit, **options), timeout=limit)
        except (SkyError, TimeoutError) as failure:
            reason = str(failure) or f"SkyPilot is still working on it after {limit:g} s"
            self._log.warning("The job may still be running, as its cancel was not confirmed: %s", reason)

    def _run(self, work: Callable[[], Awaitable[T]]) -> T:
        self._check_not_stopped()
        return self._loop.run(work, check=self._check_not_stopped)

    def _check_not_stopped(self) -> None:
        if self._operator._killed:
            raise _Stopped("Airflow stopped the task.")

    @cached_property
    def _work(self) -> Work:
        return self._operator._work(self._context)

    @cached_property
    def _target(self) -> Target:
        return self._operator._target(self._task)

    @cached_property
    def _owner(self) -> Owner:
        return owner_of(self._context, bool(self._operator.wait_for_completion))

    @property
    def _may_retry(self) -> bool:
        return bool(self._ti.try_number <= self._ti.max_tries)

    def _new_launcher(self, state: LaunchState | None = None) -> Launcher:
        return Launcher(self._site, self._owner, _settings.retry_timeout(), state, bool(self._operator.deferrable))
