"""Gives a local module's constants, in the job, the values that they got when the DAG was parsed."""

from __future__ import annotations

import ast
import json
import re
import sys
from collections.abc import Callable, Collection
from typing import Any

from airflow_sky.remote.encoding import Encoder, Uncarriable, tagged, type_name
from airflow_sky.spec.function.source import SourceFile, assigned, is_literal, kept_expression

_LARGEST = 100_000  # characters of JSON. A larger value is computed again.
_SECRET_NAME = re.compile(r"(?i)(^|_)(api_?key|access_key|private_key|credentials?|passw(or)?d|secret|token)(_|$)")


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
    """Return a module's text with its computed constants replaced, and their encoded values by key.

    A module that the worker has not imported has no such values. A secret is left for the job to read by itself.
    """
    live = sys.modules.get(module)
    namespace = vars(live) if getattr(live, "__file__", None) == source.path else {}
    replacements, kept, at_end = {}, {}, ""
    for name, statements in source.bindings(source.tree).items():
        if name not in namespace or not all(
            isinstance(it, ast.Assign | ast.AnnAssign | ast.AugAssign) for it in statements
        ):
            continue
        value, key, expression = namespace[name], f"{module}.{name}", assigned(statements)
        if (expression and is_literal(expression, value)) or name.startswith("__") or not is_data(value):
            continue
        if name in mentions:
            node = _DataEncoder().encode(value)
            if _SECRET_NAME.search(name) or holds_secret(node) or len(json.dumps(node)) > _LARGEST:
                continue
            kept[key], at_end = node, f"{at_end}{name} = {kept_expression(key)}\n"
        elif expression and "environ[" in ast.unparse(expression):  # unused, and the job may lack the variable
            kept[key] = tagged("unavailable", key, {})
        if key in kept and expression and _may_read_the_machine(expression):
            replacements[expression] = kept_expression(key)
    text = source.between((1, 0), source.tree.body[-1], replacements) if kept else source.text
    return f"{text}\n{at_end}" if kept else text, kept


def _may_read_the_machine(expression: ast.expr) -> bool:
    return any(isinstance(it, ast.Call | ast.Subscript) for it in ast.walk(expression))
