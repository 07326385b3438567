"""Every difference between the Airflow versions that we support. Only cheap imports belong at the top of its modules.

Airflow's common-compat provider is not used, because managed services pin releases of it that lack these names.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import re
from typing import TYPE_CHECKING, Any, NamedTuple

from airflow import __version__ as _version

AIRFLOW_VERSION = tuple(int(part) for part in _version.split(".")[:2])
AIRFLOW_3 = AIRFLOW_VERSION >= (3, 0)
HAS_UI_PLUGINS = AIRFLOW_VERSION >= (3, 1) and not _version.startswith("3.1.0")  # whose API takes no cookie
HAS_TEAMS = AIRFLOW_VERSION >= (3, 2)
XCOMS_TAKE_NONE = AIRFLOW_VERSION != (3, 0)
TRIGGERS_HAVE_ON_KILL = AIRFLOW_VERSION >= (3, 3)
ENDED_STATES = frozenset({"success", "failed", "skipped", "upstream_failed", "removed"})  # of a task instance
TRIGGER_FAILED = "__fail__"  # the `next_method` of a task whose trigger has crashed or timed out

if TYPE_CHECKING:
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

# For each name: the release from which the Task SDK has it, its module there, and its module before that.
_HOMES = {
    "AirflowPlugin": ((3, 2), "airflow.sdk.plugins_manager", "airflow.plugins_manager"),
    "BaseHook": ((3, 1), "airflow.sdk", "airflow.hooks.base"),
    "BaseOperator": ((3, 0), "airflow.sdk", "airflow.models.baseoperator"),
    "BaseOperatorLink": ((3, 0), "airflow.sdk", "airflow.models.baseoperatorlink"),
    "BaseSensorOperator": ((3, 0), "airflow.sdk", "airflow.sensors.base"),
    "Context": ((3, 0), "airflow.sdk", "airflow.utils.context"),
    "DecoratedOperator": ((3, 0), "airflow.sdk.bases.decorator", "airflow.decorators.base"),
    "PokeReturnValue": ((3, 0), "airflow.sdk", "airflow.sensors.base"),
    "XComArg": ((3, 0), "airflow.sdk", "airflow.models.xcom_arg"),
    "conf": ((3, 2), "airflow.sdk.configuration", "airflow.configuration"),
    "context_to_airflow_vars": ((3, 0), "airflow.sdk.execution_time.context", "airflow.utils.operator_helpers"),
    "task_decorator_factory": ((3, 0), "airflow.sdk.bases.decorator", "airflow.decorators.base"),
}
_EXCEPTIONS = (3, 2), "airflow.sdk.exceptions", "airflow.exceptions"
_OLD_MASKER = "airflow.sdk.execution_time.secrets_masker" if AIRFLOW_3 else "airflow.utils.log.secrets_masker"


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(name)
    return getattr(module_since(*_HOMES.get(name, _EXCEPTIONS)), name)


def module_since(release: tuple[int, int], new: str, old: str) -> Any:
    """Import the module ``new`` from that release of Airflow on, and ``old`` before it."""
    return importlib.import_module(new if release <= AIRFLOW_VERSION else old)


class TaskKey(NamedTuple):
    """Identifies a task instance, whatever its try."""

    dag_id: str
    run_id: str
    task_id: str
    map_index: int

    @classmethod
    def of(cls, ti: Any) -> TaskKey:
        """Return the key of a task instance, or of anything else that has the same four fields."""
        return cls(ti.dag_id, ti.run_id, ti.task_id, -1 if ti.map_index is None else ti.map_index)


def is_resuming(ti: Any) -> bool:
    """Return whether this process continues a try that had been deferred."""
    return bool(getattr(getattr(ti, "_ti_context_from_server", ti), "next_method", None))


def has_teams() -> bool:
    """Return whether this Airflow keeps teams' connections and Variables apart."""
    return HAS_TEAMS and bool(__getattr__("conf").getboolean("core", "multi_team", fallback=False))


