"""What the tab of one DAG run shows: all its jobs on one timeline, their total, and its sweeps."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass

from airflow_sky.compat import TaskKey
from airflow_sky.jobs.cost.charges import Cost
from airflow_sky.jobs.limits import MAX_RUN_COST
from airflow_sky.jobs.model import SUCCEEDED
from airflow_sky.ui import database
from airflow_sky.ui.access import Viewer
from airflow_sky.ui.cache import Reading
from airflow_sky.ui.costs import with_costs
from airflow_sky.ui.gather import Gathered, gather, is_live
from airflow_sky.ui.gauges import DOLLARS, Gauge
from airflow_sky.ui.lines import Line
from airflow_sky.ui.records import Records
from airflow_sky.ui.sweeps import Sweep, sweep_of
from airflow_sky.ui.timeline import Span, Timeline, recorded_events, timeline
from airflow_sky.ui.trials import read_mapped_tasks

MOST_SHOWN = 200


@dataclass
class RunTab:
    """The values that the tab's template shows."""

    found: Gathered
    rows: list[tuple[Line, list[Span]]]
    cached: list[TaskKey]
    tasks: set[TaskKey]  # those of the rows that Airflow still has
    axis: Timeline | None
    count: int
    live: int
    dollars: float | None  # of the jobs that have a price
    unpriced: int
    is_estimate: bool
    failed_dollars: float
    accelerator_hours: float
    budget: Gauge | None = None
    sweeps: Sequence[Sweep] = ()

    @property
    def pending(self) -> bool:
        return self.found.pending


def run_tab(viewer: Viewer, dag_id: str, run_id: str, sort: str = "") -> RunTab:
    found = gather(viewer, Records(dag_id=dag_id, run_id=run_id).refresh(), (dag_id, run_id))
    lines, readings = with_costs(sorted(found.lines.values(), key=lambda it: (it.owner.sent_at, it.job.job_id)))
    found.pending |= any(reading.pending for reading in readings)
    rows = [(line, _spans(line)) for line in lines[:MOST_SHOWN]]
    spans = [span for _, spans in rows for span in spans]
    costs = [(line, line.cost or Cost()) for line in lines if line.job.submitted_at or line.job.ended or not line.ref]
    priced = [(line, cost.dollars) for line, cost in costs if cost.dollars is not None]
    mapped = found.use(read_mapped_tasks(dag_id, run_id)) if viewer.sees_xcoms(dag_id) else Reading()
    found.problems += [f"The trials of mapped tasks: {mapped.error}"] if mapped.error else []
    sweeps = [sweep_of(task, lines, sort) for task in mapped.value or ()]
    stopped = {it.key for sweep in sweeps for it in sweep.task.trials if it.summary.get("stopped")}
    failed = [it for it in priced if it[0].job.ended and it[0].job.status != SUCCEEDED]
    return RunTab(
        found=found,
        rows=rows,
        cached=database.cached_tasks(dag_id, run_id),
        tasks=database.existing(TaskKey.of(line.owner) for line, _ in rows),
        axis=Timeline([], min(it.start for it in spans), max(it.end for it in spans)) if spans else None,
        count=len(lines),
        live=sum(map(is_live, lines)),
        dollars=sum(dollars for _, dollars in priced) if priced else None,
        unpriced=len(costs) - len(priced),
        is_estimate=any(cost.is_estimate for _, cost in costs),
        failed_dollars=sum(dollars for line, dollars in failed if TaskKey.of(line.owner) not in stopped),
        accelerator_hours=sum(cost.accelerator_seconds or 0 for _, cost in costs) / 3600,
        budget=_budget(dag_id, run_id, priced),
        sweeps=sweeps,
    )


def _budget(dag_id: str, run_id: str, priced: Sequence[tuple[Line, float]]) -> Gauge | None:
    """Return how near the run is to ``max_run_cost``. Jobs from before it was cleared do not count."""
    if (limit := database.run_budget(dag_id, run_id)) is None:
        return None
    began = database.run_times(dag_id, run_id)[0] or 0.0
    return Gauge(MAX_RUN_COST, DOLLARS, limit, sum(dollars for line, dollars in priced if line.owner.sent_at >= began))


def _spans(line: Line) -> list[Span]:
    """Return a job's spans in one lane. A later stage's wait for the earlier ones is left out."""
    drawn = timeline(line.job, line.owner.sent_at, recorded_events(line.seen), min(time.time(), line.as_of))
    lanes = drawn.lanes if drawn else []
    return [span for at, lane in enumerate(lanes) for span in lane.spans if not at or span.phase != "pending"]
