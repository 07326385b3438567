"""Reads and writes what Airflow keeps: XComs, Variables, and the states of tasks and runs. Each call blocks."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace
from typing import Any

from airflow_sky import compat
from airflow_sky.compat import AIRFLOW_3, TaskKey, module_since
from airflow_sky.compat.triggerer import in_path, supervisor

_LIVE_RUN = ["queued", "running"]
_team: ContextVar[str | None] = ContextVar("team", default=None)


def xcom_get(task: TaskKey, key: str, *, in_backend: bool = False) -> Any:
    """Read an XCom that `xcom_set` has written."""
    if not in_backend:
        value = _plain_xcom(task, key)
        if not isinstance(value, str) or value.startswith("http"):  # other text is 0.1.0's reference into a backend
            return value
    return _xcom_backend().get_one(key=key, **_address(task))


def latest_xcom(task: TaskKey, key: str) -> Any:
    """Read an XCom that `xcom_set` has written in this run, or else in the latest run before it that has one."""
    plain = module_since((3, 0), "airflow.sdk.bases.xcom", "airflow.models.xcom").BaseXCom
    if AIRFLOW_3:
        return plain.get_one(key=key, include_prior_dates=True, **_address(task))
    from airflow.utils.session import create_session

    where = {"dag_ids": task.dag_id, "run_id": task.run_id, "task_ids": task.task_id, "map_indexes": task.map_index}
    with create_session() as session:
        row = (
            plain.get_many(key=key, include_prior_dates=True, session=session, **where)
            .with_entities(plain.value)
            .first()
        )
    return row and plain.deserialize_value(row)


def xcom_set(task: TaskKey, key: str, value: Any, *, in_backend: bool = False) -> None:
    """Write an XCom to Airflow's database, where its pages read it. A custom backend keeps each value for ever."""
    plain = module_since((3, 0), "airflow.sdk.bases.xcom", "airflow.models.xcom").BaseXCom
    (_xcom_backend() if in_backend else plain).set(key=key, value=value, **_address(task))


def raw_xcom(task: TaskKey, key: str) -> Any:
    """Read an XCom from the database as it is stored. To deserialize it would run code that a task has chosen."""
    from airflow.models.xcom import XComModel
    from airflow.utils.session import create_session

    with create_session() as session:
        return session.query(XComModel.value).filter_by(key=key, **task._asdict()).limit(1).scalar()


def as_dict(stored: Any) -> dict[str, Any]:
    """Read a value of Airflow's database that should be a dict. Some releases store its JSON as text."""
    if isinstance(stored, str) and stored.startswith("{"):
        try:
            stored = json.loads(stored)
        except ValueError:
            return {}
    return stored if isinstance(stored, dict) else {}


def _plain_xcom(task: TaskKey, key: str) -> Any:
    plain = module_since((3, 0), "airflow.sdk.bases.xcom", "airflow.models.xcom").BaseXCom
    if AIRFLOW_3:
        return plain.get_one(key=key, **_address(task))
    from airflow.utils.session import create_session

    with create_session() as session:
        row = session.query(plain.value).filter_by(key=key, **task._asdict()).first()
    return row and plain.deserialize_value(row)


def _xcom_backend() -> Any:
    return module_since((3, 0), "airflow.sdk.execution_time.xcom", "airflow.models.xcom").XCom


def _address(task: TaskKey) -> dict[str, Any]:
    return {name: in_path(value) if isinstance(value, str) else value for name, value in task._asdict().items()}


