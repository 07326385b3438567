"""Gives a local module's constants, in the job, the values that they got when the DAG was parsed."""

from __future__ import annotations

import ast
import enum
import functools
import inspect
import json
import os
import re
import sys
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

from airflow_sky.errors import SkyConfigError
from airflow_sky.functions.folders import is_users_own
from airflow_sky.functions.modules import LocalModules
from airflow_sky.functions.names import first_change
from airflow_sky.functions.source import (
    REBUILD,
    WITHHELD,
    Function,
    SourceFile,
    assigned,
    is_literal,
    is_over,
    kept_expression,
)
from airflow_sky.remote.encoding import Encoder, Uncarriable, is_model, is_record, tagged
from airflow_sky.remote.values import texts_in, type_name
from airflow_sky.remote.withheld import digest_of
from airflow_sky.spec.sensitive import SECRET_NAME

LARGEST_KEPT = 100_000  # characters of JSON. A larger value is computed again, and compared.
_READS = re.compile(r"\b(getenv|environ\.get)$")
DRAWS = re.compile(r"rand|sample|shuffle|choice|permut")  # in the name of what draws random numbers


class _DataEncoder(Encoder):
    def _class(self, cls: type) -> Any:
        raise Uncarriable("is not plain data")

    def _other(self, value: Any) -> Any:
        raise Uncarriable(f"is of type {type_name(value)}")


class _Probe(_DataEncoder):
    def encode(self, value: Any) -> Any:
        is_bulk = type(value) not in (dict, list, tuple, set, frozenset) and is_over(value, LARGEST_KEPT)
        return None if is_bulk or type(value) is str else super().encode(value)


def is_data(value: Any) -> bool:
    """Return whether a value can be built with none of the user's own code."""
    try:
        _Probe().encode(value)
    except Uncarriable:
        return False
    return True


