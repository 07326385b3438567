"""Reads one task instance's metrics for its tab: from XCom, or from the store while the task has not put them there."""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass, field
from typing import Any

from airflow_sky.airflow_api.xcom_keys import METRICS_KEY, SUMMARY_KEY
from airflow_sky.compat.state import as_dict, raw_xcom
from airflow_sky.jobs.backends.base import BackendRef
from airflow_sky.metrics.reports import read_report
from airflow_sky.metrics.xcom import history_in
from airflow_sky.remote.reporting import Report
from airflow_sky.store.planning import metrics_of
from airflow_sky.ui import database, sky
from airflow_sky.ui.cache import Reading
from airflow_sky.ui.charts import Chart, chart
from airflow_sky.ui.store import opened_store, owner_of

AGE = 4.0
CONCLUDED = ("success", "skipped")  # a task that has ended so has put any metrics in XCom


@dataclass
class TaskCharts:
    """What a tab shows of a job's metrics."""

    charts: list[Chart] = field(default_factory=list)
    last: dict[str, float | None] = field(default_factory=dict)
    stopped: str | None = None  # why stop_early has stopped it
    reported_at: float | None = None  # if the store has them, and the program has not ended
    problem: str | None = None
    pending: bool = False


def task_charts(ref: BackendRef | None, task: database.Task) -> TaskCharts:
    (history, is_final), shown = history_in(raw_xcom(task.key, METRICS_KEY)), TaskCharts()
    files, owner = task.record.files, task.record.owner
    if ref and owner and files and files.metrics and not is_final and task.state not in CONCLUDED:
        reading = _report(ref, task)
        shown.pending, report = is_awaited(reading), reading.value
        if report and report.start.generation == owner.generation:
            history, shown.reported_at = report.history, None if report.has_ended else report.written_at
        if report or (task.key.map_index >= 0 and not history):  # or nothing says that the job has any
            shown.problem = reading.error
    names, shown.last = sorted(history.curves), history.last_values
    shown.charts = [chart(it, [(it, 0, history.curves[it])], history.recoveries) for it in names]
    if history and task.state == "skipped":
        shown.stopped = as_dict(as_dict(raw_xcom(task.key, SUMMARY_KEY)).get("stopped")).get("reason")
    return shown


def is_awaited(reading: Reading[Any]) -> bool:
    """Return whether a page should come again soon, since it has no recent answer and one is on its way."""
    return reading.pending and time.time() - reading.at > 3 * AGE


def _report(ref: BackendRef, task: database.Task) -> Reading[Report | None]:
    def read() -> Report | None:
        with opened_store(ref, task) as (store, transfer):
            return read_report(transfer, metrics_of(store, owner_of(task)), task.key.map_index)

    return sky.cache.get(("metrics", ref.conn_id, owner_of(task).key), lambda: asyncio.to_thread(read), AGE)
