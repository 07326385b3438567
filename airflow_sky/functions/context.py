"""Chooses the parts of Airflow's context that go to a job, and refuses a function that reads one that cannot."""

from __future__ import annotations

import ast
import datetime
import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from airflow_sky.errors import SkyConfigError
from airflow_sky.functions.source import SourceFile
from airflow_sky.remote.airflow_stubs import stays_in_airflow
from airflow_sky.remote.encoding import Encoded, tagged

_CURRENT = "get_current_context"
_OF_DAG_RUN = (
    *("conf", "dag_id", "run_id", "run_type", "logical_date", "run_after", "start_date"),
    *("data_interval_start", "data_interval_end", "partition_key"),
)


class Wanted(NamedTuple):
    """The keys of the context that a function may read."""

    keys: list[str]
    as_arguments: list[str]
    lines: dict[str, int]  # where its source shows that it reads one


def wanted_keys(
    function: Any, node: Any, keys: Collection[str], given: Collection[str], mentions: Collection[str]
) -> Wanted:
    """Read from a function's source which keys it needs. ``given`` are the parameters that have arguments.

    If the source does not show that, it gets them all.
    """
    parameters = inspect.signature(function).parameters.values()
    rest = next((it.name for it in parameters if it.kind == it.VAR_KEYWORD), None)
    named = [it.name for it in parameters if it.kind in (it.POSITIONAL_OR_KEYWORD, it.KEYWORD_ONLY)]
    named = [name for name in named if name in keys and name not in given]
    lines = {it.id: it.lineno for it in _walk(node) if isinstance(it, ast.Name) and it.id in named}
    read, is_whole = _reads(node, rest)
    read = {key: line for key, line in read.items() if key in keys and key not in given}
    every = is_whole or _CURRENT in mentions
    through_rest = [key for key in keys if key not in given and (is_whole or key in read)] if rest else []
    return Wanted(sorted(keys if every else {*named, *read}), sorted({*named, *through_rest}), read | lines)


def carried(context: Mapping[str, Any], wanted: Wanted, source: SourceFile, send: Any) -> dict[str, Any]:
    """Encode the wanted keys. What cannot travel becomes an object that fails by name."""
    found = {}
    for key in wanted.keys:
        value = context[key]
        if hasattr(type(value), "__wrapped__"):  # Airflow looks some up only when they are used
            value = value.__wrapped__
        if key == "dag_run" and value is not None:
            fields = {name: _plain(getattr(value, name)) for name in _OF_DAG_RUN if hasattr(value, name)}
            found[key] = tagged("unavailable", key, send(fields, key))
        elif key == "params" or isinstance(value, str | int | float | datetime.date | None) or _is_empty(value):
            found[key] = send(_plain(value), key)
        elif key in wanted.lines:
            raise SkyConfigError(f"{source.path}, line {wanted.lines[key]}: {stays_in_airflow(key)}")
        else:
            found[key] = send(Encoded(tagged("unavailable", key, {})), key)
    return found


def _is_empty(value: Any) -> bool:
    return type(value) in (list, dict) and not value


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: value[key] for key in value}
    return getattr(value, "value", value) if isinstance(value, str) else value  # a run's type is an enum of Airflow's


def _reads(node: Any, rest: str | None) -> tuple[dict[str, int], bool]:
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


def _is_current(node: Any) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func).endswith(_CURRENT)


def _walk(function: Any) -> Iterator[Any]:
    return (node for statement in function.body for node in ast.walk(statement))
