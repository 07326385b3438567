"""A Python file's syntax: where names are bound, and its text with some expressions replaced."""

from __future__ import annotations

import ast
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from airflow_sky.spec.shell import REMOTE_PACKAGE

REBUILD = f"__import__('{REMOTE_PACKAGE}.rebuild', fromlist=['kept'])"  # that module, in a job's code
WITHHELD = REBUILD.replace("rebuild", "withheld")
Function = ast.FunctionDef | ast.AsyncFunctionDef
_SCOPES = Function | ast.ClassDef | ast.Lambda | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


class SourceFile:
    """A parsed file, and the package that its relative imports start from. Raises `SyntaxError`."""

    def __init__(self, path: str, text: str, package: str | None) -> None:
        self.path, self.text, self.package, self.tree = path, text, package, ast.parse(text, path)
        self._lines = text.encode().split(b"\n")  # a node's columns count bytes
        self.bindings, self.reads = functools.cache(self._bindings), functools.cache(self._reads)

    @functools.cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        return {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}

    @functools.cached_property
    def postpones_annotations(self) -> bool:
        futures = (it for it in self.tree.body if isinstance(it, ast.ImportFrom) and it.module == "__future__")
        return any(alias.name == "annotations" for it in futures for alias in it.names)

    @functools.cached_property
    def definitions(self) -> dict[tuple[str, int | None], list[Any]]:
        """The functions and lambdas by name and first line, and the classes by name and None."""
        found: dict[tuple[str, int | None], list[Any]] = defaultdict(list)
        for node in ast.walk(self.tree):
            if isinstance(node, Function | ast.Lambda | ast.ClassDef):
                line = None if isinstance(node, ast.ClassDef) else first_line(node)
                found[getattr(node, "name", "<lambda>"), line].append(node)
        return found

    @functools.cached_property
    def declared_global(self) -> dict[str, set[str]]:
        """The globals that functions may assign to, each with the names of those functions."""
        found: dict[str, set[str]] = {}
        for node in (it for it in ast.walk(self.tree) if isinstance(it, ast.Global)):
            for name in node.names:
                found.setdefault(name, set()).update(it.name for it in self.around(node) if isinstance(it, Function))
        return found

    @functools.cached_property
    def aliases(self) -> dict[str, str]:
        """What each ``as`` of an import stands for, by the last part of its name."""
        found = (it for it in ast.walk(self.tree) if isinstance(it, ast.alias))
        return {it.asname: it.name.rpartition(".")[2] for it in found if it.asname}

    def where(self, node: Any) -> str:
        return f"{self.path}, line {node.lineno}"

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yield the nodes that hold this one, from the inside out."""
        while node in self.parents:
            yield (node := self.parents[node])

    def qualname(self, node: ast.ClassDef) -> str:
        outer = [it for it in self.around(node) if isinstance(it, Function | ast.ClassDef)]
        names = [it.name if isinstance(it, ast.ClassDef) else f"{it.name}.<locals>" for it in reversed(outer)]
        return ".".join([*names, node.name])

    def between(self, start: tuple[int, int], node: Any, replacements: Mapping[Any, str]) -> str:
        """Return the text from a line and column to the node's end. No line changes its number."""
        pieces = []
        for part in sorted(replacements, key=lambda it: (it.lineno, it.col_offset)):
            lines = "\n" * (part.end_lineno - part.lineno)
            pieces += [self._cut(start, (part.lineno, part.col_offset)), f"({replacements[part]}{lines})"]
            start = part.end_lineno, part.end_col_offset
        return "".join([*pieces, self._cut(start, (node.end_lineno, node.end_col_offset))])

    def excerpt(self, parts: Iterable[tuple[Any, int]]) -> str:
        """Return a file that has only these nodes, each from a line on, at their places and in their scopes."""
        lines: dict[int, str] = {}
        for node, line in sorted(parts, key=lambda it: (it[1], -it[0].end_lineno)):
            if line in lines:
                continue
            statements = [it for it in (node, *self.around(node)) if isinstance(it, ast.stmt)]
            if isinstance(node, ast.expr):
                text = f"{self._indent(statements[0])}({self.between((line, node.col_offset), node, {})})"
            else:
                text = b"\n".join(self._lines[line - 1 : node.end_lineno]).decode()
            lines |= enumerate(text.split("\n"), line)
            for inner, outer in itertools.pairwise(statements):
                if self._indent(inner) != self._indent(outer):
                    holder = self.parents[inner]
                    bodies = (getattr(holder, it, ()) for it in ("orelse", "finalbody", "body"))
                    first = next(it[0] for it in bodies if it and it[0].lineno <= inner.lineno)
                    head = f"{'class' if isinstance(outer, ast.ClassDef) else 'def'} {getattr(outer, 'name', '')}():"
                    head = head if hasattr(outer, "name") else "if True:"
                    lines.setdefault(first_line(first) - 1, self._indent(outer) + head)
        return "".join(f"{lines.get(at + 1, '')}\n" for at in range(max(lines, default=1)))

    def _indent(self, statement: ast.stmt) -> str:
        line = self._lines[statement.lineno - 1]
        return line[: len(line) - len(line.lstrip())].decode()

    def _cut(self, start: tuple[int, int], end: tuple[int, int]) -> str:
        lines = self._lines[start[0] - 1 : end[0]]
        lines[-1] = lines[-1][: end[1]]
        return b"\n".join(lines)[start[1] :].decode()

    def _bindings(self, scope: Any) -> dict[str, list[Any]]:
        """Return, by name, the statements that bind it in a module, a class or a function."""
        found: dict[str, list[Any]] = defaultdict(list)
        for argument in parameters(scope) if isinstance(scope, Function) else ():
            found[argument.arg].append(argument)
        for node in in_scope(scope):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for name in dict.fromkeys(it.asname or it.name.partition(".")[0] for it in node.names):
                    found[name].append(node)
            elif isinstance(node, Function | ast.ClassDef):
                found[node.name].append(node)
            elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
                found[node.id].append(next(it for it in self.around(node) if isinstance(it, ast.stmt)))
        return dict(found)

    def _reads(self, scope: Any) -> dict[str, list[ast.Name]]:
        """Return, by name, the nodes that read it in a scope's own body."""
        found: dict[str, list[ast.Name]] = defaultdict(list)
        for node in in_scope(scope):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                found[node.id].append(node)
        return found


