"""Follows imports to the local modules that go to a job whole, and finds any that would need Airflow there."""

from __future__ import annotations

import ast
import contextlib
import importlib.util
import re
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Any

from airflow_sky.functions.folders import CodeFolders, LocalFile
from airflow_sky.functions.names import searched_module, searched_name
from airflow_sky.functions.source import Function, SourceFile, absolute
from airflow_sky.remote import airflow_stubs

NEVER_TRUE = ("TYPE_CHECKING", "typing.TYPE_CHECKING", "__name__ == '__main__'")
_TAKES_A_MODULE = re.compile(r"(\bimport_module|^files|\bresources\.(files|path|read_\w+)|\bpkgutil\.get_data)$")
_CATCH_IMPORTS = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}


def is_airflows(module: str | None) -> bool:
    return str(module).partition(".")[0] in ("airflow", "airflow_sky")


class LocalModules:
    """The modules that a function may import.

    Every import is followed, to ship its module. Only code that may run can need Airflow: a module's top level, and
    each function whose name some such code mentions.
    """

    def __init__(self, folders: CodeFolders, dag_file: str) -> None:
        self._folders, self.dag_file = folders, dag_file
        self.shipped: dict[str, tuple[LocalFile, SourceFile | None]] = {}  # by module, parsed if it can be
        self.mentions: set[str] = set()
        self.packages: set[str] = set()  # the other top-level modules, which the job must have
        self.imported: set[str] = set()  # every module that code which may run imports, and its top-level one
        self.texts: set[str] = set()  # the short texts that such code has
        self.searched: set[str] = set()  # the files and the names whose attributes it reads by computed names
        self.assigned: set[str] = set()  # the attributes that it assigns to
        self.stand_ins: set[str] = set()  # Airflow's modules from which only what `airflow_stubs` has is imported
        self.airflow_import: str | None = None
        self.run: set[str] = set()  # the shipped modules that code which may run imports
        self._unmentioned: dict[str, list[tuple[SourceFile, Any]]] = defaultdict(list)
        self._unread: deque[SourceFile] = deque()  # the modules whose imports are still to be shipped
        self._unvisited: list[tuple[SourceFile, Any, bool]] = []  # each node with whether its imports may fail
        self._needs_airflow: dict[str, bool] = {}

    def needs_airflow(self, module: str) -> bool:
        """Return whether importing a module imports Airflow. This ships nothing."""
        if module not in self._needs_airflow:
            (trial := LocalModules(self._folders, "")).use(module, [], "")
            self._needs_airflow[module] = trial.airflow_import is not None
            self._needs_airflow |= dict.fromkeys(() if trial.airflow_import else trial.run, False)
        return self._needs_airflow[module]

    def use(self, module: str, names: Sequence[str], where: str) -> None:
        """Note an import that runs."""
        self._use(module, names, where, False)
        self._follow()

    def read(self, source: SourceFile, nodes: Sequence[Any]) -> None:
        """Note the imports in a part of the DAG file, all of which may run."""
        self._mention(it.name for node in nodes for it in ast.walk(node) if isinstance(it, Function))
        self._visit_next(source, nodes, False)
        self._follow()

    def include(self, file: LocalFile) -> None:
        """Ship what an included Python file imports."""
        for root in self._folders.roots:
            if file.path.startswith(f"{root.path}/") and file.path.endswith(".py"):
                name = file.path[len(root.path) + 1 : -3].removesuffix("/__init__").replace("/", ".")
                self._ship(name, [])
        self._follow()

    def _follow(self) -> None:
        while self._unvisited:
            self._visit(*self._unvisited.pop())
        while self._unread:
            source = self._unread.popleft()
            for module, names in (it for node in ast.walk(source.tree) for it in _imports(node, source.package)):
                if not is_airflows(module):
                    self._ship(module, names)

    def _use(self, module: str, names: Sequence[str], where: str, is_optional: bool) -> None:
        self._mention(names)
        self.imported |= {module, module.partition(".")[0]}
        if is_airflows(module):
            self._use_airflow(module, names, where, is_optional)
            return
        if not (found := self._ship(module, names)) and not is_optional:
            self.packages |= {module.partition(".")[0]} - sys.stdlib_module_names
        for name in reversed(found):
            if name not in self.run and (source := self.shipped[name][1]):
                self.run.add(name)
                self._visit_next(source, source.tree.body, is_optional)

    def _mention(self, names: Iterable[str]) -> None:
        for name in names:
            self.mentions.add(name)
            for source, function in self._unmentioned.pop(name, ()):
                self._visit_next(source, function.body, False)

    def _ship(self, module: str, names: Sequence[str]) -> list[str]:
        """Ship the local modules that an import loads, and return their names."""
        parts, found = module.split("."), []
        if "*" in names and (folder := self._folders.module(module)) and folder.path.endswith("/__init__.py"):
            beside = self._folders.find(folder.path.removesuffix("/__init__.py"))
            for child in beside.children() if beside else ():
                self._ship(module, [child.name.removesuffix(".py")])
        for name in [".".join(parts[: at + 1]) for at in range(len(parts))] + [f"{module}.{it}" for it in names]:
            file = self._folders.module(name) if name and name not in self.shipped else None
            if file and file.path != self.dag_file:
                self._add(name, file)
            found += [name] if name in self.shipped else []
        return found

    def _add(self, name: str, file: LocalFile) -> None:
        self.shipped[name] = file, None
        if file.handle.is_dir():
            return
        package = name if file.path.endswith("/__init__.py") else name.rpartition(".")[0]
        with contextlib.suppress(SyntaxError, ValueError):  # the job's Python may be a later one
            source = SourceFile(file.path, importlib.util.decode_source(file.read()), package)
            self.shipped[name] = file, source
            self._unread.append(source)

    def _visit_next(self, source: SourceFile, nodes: Sequence[Any], is_optional: bool) -> None:
        self._unvisited += [(source, node, is_optional) for node in reversed(nodes)]

    def _visit(self, source: SourceFile, node: Any, is_optional: bool) -> None:
        for module, names in _imports(node, source.package):
            self._use(module, names, source.where(node), is_optional)
        self._note_unseen(source, node)
        inner, tried = list(ast.iter_child_nodes(node)), []
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
            self._mention([node.id if isinstance(node, ast.Name) else node.attr])
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and 0 < len(node.value) < 200:
            self.texts.add(node.value)
        elif isinstance(node, Function) and node.name not in self.mentions and not node.name.startswith("__"):
            self._unmentioned[node.name].append((source, node))
            inner = [*node.decorator_list, node.args]
        elif isinstance(node, ast.If) and ast.unparse(node.test) in NEVER_TRUE:
            inner = list(node.orelse)
        elif isinstance(node, ast.Try) and any(map(_catches_imports, node.handlers)):
            inner, tried = [*node.handlers, *node.orelse, *node.finalbody], node.body
        self._visit_next(source, inner, is_optional)
        self._visit_next(source, tried, True)

    def _note_unseen(self, source: SourceFile, node: ast.AST) -> None:
        """Note what a node may read or change without naming it as a global."""
        if name := searched_name(node):
            self.searched.add(source.aliases.get(name, name))
        if whose := searched_module(node):
            self.searched |= {source.path, *([self.dag_file] if whose == "any" else ())}
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            self.assigned.add(node.attr)

    def _use_airflow(self, module: str, names: Sequence[str], where: str, is_optional: bool) -> None:
        for name in names or [""]:
            whole = f"{module}.{name}".rstrip(".")
            if name in airflow_stubs.__all__ or whole.endswith(".exceptions"):
                self.stand_ins.add(module if name in airflow_stubs.__all__ else whole)
            elif not is_optional:
                self.airflow_import = self.airflow_import or f"{where} imports {whole}"


def _imports(node: ast.AST, package: str | None) -> list[tuple[str, list[str]]]:
    """Return the modules that a node imports, each with the names that it takes from it."""
    if isinstance(node, ast.Import):
        return [(alias.name, []) for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [(absolute(node.module, node.level, package), [alias.name for alias in node.names])]
    if isinstance(node, ast.Call) and node.args and isinstance(name := getattr(node.args[0], "value", None), str):
        return [(name, [])] if _TAKES_A_MODULE.search(ast.unparse(node.func)) else []
    return []


def _catches_imports(handler: ast.ExceptHandler) -> bool:
    caught = {getattr(it, "id", "") for it in ast.walk(handler.type)} if handler.type else _CATCH_IMPORTS
    return bool(caught & _CATCH_IMPORTS) and not isinstance(handler.body[-1], ast.Raise)
