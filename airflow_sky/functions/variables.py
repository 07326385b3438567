"""Chooses which of the environment variables that the parse of a DAG has set go to a job."""

from __future__ import annotations

import ast
import functools
import os
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from airflow_sky.functions.objects import Objects
from airflow_sky.functions.set_up_lines import Line, live
from airflow_sky.remote.values import texts_in
from airflow_sky.spec.sensitive import looks_secret

_OF_A_MACHINE = re.compile(
    r"(?i)^_?(AIRFLOW|SKYPILOT|LD_|LC_|PYTHON)|^(HOME|HOSTNAME|LANG|PATH|PWD|SHELL|TERM|USER)$"
    r"|_(PROXY|PROFILE|THREADS|VISIBLE_DEVICES)$"
)
_MAY_BE_SECRET = re.compile(r"(?i)(^|_)(auth|dsn|key|pat|pwd|webhook)(_|$)|pass(_|$)|passw|conn(ection)?_?str")
_OF_A_SERVICE = re.compile(r"\w+(_SERVICE_(HOST|PORT)|_PORT_\d+_(TCP|UDP)|_PORT=(tcp|udp):)")  # Kubernetes sets these


def variables(
    lines: Sequence[Line], objects: Objects, given: Collection[str], has_dotenv: bool
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the variables to set in the job, and those that the task must give it, each with where it is set.

    :param given: The variables that the task's arguments give the job.
    :param has_dotenv: Whether a `.env` is among the files that are sent.
    """
    carried: dict[str, str] = {}
    needed: dict[str, str] = {}
    read, modules = functools.cache(lambda: _variables_read(objects)), objects.modules
    for line in (it for it in lines if it.sets_variables):
        if (line.is_imported or line.is_called) and (has_dotenv or "dotenv" not in line.target):
            continue
        if (names := _variables_set(line)) is None:  # such as those of a `.env`, any of which may be a secret
            libraries = (it for it in os.environ if it.partition("_")[0].lower() in modules.packages)
            libraries = (it for it in libraries if not _OF_A_SERVICE.match(f"{it}={os.environ[it]}"))
            unsent = [it for it in {*read(), *libraries} if not _OF_A_MACHINE.search(it)]
        else:
            names = [it for it in names if it in os.environ and it not in given]
            carried |= {it: os.environ[it] for it in names if _may_go(it, objects.holds_secret)}
            unsent = [it for it in names if it not in carried and it in read()]
        needed |= dict.fromkeys(sorted(unsent), line.source.where(line.statement))
    return carried, {name: where for name, where in needed.items() if name not in carried}


def _variables_set(line: Line) -> list[str] | None:
    """Return the names of the variables that a line sets, or None if the source does not show them."""
    node, call = line.statement, line.statement.value
    if "dotenv" in line.target:
        return None
    if not isinstance(node, ast.Expr):
        keys = [getattr(node.targets[0] if isinstance(node, ast.Assign) else node.target, "slice", None)]
    elif line.target.endswith("setdefault"):
        keys = call.args[:1]
    else:
        keys = [ast.Constant(it.arg) for it in call.keywords]
        for given in call.args:
            named = live(given, line.namespace) if node is line.top else None
            if isinstance(given, ast.Dict):
                keys += given.keys
            else:
                keys += map(ast.Constant, named if type(named) is dict else [None])
    runs_once = node is line.top and not any(isinstance(it, ast.For | ast.While) for it in line.source.around(node))
    is_fixed = runs_once or all(isinstance(it, ast.Constant) for it in keys)
    names = [live(it, line.namespace) for it in keys]
    return names if is_fixed and all(isinstance(it, str) for it in names) else None


def _may_go(name: str, holds_secret: Callable[[Any], bool]) -> bool:
    """Return whether a variable is no secret, and says nothing about the worker's machine."""
    value = os.environ[name]
    is_secret = looks_secret(name, value) or _MAY_BE_SECRET.search(name)
    return not (is_secret or holds_secret(value) or _OF_A_MACHINE.search(name) or value.startswith(("/", "~")))


def _variables_read(objects: Objects) -> set[str]:
    """Return the worker's variables that the code names where it runs after its import."""
    modules, nodes = objects.modules, [it.node for it in objects.steps.defined]
    for _, source in (modules.shipped[name] for name in modules.run):
        found = (it for each in source.definitions.values() for it in each) if source else ()
        nodes += [it for it in found if isinstance(it, ast.Lambda) or it.name in modules.mentions]
    texts, patterns = texts_in([it[2:] for it in objects.steps.steps if it[0] != "define"]), set()
    for node in (it for each in nodes for it in ast.walk(each)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            texts.add(node.value)
        elif isinstance(node, ast.JoinedStr):
            parts = (re.escape(str(it.value)) if isinstance(it, ast.Constant) else ".*" for it in node.values)
            patterns |= {pattern} if re.search("[A-Z]{2}", pattern := "".join(parts)) else set()
        elif isinstance(node, ast.ClassDef) and any("BaseSettings" in ast.unparse(it) for it in node.bases):
            fields = (ast.unparse(it.target) for it in node.body if isinstance(it, ast.AnnAssign))
            patterns |= {f"(?i:(.*_)?{re.escape(it)})" for it in fields}
    return {it for it in os.environ if it in texts or any(re.fullmatch(pattern, it) for pattern in patterns)}
