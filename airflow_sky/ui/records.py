"""Reads the jobs that tasks have recorded in XCom. A record counts only for the task that it is stored under."""

from __future__ import annotations

import json
from collections import defaultdict
from dataclasses import replace
from datetime import datetime
from typing import Any, NamedTuple

from airflow.models.taskinstance import TaskInstance
from airflow.models.xcom import XComModel
from airflow.utils.session import create_session
from sqlalchemy import Text, and_, cast, select

from airflow_sky.airflow_api import settings
from airflow_sky.airflow_api.xcom_keys import RECORD_KEY, SEEN_KEY
from airflow_sky.compat import TaskKey
from airflow_sky.ui.lines import Line, decoded_lines

MOST_TASKS = 20_000
_TASK = XComModel.dag_id, XComModel.run_id, XComModel.task_id, XComModel.map_index


class _Entry(NamedTuple):
    stamps: dict[str, datetime]  # when each of its XComs was written
    state: str | None
    lines: list[Line]


class Records:
    """A copy of the newest tasks' records. ``where`` narrows it to a DAG, a run or a task."""

    def __init__(self, most: int = MOST_TASKS, **where: Any) -> None:
        self._most, self._entries = most, dict[TaskKey, _Entry]()
        self._where = [XComModel.key.in_([RECORD_KEY, SEEN_KEY])]
        self._where += [getattr(XComModel, name) == value for name, value in where.items()]

    def refresh(self) -> list[Line]:
        """Read the records that have changed, and return the jobs of all."""
        stamps, states = self._read_stamps()
        changed = {task for task, now in stamps.items() if task not in self._entries or self._entries[task][0] != now}
        texts = self._read_texts(min(min(stamps[task].values()) for task in changed)) if changed else {}
        entries, deployment = {}, settings.deployment()
        for task, now in stamps.items():
            if task in changed:
                values = {key: json.loads(text) for key, text in texts.get(task, {}).items()}
                lines = decoded_lines(task, values, deployment, states[task])
            elif (was := self._entries[task]).state != states[task]:
                lines = [replace(line, task_state=states[task]) for line in was.lines]
            else:
                lines = was.lines
            entries[task] = _Entry(now, states[task], lines)
        self._entries = entries
        return [line for entry in entries.values() for line in entry.lines]

    def _read_stamps(self) -> tuple[dict[TaskKey, dict[str, datetime]], dict[TaskKey, str | None]]:
        newest = select(*_TASK, XComModel.key, XComModel.timestamp).where(*self._where)
        rows = newest.order_by(XComModel.timestamp.desc()).limit(2 * self._most).subquery()
        same_task = and_(*(rows.c[name] == getattr(TaskInstance, name) for name in TaskKey._fields))
        stamps, states = defaultdict[TaskKey, dict[str, datetime]](dict), dict[TaskKey, str | None]()
        with create_session() as session:
            for row in session.execute(select(rows, TaskInstance.state).outerjoin(TaskInstance, same_task)):
                task = TaskKey(*row[:4])
                stamps[task][row[4]], states[task] = row[5], row[6]
        return stamps, states

    def _read_texts(self, since: datetime) -> dict[TaskKey, dict[str, str]]:
        """Read the XComs' JSON as text. Parsed all at once, it would keep the garbage collector busy for seconds."""
        query = select(*_TASK, XComModel.key, cast(XComModel.value, Text)).where(*self._where)
        texts = defaultdict[TaskKey, dict[str, str]](dict)
        with create_session() as session:
            for row in session.execute(query.where(XComModel.timestamp >= since)):
                texts[TaskKey(*row[:4])][row[4]] = row[5] or "null"
        return texts
