"""Keeps a job operator's record in XCom up to date, and goes on when Airflow cannot store it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from airflow_sky.airflow_api import settings
from airflow_sky.airflow_api.kill import KillSwitch
from airflow_sky.airflow_api.outage import retry_blocking
from airflow_sky.airflow_api.record import JOB, Ending, TaskRecord, read_record, try_to_store, write_record
from airflow_sky.airflow_api.xcom_keys import RECORD_KEY
from airflow_sky.attempt.conclusion import AttemptResult
from airflow_sky.client.retry import Log
from airflow_sky.compat import TaskKey, state
from airflow_sky.jobs.backends.base import BackendRef
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.jobs.snapshot import latest
from airflow_sky.jobs.watch.outcome import Outcome
from airflow_sky.spec.buckets import buckets
from airflow_sky.store.planning import files_record

T = TypeVar("T")


class RecordKeeper:
    """Holds the one copy of a try's record, and knows whether Airflow has it."""

    def __init__(self, backend: BackendRef, owner: Owner, kill: KillSwitch, log: Log) -> None:
        self._backend, self._owner, self._task, self._kill, self._log = backend, owner, TaskKey.of(owner), kill, log
        self.record, self.is_stored = TaskRecord(JOB, backend, owner), False

    def load(self) -> TaskRecord | None:
        """Read the record that an earlier process of this try has stored."""
        if not self.is_stored and (found := self.insist(lambda: read_record(self._task), "read XCom")):
            self.record, self.is_stored = found, True
        return self.record if self.is_stored else None

    def note_plan(self, plan: LaunchPlan) -> None:
        """Start the record of a launch. It is stored with the next change."""
        self.record = TaskRecord(
            *(JOB, self._backend, self._owner, [bucket._asdict() for bucket in buckets(plan.spec)]),
            secret_references=plan.secret_references,
            credentials=plan.credentials,
            files=files_record(plan),
            pool=plan.pool,
            hardware="; ".join(plan.spec.describe()),
            jobs=self.record.jobs,
        )

    def note(self, **changes: Any) -> None:
        """Change fields of the record. They too are stored with the next change."""
        self.record = replace(self.record, **changes)

    def keep(self, **changes: Any) -> None:
        """Change fields of the record, and try to store it."""
        self.note(**changes)
        if self._owner.may_retry or not self.has_been_replaced():
            self.is_stored = try_to_store(lambda: write_record(self._task, self.record), self._log)

    def keep_launch(self, **changes: Any) -> None:
        """Store how far the launch has come, with the connection and the owner that this process has."""
        self.keep(kind=JOB, backend=self._backend, owner=self._owner, **changes)

    def end(self, result: AttemptResult, outcome: Outcome) -> None:
        """Store how the jobs have ended. The task's result does not depend on that."""
        jobs, ending = latest([*self.record.jobs, *result.account.jobs]), Ending(outcome.job, outcome.message)
        self.note(ending=ending, jobs=jobs, unsettled=not result.is_settled or None, kept_until=result.kept_until)
        try_to_store(lambda: write_record(self._task, self.record), self._log)

    def require_stored(self) -> None:
        """Make sure that Airflow has the record, from which a deferred task goes on."""
        if not self.is_stored:
            self.insist(lambda: write_record(self._task, self.record), "store an XCom")

    def insist(self, call: Callable[[], T], what: str) -> T:
        """Repeat a call to Airflow through an outage, unless the task is killed first."""
        return retry_blocking(call, what, settings.outage_timeout(), self._log, self._kill.check)

    def has_been_replaced(self) -> bool | None:
        """Return whether a later try has started, or None if Airflow cannot say.

        Airflow reruns a try that it has lost track of, even with no retry left, and each try deletes the record.
        """
        if not self.is_stored:
            return False
        try:
            stored = state.xcom_get(self._task, RECORD_KEY)  # to decode it would build pydantic's schema, in 50 ms
            return not stored or bool((its := stored.get("owner")) and its["try_number"] != self._owner.try_number)
        except Exception:
            return None
