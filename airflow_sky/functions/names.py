"""Finds the names from outside that a definition uses, and when it uses them."""

from __future__ import annotations

import ast
import contextlib
import dis
import inspect
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from airflow_sky.functions.source import SourceFile

_MODULES_OWN = {"__annotations__", "__builtins__", "__file__", "__loader__", "__name__", "__package__", "__spec__"}
_FIND_A_MODULE = ("__import__", "get", "import_module")
_SEARCH = ("getattr", "getmembers", "vars")
_ONLY_READ = {"get", "items", "keys", "values"}


class Use(NamedTuple):
    name: str
    line: int
    is_early: bool  # it is read when the definition runs, and not only when its function is called
    is_cell: bool  # it is a variable of a function around the definition


def uses(code: CodeType, cells: frozenset[str] | None = None, is_early: bool = True) -> Iterator[Use]:
    """Yield each read of a name from outside the code."""
    cells = frozenset(code.co_freevars) if cells is None else cells.intersection(code.co_freevars)
    starts, line, members = dict(dis.findlinestarts(code)), code.co_firstlineno, set(_MODULES_OWN)
    for step in dis.get_instructions(code):
        line = starts.get(step.offset) or line
        if step.opname == "STORE_NAME":
            members.add(step.argval)
        elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS") and step.argval not in members:
            yield Use(step.argval, line, is_early, False)
        elif step.opname.endswith("DEREF") and step.argval in cells:
            yield Use(step.argval, line, is_early, True)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            runs_now = not inner.co_flags & inspect.CO_OPTIMIZED or inner.co_name.endswith(("comp>", "expr>"))
            yield from uses(inner, cells, is_early and runs_now)


def annotation_names(node: ast.AST) -> Iterator[str]:
    """Yield the names in the annotations of classes' fields, which dataclasses and pydantic look up even in text."""
    for cls in (it for it in ast.walk(node) if isinstance(it, ast.ClassDef)):
        for field in (it for it in cls.body if isinstance(it, ast.AnnAssign)):
            yield from names_in_annotation(field.annotation)


def in_annotations(node: ast.AST) -> list[str]:
    written = (getattr(it, "annotation", None) or getattr(it, "returns", None) for it in ast.walk(node))
    return [name for it in written if it for name in names_in_annotation(it)]


def names_in_annotation(annotation: ast.AST) -> Iterator[str]:
    for node in ast.walk(annotation):
        if isinstance(node, ast.Name):
            yield node.id
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            with contextlib.suppress(SyntaxError, ValueError):
                yield from (it.id for it in ast.walk(ast.parse(node.value, mode="eval")) if isinstance(it, ast.Name))


def names_in_queries(node: ast.AST) -> Iterator[str]:
    """Yield the variables that pandas would look up for a text such as ``"price > @LIMIT"``."""
    for call in ast.walk(node):
        if isinstance(call, ast.Call) and getattr(call.func, "attr", "") in ("eval", "query") and call.args:
            yield from re.findall(r"@(\w+)", ast.unparse(call.args[0]))


def searched_module(node: ast.AST) -> str | None:
    """Say whose globals a node gets at by names that the source may not show: its "own" module's, or "any" one's."""
    key: ast.expr | None = None
    if isinstance(node, ast.Call):
        called = _last_name(node.func)
        if isinstance(node.func, ast.Name) and (called, len(node.args)) in (("eval", 1), ("exec", 1), ("globals", 0)):
            return "own"
        if called == "getmodule":
            return "any"
        key = node.args[0] if node.args and called in _FIND_A_MODULE else None
    elif isinstance(node, ast.Subscript) and _last_name(node.value) == "modules":
        key = node.slice
    elif getattr(node, "attr", "") in ("__globals__", "f_globals"):
        return "any"
    return {"__module__": "any", "__name__": "own" if isinstance(key, ast.Name) else None}.get(_last_name(key))


def _last_name(node: ast.AST | None) -> str:
    return str(getattr(node, "id", getattr(node, "attr", "")))


def searched_name(node: ast.AST) -> str:
    """Return the name of an object whose attributes a node reads by names that the source may not show."""
    searched = node.value if isinstance(node, ast.Attribute) and node.attr == "__dict__" else None
    if isinstance(node, ast.Call) and _last_name(node.func) in _SEARCH:
        is_written_out = any(isinstance(it, ast.Constant) for it in node.args[1:2])
        searched = node.args[0] if node.args and not is_written_out else None
    return _last_name(searched)


def first_change(source: SourceFile, name: str, statement: ast.stmt, namespace: dict[str, Any]) -> Any:
    """Return a node of the statement's scope that may change the object of this name, if there is one."""
    scope = next(it for it in source.around(statement) if isinstance(it, ast.Module | ast.FunctionDef))
    for node in source.reads(scope)[name]:
        outer: Any = node
        while isinstance(above := source.parents[outer], ast.Attribute | ast.Subscript) and above.value is outer:
            outer = above
        is_called = getattr(above, "func", None) is outer or outer in getattr(above, "decorator_list", ())
        if not isinstance(outer.ctx, ast.Load) or (is_called and getattr(outer, "attr", "get") not in _ONLY_READ):
            return node
        is_statement = isinstance(above, ast.Call) and isinstance(source.parents[above], ast.Expr)
        if is_statement and not is_called and inspect.isfunction(namespace.get(getattr(above.func, "id", ""))):  # type: ignore[attr-defined]
            return node
    return None