class Database:
    """Airflow's state from its database, which on Airflow 3 neither a task nor a trigger may use.

    :param scope: The team whose Variables and connections are meant.
    """

    def __init__(self, scope: str | None = None) -> None:
        self.scope = scope

    @property
    def has_database(self) -> bool:
        return True

    @property
    def has_api(self) -> bool:
        return False

    def xcom(self, task: TaskKey, key: str) -> Any:
        """Read an XCom that `xcom_set` has written."""
        return raw_xcom(task, key) if AIRFLOW_3 else _plain_xcom(task, key)

    @contextmanager
    def connections(self) -> Iterator[None]:
        """Have every hook read the team's connections on this thread. Only a process of our own may do that."""
        if self.scope:
            compat.BaseHook.get_connection = staticmethod(_connection_of_team)  # type: ignore[method-assign]
        token = _team.set(self.scope)
        try:
            yield
        finally:
            _team.reset(token)

    def task_state(self, task: TaskKey) -> str | None:
        """Read the task instance's state: "none" if it has none, and None if Airflow has no such task instance."""
        from airflow.models.taskinstance import TaskInstance
        from airflow.utils.session import create_session

        with create_session() as session:
            rows = session.query(TaskInstance.state).filter_by(**task._asdict())
            return _state([row.state for row in rows.order_by(TaskInstance.try_number.desc())])

    def run_is_live(self, dag_id: str, run_id: str) -> bool:
        from airflow.models.dagrun import DagRun
        from airflow.utils.session import create_session

        with create_session() as session:
            states = [row.state for row in session.query(DagRun.state).filter_by(dag_id=dag_id, run_id=run_id)]
        return _state(states) in _LIVE_RUN

    def variable(self, key: str) -> str | None:
        """Read a Variable. None means that there is none: it raises if Airflow cannot be asked."""
        if (text := self.variables.get(key, None)) is None:
            self.run_is_live("-", "-")  # a lookup that fails also gives None, and this raises
            text = self.variables.get(key, None)
        return None if text is None else str(text)

    @property
    def variables(self) -> Any:
        """The class that has ``get(key, default)``, ``set`` and ``delete``."""
        from airflow.models.variable import Variable

        team = {"team_name": self.scope} if self.scope else {}
        return SimpleNamespace(**{it: partial(getattr(Variable, it), **team) for it in ("get", "set", "delete")})


class ExecutionApi(Database):
    """Airflow's state from its execution API, which is how a task or a trigger gets it on Airflow 3."""

    @property
    def has_database(self) -> bool:
        """Whether the task runs in the process of ``dag.test()`` or ``airflow tasks test``."""
        return _is_in_process()

    @property
    def has_api(self) -> bool:
        """Whether an Airflow runs this code at all."""
        return supervisor() is not None

    def xcom(self, task: TaskKey, key: str) -> Any:
        return _plain_xcom(task, key)

    def task_state(self, task: TaskKey) -> str | None:
        from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

        runs = RuntimeTaskInstance.get_task_states(
            dag_id=task.dag_id, task_ids=[task.task_id], run_ids=[task.run_id], map_index=task.map_index
        )
        name = task.task_id if task.map_index < 0 else f"{task.task_id}_{task.map_index}"
        return _state([state for key, state in runs.get(task.run_id, {}).items() if key == name])

    def run_is_live(self, dag_id: str, run_id: str) -> bool:
        from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

        return RuntimeTaskInstance.get_dr_count(dag_id=dag_id, run_ids=[run_id], states=_LIVE_RUN) > 0

    @property
    def variables(self) -> Any:
        from airflow.sdk import Variable

        return Variable


def from_a_task(scope: str | None = None) -> Database:
    """Return the reader of Airflow's state that a task or a trigger may use."""
    return ExecutionApi(scope) if AIRFLOW_3 else Database()


def _is_in_process() -> bool:
    return type(supervisor()).__name__ == "InProcessSupervisorComms"


def _connection_of_team(conn_id: str) -> Any:
    from airflow.models.connection import Connection

    return Connection.get_connection_from_secrets(conn_id, team_name=_team.get())


def _state(found: list[Any]) -> str | None:
    return str(getattr(found[0], "value", found[0]) or "none") if found else None


def is_a_test(ti: Any) -> bool:
    """Return whether a task is run by ``dag.test()`` or ``airflow tasks test``, which repeat a try's number."""
    if AIRFLOW_3:
        return _is_in_process()
    return bool(getattr(ti, "test_mode", False)) or getattr(ti, "job_id", 0) is None
