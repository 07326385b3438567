"""Chooses the lines that seed or set up a library which a job must run, and refuses where it cannot run one."""

from __future__ import annotations

import ast
import functools
import importlib.metadata
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from airflow_sky.errors import SkyConfigError
from airflow_sky.functions.folders import is_users_own
from airflow_sky.functions.kept import DRAWS
from airflow_sky.functions.objects import Objects
from airflow_sky.functions.set_up_lines import OF_NO_WEIGHT, Line, Parse, executed, library_of, live, root_of, target_of
from airflow_sky.spec.sensitive import looks_secret

_SEED_ONLY_THEMSELVES = ("numpy", "random", "tensorflow", "torch")
_DRAW_BY_NAME = {"numpy", "pandas", "pendulum", "pyarrow", "pydantic"}  # only in what is called `random` or `sample`
_NEVER_DRAW = {*sys.stdlib_module_names, *OF_NO_WEIGHT, "pendulum", "pydantic", "yaml"} - {"random"}
_distributions = functools.cache(importlib.metadata.packages_distributions)


class Settings:
    """Judges the lines by what the function's code uses.

    :param held: The libraries whose objects the function may get without importing them.
    """

    def __init__(self, parse: Parse, objects: Objects, held: set[str]) -> None:
        self._parse, self._objects, self._modules = parse, objects, objects.modules
        self._packages = objects.modules.packages | held
        tops = {it.top for it in parse.lines if it.library and target_of(it.top)}
        self._others = [it for it in executed(objects.source.tree) if it not in tops]

    def to_run(self) -> list[tuple[ast.stmt, bool]]:
        """Return the lines that the job must run, for `Spares.add_settings`. Raise for one that it cannot."""
        found: dict[ast.stmt, bool] = {}
        for line in self._parse.lines:
            is_seed = "seed" in line.target
            if not (library := line.library) or (line.is_imported and not (is_seed and self._file_draws)):
                continue
            is_for_others = is_seed and library not in _SEED_ONLY_THEMSELVES
            libraries = [library, *(_SEED_ONLY_THEMSELVES if is_for_others else ())]
            if not any(it in self._modules.imported or _may_use(self._packages, it) for it in libraries):
                continue
            if self._can_run(line.top, is_seed):
                found[line.top] = found.get(line.top, True) and not is_for_others
            elif not (line.only_shows or self._makes_it_too(line)) and (not is_seed or self._may_draw(libraries)):
                raise SkyConfigError(
                    f"{line.source.where(line.statement)}: a job cannot run {line.target} as the parse did, and the "
                    "function may depend on it. Move it into the function."
                )
        return sorted(found.items(), key=lambda it: it[0].lineno)

    @property
    def _file_draws(self) -> bool:
        """Whether the DAG file's top level plainly draws random numbers."""
        calls = (it for each in self._others for it in _evaluated(each) if isinstance(it, ast.Call))
        return any(DRAWS.search(ast.unparse(it.func)) for it in calls)

    def _may_draw(self, libraries: list[str]) -> bool:
        """Return whether the code may draw from the global generator of one of these libraries."""
        used = self._modules.imported | self._modules.mentions
        if "numpy" in libraries and used & {"numpy.random", "random", "sample"}:
            return True
        imported = self._modules.imported - _DRAW_BY_NAME
        return any(it in imported or _may_use(self._packages - _DRAW_BY_NAME, it) for it in libraries)

    def _makes_it_too(self, line: Line) -> bool:
        """Return whether the code that is sent makes the same call, or one that has led to it."""
        nodes = (it for each in self._objects.steps.defined for it in ast.walk(each.node))
        called = (ast.unparse(it.func) for it in nodes if isinstance(it, ast.Call))
        return line.is_called or line.target in called

    def _can_run(self, top: Any, is_seed: bool) -> bool:
        """Return whether running a statement after all else is made gives the state that the parse has left."""
        source, target = self._objects.source, target_of(top)
        if top not in source.parents or not all(isinstance(it, ast.Module | ast.With) for it in source.around(top)):
            return False
        if not target or isinstance(top, ast.AugAssign):
            return False
        if looks_secret(target, text := ast.unparse(top)) or self._objects.holds_secret(text):
            return False
        call: Any = top.value
        given = [*call.args, *call.keywords] if isinstance(top, ast.Expr) else [top.value]
        for node in (it for each in given for it in ast.walk(each)):
            if isinstance(node, ast.Call) or len(source.bindings(source.tree).get(getattr(node, "id", ""), ())) > 1:
                return False
        later = [it for it in self._others if it.lineno > top.lineno]
        imports = (it for it in later if isinstance(it, ast.Import | ast.ImportFrom))
        for module in (getattr(each, "module", None) or it.name for each in imports for it in each.names):
            if module in self._modules.shipped or (is_seed and is_users_own(module)):
                return False
        defined = self._objects.steps.defined
        made_anew = [it.node for it in defined if isinstance(it.node, ast.expr) and it.line > top.lineno]
        return not self._calls_a_library(later if is_seed else made_anew)

    def _calls_a_library(self, nodes: Sequence[Any]) -> bool:
        """Return whether these parts of the DAG file may draw random numbers, or depend on a library's option."""
        left: list[Any] = [(it, self._objects.namespace) for it in nodes]
        seen: set[Any] = set()
        while left:
            node, namespace = left.pop()
            for function in (it.func for it in _evaluated(node) if isinstance(it, ast.Call)):
                text, value = ast.unparse(function), live(function, namespace)
                constructors = (getattr(value, it, None) for it in ("__init__", "__post_init__"))
                makers = constructors if isinstance(value, type) else [value]
                own = list(filter(None, map(self._parse.definition_of, makers)))
                left += [(it, names) for inner, _, names in own if inner not in seen for it in executed(inner)]
                seen.update(it[0] for it in own)
                if isinstance(value, type):
                    libraries = {library_of(it) for it in value.__mro__ if not is_users_own(it.__module__)}
                else:
                    libraries = set() if own else {library_of(namespace.get(root_of(text)))}
                if libraries - _NEVER_DRAW or DRAWS.search(text):
                    return True
        return False


def _evaluated(statement: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes that a statement evaluates by itself, or with its class's body."""
    left = [statement]
    while left:
        yield (node := left.pop())
        inner = [node.args] if isinstance(node, ast.Lambda) else ast.iter_child_nodes(node)
        left += [it for it in inner if isinstance(node, ast.ClassDef) or not isinstance(it, ast.stmt)]


def _may_use(packages: set[str], library: str) -> bool:
    """Return whether one of these packages may use a library's state."""
    if library in sys.stdlib_module_names:
        return library == "random" and bool(packages)
    return any(_requires(it, library) for it in packages)


def _requires(package: str, library: str) -> bool:
    """Return whether a package needs a library, by way of others too. One that the worker lacks may."""
    owners = _distributions()
    left, seen = list(owners.get(package, ())), set()
    while left:
        if (name := _normal(left.pop())) not in seen:
            seen.add(name)
            found = next(iter(importlib.metadata.distributions(name=name)), None)
            needs = (found.requires if found else None) or ()
            left += [re.split(r"[^\w.-]", it)[0] for it in needs if not re.search(r"extra *==", it) or library in it]
    return not seen or bool(seen & {_normal(it) for it in owners.get(library, [library])})


def _normal(distribution: str) -> str:
    return re.sub(r"[-_.]+", "-", distribution).lower()
