"""Everything that the pages read from Airflow's database.

Which connections a DAG uses is read from its rendered fields. XCom would not do: Airflow's API lets users write it.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import time
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass, replace
from typing import Any, NamedTuple

from airflow.models.dagrun import DagRun
from airflow.models.log import Log
from airflow.models.taskinstance import TaskInstance
from airflow.models.xcom import XComModel
from airflow.utils.session import create_session
from sqlalchemy import JSON, Text, cast, select, tuple_, type_coerce

from airflow_sky.airflow_api.arguments import dollars, text
from airflow_sky.airflow_api.record import TaskRecord, read_record_in_database
from airflow_sky.airflow_api.xcom_keys import RECORD_KEY
from airflow_sky.compat import TaskKey
from airflow_sky.compat.database import rendered_fields
from airflow_sky.compat.state import as_dict
from airflow_sky.connections.connector import Connector
from airflow_sky.connections.reader import extras
from airflow_sky.errors import SkyError, _MissingConnectionError
from airflow_sky.jobs.backends.base import BackendRef

_WHERE = ("sky_conn_id", "user_id", "user_name", "workspace", "sky_pool", "service")
_CANCEL_EVENT = "skypilot_cancel"
_CONNECTION_AGE = 60.0
_RENDERED = rendered_fields()
_FIELDS, _AS_TEXT = type_coerce(_RENDERED.c.rendered_fields, JSON), cast(_RENDERED.c.rendered_fields, Text)
_HAS_NO_NUL = ~_AS_TEXT.contains("\\u0000", autoescape=True)  # PostgreSQL fails the whole query on a document with one


class Source(NamedTuple):
    """A connection that a DAG uses, and a pool or a service that it names there."""

    dag_id: str
    ref: BackendRef
    pool: str | None
    service: str | None = None

    @property
    def is_skylet(self) -> bool:
        return _connection(self.ref.conn_id).is_skylet

    @property
    def is_missing(self) -> bool:
        return is_missing(self.ref.conn_id)


@dataclass(frozen=True)
class Task:
    """A task instance as Airflow's database has it."""

    key: TaskKey
    operator: str
    state: str | None
    try_number: int
    rendered: dict[str, Any]  # empty before its first try, and once Airflow has pruned it
    record: TaskRecord  # empty if it has none


def backend_ref_for(
    conn_id: object, who: Mapping[str, object], cluster: object = None, managed: bool | None = None
) -> BackendRef:
    """Return the backend address for a task. All tasks that see one job table get the same, and share its status call.

    The task's user matters only in a workspace, which may be private to them.
    """
    user_id, user_name, workspace = (text(who.get(name)) for name in ("user_id", "user_name", "workspace"))
    if not ((user_id or user_name) and (workspace or _connection(str(conn_id)).workspace)):
        user_id = user_name = workspace = None
    return BackendRef(str(conn_id), user_id, user_name, workspace, None, text(cluster), managed is True)


class _Connection(NamedTuple):
    is_skylet: bool = False
    workspace: str | None = None
    is_missing: bool = False


def is_missing(conn_id: str) -> bool:
    """Return whether Airflow says that it has no such connection."""
    return _connection(conn_id).is_missing


