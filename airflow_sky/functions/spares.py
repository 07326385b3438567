"""Adds the parts of a DAG file that a function may use although its source does not show it.

They are spares: one that cannot be sent, or that the job cannot make, fails only if it is used.
"""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Iterator, Sequence

from airflow_sky.errors import SkyConfigError
from airflow_sky.functions.definitions import is_of_airflow
from airflow_sky.functions.names import in_annotations
from airflow_sky.functions.objects import Objects
from airflow_sky.functions.source import Function, SourceFile, parameters
from airflow_sky.functions.steps import Cycle, Defined
from airflow_sky.remote.encoding import Uncarriable

_LOADS = re.compile(r"(?i)load|pickle|restore|checkpoint|shelve")
_PICKLERS = {"pickle", "shelve"}
_FOR_AIRFLOW = re.compile(r"callable|callback|macros|filters")


class Spares:
    """Adds them after all that the function surely needs."""

    def __init__(self, objects: Objects) -> None:
        self._objects, self._namespace = objects, objects.namespace
        self._annotated = 0

    def add_used_unseen(self) -> None:
        """Add what annotations name, which libraries read, and every name for code that searches the file."""
        self._add([])
        if self._objects.source.path in self._objects.modules.searched and self._objects.modules.dag_file:
            self._add(["__doc__", *(name for name in self._namespace if not name.startswith("__"))])

    def add_pickled(self) -> None:
        """Add what a pickle may name: the file's classes, and the functions that it passes around."""
        source, module = self._objects.source, self._namespace.get("__name__")
        if not self.may_unpickle or not self._objects.modules.dag_file:
            return
        passed = set(_passed_around(source))
        own = {name: it for name, it in self._namespace.items() if callable(it) and not is_of_airflow(it)}
        own = {name: it for name, it in own.items() if isinstance(it, type) or name in passed}
        with contextlib.suppress(SkyConfigError):  # the job then fails by name, if a pickle has one of them
            self._add([name for name, it in own.items() if getattr(it, "__module__", None) == module])

    def add_settings(self, settings: Sequence[tuple[ast.stmt, bool]]) -> None:
        """Add lines of the file's top level, each with whether it may do without a library that the job lacks."""
        for statement, is_optional in settings:
            names = [it.id for it in ast.walk(statement) if isinstance(it, ast.Name)]
            self._add([name for name in names if name in self._namespace])
            self._objects.steps.steps.append(["setting", ast.unparse(statement), is_optional])

    @property
    def may_unpickle(self) -> bool:
        modules = self._objects.modules
        return bool(modules.packages or modules.imported & _PICKLERS) and any(map(_LOADS.search, modules.mentions))

    def _add(self, names: Sequence[str]) -> None:
        objects, steps, modules = self._objects, self._objects.steps, self._objects.modules
        needs = modules.airflow_import, set(modules.packages), objects.imports_local_modules
        objects.is_spare, done = True, self._annotated
        try:
            with steps.trial(Cycle, SkyConfigError, Uncarriable):
                self._add_globals(names)
                while done < len(steps.defined):
                    self._annotate(steps.defined[done])
                    done += 1
                self._annotated = done
        except (Cycle, Uncarriable) as error:
            raise SkyConfigError(
                f"The function may use any name of {objects.source.path}, and not all can go to a job: one "
                f"{getattr(error, 'problem', 'holds itself')}. Look them up in a dict of your own."
            ) from None
        finally:
            objects.is_spare = False
            modules.airflow_import, modules.packages, objects.imports_local_modules = needs

    def _add_globals(self, names: Sequence[str]) -> None:
        for name in names:
            self._objects.definitions.add_global(name)
            self._objects.steps.finish()

    def _annotate(self, defined: Defined) -> None:
        """Add the names in a definition's annotations, and the step that evaluates those which it has as text."""
        node, steps = defined.node, self._objects.steps
        names = [name for name in in_annotations(node) if name in self._namespace]
        self._add_globals([name for name in names if not is_of_airflow(self._namespace[name])])
        for function in node.body if isinstance(node, ast.ClassDef) else [node]:
            if isinstance(function, Function):
                written = {it.arg: it.annotation for it in parameters(function)} | {"return": function.returns}
                if texts := {key: ast.unparse(it) for key, it in written.items() if it and it in defined.quoted}:
                    steps.add("annotations", defined.value, None if function is node else function.name, texts)
        if self._objects.definitions.owns(defined.value) and hasattr(defined.value, "__wrapped__"):
            steps.add("wraps", defined.value)


def _passed_around(source: SourceFile) -> Iterator[str]:
    """Yield the names that are read other than to be called, or to be handed to Airflow."""
    for node, above in source.parents.items():
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and getattr(above, "func", None) is not node:
            label = getattr(above, "arg", None)
            if isinstance(above, ast.Dict) and node in above.values:
                label = getattr(above.keys[above.values.index(node)], "value", None)
            if not _FOR_AIRFLOW.search(str(label)):
                yield node.id
