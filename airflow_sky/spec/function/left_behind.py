"""Finds what the parse of a DAG has set up for a function, and its job would lack without any error."""

from __future__ import annotations

import ast
import inspect
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from airflow_sky.errors import SkyConfigError
from airflow_sky.spec.function.folders import CodeFolders, is_users_own
from airflow_sky.spec.function.kept import live_namespace
from airflow_sky.spec.function.objects import Objects
from airflow_sky.spec.function.source import in_scope

_SETS_UP = re.compile(r"(?:^|\.)(?:\w*seed\w*|set_?[a-z_]+|load_dotenv)$")
_OF_NO_WEIGHT = ("airflow", "builtins", "logging", "socket", "sys", "warnings")
_LISTS_FILES = {
    "exists",
    "glob",
    "iglob",
    "is_dir",
    "is_file",
    "isdir",
    "isfile",
    "iterdir",
    "listdir",
    "rglob",
    "walk",
}


def check_setup(objects: Objects, namespace: Mapping[str, Any]) -> Iterator[str]:
    """Refuse a function that depends on a setting which the file's top level makes. Yield a warning for any other."""
    modules = objects.modules
    # A read that runs at an import has been replaced by its value.
    late = {text for step in objects.steps.steps if step[0] == "define" for text in re.findall(r"\w+", step[2])}
    for statement, target in _settings(objects.source.tree):
        text = ast.unparse(target)
        root = namespace.get(re.split(r"\W", text)[0])
        library = str(root.__name__ if inspect.ismodule(root) else getattr(root, "__module__", None)).partition(".")[0]
        is_library = (inspect.ismodule(root) or inspect.isroutine(root) or root is os.environ) and not is_users_own(
            library
        )
        if not is_library or library in _OF_NO_WEIGHT:
            continue
        problem = f"{objects.source.where(statement)}: a job does not run {text}."
        if "environ" in text or "dotenv" in text:
            variables = {it.value for it in ast.walk(statement) if isinstance(it, ast.Constant)} & {*os.environ}
            is_needed, advice = bool(variables & late), "Pass the variable in `envs`."
        else:
            is_needed = library in modules.imported and (
                "random" not in text or "random" in {library, *modules.mentions}
            )
            advice = "Move it into the function."
        if is_needed:
            raise SkyConfigError(f"{problem} {advice}")
        yield f"{problem} If the function depends on it: {advice}"


def check_registries(objects: Objects) -> None:
    """Refuse a function whose local module holds a function or a class that only code left in Airflow has put there."""
    shipped = objects.modules.shipped
    for module, (_, code) in shipped.items():
        namespace = live_namespace(module, code.source) if code else {}
        classes = [it for it in namespace.values() if isinstance(it, type) and it.__module__ == module]
        for name, registry in (pair for holder in (namespace, *map(vars, classes)) for pair in holder.items()):
            if name not in objects.modules.mentions or type(registry) not in (dict, list, set):
                continue
            for entry in registry.values() if isinstance(registry, dict) else registry:
                is_class = isinstance(entry, type)
                is_sent = is_class and objects.steps.has(entry)  # its decorators run again
                module_of = entry.__module__ if (is_class or inspect.isfunction(entry)) and not is_sent else module
                if module_of not in shipped and is_users_own(module_of):
                    raise SkyConfigError(
                        f"{module}.{name} holds {entry.__name__}, which code that the job does not run has put there. "
                        "Define it in a module, and import that module in the function."
                    )


def unsent_files(objects: Objects, folders: CodeFolders, sent: Any, has_paths: bool) -> Iterator[str]:
    """Yield the files beside the DAG that its code names, and that are not sent. Refuse if it would only miss them."""
    modules = objects.modules
    if not (has_paths or "__file__" in modules.mentions):
        return
    for text in sorted(modules.texts):
        first = text.strip("/").partition("/")[0]
        file = folders.find(os.path.join(os.path.dirname(objects.source.path), first)) if first.isprintable() else None
        if first.strip(". ") and file and file.shipped not in sent and file.handle.exists():
            if modules.mentions & _LISTS_FILES:
                raise SkyConfigError(f"The function looks for files in {file.path}. Add {first!r} to `include`.")
            yield file.path


def _settings(tree: ast.Module) -> Iterator[tuple[ast.stmt, ast.expr]]:
    """Yield each top-level statement that may change a library's state, with what it calls or assigns to."""
    for node in in_scope(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            if _SETS_UP.search(called := ast.unparse(node.value.func)) or "environ." in called:
                yield node, node.value.func
        elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Attribute | ast.Subscript):
            yield node, node.targets[0]
