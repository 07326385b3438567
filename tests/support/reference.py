"""Reads the public API out of the code, and writes the reference and the editors' stubs. `make reference` runs this."""

import argparse
import ast
import functools
import inspect
import re
import textwrap
from pathlib import Path
from typing import NamedTuple

from airflow_sky import errors, hooks, log_metrics, operators, sandbox, sensors, testing, triggers
from airflow_sky.airflow_api.arguments import is_bad_input
from airflow_sky.cli import _parser
from airflow_sky.decorators._operator import _FunctionOperator, _SkyDecoratedClusterOperator, _SkyDecoratedOperator
from airflow_sky.provider_info import get_provider_info

PAGE = Path(__file__).parents[2] / "docs/reference/api.md"
PACKAGE = Path(operators.__file__).parents[1]
TEMPLATED = " (templated)"
_FIELD = re.compile(r"^:(param|return|raises) ?(\w*): (.*(?:\n +.*)*)", re.MULTILINE)
_EXAMPLE = re.compile(r"\.\. code-block:: python\n\n((?:(?: {4}.*)?\n)+)")


class Docstring(NamedTuple):
    text: str
    example: str | None
    params: dict[str, str]
    returns: str | None
    raises: dict[str, str]


def parse(docstring):
    docstring = inspect.cleandoc(docstring or "") + "\n"
    fields = [(kind, name, " ".join(text.split())) for kind, name, text in _FIELD.findall(docstring)]
    example = _EXAMPLE.search(docstring)
    return Docstring(
        _FIELD.sub("", _EXAMPLE.sub("", docstring)).strip(),
        example and textwrap.dedent(example[1]).strip(),
        {name: text for kind, name, text in fields if kind == "param"},
        next((text for kind, _, text in fields if kind == "return"), None),
        {name: text for kind, name, text in fields if kind == "raises"},
    )


def exported(*modules):
    return [getattr(module, name) for module in modules for name in module.__all__]


def is_public(cls, name):
    """Whether a member is for users. An override is as private as what it overrides."""
    members = [vars(base)[name] for base in cls.__mro__ if name in vars(base)]
    return not name.startswith("_") and not any(":meta private:" in (it.__doc__ or "") for it in members)


def members(cls, is_wanted):
    """The public members that the provider gives a class, in the order of the source."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("airflow_sky")]
    names = (name for base in ours for name, value in vars(base).items() if is_wanted(value))
    return {name: getattr(cls, name) for name in names if is_public(cls, name)}


def methods(cls):
    return list(members(cls, inspect.isfunction).values())


def definition(function):
    """The syntax tree of a function, which has the types and the defaults as they are written."""
    return ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]


def arguments(node):
    """Each named argument, with its type and its default as text. One with no default has None."""
    given = node.args
    named = [*given.posonlyargs, *given.args]
    positional = zip(named, [None] * (len(named) - len(given.defaults)) + given.defaults, strict=True)
    pairs = [it for it in (*positional, *zip(given.kwonlyargs, given.kw_defaults, strict=True)) if it[0].arg != "self"]
    return {it.arg: (ast.unparse(it.annotation), value and ast.unparse(value)) for it, value in pairs}


def constructor(cls):
    """A class's docstring and its arguments, with those of our base classes. The nearest class decides."""
    given, params = {}, {}
    for base in (base for base in cls.__mro__ if base.__module__.startswith("airflow_sky")):
        own = arguments(definition(base.__init__)) if "__init__" in vars(base) else {}
        given |= {name: it for name, it in own.items() if name not in given}
        params = parse(base.__doc__).params | params
    if cls is _SkyDecoratedOperator:
        on_a_cluster, more = constructor(_SkyDecoratedClusterOperator)
        given |= {**more, "multiple_outputs": ("bool | None", "None")}  # that is Airflow's own
        params, cls = on_a_cluster.params | params, _FunctionOperator
    first = sorted(given, key=lambda name: name not in ("yaml_file", "spec") and given[name][1] is not None)
    return parse(cls.__doc__)._replace(params={name: params[name] for name in first}), {it: given[it] for it in first}


