"""Turns a call of a Python function into a job's ``run``."""

from __future__ import annotations

import ast
import builtins
import dis
import inspect
import json
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from types import CodeType
from typing import Any, NamedTuple

from airflow_sky.errors import SkyConfigError
from airflow_sky.remote.call import START, compile_function
from airflow_sky.remote.values import LARGEST, flaw

_MODULES = ("__init__.py", "call.py", "machine.py", "packages.py", "values.py")
_ALWAYS_DEFINED = ("__name__", "__annotations__")


class Script(NamedTuple):
    """The shell script that calls a function in its job."""

    text: str
    call: str  # what it runs, without the function's file and line, and without our own code


def script(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], requirements: str) -> Script:
    """Build a script that calls the function, and needs only Python.

    It uses neither `trap` nor `exit`, which would undo what is put around it.
    """
    source, line = _source(function)
    _check_names(function, source, line)
    call = {"name": function.__code__.co_name, "source": source, "file": function.__code__.co_filename, "line": line}
    call |= {**_arguments(function, args, kwargs), "requirements": requirements}
    files = {
        f"_airflow_sky/{name}": resources.files("airflow_sky.remote").joinpath(name).read_text() for name in _MODULES
    }
    files["call.json"] = json.dumps(call) + "\n"  # one line, so that nothing in it can end the here-document
    text = "\n".join(
        [
            '_sky_call=$(mktemp -d); mkdir "$_sky_call/_airflow_sky"',
            *(f"cat > \"$_sky_call/{name}\" <<'END_OF_FILE'\n{text}END_OF_FILE" for name, text in files.items()),
            f'"${{AIRFLOW_SKY_PYTHON:-$(command -v python3 || echo python)}}" -c "{START}" "$_sky_call"',
            '_sky_code=$?; rm -rf "$_sky_call"; (exit $_sky_code)\n',
        ]
    )
    return Script(text, json.dumps({key: value for key, value in call.items() if key not in ("file", "line")}))


def _source(function: Any) -> tuple[str, int]:
    """Return the function's lines from its `def` on, and the number of the first."""
    name = getattr(function, "__name__", type(function).__name__)
    if not inspect.isfunction(function) or function.__code__.co_name == "<lambda>":
        raise SkyConfigError(f"@task.sky needs a function that is written with `def`, and {name} is not one.")
    if hasattr(function, "__wrapped__"):
        raise SkyConfigError(f"{name} has another decorator below @task.sky, which the job would not have.")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise SkyConfigError(f"{name} is a generator, which is not JSON. Return a list.")
    try:
        lines, _ = inspect.findsource(function)
        tree = ast.parse("".join(lines))
    except (OSError, SyntaxError) as error:
        raise SkyConfigError(f"The source of {name} cannot be read, and the job needs it: {error}.") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == function.__code__.co_name:
            first = min(part.lineno for part in (node, *node.decorator_list))
            if first == function.__code__.co_firstlineno:
                return "".join(lines[node.lineno - 1 : node.end_lineno]), node.lineno
    raise SkyConfigError(f"{name} is no longer at its place in {function.__code__.co_filename}. Run the task again.")


def _check_names(function: Any, source: str, line: int) -> None:
    code = function.__code__
    outside = dict.fromkeys(code.co_freevars, line)
    if set(outside) <= {code.co_name}:
        steps = list(_global_names(compile_function(source, code.co_filename, line)))
        own = {name for name, _, stored in steps if stored}.union(_ALWAYS_DEFINED)
        for name, at, _ in steps:
            if name not in own and (name in function.__globals__ or not hasattr(builtins, name)):
                outside.setdefault(name, at)
    outside.pop(code.co_name, None)
    if outside:
        raise SkyConfigError(
            f"{code.co_filename}, line {min(outside.values())}: {code.co_name} uses {', '.join(outside)} from outside "
            "itself, and only its own source goes to the job. Import or define it inside, or pass it as an argument."
        )


def _global_names(code: CodeType) -> Iterator[tuple[str, int, bool]]:
    """Yield each use of a module-level name, with its line and whether it is an assignment."""
    starts, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    steps = list(dis.get_instructions(code))
    members = {step.argval for step in steps if step.opname == "STORE_NAME"}  # of a class, or the function itself
    for step in steps:
        line = starts.get(step.offset) or line
        if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL") or (
            step.opname == "LOAD_NAME" and step.argval not in members
        ):
            yield step.argval, line, step.opname == "STORE_GLOBAL"
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _arguments(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    try:
        named = inspect.signature(function).bind(*args, **kwargs).arguments
    except TypeError as error:
        raise SkyConfigError(f"{function.__name__} cannot be called with its arguments: {error}.") from None
    for name, value in named.items():
        if problem := flaw(value, f"its argument {name}"):
            raise SkyConfigError(f"{function.__name__} cannot be sent to a job: {problem}.")
    found = {"args": list(args), "kwargs": dict(kwargs)}
    if len(json.dumps(found)) > LARGEST:
        raise SkyConfigError(f"The arguments of {function.__name__} are over 1 MB. Pass the address of such data.")
    return found
