"""Every difference between the Airflow versions that we support. Only cheap imports belong at the top."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from airflow import __version__ as _version

T = TypeVar("T")

AIRFLOW_VERSION = tuple(int(part) for part in _version.split(".")[:2])
AIRFLOW_3 = AIRFLOW_VERSION >= (3, 0)
HAS_UI_PLUGINS = AIRFLOW_VERSION >= (3, 1)
TRIGGERS_HAVE_ON_KILL = AIRFLOW_VERSION >= (3, 3)

# Answers that come during one turn of a loop all go on in the next, and every other trigger waits for that turn.
_CALLS_AT_ONCE = 32  # as many threads as a loop's default pool can have
_calls: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()

if TYPE_CHECKING:
    import asyncio

    from airflow.sdk import (
        BaseHook,
        BaseOperator,
        BaseOperatorLink,
        BaseSensorOperator,
        Context,
        PokeReturnValue,
        XComArg,
    )
    from airflow.sdk.bases.decorator import DecoratedOperator, task_decorator_factory
    from airflow.sdk.configuration import conf
    from airflow.sdk.exceptions import (
        AirflowException,
        AirflowFailException,
        AirflowNotFoundException,
        AirflowSensorTimeout,
        AirflowSkipException,
        AirflowTaskTimeout,
        TaskDeferred,
    )
    from airflow.sdk.execution_time.context import context_to_airflow_vars
    from airflow.sdk.plugins_manager import AirflowPlugin

__all__ = [
    "AirflowException",
    "AirflowFailException",
    "AirflowNotFoundException",
    "AirflowPlugin",
    "AirflowSensorTimeout",
    "AirflowSkipException",
    "AirflowTaskTimeout",
    "BaseHook",
    "BaseOperator",
    "BaseOperatorLink",
    "BaseSensorOperator",
    "Context",
    "DecoratedOperator",
    "PokeReturnValue",
    "TaskDeferred",
    "XComArg",
    "conf",
    "context_to_airflow_vars",
    "task_decorator_factory",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(name)
    from airflow.providers.common.compat import sdk

    return getattr(sdk, name)


class TaskKey(NamedTuple):
    dag_id: str
    run_id: str
    task_id: str
    map_index: int

    @classmethod
    def of(cls, ti: Any) -> TaskKey:
        return cls(ti.dag_id, ti.run_id, ti.task_id, -1 if ti.map_index is None else ti.map_index)


async def ask_airflow(call: Callable[..., T], *arguments: Any) -> T:
    """Make a blocking call to Airflow from a trigger.

    From 3.0 to 3.2 its channel belongs to the triggerer's loop, and only asgiref's threads find their way back there.
    A call from any other thread, or one that is cancelled half way, mixes up the answers and ends the triggerer.
    """
    import asyncio

    async with _calls.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(_CALLS_AT_ONCE)):
        if not (3, 0) <= AIRFLOW_VERSION < (3, 3):
            return await asyncio.to_thread(call, *arguments)
        from asgiref.sync import sync_to_async

        return await asyncio.shield(sync_to_async(call, thread_sensitive=False)(*arguments))


def mask_secret(value: str) -> None:
    import importlib

    if AIRFLOW_VERSION >= (3, 1):
        module = "airflow.sdk.log"
    else:
        module = "airflow.sdk.execution_time.secrets_masker" if AIRFLOW_3 else "airflow.utils.log.secrets_masker"
    importlib.import_module(module).mask_secret(value)


def redact(value: Any) -> Any:
    """Less what Airflow would mask in this process's log."""
    from airflow.providers.common.compat.sdk import redact

    return redact(value)


def xcom_get(task: TaskKey, key: str) -> Any:
    from airflow.providers.common.compat.sdk import XCom

    return XCom.get_one(key=key, **task._asdict())


def xcom_set(task: TaskKey, key: str, value: Any) -> None:
    from airflow.providers.common.compat.sdk import XCom

    XCom.set(key=key, value=value, **task._asdict())


def task_state(task: TaskKey) -> str | None:
    """The task instance's state now: "none" after a clear, and None if Airflow has no such task instance."""
    if not AIRFLOW_3:
        return stored_task_state(task)
    from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

    runs = RuntimeTaskInstance.get_task_states(
        dag_id=task.dag_id, task_ids=[task.task_id], run_ids=[task.run_id], map_index=task.map_index
    )
    name = task.task_id if task.map_index < 0 else f"{task.task_id}_{task.map_index}"
    return _state([state for key, state in runs.get(task.run_id, {}).items() if key == name])


def stored_task_state(task: TaskKey) -> str | None:
    """The same from Airflow's database, which on Airflow 3 neither a task nor a trigger may use."""
    from airflow.models.taskinstance import TaskInstance
    from airflow.utils.session import create_session

    with create_session() as session:
        return _state([row.state for row in session.query(TaskInstance.state).filter_by(**task._asdict())])


def _state(found: list[Any]) -> str | None:
    return str(getattr(found[0], "value", found[0]) or "none") if found else None


def plain_xcom_arg() -> Any:
    """The class of ``operator.output``."""
    import importlib

    return importlib.import_module(
        "airflow.sdk.definitions.xcom_arg" if AIRFLOW_3 else "airflow.models.xcom_arg"
    ).PlainXComArg


def api_root_path() -> str:
    """The path of Airflow's base URL, with no slash at its end."""
    from urllib.parse import urlsplit

    return urlsplit(__getattr__("conf").get("api", "base_url", fallback="") or "").path.rstrip("/")


def asset_stores(trigger: Any) -> list[Any]:
    """The state store of each asset that a trigger is watched for. Before Airflow 3.3 there are none."""
    stores = getattr(trigger, "asset_state_store", None)
    return [] if stores is None else list(stores._by_name.values())  # nothing public says which assets they are


def secret_sources() -> dict[str, Any]:
    """``var`` and ``conn`` as a template sees them, for use outside a task."""
    import importlib

    module = importlib.import_module("airflow.sdk.execution_time.context" if AIRFLOW_3 else "airflow.utils.context")
    variables = {
        "value": module.VariableAccessor(deserialize_json=False),
        "json": module.VariableAccessor(deserialize_json=True),
    }
    return {"var": variables, "conn": module.ConnectionAccessor()}
