"""The list of steps by which a job rebuilds a part of a DAG file. `remote/rebuild.py` runs them."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

from airflow_sky.remote.encoding import Uncarriable, tagged


class Cycle(Exception):
    """An object is needed while it is being made."""


class Steps:
    """Orders the steps. Each object is made once, in a numbered slot, so that it keeps its identity."""

    def __init__(self) -> None:
        self.steps: list[list[Any]] = []
        self.lines: list[int] = []  # of the definitions. They are apart, as moving a function does not change it.
        self.kept: dict[str, Any] = {}
        self._slots: dict[int, tuple[int, Any]] = {}  # by id. The object stays alive, or its id would be used again.
        self._cells: dict[Any, int] = {}
        self._bound: set[tuple[str, Any]] = set()
        self._postponed: list[Callable[[], object]] = []
        self._open: set[int] = set()

    def has(self, value: Any) -> bool:
        return id(value) in self._slots

    def slot(self, value: Any, make: Callable[[], None]) -> Any:
        """Return the reference to an object. If it has no slot yet, ``make`` must `add` it."""
        if not self.has(value):
            if id(value) in self._open:
                raise Cycle
            self._open.add(id(value))
            try:
                make()
            finally:
                self._open.remove(id(value))
        return tagged("slot", self._slots[id(value)][0])

    def add(self, step: str, value: Any, *fields: Any) -> None:
        """Add a step that makes or changes an object."""
        self.steps.append([step, self._slots.setdefault(id(value), (len(self._slots), value))[0], *fields])

    def bind(self, step: str, target: Any, encode: Callable[[], Any]) -> None:
        """Give a global or a cell its value, once."""
        if (step, target) not in self._bound:
            node = encode()
            if (step, target) not in self._bound:
                self._bound.add((step, target))
                self.steps.append([step, target, node])

    def cell(self, key: Any) -> int:
        return self._cells.setdefault(key, len(self._cells))

    def keep(self, node: Any) -> str:
        """Return the key under which the job finds a value."""
        self.kept[key := str(len(self.kept))] = node
        return key

    def when_possible(self, work: Callable[[], object]) -> None:
        """Do the work now, or at the end if it needs an object that is being made."""
        try:
            work()
        except Cycle:
            self._postponed.append(work)

    def finish(self) -> None:
        while self._postponed:
            self._postponed.pop(0)()

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """Take back all that is added in the block if a value turns out to be uncarriable."""
        before = {name: copy.copy(value) for name, value in vars(self).items() if name != "_open"}
        try:
            yield
        except Uncarriable:
            vars(self).update(before)
            raise
