"""Gathers what a decorated function is called with."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow_sky.errors import SkyConfigError
from airflow_sky.spec.function import Script, script
from airflow_sky.spec.load import read_file
from airflow_sky.spec.parse import decode

if TYPE_CHECKING:
    from airflow_sky.compat import Context


def call_script(task: Any, context: Context) -> Script:
    """Return the script that calls a task's function with its arguments."""
    function, kwargs = task.python_callable, dict(task.op_kwargs)
    # As in any task, a parameter that is named after a part of the context gets that. `**kwargs` does not get it all.
    for parameter in list(inspect.signature(function).parameters.values())[len(task.op_args) :]:
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY) and parameter.name in context:
            kwargs.setdefault(parameter.name, context.get(parameter.name))
    return script(function, _loaded(task.op_args), _loaded(kwargs), _requirements(task))


def _loaded(value: Any, depth: int = 0) -> Any:
    """Return the value in plain dicts and lists.

    Airflow hands over a mapped task's outputs, and ``params``, in lazy containers of its own.
    """
    own = type(value).__module__.startswith("airflow.")
    if depth > 100:
        return value
    if isinstance(value, dict) or (own and isinstance(value, Mapping)):
        return {key: _loaded(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple) or (own and isinstance(value, Sequence) and not isinstance(value, str)):
        return [_loaded(item, depth + 1) for item in value]
    return value


def _requirements(task: Any) -> str:
    given = task.requirements or []
    if isinstance(given, str) and given.endswith(".txt") and "\n" not in given and not given.startswith("-"):
        path = Path(task.dag.folder, given)
        given = decode(read_file(path), str(path))
    lines = given.splitlines() if isinstance(given, str) else given
    if not isinstance(lines, list | tuple) or not all(isinstance(line, str) for line in lines):
        raise SkyConfigError("requirements must be a list such as ['numpy>=2'], or the path of a .txt file.")
    return "\n".join(lines).strip()
