"""Finds the mistakes that show in a task's arguments as the DAG wrote them, before anything is rendered."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from airflow_sky.airflow_api import arguments
from airflow_sky.compat import plain_xcom_arg
from airflow_sky.lint.findings import ERROR, WARNING
from airflow_sky.operators import SkyClusterJobOperator, SkyJobOperator

_DICTS = ("credentials", "envs", "inputs", "outputs", "sky_config", "sky_resources", "stop_early")


def mistaken_arguments(task: Any, expansions: list[dict[str, Any] | None]) -> Iterator[tuple[str, str]]:
    """Yield the severity and the message of each such mistake."""
    kind, given = _class_and_arguments(task)
    if given.get("resources") is not None and "sky_resources" in kind.template_fields:
        yield ERROR, str(arguments.resources_argument_error())
    has_sky_pool = any(it.get("sky_pool") is not None for it in (given, *filter(None, expansions)))
    if issubclass(kind, SkyJobOperator) and task.pool not in (None, "default_pool") and not has_sky_pool:
        problem = f"pool={task.pool!r} is Airflow's own pool, and the task waits for ever if Airflow has no such one."
        yield WARNING, f"""{problem} For a SkyPilot pool, write sky_pool. If Airflow's is meant, add sky_pool=""."""
    for name in () if task.dag.render_template_as_native_obj else _DICTS:
        if given.get(name) and isinstance(given[name], str):
            yield ERROR, f"{name} must be a dict. A template gives one only with render_template_as_native_obj=True."
    for later in task.downstream_list if given.get("stop_early") else ():
        if later.trigger_rule == "all_success" and not set(task.iter_mapped_task_groups()) & set(
            later.iter_mapped_task_groups()
        ):
            problem = f"Task {later.task_id} is skipped as soon as stop_early skips one trial."
            yield WARNING, f"""{problem} Give it trigger_rule="none_failed", or "all_done"."""
    for path, value in given["inputs"].items() if isinstance(given.get("inputs"), Mapping) else ():
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, plain_xcom_arg()) and (cause := _why_no_url(item)):
                yield ERROR, f"Input {path} will have no URL: {cause}"


def _why_no_url(xcom: Any) -> str | None:
    """Say why an XCom of another task is certainly not the URL of one of its outputs."""
    kind, given = _class_and_arguments(source := xcom.operator)
    if xcom.key == "return_value" and kind in (SkyJobOperator, SkyClusterJobOperator):
        return f'task {source.task_id} returns a dict. Choose one of its outputs, as in .output["outputs.NAME"].'
    section, _, name = xcom.key.partition(".")
    if section == "outputs" and name and isinstance(declared := given.get("outputs"), Mapping) and name not in declared:
        return f"task {source.task_id} has no output {name}. It declares: {', '.join(map(str, declared))}."
    return None


def _class_and_arguments(task: Any) -> tuple[Any, Mapping[str, Any]]:
    return (task.operator_class, task.partial_kwargs) if hasattr(task, "partial_kwargs") else (type(task), vars(task))