def variable_scope(context: Any) -> str | None:
    """Return a task's team. Airflow 3.2 does not say it, so there its bundle, which has one team, stands in."""
    if AIRFLOW_VERSION == (3, 2) and has_teams():
        return str(context["ti"].bundle_instance.name)
    return getattr(context.get("dag_run"), "team_name", None)


def mask_secret(value: str) -> None:
    """Have Airflow mask the value in this process's log."""
    _masking().mask_secret(value)


def redact(value: Any, name: str | None = None) -> Any:
    """Return the value without the secrets that Airflow masks in this process's log, or by its ``name``."""
    from airflow_sky.client.masking import hide

    if type(value) is str:  # of two secrets that overlap, Airflow hides only one
        value = hide(value, [re.escape(it) for it in masked_values() if it in value])
    elif type(value) is list:
        value = [redact(it) for it in value]
    elif type(value) is dict:
        value = {key: redact(it) for key, it in value.items()}
    return _masking().redact(value, name)


def masked_values() -> tuple[str, ...]:
    """Return the secrets that Airflow masks in this process's log."""
    masker = module_since((3, 1), "airflow.sdk._shared.secrets_masker", _OLD_MASKER)._secrets_masker()  # noqa: SLF001
    return _unescaped(frozenset(masker.patterns))


@functools.lru_cache(maxsize=1)
def _unescaped(patterns: frozenset[str]) -> tuple[str, ...]:
    return tuple(re.sub(r"(?s)\\(.)", r"\1", it) for it in patterns)


def _masking() -> Any:
    return module_since((3, 1), "airflow.sdk.log", _OLD_MASKER)


def serde() -> Any:
    """Return the module that writes XComs' values and reads them back."""
    return module_since((3, 2), "airflow.sdk.serde", "airflow.serialization.serde")


def stats() -> Any:
    """Return Airflow's ``Stats``, ready to send in any process."""
    if AIRFLOW_VERSION >= (3, 2):
        serde()  # only a task's process sets the SDK's Stats up by itself. Elsewhere this import does.
    return module_since((3, 2), "airflow.sdk.observability.stats", "airflow.stats").Stats


def allow_in_xcom(cls: type) -> None:
    """Let this process build a class's instances from XCom, as if it were in ``allowed_deserialization_classes``."""
    with contextlib.suppress(ValueError):  # it cannot be imported by its name
        if hasattr(serde(), "allow_class"):
            serde().allow_class(cls)
        else:
            vars(serde())["_extra_allowed"].add(f"{cls.__module__}.{cls.__name__}")


def plain_xcom_arg() -> Any:
    """Return the class of ``operator.output``."""
    return module_since((3, 0), "airflow.sdk.definitions.xcom_arg", "airflow.models.xcom_arg").PlainXComArg


def load_dags(path: str, folder: str) -> Any:
    """Parse a file or a folder of DAGs with no database, and return the `DagBag`. ``folder`` is its bundle."""
    import inspect
    from pathlib import Path

    bag = module_since((3, 2), "airflow.dag_processing.dagbag", "airflow.models.dagbag").DagBag
    options = {"include_examples": False, "bundle_path": Path(folder)}
    return bag(path, **{name: it for name, it in options.items() if name in inspect.signature(bag).parameters})


def api_root_path() -> str:
    """Return the path of Airflow's base URL, with no slash at its end."""
    from urllib.parse import urlsplit

    return urlsplit(__getattr__("conf").get("api", "base_url", fallback="") or "").path.rstrip("/")


def secret_sources() -> dict[str, Any]:
    """Return ``var`` and ``conn`` as a template sees them, for use outside a task."""
    module = module_since((3, 0), "airflow.sdk.execution_time.context", "airflow.utils.context")
    variables = {
        "value": module.VariableAccessor(deserialize_json=False),
        "json": module.VariableAccessor(deserialize_json=True),
    }
    return {"var": variables, "conn": module.ConnectionAccessor()}
