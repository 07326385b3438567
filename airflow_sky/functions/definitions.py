"""Sends the functions and classes of a DAG file as their source, each with the names that it uses."""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import os
import re
from collections.abc import Iterator
from types import CellType, FunctionType, ModuleType
from typing import Any, Protocol

from airflow_sky.errors import SkyConfigError
from airflow_sky.functions import names
from airflow_sky.functions.kept import environment_reads, is_data
from airflow_sky.functions.modules import LocalModules, is_airflows
from airflow_sky.functions.source import Function, SourceFile, assigned, is_literal, kept_expression, parameters
from airflow_sky.functions.steps import Defined, Steps
from airflow_sky.remote.encoding import Uncarriable, tagged
from airflow_sky.remote.rebuild import compile_definition

_VALUE = "_sky_value"
_READS_ANNOTATIONS = re.compile(r"get_type_hints|get_annotations|__annotations__|signature\(")
_FINDS_SUBCLASSES = re.compile("__init_subclass__|__subclasses__|metaclass=(?!(abc.)?ABCMeta)")
_MISSING = object()


class Values(Protocol):
    is_spare: bool

    def encode(self, value: Any) -> Any: ...

    def named(self, name: str, value: Any, statements: list[Any], line: int) -> Any: ...

    def imported(self, name: str, statements: list[Any], value: Any = ...) -> Any: ...