def _connection(conn_id: str) -> _Connection:
    return _read_connection(conn_id, time.monotonic() // _CONNECTION_AGE)


@functools.lru_cache(maxsize=1024)
def _read_connection(conn_id: str, period: float) -> _Connection:
    try:
        found = Connector(BackendRef(conn_id, conn_type=None)).connection()
        return _Connection(found.conn_type == "skylet", text(extras(found).get("workspace")))
    except SkyError as error:  # the read that follows says so
        return _Connection(is_missing=isinstance(error, _MissingConnectionError))


def label(ref: BackendRef) -> str:
    """Return the name by which a page refers to a backend's server.

    It is looked up among the DAG's own, and never decoded.
    """
    return hashlib.sha256(json.dumps(astuple(replace(ref, cluster=None))).encode()).hexdigest()[:16]


def sources(dag_id: str | None = None, run_id: str | None = None, task_id: str | None = None) -> list[Source]:
    """List the connections, pools and services that one DAG, run or task uses, or that all do."""
    where = {name: it for name, it in (("dag_id", dag_id), ("run_id", run_id), ("task_id", task_id)) if it is not None}
    query = select(_RENDERED.c.dag_id, *(_FIELDS[name].as_string() for name in _WHERE)).select_from(_RENDERED)
    query = query.distinct().where(_AS_TEXT.contains('"sky_conn_id"'), _HAS_NO_NUL)
    with create_session() as session:
        rows = session.execute(query.filter_by(**where)).all()
    named = [(row[0], dict(zip(_WHERE, row[1:], strict=True))) for row in rows if row[1]]
    refs = ((dag, backend_ref_for(it["sky_conn_id"], it), it) for dag, it in named)
    return list({Source(dag, ref, text(it["sky_pool"]), text(it["service"])) for dag, ref, it in refs})


def run_times(dag_id: str, run_id: str) -> tuple[float | None, float | None]:
    with create_session() as session:
        query = select(DagRun.start_date, DagRun.end_date).filter_by(dag_id=dag_id, run_id=run_id)
        start, end = session.execute(query).first() or (None, None)
    return start.timestamp() if start else None, end.timestamp() if end else None


def run_budget(dag_id: str, run_id: str) -> float | None:
    """Return the highest ``max_run_cost`` that the latest tries of a run's tasks have been given."""
    row = _RENDERED.c
    each = select(row.task_id, row.map_index, _FIELDS["max_run_cost"].as_string()).order_by(row.rank)
    with create_session() as session:
        tries = session.execute(each.where(row.dag_id == dag_id, row.run_id == run_id, _HAS_NO_NUL))
        latest = {(task_id, map_index): given for task_id, map_index, given in tries}
    amounts = []
    for given in set(latest.values()):
        with contextlib.suppress(SkyError):
            amounts.append(dollars("max_run_cost", given))
    return max(amounts, default=None)


def task(key: TaskKey) -> Task | None:
    """Read a task instance's latest try, or return None if there is none."""
    columns = TaskInstance.custom_operator_name, TaskInstance.operator, TaskInstance.state, TaskInstance.try_number
    with create_session() as session:
        tries = select(*columns).filter_by(**key._asdict()).order_by(TaskInstance.try_number.desc())
        found = session.execute(tries).first()
        fields = select(_RENDERED.c.rendered_fields).filter_by(**key._asdict())
        rendered = session.scalar(fields.order_by(_RENDERED.c.rank.desc()).limit(1))
    record = read_record_in_database(key) or TaskRecord()
    return found and Task(key, found[0] or found[1] or "", found[2], found[3], as_dict(rendered), record)


def existing(tasks: Iterable[TaskKey]) -> set[TaskKey]:
    """Return those of a page's task instances that Airflow has. A job outlives the run that has been deleted."""
    columns = [getattr(TaskInstance, name) for name in TaskKey._fields]
    with create_session() as session:
        return {TaskKey(*row) for row in session.execute(select(*columns).where(tuple_(*columns).in_(list(tasks))))}


def cached_tasks(dag_id: str, run_id: str) -> list[TaskKey]:
    """List a run's task instances that have launched no job, because the cache had their results."""
    query = select(XComModel.task_id, XComModel.map_index).filter_by(dag_id=dag_id, run_id=run_id, key=RECORD_KEY)
    query = query.where(cast(XComModel.value, Text).regexp_match(r'"cached_from\\?": *[{]'))  # its JSON may be text
    with create_session() as session:
        return sorted(TaskKey(dag_id, run_id, *row) for row in session.execute(query))


def audit_cancel(user: str, key: TaskKey, job_id: int, name: str) -> None:
    extra = json.dumps({"job_id": job_id, "name": name})
    with create_session() as session:
        session.add(Log(_CANCEL_EVENT, owner=user, extra=extra, **key._asdict()))


def who_cancelled(key: TaskKey, job_id: int, name: str) -> str | None:
    """Return the user who has cancelled a job on our page, from Airflow's audit log."""
    with create_session() as session:
        rows = session.execute(select(Log.owner, Log.extra).filter_by(event=_CANCEL_EVENT, **key._asdict())).all()
    return next((owner for owner, extra in rows if as_dict(extra) == {"job_id": job_id, "name": name}), None)
