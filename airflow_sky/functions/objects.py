"""Chooses how each object that a function uses gets to its job: as an import, a definition, or a value."""

from __future__ import annotations

import ast
import contextlib
import copyreg
import functools
import inspect
import linecache
import os
import sys
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from airflow_sky.errors import SkyConfigError
from airflow_sky.functions.definitions import Definitions, is_of_airflow
from airflow_sky.functions.folders import CodeFolders, is_users_own
from airflow_sky.functions.kept import LARGEST_KEPT, is_data
from airflow_sky.functions.modules import LocalModules, is_airflows
from airflow_sky.functions.source import SourceFile, absolute, is_over
from airflow_sky.functions.steps import Cycle, Steps
from airflow_sky.remote import airflow_stubs
from airflow_sky.remote.encoding import Encoded, Encoder, Uncarriable, tagged
from airflow_sky.remote.rebuild import MODULE, OF_A_DAG_FILE
from airflow_sky.remote.values import texts_in, type_name
from airflow_sky.spec.sensitive import looks_secret

_SCALARS = (type(None), bool, int, float, str)
_BUILT_IN = (*_SCALARS, bytes, dict, frozenset, list, set, tuple)
_ANY = object()


class _OfAirflow(Uncarriable):
    """The value is one of Airflow's own, which making it anew would not help."""


