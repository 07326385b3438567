"""Follows the trials of a run's mapped tasks, in the background: their summaries in XCom, and their metrics."""

from __future__ import annotations

import asyncio
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, NamedTuple

from airflow.models.taskinstance import TaskInstance
from airflow.models.xcom import XComModel
from airflow.utils.session import create_session
from sqlalchemy import and_, select

from airflow_sky.airflow_api.record import JOB
from airflow_sky.airflow_api.xcom_keys import METRICS_KEY, RECORD_KEY, SUMMARY_KEY
from airflow_sky.compat import TaskKey
from airflow_sky.compat.state import as_dict
from airflow_sky.errors import SkyError
from airflow_sky.metrics.reports import Trials
from airflow_sky.metrics.xcom import history_in
from airflow_sky.remote.curves import Curve, History
from airflow_sky.spec.files import StopRule
from airflow_sky.store.planning import metrics_of
from airflow_sky.ui import database, sky
from airflow_sky.ui.cache import Reading
from airflow_sky.ui.metrics import AGE, CONCLUDED, is_awaited
from airflow_sky.ui.store import opened_store, owner_of

MOST_CHARTS, _MOST_POINTS = 8, 96  # of a mapped task, and of each of its curves
_MOST_XCOMS, _AT_ONCE = 15_000, 100
_LONGEST_ARGUMENT = 60


class Sketch(NamedTuple):
    """What the run's tab keeps of a trial's history."""

    last: Mapping[str, float | None] = {}
    curves: Mapping[str, Curve] = {}
    is_final: bool = False

    @classmethod
    def of(cls, history: History, is_final: bool, rule: StopRule | None) -> Sketch:
        names = sorted(history.curves, key=lambda name: (not (rule and name == rule.metric), name))[:MOST_CHARTS]
        for name in names:
            history.curves[name].thin(_MOST_POINTS)
        return cls(history.last_values, {name: history.curves[name] for name in names}, is_final)


@dataclass(frozen=True)
class Trial:
    """One instance of a mapped task."""

    key: TaskKey
    state: str | None = None
    max_tries: int = 0
    arguments: Mapping[str, str] = field(default_factory=dict)
    summary: Mapping[str, Any] = field(default_factory=dict)  # its small fields. Users can write anything there.
    sketch: Sketch = Sketch()  # noqa: RUF009


class MappedTask(NamedTuple):
    task_id: str
    rule: StopRule | None
    trials: list[Trial]
    problem: str | None


class _Row(NamedTuple):
    state: str | None
    max_tries: int
    stamps: dict[str, datetime]  # when each of its XComs was written


def read_mapped_tasks(dag_id: str, run_id: str) -> Reading[list[MappedTask]]:
    """Return from the cache a run's mapped tasks that have metrics."""
    key = "trials", dag_id, run_id
    follower = known[0] if (known := sky.cache.last(key)) else _Follower(dag_id, run_id)
    reading = sky.cache.get(key, lambda: asyncio.to_thread(lambda: (follower, follower.refresh())), AGE)
    return Reading((reading.value and reading.value[1]) or None, reading.at, reading.error, is_awaited(reading))


