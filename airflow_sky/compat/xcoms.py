"""Reads many tasks' XComs from Airflow's database at once."""

from __future__ import annotations

import importlib
import json
from collections.abc import Collection
from datetime import datetime, timezone
from typing import Any

from airflow_sky.compat import AIRFLOW_3, TaskKey


def stored_xcoms(
    keys: Collection[str], since: float, but_operators: Collection[str]
) -> dict[tuple[TaskKey, str | None], dict[str, Any]]:
    """Read these XComs as plain JSON, by task instance and its state, of the tasks that had not ended by ``since``."""
    from airflow.models.taskinstance import TaskInstance
    from airflow.utils.session import create_session
    from sqlalchemy import and_, or_, select

    xcom = getattr(importlib.import_module("airflow.models.xcom"), "XComModel" if AIRFLOW_3 else "BaseXCom")
    task, ended = [getattr(xcom, name) for name in TaskKey._fields], TaskInstance.end_date
    query = (
        select(*task, TaskInstance.state, xcom.key, xcom.value)
        .join(TaskInstance, and_(*(it == getattr(TaskInstance, it.key) for it in task)))
        .where(xcom.key.in_(keys), TaskInstance.operator.not_in(but_operators))
        .where(or_(ended.is_(None), ended >= datetime.fromtimestamp(since, timezone.utc)))
    )
    found: dict[tuple[TaskKey, str | None], dict[str, Any]] = {}
    with create_session() as session:
        for *key, state, name, value in session.execute(query):
            found.setdefault((TaskKey(*key), state), {})[name] = _parsed(value)
    return found


def _parsed(value: Any) -> Any:
    """Airflow 2 stores bytes, and some releases of Airflow 3 text."""
    try:
        return json.loads(value) if isinstance(value, bytes | str) else value
    except ValueError:
        return None