class Objects(Encoder):
    """Encodes values for a job, exactly, and gathers the code that they need."""

    def __init__(
        self, function: Callable[..., object], folders: CodeFolders, holds_secret: Callable[[Any], bool]
    ) -> None:
        super().__init__()
        self.holds_secret = holds_secret
        self.may_hold_tables = False  # whose methods use pandas, even if nothing imports that
        self.is_spare = False  # whether what is added now is only what the function may use
        self._function, self.folders, self._inner = function, folders, inspect.unwrap(function)
        self.namespace: dict[str, Any] = self._inner.__globals__
        self._module = str(self.namespace.get("__name__"))
        self.source = _source_of(self._inner)
        self.steps, self.modules = Steps(), LocalModules(folders, self.source.path)
        self.imports_local_modules = False  # at the file's top level
        self.definitions = Definitions(self.source, self.namespace, self.steps, self.modules, self)
        bound = self.source.bindings(self.source.tree)
        self._names = {
            id(value): name
            for name, value in sorted(self.namespace.items(), key=lambda it: it[0] in bound)
            if not name.startswith("__") and type(value) not in _SCALARS
        }
        self._where = self.source.path

    @property
    def module_name(self) -> str:
        """The name of the file's module in the job. It is the real one, unless that would hide another module."""
        return self._module if self.is_importable or OF_A_DAG_FILE.fullmatch(self._module) else MODULE

    @property
    def is_importable(self) -> bool:
        """Whether the file is a local module, which the job rebuilds in part."""
        file = self.folders.module(self._module)
        return bool(file and file.path == self.source.path and self.modules.dag_file)

    def send(self, value: Any, name: str) -> Any:
        """Encode the function or one of its arguments, or raise an error that names the part at fault."""
        try:
            node = self.encode(value)
            self.steps.finish()
        except Uncarriable as error:
            advice = "Pass plain data, and make the object in the function"
            raise SkyConfigError(
                f"{self._inner.__name__} cannot be sent to a job: {error.of(name)}. {advice}."
            ) from None
        except Cycle:
            raise SkyConfigError(f"{self._inner.__name__} cannot be sent to a job: {name} holds itself.") from None
        return node

    def encode(self, value: Any) -> Any:
        if type(value) in _SCALARS:
            is_name = value == self._module and OF_A_DAG_FILE.fullmatch(value)  # such as a logger's. It holds a path.
            return tagged("home") if is_name else super().encode(value)
        if name := self._names.get(id(value)):
            return self._in_slot(value, name, self.source.bindings(self.source.tree).get(name, []))
        if self.steps.has(value) or isinstance(value, type | FunctionType) or value is self._function:
            return self._in_slot(value, "", [])
        return super().encode(value)

    def named(self, name: str, value: Any, statements: list[Any], line: int) -> Any:
        """Encode the value of a global or of a closure's variable. A spare one that cannot go gets a stand-in."""
        if not self.is_spare:
            return self._named(name, value, statements, line)
        first, kept = len(self.steps.steps), len(self.steps.kept)
        with contextlib.suppress(SkyConfigError), self.steps.trial(SkyConfigError):
            if not (is_over(value, LARGEST_KEPT) or self._is_airflows_own(value)):
                node = self._named(name, value, statements, line)
                defaults = [self.steps.kept[str(at)] for at in range(kept, len(self.steps.kept))]
                written = [node, [it[2:] for it in self.steps.steps[first:]], defaults]
                if self.holds_secret(written) or _may_be_secret(name, value, written):
                    raise SkyConfigError(name)
                return node
        kind = "object" if is_of_airflow(value) else type(value).__name__ if type(value) in _BUILT_IN else None
        return tagged("standin", f"{name} was not sent to the job. Name it in the function's code.", kind)

    def _is_airflows_own(self, value: Any) -> bool:
        """Return whether a value is of Airflow, and a job has nothing in its place."""
        return is_of_airflow(value) and getattr(value, "__name__", None) not in airflow_stubs.__all__

    def _named(self, name: str, value: Any, statements: list[Any], line: int) -> Any:
        if is_airflows(type(value).__module__) and getattr(value, "function", None) is self._function:
            value, statements = self._function, []  # it calls itself
        self._where = f"{self.source.path}, line {line}"
        try:
            return self.encode(value) if type(value) in _SCALARS else self._in_slot(value, name, statements)
        except _OfAirflow as error:
            advice = "Pass what the function needs of it as an argument, or in `secrets`"
            problem = error.of(name)
        except Uncarriable as error:
            advice = "Make it in a function, and call that from the task's function"
            problem = f"{error.of(name)}, which cannot go to a job"
        raise SkyConfigError(f"{self.source.path}, line {line}: {problem}. {advice}.")

    def imported(self, name: str, statements: list[Any], value: Any = _ANY) -> Any:
        """Return the import that has bound a name to its value, if one has."""
        stars = [it for it in self.source.bindings(self.source.tree).get("*", []) if value is not _ANY]
        for statement in (it for it in statements or stars if isinstance(it, ast.Import | ast.ImportFrom)):
            module, attribute, submodules = _import_of(statement, name, statements, self.source.package)
            found = sys.modules.get(module)
            found = getattr(found, attribute, None) if attribute else found
            if found is None or not (value is _ANY or found is value):
                continue
            if attribute and is_data(found) and self.modules.needs_airflow(module):
                return super().encode(found)
            self._where = self.source.where(statement)
            return self._import(module, attribute, submodules)
        return None

    def _in_slot(self, value: Any, name: str, statements: list[Any]) -> Any:
        def make() -> None:
            try:
                with self.steps.trial(Uncarriable):
                    self._make(value, name, statements)
            except Uncarriable as error:  # its subclasses are for what making the value anew would not mend
                if type(error) is not Uncarriable or not self.definitions.add_assignment(value, name, statements):
                    raise

        return self.steps.slot(value, make)

    def _make(self, value: Any, name: str, statements: list[Any]) -> None:
        node = (name and self.imported(name, statements, value)) or self._reference(value)
        if node:
            self.steps.add("slot", value, node)
        elif self.definitions.owns(value):
            self.definitions.add_function(value)
        elif isinstance(value, type):
            if value.__module__ != self._module or not self.definitions.add_class(value):
                raise Uncarriable(f"is the class {value.__qualname__}, which is made while the DAG is parsed")
        elif type(value) in (dict, list, set):
            # Made empty first: a decorator that fills a registry runs while the registry's classes are made.
            self.steps.add("slot", value, super().encode(type(value)()))
            self.steps.when_possible(lambda: self.steps.add("fill", value, Encoder.encode(self, value)))
        elif is_airflows(type(value).__module__) or not self.definitions.add_decorated(
            value, statements, bool(name) or value is self._function
        ):
            self.steps.add("slot", value, super().encode(value))

    def _reference(self, value: Any) -> Any:
        """Return the way to a module, class or function by its name, unless it must be sent as source."""
        if isinstance(value, ModuleType):
            return self._import(value.__name__)
        if value is os.environ:
            return self._import("os", "environ")
        module, path = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
        if not (callable(value) and isinstance(module, str) and isinstance(path, str)):
            return None
        first, _, rest = path.partition(".")
        is_home = module == self._module
        owner = self.namespace.get(first) if is_home else getattr(sys.modules.get(module), first, None)
        if functools.reduce(lambda it, part: getattr(it, part, None), path.split(".")[1:], owner) is not value:
            return None
        if is_home and not self._goes_whole:
            return tagged("attribute", self.encode(owner), rest) if rest else None
        return tagged("attribute", self._import(module, first), rest) if rest else self._import(module, first)

    @functools.cached_property
    def _goes_whole(self) -> bool:
        """Whether the function is a part of an ordinary local module, which has only been handed to the decorator."""
        file = self.folders.module(self._module)
        is_there = self.namespace.get(self._inner.__name__) is self._function
        if not (file and file.path == self.source.path and is_there) or self.modules.needs_airflow(self._module):
            return False
        self.modules.dag_file = ""
        return True

    def _import(self, module: str, name: str | None = None, submodules: Iterable[str] = ()) -> Any:
        for each in submodules:
            self.modules.use(each, [], self._where)
        if name or not submodules:
            self.modules.use(module, [name] if name else [], self._where)
        self.imports_local_modules |= module in self.modules.shipped
        return tagged("import", module, name, list(submodules))

    def _object(self, value: Any) -> Any:
        if is_airflows(type(value).__module__) and not isinstance(value, Encoded):
            raise _OfAirflow(f"is Airflow's own {type(value).__name__}, which cannot go to a job")
        self.may_hold_tables |= isinstance(value, Encoded) or type(value).__module__.startswith("pandas")
        return super()._object(value)

    def _class(self, cls: type) -> Any:
        node = self.part(cls, "'s class")
        self.steps.catch_up()  # an instance may be hashed, or made by the class's own code
        return node

    def _fields(self, value: Any) -> Iterable[str]:
        return dict.fromkeys([*super()._fields(value), *getattr(value, "__dict__", ())])

    def _other(self, value: Any) -> Any:
        """Take apart an object of Python's own library, or of the user's, as `copy.copy` does."""
        if reference := self._reference(value):
            return reference
        cls = type(value)
        is_known = cls.__module__.partition(".")[0] in sys.stdlib_module_names or cls.__module__ == self._module
        if not (is_known or cls.__module__.startswith("numpy.random.") or self.folders.module(cls.__module__)):
            return super()._other(value)
        try:
            parts = copyreg.dispatch_table[cls](value) if cls in copyreg.dispatch_table else value.__reduce_ex__(2)
        except Exception:
            parts = ""
        if isinstance(parts, str) or (isinstance(value, BuiltinFunctionType) and not parts[1]):
            raise Uncarriable(f"is of type {type_name(value)}")
        make, arguments, state, items, pairs = (*parts, None, None, None)[:5]
        if isinstance(state, dict):
            state = Encoded(
                tagged("dict", self._items(state), [self.part(it, ".{}", key) for key, it in state.items()])
            )
        fields = make, list(arguments or ()), state, list(items or ()), [list(it) for it in pairs or ()]
        node = tagged("copy", *map(self.encode, fields))
        self.steps.catch_up()
        return node


