"""What the run's tab shows of a mapped task that has metrics: its trials' curves over each other, and their table."""

from __future__ import annotations

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from airflow_sky.compat import ENDED_STATES, TaskKey
from airflow_sky.compat.state import as_dict
from airflow_sky.jobs.cost.charges import Cost
from airflow_sky.remote.metric_lines import STEP
from airflow_sky.ui.charts import Chart, chart
from airflow_sky.ui.lines import Line
from airflow_sky.ui.trials import MOST_CHARTS, MappedTask, Trial

MOST_ROWS = 100
_COLOURS, _MOST_ARGUMENTS = 5, 8
INDEX, STATUS, COST, ARGUMENT, METRIC = "index", "status", "cost", "argument", "metric"


class Column(NamedTuple):
    kind: str
    name: str = ""

    @property
    def key(self) -> str:
        """Its value for ``sort`` in the tab's URL. A minus before that turns the order round."""
        return f"{self.kind}.{self.name}".rstrip(".")


class Row(NamedTuple):
    trial: Trial
    status: str
    remark: str
    cost: Cost | None

    def cell(self, column: Column) -> Any:
        own = {INDEX: self.trial.key.map_index, STATUS: self.status, COST: self.cost and self.cost.dollars}
        named = self.trial.arguments if column.kind == ARGUMENT else self.trial.sketch.last
        return own[column.kind] if column.kind in own else named.get(column.name)


class Sweep(NamedTuple):
    task: MappedTask
    columns: list[Column]
    sort: str
    rows: list[tuple[Row, int | None]]  # the first in that order, each with its colour in the charts
    charts: list[Chart]
    counts: dict[str, int]  # by status


def sweep_of(task: MappedTask, lines: Iterable[Line], sort: str) -> Sweep:
    """Build a mapped task's view. ``lines`` are the run's jobs, oldest first."""
    jobs = defaultdict[TaskKey, list[Line]](list)
    for line in lines:
        jobs[TaskKey.of(line.owner)].append(line)
    rows, metrics = [_row(it, jobs[it.key]) for it in task.trials], _metrics(task)
    columns = [Column(INDEX), *(Column(ARGUMENT, it) for it in _varied(task.trials))]
    columns += [*(Column(METRIC, it) for it in (*metrics, STEP)), Column(STATUS), Column(COST)]
    by_key = {it.key: it for it in columns}
    if sort.removeprefix("-") not in by_key:
        is_ranked = task.rule and task.rule.metric in metrics
        sort = (
            "-" * (task.rule.mode == "max") + Column(METRIC, task.rule.metric).key if task.rule and is_ranked else INDEX
        )
    ordered = _sorted(rows, by_key[sort.removeprefix("-")], sort.startswith("-"))[:MOST_ROWS]
    shown = [(row, at if at < _COLOURS else None) for at, row in enumerate(ordered)]
    charts = []
    for name in metrics:
        having = [(it.trial, colour) for it, colour in reversed(shown) if name in it.trial.sketch.curves]
        if curves := [(_label(it), colour, it.sketch.curves[name]) for it, colour in having]:
            charts.append(chart(name, curves))
    return Sweep(task, columns, sort, shown, charts, dict(Counter(it.status for it in rows).most_common()))


def _row(trial: Trial, jobs: Sequence[Line]) -> Row:
    summary, stopped = trial.summary, as_dict(trial.summary.get("stopped"))
    costs = [it.cost for it in jobs if it.cost]
    cost = Cost().with_others(costs) if costs else Cost(0.0) if summary.get("cached") else None
    remark = "from the cache" if summary.get("cached") else ""
    if stopped:
        return Row(trial, "STOPPED", f"at step {stopped.get('step')}{remark and ', '}{remark}"[:60], cost)
    if trial.state in ENDED_STATES:
        return Row(trial, str(summary.get("status") or trial.state).upper()[:30], remark, cost)
    return Row(trial, jobs[-1].job.status if jobs else "PENDING", remark, cost)


def _metrics(task: MappedTask) -> list[str]:
    """List the metrics to show: the one that decides, and then those that the most trials have."""
    counts = Counter(name for it in task.trials for name in it.sketch.curves)
    first = task.rule.metric if task.rule else None
    return sorted(counts, key=lambda name: (name != first, -counts[name], name))[:MOST_CHARTS]


def _varied(trials: Sequence[Trial]) -> list[str]:
    names = dict.fromkeys(name for it in trials for name in it.arguments)
    varied = (name for name in names if len({it.arguments.get(name) for it in trials}) > 1 or len(trials) == 1)
    return list(varied)[:_MOST_ARGUMENTS]


def _sorted(rows: Sequence[Row], column: Column, is_reversed: bool) -> list[Row]:
    """Sort rows by a column, in which text that spells a number counts as one. Those with no value come last."""

    def order(row: Row) -> tuple[bool, float, str]:
        with contextlib.suppress(OverflowError, ValueError):
            if not math.isnan(number := float(row.cell(column))):
                return False, number, ""
        return True, 0, str(row.cell(column))

    having = sorted((it for it in rows if it.cell(column) is not None), key=order, reverse=is_reversed)
    return [*having, *(it for it in rows if it.cell(column) is None)]


def _label(trial: Trial) -> str:
    arguments = ", ".join(f"{name}={value}" for name, value in list(trial.arguments.items())[:_MOST_ARGUMENTS])
    return f"{trial.key.task_id}[{trial.key.map_index}] {arguments}".rstrip()
