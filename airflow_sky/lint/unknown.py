"""Stands in for what only a run can know, so that a task's other arguments can be checked."""

from __future__ import annotations

import importlib
import re
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NoReturn

import jinja2

from airflow_sky.airflow_api.secrets import is_template
from airflow_sky.compat import AIRFLOW_3, XComArg

UNKNOWN = "knownatrun"  # it is valid as a name, a path and a variable. No finding that has it is reported.
UNKNOWN_SECRET = "secretofrun"
_DATES = ("data_interval_end", "data_interval_start", "logical_date", "run_after", "start_date")
_TEXTS = ("ds", "ds_nodash", "run_id", "task_instance_key_str", "ts", "ts_nodash", "ts_nodash_with_tz")
_OTHERS = (
    *(
        "asset_state_store",
        "conf",
        "execution_date",
        "expanded_ti_count",
        "inlet_events",
        "inlets",
        "map_index_template",
    ),
    *("next_ds", "outlet_events", "outlets", "partition_key", "prev_data_interval_end_success", "prev_ds"),
    *("prev_data_interval_start_success", "prev_end_date_success", "prev_start_date_success", "task_state_store"),
    *("task_reschedule_count", "test_mode", "tomorrow_ds", "try_number", "yesterday_ds"),
)


class Unknown:
    """A value in a template. It can be printed, and anything that is taken from it is unknown too."""

    def __init__(self, text: str = UNKNOWN) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text

    def __getattr__(self, name: str) -> Unknown:
        if name.startswith(("_", "jinja_")) or name in ("alters_data", "unsafe_callable"):
            raise AttributeError(name)
        return self

    def _itself(self, *arguments: Any, **keywords: Any) -> Unknown:
        return self

    def _undecided(self, *arguments: Any) -> NoReturn:
        raise RuntimeError(f"it depends on {UNKNOWN}")

    __call__ = __getitem__ = __add__ = __radd__ = __sub__ = __mul__ = __truediv__ = _itself
    __bool__ = __contains__ = __eq__ = __float__ = __gt__ = __int__ = __iter__ = __len__ = __lt__ = _undecided


class _Conf(dict[str, Any]):
    def __missing__(self, key: str) -> Unknown:
        return Unknown()

    def get(self, key: str, default: Any = None) -> Unknown:
        return Unknown()


def sample_context(task: Any) -> Any:
    """Return the context of a run that starts now with its params' defaults, and that has no Variables or XComs."""
    import pendulum

    now, secret = pendulum.now("UTC"), Unknown(UNKNOWN_SECRET)
    names = {"dag_id": task.dag_id, "run_id": UNKNOWN}
    ti = SimpleNamespace(**names, task_id=task.task_id, map_index=-1, try_number=1, max_tries=0, xcom_pull=Unknown())
    run = SimpleNamespace(**names, **dict.fromkeys(_DATES, now), conf=_Conf(), run_type=UNKNOWN)
    macros = importlib.import_module("airflow.sdk.execution_time.macros" if AIRFLOW_3 else "airflow.macros")
    return {
        **dict.fromkeys((*_TEXTS, *_OTHERS), UNKNOWN),
        **dict.fromkeys(_DATES, now),
        **dict.fromkeys(("triggering_asset_events", "triggering_dataset_events"), _Conf()),
        **{"ds": now.to_date_string(), "dag": task.dag, "task": task, "dag_run": run, "macros": macros},
        **{"ti": ti, "task_instance": ti, "conn": secret, "var": secret},
        "params": _Conf(_defaults(task)),
    }


class Placeholders:
    """Renders a task's arguments with its params' defaults, and with `UNKNOWN` for everything else of a run."""

    def __init__(self, task: Any, environment: jinja2.Environment) -> None:
        self._dag, self._environment = task.dag, environment
        macros = [name for name, it in (task.dag.user_defined_macros or {}).items() if callable(it)]
        self._context: dict[str, Any] = dict.fromkeys([*sample_context(task), *macros], Unknown())
        self._context |= {"params": _Conf(_defaults(task)), "var": SimpleNamespace(value=Unknown(), json=Unknown())}
        self.errors: list[str] = []
        self.warnings: list[str] = []

    def fill(self, value: Any, name: str) -> Any:
        """Return an argument with nothing left to render."""
        if type(value) is dict:
            return {key: self.fill(item, name) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(self.fill(item, name) for item in value)
        if type(value).__name__ == "LiteralValue":
            return value.value
        if isinstance(value, XComArg) or type(value).__name__ in ("DagParam", "MappedArgument"):
            return UNKNOWN
        if hasattr(value, "protocol") and is_template(str(value), self._dag):
            return UNKNOWN
        return self._render(value, name) if isinstance(value, str) and is_template(value, self._dag) else value

    def _render(self, template: str, name: str) -> str:
        try:
            text = str(self._environment.from_string(template).render(self._context))
            text = re.sub(UNKNOWN, UNKNOWN, text, flags=re.IGNORECASE)  # after a filter such as `upper`
        except jinja2.TemplateSyntaxError as error:
            self.errors.append(f"A template in {name} cannot be read: {str(error.message).rstrip('.')}.")
        except jinja2.UndefinedError as error:
            self.warnings.append(f"A template in {name} may fail: {error.message}.")
        except Exception:
            pass
        else:
            # Native rendering can make any type of it. Only paths and whole tasks are sure to be text.
            is_text = not self._dag.render_template_as_native_obj or name in ("base_dir", "env_file", "yaml_file")
            return text if is_text or "\n" in text else UNKNOWN
        return UNKNOWN


def _defaults(task: Any) -> Mapping[str, Any]:
    given = {**task.dag.params.dump(), **task.params.dump()}
    # An empty default asks whoever starts the run for a value.
    return {name: value for name, value in given.items() if value is not None and value != ""}