def first_line(node: Any) -> int:
    """Return the line on which a node starts, with its decorators."""
    return int(min(it.lineno for it in (node, *getattr(node, "decorator_list", ()))))


def in_scope(scope: Any) -> Iterator[Any]:
    """Yield the nodes of a scope's body, without the bodies of the scopes in it."""
    left = list(reversed(scope.body))
    while left:
        yield (node := left.pop())
        inner = getattr(node, "decorator_list", []) if isinstance(node, _SCOPES) else ast.iter_child_nodes(node)
        left += reversed(list(inner))


def parameters(function: Function | ast.Lambda) -> list[ast.arg]:
    given = function.args
    return list(filter(None, [*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg]))


def assigned(statements: list[Any]) -> ast.expr | None:
    """Return the expression of a name whose only binding is ``name = expression``."""
    if len(statements) != 1 or not isinstance(statement := statements[0], ast.Assign | ast.AnnAssign):
        return None
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    return statement.value if len(targets) == 1 and isinstance(targets[0], ast.Name) else None


def is_literal(node: ast.expr, value: Any) -> bool:
    """Return whether an expression simply writes this value out."""
    try:
        written = repr(ast.literal_eval(node))
        return not is_over(value, len(written)) and written == repr(value)
    except (TypeError, ValueError):
        return False


def is_over(value: Any, limit: int) -> bool:
    """Return whether a value surely takes more characters than this. It is neither copied nor read to its end."""
    left = [value]
    while left and limit >= 0:
        item = left.pop()
        if isinstance(item, str | bytes | bytearray | dict | list | tuple | set | frozenset):
            limit -= len(item)
            if limit >= 0 and not isinstance(item, str | bytes | bytearray):
                left += [*item, *item.values()] if isinstance(item, dict) else item
        elif type(item).__module__.startswith(("numpy", "pandas")) and isinstance(getattr(item, "size", None), int):
            limit -= item.size
    return limit < 0


def kept_expression(key: str) -> str:
    """Return the expression that gives, in the job, a value that was computed in Airflow."""
    return f"{REBUILD}.kept({key!r})"


def absolute(module: str | None, level: int, package: str | None) -> str:
    """Return the module that ``from <level dots><module> import`` means in a package."""
    parts = (package or "").split(".")
    return ".".join(filter(None, [*(parts[: len(parts) - level + 1] if level else ()), module]))
