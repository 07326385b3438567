"""What users may depend on, one fact to a line. `make reference` adds to the snapshot, and nothing takes from it."""

import argparse
import functools
import importlib
import inspect
import re
from pathlib import Path

from airflow_sky import log_metrics
from airflow_sky.cli import _parser
from airflow_sky.decorators._operator import _SkyDecoratedClusterOperator, _SkyDecoratedOperator
from airflow_sky.provider_info import get_provider_info
from tests.support.reference import is_public

SNAPSHOT = Path(__file__).parents[1] / "fixtures/public_surface.txt"
MODULES = ("decorators", "errors", "hooks", "operators", "sandbox", "sensors", "testing", "triggers")
# Airflow calls these, and decides their signatures.
AIRFLOWS = (
    "execute",
    "resume_execution",
    "on_kill",
    "poke",
    "render_template",
    "run",
    "serialize",
    "get_ui_",
    "get_conn",
    "get_openlineage",
)


def parameters(name, function):
    for position, it in enumerate(inspect.signature(function).parameters.values()):
        if it.name != "self" and it.kind != it.VAR_KEYWORD:
            place = "" if it.kind == it.KEYWORD_ONLY else f" at {position}"
            yield f"{name}({it.name}{'' if it.default is it.empty else f'={it.default!r}'}){place}"


def of_class(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("airflow_sky")]
    yield from (f"{name} is a {base.__name__}" for base in ours[1:] if issubclass(base, Exception))
    yield from (
        f"{name} templates {field}" for field in getattr(cls, "template_fields", ()) if not field.startswith("op_")
    )
    for member in {member for base in ours for member in vars(base)}:
        if member == "__init__":
            for base in (base for base in reversed(ours) if member in vars(base)):
                own = {re.split("[=)]", line)[0]: line for line in parameters(name, base.__init__)}
                later = [it for it in ours[: ours.index(base)] if member in vars(it)]
                hidden = {re.split("[=)]", line)[0] for it in later for line in parameters(name, it.__init__)}
                yield from (line for key, line in own.items() if key not in hidden)
        elif is_public(cls, member) and not member.startswith(AIRFLOWS):
            value = inspect.getattr_static(cls, member)
            if inspect.isfunction(value) or isinstance(value, property | functools.cached_property):
                yield f"{name}.{member}"
            if inspect.isfunction(value):
                yield from parameters(f"{name}.{member}", value)


def of_command(words, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, inner in action.choices.items():
                yield f"{words} {word}"
                yield from of_command(f"{words} {word}", inner)
        elif action.dest != "help":
            yield from (f"{words} {it}" for it in action.option_strings or [action.dest.upper()])


def surface():
    for module in MODULES:
        loaded = importlib.import_module(f"airflow_sky.{module}")
        for name in loaded.__all__:
            yield f"{module}.{name}"
            if inspect.isclass(value := getattr(loaded, name)):
                yield from of_class(name, value)
    yield from parameters("log_metrics", log_metrics)
    yield from of_class("@task.sky", _SkyDecoratedOperator)
    yield from of_class("@task.sky", _SkyDecoratedClusterOperator)
    yield from of_command("airflow-sky", _parser())
    info = get_provider_info()
    yield from (f"[skypilot] {name}" for name in info["config"]["skypilot"]["options"])
    yield from (
        f"{it['connection-type']} extra {name}" for it in info["connection-types"] for name in it["conn-fields"]
    )


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted({*SNAPSHOT.read_text().splitlines(), *surface()})))