class _Follower:
    """Reads only what has changed since its last look."""

    def __init__(self, dag_id: str, run_id: str) -> None:
        self._run = {"dag_id": dag_id, "run_id": run_id}
        self._recorded: dict[TaskKey, tuple[dict[str, datetime], Trial]] = {}
        self._stores: dict[str, Trials[tuple[int, Sketch]]] = {}  # by folder. Each has its trial's `max_tries`.

    def refresh(self) -> list[MappedTask]:
        found = (self._task(rows) for _, rows in sorted(self._read_rows().items()))
        return [it for it in found if it and (it.problem or any(trial.sketch.last for trial in it.trials))]

    def _task(self, rows: dict[TaskKey, _Row]) -> MappedTask | None:
        recorded = [key for key, row in rows.items() if RECORD_KEY in row.stamps]
        unconcluded = [key for key in recorded if rows[key].state not in CONCLUDED]
        task = database.task(min(unconcluded or recorded)) if recorded else None
        if not (task and task.record.kind == JOB):
            return None
        limits = task.record.options.limits if task.record.options else None
        rule, stored, problem = limits.stop_early if limits else None, {}, None
        try:
            stored = self._read_store(task, rule) if unconcluded else {}
        except SkyError as error:
            problem = str(error)
        if not (stored or any(METRICS_KEY in row.stamps for row in rows.values())):
            return MappedTask(task.key.task_id, rule, [], problem)
        trials = []
        for trial in self._read_xcoms(rows, rule):
            max_tries, sketch = stored.get(trial.key.map_index, (None, None))
            is_newer = sketch and max_tries == trial.max_tries and not trial.sketch.is_final
            trials.append(replace(trial, sketch=sketch) if sketch and is_newer else trial)
        return MappedTask(task.key.task_id, rule, trials, problem)

    def _read_store(self, task: database.Task, rule: StopRule | None) -> dict[int, tuple[int, Sketch]]:
        if not (
            task.record.owner and task.record.files and task.record.files.metrics and "sky_conn_id" in task.rendered
        ):
            return {}
        with opened_store(database.backend_ref_for(task.rendered["sky_conn_id"], task.rendered), task) as (
            store,
            transfer,
        ):
            folder = metrics_of(store, owner_of(task))
            new = Trials(folder, lambda it: (it.start.max_tries, Sketch.of(it.history, False, rule)))
            return self._stores.setdefault(str(folder), new).refresh(transfer)

    def _read_rows(self) -> dict[str, dict[TaskKey, _Row]]:
        columns = XComModel.task_id, XComModel.map_index, XComModel.key, XComModel.timestamp
        same_task = and_(*(getattr(XComModel, it) == getattr(TaskInstance, it) for it in TaskKey._fields))
        query = select(*columns).filter_by(**self._run).add_columns(TaskInstance.state, TaskInstance.max_tries)
        query = query.join(TaskInstance, same_task).where(XComModel.map_index >= 0)
        query = query.where(XComModel.key.in_([METRICS_KEY, RECORD_KEY, SUMMARY_KEY])).order_by(XComModel.map_index)
        rows = defaultdict[str, dict[TaskKey, _Row]](dict)
        with create_session() as session:
            for task_id, index, key, stamp, state, max_tries in session.execute(query.limit(_MOST_XCOMS)):
                task = TaskKey(**self._run, task_id=task_id, map_index=index)
                rows[task_id].setdefault(task, _Row(state, max_tries, {})).stamps[key] = stamp
        return rows

    def _read_xcoms(self, rows: dict[TaskKey, _Row], rule: StopRule | None) -> Iterator[Trial]:
        changed = [key for key, row in rows.items() if self._recorded.get(key, ({},))[0] != row.stamps]
        for some in (changed[at : at + _AT_ONCE] for at in range(0, len(changed), _AT_ONCE)):
            query = select(XComModel.map_index, XComModel.key, XComModel.value).filter_by(**self._run)
            query = query.filter_by(task_id=some[0].task_id).where(XComModel.key.in_([METRICS_KEY, SUMMARY_KEY]))
            with create_session() as session:
                found = session.execute(query.where(XComModel.map_index.in_([it.map_index for it in some])))
                values = {(index, key): value for index, key, value in found}
            for key in some:
                summary = as_dict(values.get((key.map_index, SUMMARY_KEY)))
                small = {it: summary.get(it) for it in ("status", "cost", "cost_is_estimate", "cached", "stopped")}
                sketch = Sketch.of(*history_in(values.get((key.map_index, METRICS_KEY))), rule)
                trial = Trial(key, arguments=_flat(as_dict(summary.get("arguments"))), summary=small, sketch=sketch)
                self._recorded[key] = rows[key].stamps, trial
        for key, row in rows.items():
            yield replace(self._recorded[key][1], state=row.state, max_tries=row.max_tries)


def _flat(arguments: Mapping[str, Any]) -> dict[str, str]:
    """Return what a trial is mapped over as short values. Each key of a dict, such as ``envs``, is one of its own."""
    flat: dict[str, Any] = {}
    for name, value in arguments.items():
        flat |= (
            {key if key not in flat else f"{name}.{key}": it for key, it in value.items()}
            if isinstance(value, dict)
            else {name: value}
        )
    texts = {name: it if isinstance(it, str) else json.dumps(it, ensure_ascii=False) for name, it in flat.items()}
    return {name: text[:_LONGEST_ARGUMENT] + "…" * (len(text) > _LONGEST_ARGUMENT) for name, text in texts.items()}
