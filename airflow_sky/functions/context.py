"""Chooses the parts of Airflow's context that go to a job, and refuses a function that reads one that cannot."""

from __future__ import annotations

import ast
import datetime
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from airflow_sky.errors import SkyConfigError
from airflow_sky.functions.objects import Objects
from airflow_sky.functions.source import Function
from airflow_sky.remote.airflow_stubs import stays_in_airflow
from airflow_sky.remote.encoding import Encoded, tagged

_CURRENT = "get_current_context"
_OF_DAG_RUN = (
    *("conf", "dag_id", "run_id", "run_type", "logical_date", "run_after", "start_date"),
    *("data_interval_start", "data_interval_end", "partition_key"),
)


def carried_context(
    function: Any, args: Sequence[object], kwargs: Mapping[str, object], context: Mapping[str, Any], objects: Objects
) -> dict[str, Any]:
    """Encode the keys that a function's source reads, or all if it does not show which. Name those it takes."""
    signature, node = inspect.signature(function), objects.definitions.node_of(inspect.unwrap(function))
    parameters, keys = signature.parameters.values(), list(context)
    positional = [it.name for it in parameters if it.kind != it.VAR_POSITIONAL][: len(args)]
    free = set(keys).difference(positional, kwargs)  # an argument takes the place of a key of its name
    rest = next((it.name for it in parameters if it.kind == it.VAR_KEYWORD), None)
    named = free & {it.name for it in parameters if it.kind in (it.POSITIONAL_OR_KEYWORD, it.KEYWORD_ONLY)}
    read, is_whole = _reads(node, rest)
    read = {key: line for key, line in read.items() if key in free}
    through_rest = {key for key in free if rest and (is_whole or key in read)}
    taken = sorted(named | through_rest)
    try:
        signature.bind(*args, **dict.fromkeys(taken), **kwargs)
    except TypeError as error:
        raise SkyConfigError(f"{node.name} cannot be called with its arguments: {error}.") from None
    lines = read | {it.id: it.lineno for it in _walk(node) if isinstance(it, ast.Name) and it.id in named}
    wanted = sorted(keys if is_whole or _CURRENT in objects.modules.mentions else {*named, *read})
    carried = {key: _carried(key, context[key], lines.get(key), objects) for key in wanted}
    return {"context": carried, "from_context": taken}


def _carried(key: str, value: Any, line: int | None, objects: Objects) -> Any:
    """What cannot travel is refused if the source reads it on a ``line``, and otherwise fails by name in the job."""
    if hasattr(type(value), "__wrapped__"):  # Airflow looks some up only when they are used
        value = value.__wrapped__
    if key == "dag_run" and value is not None:
        fields = {name: _plain(getattr(value, name)) for name in _OF_DAG_RUN if hasattr(value, name)}
        return tagged("unavailable", key, objects.send(fields, key))
    is_empty = type(value) in (list, dict) and not value
    if key == "params" or isinstance(value, str | int | float | datetime.date | None) or is_empty:
        return objects.send(_plain(value), key)
    if line:
        raise SkyConfigError(f"{objects.source.path}, line {line}: {stays_in_airflow(key)}")
    return objects.send(Encoded(tagged("unavailable", key, {})), key)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: value[key] for key in value}
    return getattr(value, "value", value) if isinstance(value, str) else value  # a run's type is an enum of Airflow's


def _reads(node: Function, rest: str | None) -> tuple[dict[str, int], bool]:
    """Return the keys that a function reads from its context by name, and whether it uses ``**rest`` otherwise."""
    assignments = (it for it in _walk(node) if isinstance(it, ast.Assign) and _is_current(it.value))
    holders = {rest, *(getattr(it.targets[0], "id", None) for it in assignments)} - {None}
    read, by_name = {}, set()
    for it in _walk(node):
        if isinstance(it, ast.Subscript):
            holder, key = it.value, it.slice
        elif isinstance(it, ast.Call) and isinstance(it.func, ast.Attribute) and it.func.attr == "get" and it.args:
            holder, key = it.func.value, it.args[0]
        else:
            continue
        if (getattr(holder, "id", None) in holders or _is_current(holder)) and isinstance(key, ast.Constant):
            read[str(key.value)] = it.lineno
            by_name.add(holder)
    others = [it for it in _walk(node) if isinstance(it, ast.Name) and it.id in (rest, "locals") and it not in by_name]
    return read, bool(rest and others)


def _is_current(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func).endswith(_CURRENT)


def _walk(function: Function) -> Iterator[Any]:
    return (node for statement in function.body for node in ast.walk(statement))
