"""Reads Airflow's database directly, for the deployment's id, the sweep and the pages. Each call blocks."""

from __future__ import annotations

import importlib
import json
from collections.abc import Collection
from datetime import datetime, timedelta, timezone
from typing import Any, NamedTuple

from airflow.models import renderedtifields
from airflow.models.taskinstance import TaskInstance
from airflow.models.variable import Variable
from airflow.utils.session import create_session
from sqlalchemy import JSON, and_, func, literal, or_, select, text, tuple_, type_coerce

from airflow_sky.compat import AIRFLOW_3, AIRFLOW_VERSION, TaskKey, conf, has_teams
from airflow_sky.compat.state import as_dict

_DEFAULT_PORTS = {"postgresql": 5432, "mysql": 3306}
_RUNS_AT_ONCE = 400


class StoredVariable(NamedTuple):
    value: str
    team: str | None


def whereabouts() -> list[Any]:
    """Return what tells this database from any other, a copy of it too. A password or a driver is no part of that.

    A PostgreSQL standby has its primary's ``system_identifier``, so a failover behind one address changes nothing.
    """
    from airflow.models.tasklog import LogTemplate

    with create_session() as session:
        bind = session.connection().engine
        url, kind, server = bind.url, bind.dialect.name, None
        if kind == "postgresql" and session.scalar(
            text("SELECT has_function_privilege('pg_control_system()', 'execute')")
        ):
            server = session.scalar(text("SELECT system_identifier FROM pg_control_system()"))
        created = session.scalar(select(func.min(LogTemplate.created_at)))  # when Airflow made its tables
    host = url.host or url.query.get("host") or url.query.get("unix_socket")
    schema = Variable.metadata.schema or bind.dialect.default_schema_name
    return [host, url.port or _DEFAULT_PORTS.get(kind), url.database, schema, server, created and created.timestamp()]


def variables_from(prefix: str) -> dict[str, StoredVariable]:
    """Read every team's Variables whose keys start like this. No secrets backend is asked."""
    with create_session() as session:
        rows = session.scalars(select(Variable).where(Variable.key.startswith(prefix, autoescape=True)))
        return {it.key: StoredVariable(it.val or "", getattr(it, "team_name", None)) for it in rows}


def set_variable(key: str, value: str, description: str) -> None:
    """Write a Variable that every team can read. No secrets backend is asked."""
    with create_session() as session:
        row = session.scalar(select(Variable).filter_by(key=key)) or Variable(key)
        row.val, row.description = value, description
        session.add(row)


def last_scheduler_start() -> float:
    """Return when a scheduler last started, or 0 if none has."""
    from airflow.jobs.job import Job

    with create_session() as session:
        started = session.scalar(select(func.max(Job.start_date)).filter_by(job_type="SchedulerJob"))
    return float(started.timestamp()) if started else 0.0


def newest_live_scheduler() -> int | None:
    """Return the job id of the scheduler that has started last, of those that Airflow takes to be alive."""
    from airflow.jobs.job import Job

    silence = timedelta(seconds=conf.getint("scheduler", "scheduler_health_check_threshold"))
    live = select(func.max(Job.id)).filter_by(job_type="SchedulerJob", state="running")
    with create_session() as session:
        found: int | None = session.scalar(live.where(Job.latest_heartbeat > datetime.now(timezone.utc) - silence))
    return found


def team_of(dag_id: str) -> str | None:
    from airflow.models.dag import DagModel

    return DagModel.get_team_name(dag_id) if has_teams() else None


def task_states(runs: Collection[tuple[str, str]]) -> dict[TaskKey, tuple[str | None, float]]:
    """Read the state of each task instance in these runs, and when it last changed."""
    found, wanted, ti = {}, sorted(runs), TaskInstance
    with create_session() as session:
        for start in range(0, len(wanted), _RUNS_AT_ONCE):
            of_runs = tuple_(ti.dag_id, ti.run_id).in_(wanted[start : start + _RUNS_AT_ONCE])
            for *task, state, changed in session.execute(select(*_address(ti), ti.state, ti.updated_at).where(of_runs)):
                found[TaskKey(*task)] = state, changed.timestamp() if changed else 0.0
    return found