def _may_be_secret(name: str, value: Any, written: Any) -> bool:
    if isinstance(value, type) and is_users_own(value.__module__):
        return any(isinstance(it, str) and looks_secret(member, it) for member, it in vars(value).items())
    texts = set() if callable(value) or isinstance(value, ModuleType) else texts_in(written)
    return any(looks_secret(name, it) or looks_secret(it, "") for it in texts)


def _import_of(
    statement: ast.Import | ast.ImportFrom, name: str, statements: list[Any], package: str | None
) -> tuple[str, str | None, list[str]]:
    """Return the module, the attribute of it, and the submodules that an import statement binds to a name."""
    alias = next((it for it in statement.names if (it.asname or it.name.partition(".")[0]) == name), None)
    if isinstance(statement, ast.ImportFrom):
        return absolute(statement.module, statement.level, package), alias.name if alias else name, []
    if alias and alias.asname:
        return alias.name, None, []
    aliases = (alias for it in statements if isinstance(it, ast.Import) for alias in it.names if not alias.asname)
    return name, None, [it.name for it in aliases if it.name.startswith(f"{name}.") and it.name in sys.modules]


def _source_of(function: FunctionType) -> SourceFile:
    path = function.__code__.co_filename
    linecache.checkcache(path)
    try:
        if lines := linecache.getlines(path, function.__globals__):
            return SourceFile(path, "".join(lines), function.__globals__.get("__package__") or None)
        problem = f"{path} is not a file"
    except SyntaxError as error:
        problem = str(error)
    raise SkyConfigError(f"The source of {function.__name__} cannot be read, and the job needs it: {problem}.")
