"""What one try does with its job's metrics on the worker: it finds their history at the end, and keeps that."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from airflow_sky.airflow_api.record import TaskRecord, try_to_store
from airflow_sky.client.retry import Log, best_effort
from airflow_sky.compat import TaskKey, mapping
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.limits import STOP_EARLY, Stopped
from airflow_sky.jobs.logs.metrics import FIRST_ATTEMPT, joined
from airflow_sky.jobs.model import CANCELLED
from airflow_sky.jobs.owner import Fingerprint, Owner
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.jobs.watch.outcome import Outcome
from airflow_sky.metrics.reports import read_report
from airflow_sky.metrics.stop_early import Comparison
from airflow_sky.metrics.xcom import is_open, write_attempts
from airflow_sky.remote.curves import History
from airflow_sky.remote.metric_lines import STEP
from airflow_sky.remote.reporting import Report, Start, new_file
from airflow_sky.remote.transfer import Transfer
from airflow_sky.runtime.xcom_value import passed_on
from airflow_sky.spec.files import StopRule
from airflow_sky.spec.fingerprint import hash_of
from airflow_sky.store.access import StoreAccess
from airflow_sky.store.outputs import place_of


@dataclass(frozen=True)
class TaskMetrics:
    """A try's metrics. Nothing that fails here fails the task."""

    owner: Owner
    context: Mapping[str, Any]
    log: Log

    def with_lost_stop(self, record: TaskRecord, handle: JobHandle, outcome: Outcome) -> Outcome:
        """Return the outcome as a stop if the job was cancelled and the rule stops it. That watch may have died."""
        files, rule, launch_id = record.files, _rule_of(record), (handle.fingerprint or Fingerprint()).launch_id
        if outcome.status == CANCELLED and not outcome.timed_out and rule and files and files.metrics:
            with best_effort(self.log, "It is unknown whether stop_early has cancelled the job."):
                if stop := Comparison(files.metrics, rule).stops(_store_of(record), {launch_id}, True).get(launch_id):
                    return replace(outcome, timed_out=True, limit=STOP_EARLY, stop=stop, message=str(Stopped(stop)))
        return outcome

    def conclude(self, record: TaskRecord, outcome: Outcome) -> History:
        """Return the history of a job that has ended, and keep it in XCom."""
        history, rule = joined(outcome.metrics or {}), _rule_of(record)
        if not outcome.has_whole_log or outcome.status == CANCELLED or outcome.recoveries or self.owner.try_number > 1:
            history = self._with_the_stores(history, record)
        history.curves = {name: it for name, it in history.curves.items() if is_open(name)}
        if rule and rule.metric not in history.curves and outcome.duration is not None:
            reported = ", ".join(history.curves) or "none"
            self.log.warning(
                "stop_early compares %s, which the job has not reported. It has: %s.", rule.metric, reported
            )
        return self._keep(history)

    def take_over(self, stored: Any, plan: LaunchPlan) -> History:
        """Return the history of a cache entry, and give it to the trial's siblings to be compared with."""
        history, files, owner = History.decode(stored), plan.spec.files, self.owner
        if history and files and files.metrics and files.metrics.stop_early:
            start = Start(owner.run_started, owner.try_number, 0, time.time(), owner.max_tries, "")
            with best_effort(self.log, "stop_early cannot compare the other trials with this one."):
                transfer = StoreAccess(files.store, plan.credentials).transfer(files.store)
                transfer.write(new_file(files.metrics.own_folder), Report(start, history, True, time.time()).encode())
        return self._keep(history)

    def trials(self) -> list[str]:
        """Return a hash of what each of the task's trials is mapped over, by map index."""
        with passed_on():
            grid = mapping.all_mapped_arguments(self.context["task"], self.context)
        shown = ({name: value for name, value in it.items() if name != "secrets"} for it in grid)
        return [hash_of(json.dumps(it, default=repr, skipkeys=True))[:12] for it in shown]

    def _with_the_stores(self, logged: History, record: TaskRecord) -> History:
        """Return the store's history, which has all starts of the job. The log may have the last steps besides."""
        report = None
        with contextlib.suppress(Exception):  # the worker need not have access
            if (files := record.files) and files.metrics:
                report = read_report(_store_of(record), place_of(files.metrics), self.owner.map_index)
        if report is None or report.start.generation != self.owner.generation:
            return logged
        if logged and logged.last_step >= report.history.last_step:
            report.history.extend(logged, has_recovered=False)
        return report.history

    def _keep(self, history: History) -> History:
        if history:
            attempts = {FIRST_ATTEMPT: history.encode()}
            try_to_store(lambda: write_attempts(TaskKey.of(self.owner), attempts, is_final=True), self.log)
            values = (
                f"{name} {'NaN' if it is None else format(it, '.15g' if name == STEP else '.6g')}"
                for name, it in history.last_values.items()
            )
            self.log.info("The last metrics: %s.", ", ".join(values))
        return history


def _rule_of(record: TaskRecord) -> StopRule | None:
    return record.options.limits.stop_early if record.options and record.options.limits else None


def _store_of(record: TaskRecord) -> Transfer:
    store = place_of(record.files.store if record.files else None)
    return StoreAccess(store, record.credentials).transfer(store)