class Keeper:
    """Gathers one module's kept values, the expressions that they replace, and the lines to run at its end."""

    def __init__(
        self, module: str, source: SourceFile, modules: LocalModules, holds_secret: Callable[[Any], bool]
    ) -> None:
        self._module, self._source, self._namespace = module, source, live_namespace(module, source)
        self._modules, self._holds_secret = modules, holds_secret
        self.kept: dict[str, Any] = {}  # encoded, by key
        self._replacements: dict[ast.expr, str] = {}
        self._at_end: list[str] = []

    def rewrite(self) -> str:
        """Fill `kept`, and return the module's text with what it has computed replaced.

        A module that the worker has not imported has no such values. The job computes a secret or a large value by
        itself, and the text checks that it could.
        """
        source, modules = self._source, self._modules
        if not self._namespace:
            return source.text
        is_searched = bool({source.path, self._module.rpartition(".")[2]} & modules.searched)
        for name, value in self._namespace.items():
            statements = source.bindings(source.tree).get(name, [])
            expression = assigned(statements)
            if name.startswith("__") or not name.isidentifier() or (expression and is_literal(expression, value)):
                continue
            if is_searched or name in modules.mentions or name in modules.texts:
                self._keep_global(name, statements)
            elif expression and is_data(value) and "environ[" in ast.unparse(expression):
                self._leave_out(name, expression)  # it is unused, and the job may lack the variable
        for read, variable in environment_reads(source.tree, self._replacements):
            if variable in os.environ and (key := self._keep(f"os.environ.{variable}", os.environ[variable])):
                self._replacements[read] = kept_expression(key)
        if not (self.kept or self._at_end):
            return source.text
        text = source.between((1, 0), source.tree.body[-1], self._replacements) if source.tree.body else ""
        return "\n".join([text, *self._at_end, ""])

    def _keep(self, name: str, value: Any, check: Callable[[str, Any], None] = lambda kind, value: None) -> str | None:
        """Keep a value if it may be, and return its key. ``check`` is told of data that may not, and why."""
        node = None
        if not (is_large := is_over(value, LARGEST_KEPT)):
            try:
                node = _DataEncoder().encode(value)
            except Uncarriable:
                return None
        if (SECRET_NAME.search(name) and any(texts_in(node))) or self._holds_secret(node):
            check("secret", value)
        elif is_large or len(json.dumps(node)) > LARGEST_KEPT:
            check("large", value)
        else:
            self.kept[key := f"{self._module}.{name}"] = node
            return key
        return None

    def _keep_global(self, name: str, statements: list[Any]) -> None:
        """Keep a global's value, or else those of its parts."""
        value, expression = self._namespace[name], assigned(statements)
        is_assigned = all(isinstance(it, ast.Assign | ast.AnnAssign | ast.AugAssign) for it in statements)
        check = functools.partial(self._check, name, f"globals().get({name!r})", statements)
        if is_assigned and (key := self._keep(name, value, check)):
            self._at_end.append(f"{name} = {REBUILD}.settled(globals().get({name!r}), {key!r})")
            # The lines that change it run again, so they must find its first value.
            if expression and _may_read_the_machine(expression) and not self._moves_a_seed(expression):
                is_fixed = isinstance(value, Hashable)
                if is_fixed or not first_change(self._source, name, statements[0], self._namespace):
                    self._replacements[expression] = kept_expression(key)
        elif statements and (is_assigned or isinstance(statements[0], Function | ast.ClassDef)):
            self._check_not_replaced(name, statements)
            self._keep_parts(name, statements)

    def _moves_a_seed(self, expression: ast.expr) -> bool:
        """Return whether an expression must run all the same, since later random numbers follow on from its own."""
        called = (ast.unparse(it.func) for it in ast.walk(expression) if isinstance(it, ast.Call))
        return any(map(DRAWS.search, called)) and "seed" in self._source.text

    def _keep_parts(self, name: str, statements: list[Any]) -> None:
        """Keep the attributes of an object of the user's own, or the items of a dict that is data only in part."""
        value, modules = self._namespace[name], self._modules
        is_mixed = type(value) is dict and not is_data(value)
        is_whole = is_mixed or is_record(type(value)) or is_model(type(value))
        is_whole |= bool({name, "self"} & modules.searched or "vars" in modules.mentions)
        own = self._source.bindings(statements[0]) if isinstance(statements[0], ast.ClassDef) else {}
        for part, item in (value if is_mixed else _attributes(value)).items():
            is_named = part in modules.mentions or part in modules.texts
            if type(part) is str and not part.startswith("__") and (is_named or is_whole):
                place = f"{name}.get({part!r})" if is_mixed else f"getattr({name}, {part!r}, None)"
                check = [functools.partial(self._check, f"{name}.{part}", place, own.get(part, []))] if is_named else []
                if key := self._keep(f"{name}.{part}", item, *check):
                    self._at_end.append(f"{REBUILD}.settle({name}, {part!r}, {key!r})")

    def _check(self, name: str, place: str, statements: list[Any], kind: str, value: Any) -> None:
        """Have the job check what it has computed. A global fails when it is used, unless a default has taken it."""
        texts = {it.value for each in statements for it in ast.walk(each) if isinstance(it, ast.Constant)}
        expected = sorted(it for it in os.environ if it in texts) if kind == "secret" else digest_of(value)
        at_once = "." in name or name in self._in_defaults
        if expected is not None:
            call = f"{WITHHELD}.{kind}({place}, {f'{self._module}.{name}'!r}, {expected!r}, {at_once})"
            self._at_end.append(call if at_once else f"{name} = {call}")

    @functools.cached_property
    def _in_defaults(self) -> set[str]:
        functions = (it for found in self._source.definitions.values() for it in found if isinstance(it, Function))
        used = (it for it in functions if it.name in self._modules.mentions or it.name.startswith("__"))
        return {it.id for function in used for it in ast.walk(function.args) if isinstance(it, ast.Name)}

    def _check_not_replaced(self, name: str, statements: list[Any]) -> None:
        """Refuse a global that cannot be sent, and that only code which stays in Airflow has given its value."""
        value, [first, *others] = self._namespace[name], statements
        is_plain = isinstance(first, Function) and not first.decorator_list
        is_foreign = is_plain and not (inspect.isfunction(value) and value.__globals__ is self._namespace)
        if others or not (is_foreign or isinstance(assigned(statements), ast.Constant)):
            return
        setters = self._source.declared_global.get(name, set())
        is_set_there = name in self._modules.assigned or setters & self._modules.mentions
        if name in self._modules.mentions and not is_set_there:
            raise SkyConfigError(
                f"{self._source.where(first)}: {name} has since been given another value, which cannot go to a job. "
                "Give it that value in the task's function."
            )

    def _leave_out(self, name: str, expression: ast.expr) -> None:
        key = f"{self._module}.{name}"
        self.kept[key], self._replacements[expression] = tagged("unavailable", key, {}), kept_expression(key)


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