def open_xcoms(key: str, since: float, unless_in: Collection[str] = ()) -> dict[TaskKey, dict[str, Any]]:
    """Read the records that have no ``ending`` or are ``unsettled``, and were written after a time.

    With ``unless_in``, read those whose tasks have changed after that time, or are in none of these states.
    """
    from airflow.models.xcom import XComModel

    value, after = type_coerce(XComModel.value, JSON), datetime.fromtimestamp(since, timezone.utc)
    query = select(*_address(XComModel), XComModel.value).where(XComModel.key == key)
    if unless_in:
        query = query.join(
            TaskInstance, and_(*(getattr(TaskInstance, it) == getattr(XComModel, it) for it in TaskKey._fields))
        )
        query = query.where(
            or_(TaskInstance.updated_at > after, func.coalesce(TaskInstance.state, "").not_in(unless_in))
        )
    else:
        query = query.where(XComModel.timestamp > after)
    is_open = or_(value["ending"].as_string().is_(None), value["unsettled"].as_string().is_not(None))
    return _by_task(query.where(is_open).order_by(XComModel.timestamp))


def latest_xcoms(key: str, since: float) -> dict[TaskKey, dict[str, Any]]:
    """Read, for each task of each DAG, the last record that it has written after a time."""
    from airflow.models.xcom import XComModel

    task = XComModel.dag_id, XComModel.task_id
    recent = XComModel.key == key, XComModel.timestamp > datetime.fromtimestamp(since, timezone.utc)
    last = select(*task, func.max(XComModel.timestamp)).where(*recent).group_by(*task)
    return _by_task(
        select(*_address(XComModel), XComModel.value).where(*recent, tuple_(*task, XComModel.timestamp).in_(last))
    )


def stored_xcoms(
    keys: Collection[str], since: float, but_operators: Collection[str]
) -> dict[tuple[TaskKey, str | None], dict[str, Any]]:
    """Read these XComs as plain JSON, by task instance and its state, of the tasks that had not ended by ``since``."""
    xcom = getattr(importlib.import_module("airflow.models.xcom"), "XComModel" if AIRFLOW_3 else "BaseXCom")
    task, ended = _address(xcom), TaskInstance.end_date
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


def rendered_fields() -> Any:
    """Return a table of tasks' addresses and ``rendered_fields``. Of a task's rows, the last has the highest ``rank``.

    Since Airflow 3.4, each try has a row of its own, and the rows of earlier releases stay in their table.
    """

    def by_task(columns: Any) -> Any:
        return select(*_address(columns), columns.rendered_fields, literal(0).label("rank"))

    models: Any = renderedtifields
    fields, tries = models.RenderedTaskInstanceFields.__table__.c, TaskInstance.__table__.c
    if AIRFLOW_VERSION < (3, 4):
        return by_task(fields).subquery()
    address = tries.dag_id, tries.run_id, tries.task_id, tries.region_index
    by_try = select(*address, fields.rendered_fields, tries.try_number).where(fields.task_instance_id == tries.id)
    return by_task(models.LegacyRenderedTaskInstanceFields.__table__.c).union_all(by_try).subquery()


def _parsed(value: Any) -> Any:
    """Airflow 2 stores bytes, and some releases of Airflow 3 text."""
    try:
        return json.loads(value) if isinstance(value, bytes | str) else value
    except ValueError:
        return None


def _address(table: Any) -> list[Any]:
    return [getattr(table, name) for name in TaskKey._fields]


def _by_task(query: Any) -> dict[TaskKey, dict[str, Any]]:
    """Run a query of XComs. Airflow 3.4 would hide those of a try as soon as it fails, while its job may run on."""
    with create_session() as session:
        rows = session.execute(query.execution_options(include_all_attempts=True))
        return {TaskKey(*task): as_dict(value) for *task, value in rows}