def markdown(text):
    return text.replace("``", "`")


def table(head, rows):
    lines = [head, ["---"] * len(head), *([markdown(cell).replace("|", r"\|") for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def describe(doc, given, cls=None):
    def default(value):
        if value == "DEFAULT_DEFERRABLE":
            return "`[operators] default_deferrable`"
        return "required" if value is None else f"`{getattr(cls, value)!r}`" if hasattr(cls, value) else f"`{value}`"

    yield markdown(doc.text)
    if doc.example:
        yield f"```python\n{doc.example}\n```"
    if doc.params:
        rows = [(f"`{name}`", f"`{given[name][0]}`", default(given[name][1]), it) for name, it in doc.params.items()]
        yield table(("Argument", "Type", "Default", "Meaning"), rows)
    notes = [f"- Returns: {doc.returns}"] if doc.returns else []
    if notes := [*notes, *(f"- Raises `{name}`: {text}" for name, text in doc.raises.items())]:
        yield markdown("\n".join(notes))


def classes(title, module, with_methods=False):
    yield f"## {title}"
    yield f"Import these from `{module.__name__}`."
    for cls in filter(inspect.isclass, exported(module)):
        yield f"### {cls.__name__}"
        is_record = "__dataclass_fields__" in vars(cls)  # an operator inherits that from Airflow
        if is_record and (doc := parse(cls.__doc__)).params:
            yield markdown(doc.text)
            rows = [(f"`{name}`", f"`{kind}`", doc.params[name]) for name, kind in cls.__annotations__.items()]
            yield table(("Field", "Type", "Meaning"), rows)
            continue
        if is_record:
            yield markdown(inspect.cleandoc(cls.__doc__))
            yield table(("Field", "Type"), [(f"`{name}`", f"`{kind}`") for name, kind in cls.__annotations__.items()])
            continue
        yield from describe(*constructor(cls), cls)
        if found := members(cls, lambda it: isinstance(it, property | functools.cached_property)):
            yield markdown("\n".join(f"- Attribute `{name}`: {it.__doc__}" for name, it in found.items()))
        for method in methods(cls) if with_methods else ():
            yield f"#### {cls.__name__}.{method.__name__}"
            yield from describe(parse(method.__doc__), arguments(definition(method)))


def commands(words, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for choice in action._choices_actions:
                yield f"`{words} {choice.dest}`", "", choice.help
                yield from commands(f"{words} {choice.dest}", action.choices[choice.dest])
        elif action.dest != "help":
            meaning = (action.help or "") + (f" ({', '.join(action.choices)})" if action.choices else "")
            yield "", f"`{', '.join(action.option_strings) or action.metavar or action.dest}`", meaning


def retried(error):
    if error is errors.SkySandboxError:
        return "No task raises it"
    return "No" if is_bad_input(error("")) else "Yes"


def parts():
    info = get_provider_info()
    yield "# Reference"
    yield (
        "This page is generated from the code by `make reference`. Operators and sensors also take the arguments of\n"
        "Airflow's `BaseOperator` or `BaseSensorOperator`. An argument that is marked as templated can be a Jinja\n"
        "template or another task's output. [Subclassing](subclassing.md) describes their `hook`."
    )
    yield from classes("Operators", operators)
    yield "## The decorator\n\n### @task.sky"
    yield from describe(*constructor(_SkyDecoratedOperator))
    yield "### log_metrics\n\nImport it from `airflow_sky`."
    yield from describe(parse(log_metrics.__doc__), arguments(definition(log_metrics)))
    yield from classes("Sensors", sensors)
    yield from classes("Triggers", triggers)
    yield from classes("Hooks", hooks, with_methods=True)
    yield from classes("Sandbox", sandbox, with_methods=True)
    yield from classes("Testing", testing, with_methods=True)
    yield "## Settings\n\nThese are in the section `[skypilot]` of Airflow's configuration."
    options = info["config"]["skypilot"]["options"].items()
    rows = [(f"`{name}`", it["type"], it["default"] or "empty", it["description"]) for name, it in options]
    yield table(("Setting", "Type", "Default", "Meaning"), rows)
    yield "## Connection extras"
    fields = [(it["connection-type"], *field) for it in info["connection-types"] for field in it["conn-fields"].items()]
    yield table(
        ("Type", "Extra", "Meaning"), [(f"`{kind}`", f"`{name}`", it["description"]) for kind, name, it in fields]
    )
    yield "## Commands"
    yield table(("Command", "Argument", "Meaning"), commands("airflow-sky", _parser()))
    yield "## Errors"
    yield (
        "Import these from `airflow_sky.errors`. The table says whether Airflow retries a task, if it has `retries`,\n"
        "when an operator or a sensor meets the error. A `SkyConfigError` is also retried in two cases: if the\n"
        "connection is missing, and if the task's job is already running. When your own task calls a hook, Airflow\n"
        "retries every error. A sensor that can never pass, or a result that cannot be used, raises Airflow's own\n"
        "`AirflowFailException`, which is not retried."
    )
    rows = [(f"`{it.__name__}`", " ".join(it.__doc__.split()), retried(it)) for it in exported(errors)]
    yield table(("Error", "Meaning", "Retried"), rows)


def page():
    return "\n\n".join(parts()) + "\n"


def declaration(cls, indent):
    """The keyword arguments and the docstring of a class, as lines of a stub."""
    doc, given = constructor(cls)
    defaults = {None: "", "DEFAULT_DEFERRABLE": " = ..."}
    signature = [f"{name}: {kind}{defaults.get(value, f' = {value}')}," for name, (kind, value) in given.items()]
    text = "\n".join([doc.text.partition("\n\n")[0], "", *(f":param {name}: {it}" for name, it in doc.params.items())])
    signature = textwrap.indent("\n".join(["self, *,", *signature, "**kwargs: Any,"]), " " * 8)
    return signature, textwrap.indent(f'"""{text}\n"""', " " * indent)


def stub(imports, body):
    names = "import os\nfrom collections.abc import Callable, Collection, Mapping, Sequence\n"
    head = "# Generated by `make reference`. It shows editors every argument, also those of the base classes.\n"
    names += "from datetime import datetime, timedelta\nfrom typing import Any, overload\n"
    return f"{head}{names}\n{imports}\n\n{body}"


def stub_of(module):
    modules, classes = set(), []
    for cls in exported(module):
        modules.add(home := cls.__module__.rpartition(".")[2])
        signature, docstring = declaration(cls, 4)
        name = cls.__name__
        classes.append(
            f"class {name}({home}.{name}):\n{docstring}\n    def __init__(\n{signature}\n    ) -> None: ...\n"
        )
    return stub(f"from . import {', '.join(sorted(modules))}\n\n__all__ = {module.__all__}", "\n".join(classes))


def stub_of_the_decorator():
    signature, docstring = declaration(_SkyDecoratedOperator, 8)
    return stub(
        "from airflow.sdk.bases.decorator import FParams, FReturn, Task, TaskDecorator\n"
        "from airflow.sdk.definitions.decorators import TaskDecoratorCollection",
        "class _TaskWithSky(TaskDecoratorCollection):\n    @overload\n"
        f"    def sky(\n{signature}\n    ) -> TaskDecorator:\n{docstring}\n    @overload\n"
        "    def sky(self, python_callable: Callable[FParams, FReturn]) -> Task[FParams, FReturn]: ...\n\n"
        "task: _TaskWithSky\n",
    )


def stubs():
    return {
        PACKAGE / "operators/__init__.pyi": stub_of(operators),
        PACKAGE / "sensors/__init__.pyi": stub_of(sensors),
        PACKAGE / "decorators/_typed.pyi": stub_of_the_decorator(),
    }


if __name__ == "__main__":
    for path, text in {PAGE: page(), **stubs()}.items():
        path.write_text(text)