class Definitions:
    """Finds an object's definition in the DAG file, and adds the steps that run it in the job.

    What a definition has computed, such as a default or a class's constant, is replaced by the value that it got.
    """

    def __init__(
        self, source: SourceFile, namespace: dict[str, Any], steps: Steps, modules: LocalModules, values: Values
    ) -> None:
        self._source, self._namespace = source, namespace
        self._steps, self._modules, self._values = steps, modules, values
        self._quoted: set[Any] = set()
        self._reads_annotations = bool(_READS_ANNOTATIONS.search(self._source.text))
        self._finds_subclasses = bool(_FINDS_SUBCLASSES.search(self._source.text))

    def owns(self, value: Any) -> bool:
        """Return whether a value is a function that is written in the file."""
        is_function = type(value) is FunctionType and value.__globals__ is self._namespace
        return is_function and value.__code__.co_filename == self._source.path

    def node_of(self, function: FunctionType) -> Any:
        """Return the `def` or the lambda of a function that the file owns."""
        code = function.__code__
        found = self._source.definitions[code.co_name, code.co_firstlineno]
        if not found:
            raise SkyConfigError(f"{code.co_name} is no longer at its place in {code.co_filename}. Run the task again.")
        if len(found) > 1:  # lambdas, which Python 3.10 cannot tell apart
            spans = set(code.co_positions()) if hasattr(code, "co_positions") else set()
            starts = {(line, column) for line, _, column, end in spans if end}
            found = [it for it in found if starts and min(starts) >= _start(it.body) and max(starts) < _end(it.body)]
        if not found:
            raise Uncarriable("is one of several lambdas on a line")
        return found[-1]

    def add_function(self, function: FunctionType) -> None:
        """Add a function as it is, without its decorators: whatever they have done is in the objects around it."""
        node = self.node_of(function)
        self._define(function, node, self._signature(node, function, may_quote=True), [function], [])
        changed = {it: getattr(function, it) for it in ("__name__", "__qualname__", "__doc__")}
        is_as_written = function.__qualname__ == function.__code__.co_name and not hasattr(function, "__wrapped__")
        self._set_attributes(function, {**({} if is_as_written else changed), **vars(function)})

    def add_decorated(self, value: Any, statements: list[Any], is_outermost: bool) -> bool:
        """Add what decorators from elsewhere have made of a function, if the value is that."""
        layers = list(_layers(value))
        if self.owns(layers[-1]) and len(layers) > 1:
            node = self.node_of(layers[-1])
        elif len(statements) == 1 and isinstance(statements[0], Function):
            node = statements[0]
        else:
            return False
        written = getattr(node, "decorator_list", [])
        ours = [at for at, it in enumerate(written) if self._is_of_airflow(it)]
        decorators = written[ours[-1] + 1 :] if ours else written
        if len(decorators) < max(1, len(layers) - 1):
            return False
        if statements:
            self.check_unchanged(node.name, node)
        live = [it for it in layers[-1:] if self.owns(it)]
        replacements = self._signature(node, live[0], may_quote=False) if live else {}
        self._define(value, node, replacements, live, decorators if is_outermost else decorators[1 - len(layers) :])
        return True

    def add_class(self, cls: type) -> bool:
        """Add a class, if the file has a `class` statement for it."""
        methods = [it for member in vars(cls).values() for it in _functions(member) if self.owns(it)]
        nodes = self._source.definitions[cls.__name__, None]
        nodes = [it for it in nodes if self._source.qualname(it) == cls.__qualname__]
        if len(nodes) > 1:
            lines = {it.__code__.co_firstlineno for it in methods}
            nodes = [it for it in nodes if any(it.lineno < line <= _end(it)[0] for line in lines)]
            if len(nodes) != 1:
                raise Uncarriable("is one of several classes of that name")
        if not nodes:
            return False
        self._define(cls, node := nodes[0], self._members(node, cls), methods, node.decorator_list)
        above: list[Any] = [self._source.parents[it] for it in self._source.reads(self._source.tree)[cls.__name__]]
        added = [it.attr for it in above if isinstance(it, ast.Attribute) and isinstance(it.ctx, ast.Store)]
        more = {"__qualname__": cls.__qualname__} if "." in cls.__qualname__ else {}
        self._set_attributes(cls, {name: vars(cls)[name] for name in added if name in vars(cls)} | more)
        if self._finds_subclasses:
            children: list[type] = type.__subclasses__(cls)
            for child in (it for it in children if it.__module__ == cls.__module__):
                self._steps.when_possible(functools.partial(self._values.encode, child))  # a registry may hold it
        return True

    def add_assignment(self, value: Any, name: str, statements: list[Any]) -> bool:
        """Add an object that cannot be sent by the assignment that has made it, if that alone has."""
        if not (expression := assigned(statements)) or name in self._source.declared_global:
            return False
        self.check_unchanged(name, statements[0])
        self._define(value, expression, {}, [], [])
        return True

    def add_global(self, name: str) -> None:
        """Add a global that no definition shows the need for."""
        statements = self._source.bindings(self._source.tree).get(name)
        self._bind_global(names.Use(name, statements[0].lineno if statements else 1, False, False))

    def check_unchanged(self, name: str, statement: ast.stmt) -> None:
        if change := names.first_change(self._source, name, statement, self._namespace):
            raise SkyConfigError(
                f"{self._source.where(change)} may change {name}, which a job can only make anew, as line "
                f"{statement.lineno} does. Make it in a function, and call that from the task's function."
            )

    def _define(
        self, value: Any, node: Any, replacements: dict[ast.expr, str], live: list[Any], decorators: list[ast.expr]
    ) -> None:
        if isinstance(node, ast.expr):
            line, name = node.lineno, _VALUE
            text = f"{_VALUE} = ({self._source.between(_start(node), node, replacements)})"
        else:
            line, name = decorators[0].lineno if decorators else node.lineno, node.name
            text = self._source.between((line, 0), node, replacements)
        closure = {
            name: cell for it in live for name, cell in zip(it.__code__.co_freevars, it.__closure__ or (), strict=True)
        }
        scopes = [it for it in self._source.around(node) if isinstance(it, Function)]
        variables = {name: scope for scope in reversed(scopes) for name in self._source.bindings(scope)}
        cells = sorted({*variables, *closure} - ({"__class__"} if isinstance(value, type) else set()))
        code = compile_definition(
            text, name, cells or None, self._source.path, line, self._source.postpones_annotations
        )
        numbers = {
            it: self._steps.cell(id(closure[it]) if it in closure else (variables[it], it)) for it in code.co_freevars
        }

        def bind(use: names.Use) -> None:
            if not use.is_cell:
                self._bind_global(use)
                return
            statements = self._source.bindings(variables[use.name])[use.name] if use.name in variables else []
            encode = functools.partial(self._cell_value, use, closure.get(use.name), statements)
            self._steps.bind("cell", numbers[use.name], encode)

        uses = list(names.uses(code))
        uses += [names.Use(it, line, False, False) for it in names.names_in_queries(node) if it in self._namespace]
        for use in (it for it in uses if it.is_early):
            bind(use)
        for use in self._annotation_uses(node, isinstance(node, Function) and bool(decorators)):
            self._steps.when_possible(functools.partial(self._bind_global, use))
        if not isinstance(node, Function | ast.Lambda) or decorators or any(it.is_early for it in uses):
            self._steps.catch_up()
        self._steps.add("define", value, text, name, numbers if cells else None)
        self._steps.defined.append(Defined(node, line, value, frozenset(self._quoted.intersection(replacements))))
        self._modules.read(self._source, [*decorators, *node.body] if isinstance(node, Function) else [node])
        if self._namespace.get(name) is value:  # so that `pickle` finds it, for another process of the job
            uses.append(names.Use(name, line, False, False))
        self._steps.later([functools.partial(bind, it) for it in uses if not it.is_early])

    def _bind_global(self, use: names.Use) -> None:
        name = use.name
        if name in self._namespace:
            statements = self._source.bindings(self._source.tree).get(name, [])
            self._steps.bind(
                "global", name, lambda: self._values.named(name, self._namespace[name], statements, use.line)
            )
        elif not (hasattr(builtins, name) or self._values.is_spare) and name not in self._source.declared_global:
            raise SkyConfigError(f"{self._source.path}, line {use.line}: the name {name} is not defined.")

    def _cell_value(self, use: names.Use, cell: CellType | None, statements: list[Any]) -> Any:
        try:
            value = _MISSING if cell is None else cell.cell_contents
        except ValueError:  # it is empty
            value = _MISSING
        if value is not _MISSING:
            return self._values.named(use.name, value, statements, use.line)
        if imported := self._values.imported(use.name, statements):
            return imported
        if self._values.is_spare:
            return tagged("standin", f"{use.name} was a variable of a function that has ended.", None)
        raise SkyConfigError(
            f"{self._source.path}, line {use.line}: {use.name} was a variable of a function that has ended, so its "
            "value is gone. Define it at the top level of the file."
        )

    def _annotation_uses(self, node: Any, has_decorators: bool) -> list[names.Use]:
        found = list(names.annotation_names(node))
        if self._reads_annotations or has_decorators:
            found += names.in_annotations(node)
        known = [name for name in found if not is_of_airflow(self._namespace.get(name))]
        return [names.Use(name, node.lineno, False, False) for name in known if name in self._namespace]

    def _signature(self, node: Any, function: Any, may_quote: bool) -> dict[ast.expr, str]:
        """Keep the defaults' values. Turn annotations that the file does not read into text, which cannot fail."""
        keywords = zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)
        defaults = [*zip(node.args.defaults, function.__defaults__ or (), strict=False)]
        defaults += [(it, function.__kwdefaults__[argument.arg]) for argument, it in keywords if it]
        replacements = self._kept(defaults)
        if may_quote and not self._reads_annotations and not self._source.postpones_annotations:
            written = [*(it.annotation for it in parameters(node)), getattr(node, "returns", None)]
            quoted = {it: repr(ast.unparse(it)) for it in written if it and not isinstance(it, ast.Constant)}
            replacements |= quoted
            self._quoted.update(quoted)
        return replacements

    def _members(self, node: ast.ClassDef, cls: type) -> dict[ast.expr, str]:
        pairs = list(zip(node.bases, cls.__bases__, strict=False)) if "<locals>" in cls.__qualname__ else []
        pairs = [it for it in pairs if getattr(it[0], "id", None) == it[1].__name__]
        replacements: dict[ast.expr, str] = {}
        for name, statements in self._source.bindings(node).items():
            member, expression = vars(cls).get(name, _MISSING), assigned(statements)
            is_field = isinstance(expression, ast.Call) and ast.unparse(expression.func).lower().endswith("field")
            if expression and not is_field and not name.startswith("__") and is_data(member):
                pairs.append((expression, member))
            elif len(statements) == 1 and isinstance(statements[0], Function):
                for method in [it for it in _functions(member) if self.owns(it) and it.__code__.co_name == name][:1]:
                    replacements |= self._signature(statements[0], method, not statements[0].decorator_list)
        replacements |= self._kept(pairs)
        reads = environment_reads(node, replacements)  # such as in the default of a model's field
        return replacements | self._kept([(read, os.environ[name]) for read, name in reads if name in os.environ])

    def _kept(self, pairs: list[tuple[Any, Any]]) -> dict[ast.expr, str]:
        """Return what to put in place of expressions. One whose value cannot be sent is left to run again."""
        replacements = {}
        for expression, value in (it for it in pairs if not is_literal(*it)):
            try:
                with self._steps.trial(Uncarriable):
                    replacements[expression] = kept_expression(self._steps.keep(self._values.encode(value)))
            except Uncarriable as error:
                if type(error) is not Uncarriable and is_data(value):  # it is too large, and may not come out the same
                    raise
        return replacements

    def _set_attributes(self, owner: object, attributes: dict[str, Any]) -> None:
        def add(name: str) -> None:
            self._steps.add("attribute", owner, name, self._values.encode(attributes[name]))

        for name in attributes:
            self._steps.when_possible(functools.partial(add, name))

    def _is_of_airflow(self, decorator: ast.expr) -> bool:
        """Return whether a decorator is, or is likely to stand for, one of Airflow's."""
        first = next(
            (it.id for it in ast.walk(decorator) if isinstance(it, ast.Name) and _start(it) == _start(decorator)), ""
        )
        value = self._namespace.get(first)
        value = value.func if isinstance(value, functools.partial) else value
        mentions_sky = "sky" in getattr(getattr(value, "__code__", None), "co_names", ())
        return mentions_sky or is_of_airflow(value) or ".sky" in ast.unparse(decorator).partition("(")[0]


def is_of_airflow(value: Any) -> bool:
    """Return whether a value is one of Airflow's modules, classes, functions or objects."""
    if isinstance(value, ModuleType):
        return is_airflows(value.__name__)
    return is_airflows(value.__module__ if isinstance(value, type | FunctionType) else type(value).__module__)


def _layers(value: Any) -> Iterator[Any]:
    """Yield a callable, and each one that it wraps."""
    for _ in range(100):
        yield value
        if not callable(value) or (value := inspect.getattr_static(value, "__wrapped__", None)) is None:
            return


def _functions(member: Any) -> list[FunctionType]:
    """Return the functions behind a class's member."""
    found = [inspect.getattr_static(member, "func", None), member]
    if isinstance(member, property | staticmethod | classmethod):
        found = [getattr(member, name, None) for name in ("fget", "fset", "fdel", "__func__")]
    return [layer for it in found for layer in _layers(it) if type(layer) is FunctionType]


def _start(node: ast.expr) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _end(node: Any) -> tuple[int, int]:
    return node.end_lineno, node.end_col_offset
