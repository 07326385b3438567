"""Rebuilds, step by step, the part of a DAG file that a function uses.

The module that holds it is imported like any other, so a process that `multiprocessing` starts has it too.
"""

from __future__ import annotations
import __future__

import ast
import functools
import importlib
import importlib.util
import json
import linecache
import os
import sys
import types
from pathlib import Path
from typing import Any

from .decoding import Decoder
from .habits import Unavailable

MODULE = "airflow_sky_function"
FOLDER = Path(__file__).parents[2]  # the call's own. This package is in a zip there.


def compile_definition(source: str, name: str, cells: list[str] | None, file: str, line: int, lazy: bool) -> Any:
    """Compile a statement that defines ``name``, at its own line of its own file.

    :param cells: If the statement is in a function, the variables of that. The code is then a closure's.
    :param lazy: Whether its file postpones annotations.
    """
    is_indented = source[0].isspace()
    try:
        tree: Any = ast.increment_lineno(ast.parse("if 1:\n" * is_indented + source, file), line - 1 - is_indented)
    except SyntaxError as error:  # in the job, whose Python may be an earlier one
        raise SyntaxError(error.msg, (file, (error.lineno or 1) + line - 1 - is_indented, None, None)) from None
    tree.body = tree.body[0].body if is_indented else tree.body
    if cells is not None:
        statements, tree = tree.body, ast.parse(f"def _sky({', '.join(cells)}):\n def _sky(): return {name}")
        tree.body[0].body[0].body[:0] = statements
    code = compile(tree, file, "exec", __future__.annotations.compiler_flag if lazy else 0, dont_inherit=True)
    for _ in range(0 if cells is None else 2):
        code = next(it for it in code.co_consts if isinstance(it, types.CodeType))
    return code


class Call(Decoder):
    """The call that this job makes, and the kinds of value that only go to a job."""

    def __init__(self) -> None:
        self.plan: dict[str, Any] = json.loads((FOLDER / "call.json").read_text())
        self._slots: dict[int, Any] = {}
        self._cells: dict[int, Any] = {}

    def fill(self, namespace: dict[str, Any]) -> None:
        """Define in a module's namespace what the function uses."""
        plan, lines = self.plan, iter(self.plan["lines"])
        namespace.update(__file__=self._shipped(plan["shipped_file"]), __package__=plan["package"])
        for step, target, *fields in plan["steps"]:
            if step == "define":
                self._slots[target] = self._define(namespace, next(lines), *fields)
            elif step == "slot":
                self._slots[target] = self.decode(fields[0])
            elif step == "global":
                namespace[target] = self.decode(fields[0])
            elif step == "fill":
                self._fill(target, *fields)
            elif step == "cell":
                self._cell(target).cell_contents = self.decode(fields[0])
            else:
                setattr(self._slots[target], fields[0], self.decode(fields[1]))
        for _, target, node in (it for it in plan["steps"] if it[0] == "fill"):  # a decorator may have added to it
            self._fill(target, node)

    def library(self, name: str, is_needed: bool = True) -> Any:
        if (is_needed or name in self.plan["libraries"]) and not importlib.util.find_spec(name):
            from .packages import add_library

            add_library(name)
        return super().library(name, is_needed)

    def _define(self, namespace: dict[str, Any], line: int, source: str, name: str, cells: Any) -> Any:
        file = self.plan["file"]
        shown = linecache.cache.setdefault(file, (0, None, [], file))[2]  # type: ignore[misc]
        shown += ["\n"] * (line + source.count("\n") - len(shown))
        for at, text in enumerate(source.split("\n"), line - 1):
            shown[at] = shown[at] if shown[at].strip() else f"{text}\n"
        code = compile_definition(source, name, cells and list(cells), file, line, self.plan["lazy"])
        if cells is None:
            exec(code, namespace, own := {})  # type: ignore[var-annotated]
            return own[name]
        return types.FunctionType(code, namespace, closure=tuple(self._cell(cells[it]) for it in code.co_freevars))()

    def _fill(self, number: int, node: Any) -> None:
        container, content = self._slots[number], self.decode(node)
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(content)

    def _cell(self, number: int) -> Any:
        return self._cells.setdefault(number, types.CellType())

    def _slot(self, number: int) -> Any:
        return self._slots[number]

    def _attribute(self, owner: Any, path: str) -> Any:
        return functools.reduce(getattr, path.split("."), owner)

    def _import(self, module: str, name: str | None = None, submodules: Any = ()) -> Any:
        for submodule in submodules:
            importlib.import_module(submodule)
        return getattr(__import__(module, fromlist=[name]), name) if name else importlib.import_module(module)

    def _copy(self, make: Any, arguments: list[Any], state: Any, items: list[Any], pairs: list[Any]) -> Any:
        """Make an object from the parts by which `copy.copy` would."""
        made = make(*arguments)
        if state is not None and hasattr(made, "__setstate__"):
            made.__setstate__(state)
        elif state is not None:
            for part in state if isinstance(state, tuple) else [state]:
                for name, value in (part or {}).items():
                    object.__setattr__(made, name, value)
        for item in items:
            made.append(item)
        for key, value in pairs:
            made[key] = value
        return made

    def _shipped(self, name: str) -> str:
        return f"{FOLDER}/{name}"

    def _stored(self, digest: str, url: Any = None) -> bytes:
        return (FOLDER / "given" / digest).read_bytes()

    def _unavailable(self, name: str, fields: dict[str, Any]) -> Unavailable:
        return Unavailable(name, fields)


@functools.lru_cache(maxsize=None)
def current_call() -> Call:
    return Call()


def kept(key: str) -> Any:
    """Return the value that an expression had when the DAG was parsed. The shipped source has this in its place."""
    return current_call().decode(current_call().plan["kept"][key])


def settled(own: Any, key: str) -> Any:
    """Return a kept value. A container that the job has made takes its content, as others may refer to it."""
    value = kept(key)
    if type(own) is not type(value) or type(own) not in (dict, list, set):
        return value
    if repr(own) != repr(value):
        own.clear()
        (own.extend if isinstance(own, list) else own.update)(value)
    return own


def settle(owner: Any, name: str, key: str) -> None:
    """Give an attribute of a class or of an instance its kept value."""
    (type if isinstance(owner, type) else object).__setattr__(owner, name, settled(vars(owner).get(name), key))


def set_up_imports() -> None:
    """Let this process, and those that it starts, import the shipped modules."""
    plan = current_call().plan
    roots = [str(FOLDER / root) for root in plan["roots"]]
    for name, shipped in plan["workdir_first"].items():
        if os.path.exists(f"{name}.py") or os.path.exists(f"{name}/__init__.py"):
            os.rename(FOLDER / shipped, FOLDER / f"{shipped}.unused")
    last = [str(FOLDER / "modules"), str(FOLDER / "code.zip")]  # an image's own Airflow comes before its stand-ins
    sys.path[:] = [*roots, *sys.path, last[0]]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *roots, last[1]]))
