"""Gives a local module's constants, in the job, the values that they got when the DAG was parsed."""

from __future__ import annotations

import ast
import enum
import json
import os
import re
import sys
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

from airflow_sky.remote.encoding import Encoder, Uncarriable, tagged, type_name
from airflow_sky.spec.function.folders import is_users_own
from airflow_sky.spec.function.names import first_change
from airflow_sky.spec.function.source import REBUILD, Function, SourceFile, assigned, is_literal, kept_expression

_LARGEST = 100_000  # characters of JSON. A larger value is computed again.
_READS = re.compile(r"\b(getenv|environ\.get)$")
_SECRET_NAME = re.compile(r"(?i)(^|[._])(api_?key|access_key|private_key|credentials?|passw(or)?d|secret|token)(_|$)")


class _DataEncoder(Encoder):
    def _class(self, cls: type) -> Any:
        raise Uncarriable("is not plain data")

    def _other(self, value: Any) -> Any:
        raise Uncarriable(f"is of type {type_name(value)}")


def is_data(value: Any) -> bool:
    """Return whether a value can be built with none of the user's own code."""
    try:
        _DataEncoder().encode(value)
    except Uncarriable:
        return False
    return True


def with_kept_values(
    module: str, source: SourceFile, mentions: Collection[str], holds_secret: Callable[[Any], bool]
) -> tuple[str, dict[str, Any]]:
    """Return a module's text with what it has computed replaced, and those encoded values by key.

    A module that the worker has not imported has no such values. A secret is left for the job to read by itself.
    """
    if not (namespace := live_namespace(module, source)):
        return source.text, {}
    keeper = _Keeper(module, source, namespace, holds_secret)
    for name, statements in source.bindings(source.tree).items():
        expression = assigned(statements)
        if name not in namespace or (expression and is_literal(expression, namespace[name])):
            continue
        if name in mentions:
            keeper.keep_global(name, statements, mentions)
        elif expression and is_data(namespace[name]) and "environ[" in ast.unparse(expression):
            keeper.leave_out(name, expression)  # it is unused, and the job may lack the variable
    for read, variable in environment_reads(source.tree, keeper.replacements):
        if variable in os.environ and (key := keeper.keep(f"os.environ.{variable}", os.environ[variable])):
            keeper.replacements[read] = kept_expression(key)
    if not keeper.kept:
        return source.text, {}
    return "\n".join(
        [source.between((1, 0), source.tree.body[-1], keeper.replacements), *keeper.at_end, ""]
    ), keeper.kept


class _Keeper:
    """Gathers one module's kept values, the expressions that they replace, and the lines that set them at its end."""

    def __init__(
        self, module: str, source: SourceFile, namespace: dict[str, Any], holds_secret: Callable[[Any], bool]
    ) -> None:
        self._module, self._source, self._namespace, self._holds_secret = module, source, namespace, holds_secret
        self.kept: dict[str, Any] = {}
        self.replacements: dict[Any, str] = {}
        self.at_end: list[str] = []

    def keep(self, name: str, value: Any) -> str | None:
        """Keep a value if it may be, and return its key."""
        if name.startswith("__") or not is_data(value):
            return None
        node = _DataEncoder().encode(value)
        if _SECRET_NAME.search(name) or self._holds_secret(node) or len(json.dumps(node)) > _LARGEST:
            return None
        self.kept[key := f"{self._module}.{name}"] = node
        return key

    def keep_global(self, name: str, statements: list[Any], mentions: Collection[str]) -> None:
        """Keep a global's value, or else those of its attributes."""
        value, expression = self._namespace[name], assigned(statements)
        is_assigned = all(isinstance(it, ast.Assign | ast.AnnAssign | ast.AugAssign) for it in statements)
        if is_assigned and (key := self.keep(name, value)):
            self.at_end.append(f"{name} = {REBUILD}.settled(globals().get({name!r}), {key!r})")
            # The lines that change it run again, so they must find its first value.
            is_changed = not isinstance(value, Hashable) and first_change(
                self._source, name, statements[0], self._namespace
            )
            if expression and _may_read_the_machine(expression) and not is_changed:
                self.replacements[expression] = kept_expression(key)
        elif is_assigned or isinstance(statements[0], ast.ClassDef):
            keys = {it: self.keep(f"{name}.{it}", item) for it, item in _attributes(value).items() if it in mentions}
            self.at_end += [f"{REBUILD}.settle({name}, {it!r}, {found!r})" for it, found in keys.items() if found]

    def leave_out(self, name: str, expression: ast.expr) -> None:
        key = f"{self._module}.{name}"
        self.kept[key], self.replacements[expression] = tagged("unavailable", key, {}), kept_expression(key)


def live_namespace(module: str, source: SourceFile) -> dict[str, Any]:
    """Return a local module's globals, or nothing if the worker has not imported it."""
    live = sys.modules.get(module)
    return vars(live) if getattr(live, "__file__", None) == source.path else {}


def environment_reads(scope: Any, but: Collection[Any]) -> Iterator[tuple[ast.expr, str]]:
    """Yield each read of a named variable that runs with a module's or a class's body, except in the nodes ``but``."""
    left = list(scope.body)
    while left:
        node = left.pop()
        name = None
        if isinstance(node, ast.Call) and node.args and _READS.search(ast.unparse(node.func)):
            name = node.args[0]
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
            name = node.slice if ast.unparse(node.value).endswith("environ") else None
        if node in but:
            continue
        if isinstance(name, ast.Constant) and isinstance(name.value, str):
            yield node, name.value
        elif not isinstance(node, ast.JoinedStr):  # before Python 3.12, that has no room for our quotes
            left += [node.args] if isinstance(node, Function | ast.Lambda) else ast.iter_child_nodes(node)


def _attributes(value: Any) -> dict[str, Any]:
    """Return the attributes of one of the user's own classes, or of an instance of one."""
    cls = value if isinstance(value, type) else type(value)
    is_plain = is_users_own(cls.__module__) and not issubclass(cls, enum.Enum)
    return dict(getattr(value, "__dict__", {})) if is_plain else {}


def _may_read_the_machine(expression: ast.expr) -> bool:
    return any(isinstance(it, ast.Call | ast.Subscript) for it in ast.walk(expression))
