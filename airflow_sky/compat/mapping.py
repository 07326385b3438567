"""Reads from a DAG what a task is mapped over, and what other tasks take from it."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

from airflow_sky.compat import AIRFLOW_3, XComArg


def mapped_arguments(task: Any, context: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the values that a running task, or the task group that it is in, has been expanded with."""
    if not (expansions := _expansions(_as_declared(task))):
        return {}
    if AIRFLOW_3:
        return dict(expansions[0].resolve(context)[0])
    from airflow.utils.session import create_session

    with create_session() as session:
        return dict(expansions[0].resolve(context, session, include_xcom=True)[0])


def all_mapped_arguments(task: Any, context: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Return the same for all of the task's instances, by map index."""

    def resolved(value: Any) -> Any:
        return value.resolve(context) if isinstance(value, XComArg) else value

    given = resolved(_expansions(_as_declared(task))[0].value)
    if not isinstance(given, Mapping):
        return list(map(resolved, given))
    choices = (it.items() if isinstance(it, Mapping) else map(resolved, it) for it in map(resolved, given.values()))
    return [dict(zip(given, values, strict=True)) for values in itertools.product(*choices)]


def is_mapped(task: Any) -> bool:
    """Return whether a task, or a task group that it is in, is expanded."""
    return bool(_expansions(_as_declared(task)))


def keys_read(task: Any) -> set[str]:
    """Return the keys of a task's XComs that are arguments of other tasks."""
    declared = _as_declared(task)
    readers = declared.downstream_list if declared.has_dag() else []
    given = [[getattr(it, "partial_kwargs", it), *_expansions(it)] for it in readers]
    return {key for source, key in XComArg.iter_xcom_references(given) if source.task_id == task.task_id}


def _as_declared(task: Any) -> Any:
    """Return a running task as its DAG has it. One that is mapped runs as a new operator."""
    return task.dag.task_dict.get(task.task_id, task) if task.has_dag() else task


def _expansions(task: Any) -> list[Any]:
    own = [getattr(task, "op_kwargs_expand_input", task.expand_input)] if hasattr(task, "partial_kwargs") else []
    return own + [group._expand_input for group in task.iter_mapped_task_groups()]  # noqa: SLF001
