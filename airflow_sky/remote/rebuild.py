"""Rebuilds, step by step, the part of a DAG file that a function uses.

The module that holds it is imported like any other, so a process that `multiprocessing` starts has it too. It has the
name that it has in Airflow and a file with its definitions, since libraries look for both.
"""

from __future__ import annotations
import __future__

import ast
import builtins
import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import json
import linecache
import os
import re
import sys
import time
import types
from pathlib import Path
from typing import Any, Callable

from .airflow_stubs import Unavailable
from .decoding import Decoder
from .encoding import TAG
from .withheld import NotSent, Placeholders, StandIn

MODULE = "airflow_sky_function"  # stands for the module's own name in all that is stored, as that holds a path
OF_A_DAG_FILE = re.compile(r"unusual_prefix_[0-9a-f]+_(.*)")  # Airflow's name: a hash of the path, and the file's stem
FOLDER = Path(__file__).parents[2]  # the call's own. This package is in a zip there.
_STUB = f"__import__({__name__!r}, fromlist=['load']).load(__name__)\n"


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
        self._cells: dict[int, types.CellType] = {}
        self._done, self._lines = 0, iter(self.plan["lines"])
        self._is_spare = self._is_made = False
        self.file = self._shipped(self.plan["shipped_file"])
        self.module: Any = None
        self.placeholders = Placeholders(FOLDER, self.plan["placeholders"], self.plan["shown"] and self.file)

    def make_module(self) -> None:
        plan, name = self.plan, self.plan["module"]
        if plan["shown"]:
            linecache.cache[self.file] = 0, None, [f"{it}\n" for it in plan["shown"].split("\n")], self.file
        loader = importlib.machinery.SourceFileLoader(name, self.file)
        spec: Any = importlib.util.spec_from_file_location(name, self.file, loader=loader)
        self.module = sys.modules[name] = sys.modules[MODULE] = importlib.util.module_from_spec(spec)
        vars(self.module).update(__builtins__=vars(builtins), __package__=plan["package"], __getattr__=self._look_up)
        sys.meta_path.append(self)
        self.placeholders.guard()
        self._run_steps(plan["spare"])
        self._run_steps(plan["on_demand"], is_spare=True)
        self._is_made = True

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """Find the module by the name that it has in another checkout, where a pickle may come from."""
        found = OF_A_DAG_FILE.fullmatch(name)
        if found and found[1] == self.plan["stem"]:
            return importlib.util.spec_from_file_location(name, FOLDER / "names" / f"{MODULE}.py")
        return None

    def decode(self, node: Any) -> Any:
        return self._attempt(super().decode, node) if self._is_spare else super().decode(node)

    def library(self, name: str, is_needed: bool = True) -> Any:
        if (is_needed or name in self.plan["libraries"]) and not importlib.util.find_spec(name):
            from .packages import add_library

            add_library(name)
        return super().library(name, is_needed)

    def _look_up(self, name: str) -> Any:
        """Return a name of the module that only something outside the function's code asks for, such as a pickle."""
        if name not in self.plan["names"] or not self._is_made:
            raise AttributeError(f"module {self.plan['module']!r} has no attribute {name!r}")
        self._run_the_rest()
        if name in vars(self.module):
            return vars(self.module)[name]
        asker = sys._getframe(1).f_code  # noqa: SLF001
        has_default = asker.co_filename.startswith(f"{FOLDER}/files/") and {"getattr", "hasattr"} & {*asker.co_names}
        problem = f"{name} of {self.plan['file']} was not sent to the job. Name it in the function's code."
        raise (NotSent if has_default else AttributeError)(problem)  # `pickle` tries each module for some names

    def _run_the_rest(self) -> None:
        if self._is_made:
            self._is_made = False
            self._run_steps(len(self.plan["steps"]), is_spare=True)
            self._is_made = True

    def _run_steps(self, end: int, is_spare: bool = False) -> None:
        """Run the steps up to ``end``. What a spare step cannot make gets a stand-in."""
        steps, self._is_spare, used = self.plan["steps"][self._done : end], is_spare, StandIn.used
        for step, target, *fields in steps:
            if step == "define":
                self._slots[target] = self._attempt(self._define, next(self._lines), *fields)
            elif step == "slot":
                self._slots[target] = self.decode(fields[0])
            elif step == "global" and not (is_spare and target in vars(self.module) and target != "__doc__"):
                setattr(self.module, target, self.decode(fields[0]))
            elif step == "cell":
                self._cell(target).cell_contents = self.decode(fields[0])
            elif step == "attribute":
                setattr(self._slots[target], fields[0], self.decode(fields[1]))
            elif step != "global":
                getattr(self, f"_{step}")(target, *fields)
        for _, target, node in (it for it in steps if it[0] == "fill"):  # a decorator may have added to it
            self._fill(target, node)
        if is_spare:
            StandIn.used = used  # what has used one is a stand-in itself
        self._done, self._is_spare = end, False

    def _attempt(self, make: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return make(*arguments)
        except Exception as error:
            if not self._is_spare:
                raise
            if isinstance(error, NotSent) and error.marked:  # nothing goes on without that file
                os.utime(error.marked, (0, 0))
            problem = f"The job could not make a part of {self.plan['file']}: {type(error).__name__}: {error}"
            tag = arguments[0].get(TAG, []) if isinstance(arguments[0], dict) else []
            is_module = tag[:1] == ["import"] and tag[2] is None
            return StandIn(problem, "object" if is_module else None, isinstance(error, ModuleNotFoundError))

    def _define(self, line: int, source: str, name: str, cells: Any) -> Any:
        namespace = vars(self.module)
        code = compile_definition(source, name, cells and list(cells), self.file, line, self.plan["lazy"])
        if cells is None:
            exec(code, namespace, own := {})  # type: ignore[var-annotated]
            return own[name]
        return types.FunctionType(code, namespace, closure=tuple(self._cell(cells[it]) for it in code.co_freevars))()

    def _annotations(self, number: int, method: str | None, texts: dict[str, str]) -> None:
        """Give a function, which was defined with its annotations as text, those that this job can evaluate."""
        for key, text in texts.items():
            with contextlib.suppress(Exception):
                function = vars(self._slots[number])[method] if method else self._slots[number]
                if type(value := eval(text, vars(self.module))) is not StandIn:
                    function.__annotations__[key] = value

    def _wraps(self, number: int) -> None:
        with contextlib.suppress(Exception):
            self._slots[number].__annotations__ = self._slots[number].__wrapped__.__annotations__

    def _setting(self, text: str, is_optional: bool) -> None:
        """Run a line of the file's top level. If it is optional, a library that the job lacks needs no setting."""
        StandIn.ignores_settings = is_optional
        exec(text, vars(self.module))
        StandIn.ignores_settings = False

    def _fill(self, number: int, node: Any) -> None:
        container, content = self._slots[number], self.decode(node)
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(content)

    def _cell(self, number: int) -> types.CellType:
        return self._cells.setdefault(number, types.CellType())

    def _slot(self, number: int) -> Any:
        if number not in self._slots:
            self._run_the_rest()
        return self._slots[number]

    def _home(self) -> str:
        return str(self.plan["module"])

    def _standin(self, problem: str, kind: str | None) -> StandIn:
        return StandIn(problem, kind)

    def _attribute(self, owner: Any, path: str) -> Any:
        return functools.reduce(getattr, path.split("."), owner)

    def _import(self, module: str, name: str | None, submodules: list[str]) -> Any:
        for submodule in submodules:
            importlib.import_module(submodule)
        return getattr(__import__(module, fromlist=[name]), name) if name else importlib.import_module(module)

    def _copy(
        self, make: Callable[..., Any], arguments: list[Any], state: Any, items: list[Any], pairs: list[Any]
    ) -> Any:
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

    def _unsent(self, name: str) -> str:
        """Return the worker's own path if this machine has it too, as by a mount, and otherwise its placeholder."""
        top, at, rest = name.split("/", 2)
        real = f"{self.plan['folders'][f'{top}/{at}']}/{rest}"
        return real if os.path.exists(real) else self._shipped(name)

    def _stored(self, digest: str, url: Any = None) -> bytes:
        return (FOLDER / "given" / digest).read_bytes()

    def _unavailable(self, name: str, fields: dict[str, Any]) -> Unavailable:
        return Unavailable(name, fields)


@functools.lru_cache(maxsize=None)
def current_call() -> Call:
    return Call()


def load(name: str) -> None:
    """Put the module in the place of one that is being imported."""
    if current_call().module is None:
        current_call().make_module()
    sys.modules[name] = current_call().module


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
    """Give an attribute of a class or of an instance, or an item of a dict, its kept value."""
    if isinstance(owner, dict):
        owner[name] = settled(owner.get(name), key)
    else:
        (type if isinstance(owner, type) else object).__setattr__(owner, name, settled(vars(owner).get(name), key))


def set_up() -> None:
    """Give this process, and those that it starts, the shipped modules and the variables that the DAG file sets."""
    call, plan = current_call(), current_call().plan
    os.environ.update(plan["variables"])
    time.tzset()
    _write_module(call)
    call.placeholders.lay()
    roots = [str(FOLDER / root) for root in (*plan["roots"], "names")]
    for name, shipped in plan["workdir_first"].items():
        if os.path.exists(f"{name}.py") or os.path.exists(f"{name}/__init__.py"):
            os.rename(FOLDER / shipped, FOLDER / f"{shipped}.unused")
    last = [str(FOLDER / "modules"), str(FOLDER / "code.zip")]  # an image's own Airflow comes before its stand-ins
    sys.path[:] = [*roots, *sys.path, last[0]]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *roots, last[1]]))


def _write_module(call: Call) -> None:
    """Write the file that shows the module's definitions, and what makes an import by any of its names build it."""
    plan, names = call.plan, FOLDER / "names"
    names.mkdir()
    for name in {MODULE, MODULE if plan["is_importable"] else plan["module"]}:
        (names / f"{name}.py").write_text(_STUB)
    file = Path(call.file)
    would_hide = not plan["is_importable"] and (plan["is_name_taken"] or _exists(file.stem))
    if plan["shown"] and not would_hide:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(plan["shown"], "utf-8")
    if plan["is_importable"] or (plan["shown"] and not would_hide):
        import py_compile

        unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH  # Python then runs this, whatever the file holds
        for level in (0, 1, 2):
            cached = importlib.util.cache_from_source(call.file, optimization=level or "")
            py_compile.compile(str(names / f"{MODULE}.py"), cached, invalidation_mode=unchecked)


def _exists(module: str) -> bool:
    return module.isidentifier() and (module in sys.modules or importlib.util.find_spec(module) is not None)
