"""Finds the lines by which the parse of a DAG sets up its process: variables, seeds and libraries' options."""

from __future__ import annotations

import ast
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from airflow_sky.functions.folders import is_users_own
from airflow_sky.functions.kept import live_namespace
from airflow_sky.functions.modules import NEVER_TRUE, LocalModules
from airflow_sky.functions.objects import Objects
from airflow_sky.functions.source import Function, SourceFile

OF_NO_WEIGHT = ("airflow", "airflow_sky", "builtins", "logging", "socket", "sys", "warnings")
_SETS_UP = re.compile(r"(?:^|\.)(?:\w*seed\w*|set_?[a-z_]+|(?:use|enable|disable)_\w+|style\.use|config\.update)$")
_SETS_VARIABLES = re.compile(r"\benviron(\.update$|\.setdefault$|\[)|load_dotenv$")
_ONLY_TALKS = re.compile(r"warn|logg|verbos|progress|display|chained")
_ONLY_SHOWS = re.compile(r"set_option\('(display\.|mode\.chained_assignment)|set_printoptions\(")


class Line(NamedTuple):
    """A statement that has run in the parse, and sets something up."""

    statement: Any
    target: str  # what it calls, or assigns to
    source: SourceFile
    namespace: Mapping[str, Any]
    top: ast.stmt  # the statement of a file's top level that has led to it
    is_imported: bool  # that file is a module which the job imports too
    is_called: bool  # it is reached through a function that the job's code calls too

    @property
    def sets_variables(self) -> bool:
        return bool(_SETS_VARIABLES.search(self.target))

    @property
    def only_shows(self) -> bool:
        """Whether it only says how values are printed, so that a job can do without it."""
        return bool(_ONLY_SHOWS.search(ast.unparse(self.statement)))

    @property
    def library(self) -> str | None:
        """The library that it sets up, unless that changes no result."""
        root = self.namespace.get(name := root_of(self.target))
        for scope in (it for it in self.source.around(self.statement) if isinstance(it, Function)):
            for bound in self.source.bindings(scope).get(name, [])[:1]:
                aliases = bound.names if isinstance(bound, ast.Import) else []
                modules = [it.name for it in aliases if name in (it.asname, root_of(it.name))]
                root = sys.modules.get(getattr(bound, "module", None) or "".join(modules[:1]))
        if self.sets_variables or _ONLY_TALKS.search(self.target):
            return None
        is_library = (inspect.ismodule(root) or inspect.isroutine(root)) and not is_users_own(library_of(root))
        return library_of(root) if is_library and library_of(root) not in OF_NO_WEIGHT else None


class Parse:
    """The DAG file and the local modules that it has imported. `lines` are theirs, and those of what they call."""

    def __init__(self, objects: Objects) -> None:
        parsed, self._modules = LocalModules(objects.folders, objects.source.path), objects.modules
        imports = [it for it in executed(objects.source.tree) if isinstance(it, ast.Import | ast.ImportFrom)]
        parsed.read(objects.source, imports)
        loaded = ((it, live_namespace(name, it)) for name, (_, it) in parsed.shipped.items() if it)
        self._files = {it.path: (it, names) for it, names in (*loaded, (objects.source, objects.namespace)) if names}
        self._imported = {objects.modules.shipped[name][0].path for name in objects.modules.run}
        self._sent = {it.node for it in objects.steps.defined}
        self._idle: set[Any] = set()  # the functions that lead to no line
        tops = ((top, *file) for file in self._files.values() for top in executed(file[0].tree))
        self.lines = [line for it in tops for line in self._led_to(*it)]

    def definition_of(self, value: Any) -> tuple[Any, SourceFile, Mapping[str, Any]] | None:
        """Return the `def`, the file and the globals of the user's own function, DAG factory or task group."""
        value = value.function if "TaskGroupFactory" in type(value).__name__ else value
        code = getattr(inspect.unwrap(value), "__code__", None) if inspect.isfunction(value) else None
        if not code or code.co_filename not in self._files:
            return None
        source, namespace = self._files[code.co_filename]
        found = [it for it in source.definitions[code.co_name, code.co_firstlineno] if isinstance(it, Function)]
        return (found[0], source, namespace) if found else None

    def _led_to(self, top: ast.stmt, source: SourceFile, namespace: Mapping[str, Any]) -> list[Line]:
        left: list[Any] = [([top], source, namespace, False)]
        is_imported, seen, found = source.path in self._imported, set(), []
        while left:
            statements, source, namespace, is_called = left.pop()
            for statement in statements:
                if target := target_of(statement):
                    found.append(Line(statement, target, source, namespace, top, is_imported, is_called))
                call = getattr(statement, "value", None)
                inner = self.definition_of(live(call.func, namespace)) if isinstance(call, ast.Call) else None
                if inner and not (inner[0] in seen or inner[0] in self._idle):
                    seen.add(node := inner[0])
                    is_sent = node in self._sent or (
                        inner[1].path in self._imported and node.name in self._modules.mentions
                    )
                    left.append((executed(node), *inner[1:], is_called or is_sent))
        found = [it for it in found if it.sets_variables or it.library]
        self._idle.update(() if found else seen)
        return found


def executed(scope: Any) -> Iterator[Any]:
    """Yield the statements that may run with a scope's body."""
    left = list(reversed(scope.body))
    while left:
        if isinstance(node := left.pop(), ast.stmt):
            yield node
        if isinstance(node, ast.If) and ast.unparse(node.test) in NEVER_TRUE:
            left += reversed(node.orelse)
        elif not isinstance(node, Function | ast.ClassDef):
            left += reversed([it for it in ast.iter_child_nodes(node) if not isinstance(it, ast.expr)])


def target_of(statement: ast.stmt) -> str | None:
    """Return what a statement calls or assigns to, if that may change a library's state."""
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        called = ast.unparse(statement.value.func)
        return called if _SETS_UP.search(called) or _SETS_VARIABLES.search(called) else None
    if isinstance(statement, ast.Assign | ast.AugAssign):
        target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
        return ast.unparse(target) if isinstance(target, ast.Attribute | ast.Subscript) else None
    return None


def library_of(value: Any) -> str:
    if inspect.ismodule(value):
        return value.__name__.partition(".")[0]
    is_named = isinstance(value, type) or inspect.isroutine(value)
    module = value.__module__ if is_named else type(value).__module__
    return str(module or type(getattr(value, "__self__", None)).__module__).partition(".")[0]


def root_of(text: str) -> str:
    return re.split(r"\W", text)[0]


def live(node: ast.expr | None, namespace: Mapping[str, Any]) -> Any:
    """Return the value of a name, or of a module's attribute."""
    if isinstance(node, ast.Attribute):
        return vars(owner).get(node.attr) if inspect.ismodule(owner := live(node.value, namespace)) else None
    return node.value if isinstance(node, ast.Constant) else namespace.get(getattr(node, "id", ""))
