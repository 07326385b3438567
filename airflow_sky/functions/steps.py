"""The list of steps by which a job rebuilds a part of a DAG file. `remote/rebuild.py` runs them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from airflow_sky.remote.encoding import tagged


class Cycle(Exception):
    """An object is needed while it is being made."""


class Defined(NamedTuple):
    """A definition that is sent. Its line is apart from its step, as moving a function does not change it."""

    node: Any
    line: int
    value: Any
    quoted: frozenset[Any]  # the annotations that it has as text


class _Work(NamedTuple):
    """The top of a stack that is never changed, so that a trial can put it back at no cost."""

    do: Callable[[], object]
    below: _Work | None


class Steps:
    """Orders the steps. Each object is made once, in a numbered slot, so that it keeps its identity."""

    def __init__(self) -> None:
        self.steps: list[list[Any]] = []
        self.defined: list[Defined] = []
        self.kept: dict[str, Any] = {}
        self._slots: dict[int, tuple[int, Any]] = {}  # by id. The object stays alive, or its id would be used again.
        self._cells: dict[Hashable, int] = {}
        self._bound: dict[tuple[str, str | int], None] = {}
        self._postponed: list[Callable[[], object]] = []
        self._open: set[int] = set()
        self._work: _Work | None = None
        self._floor: _Work | None = None  # the work that was waiting when the current piece began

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

    def bind(self, step: str, target: str | int, encode: Callable[[], Any]) -> None:
        """Give a global or a cell its value, once."""
        if (step, target) not in self._bound:
            node = encode()
            if (step, target) not in self._bound:
                self._bound[step, target] = None
                self.steps.append([step, target, node])

    def cell(self, key: Hashable) -> int:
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

    def later(self, work: list[Callable[[], object]]) -> None:
        """Do this work before any that is waiting, and before the user's code next runs. No stack grows by it."""
        for do in reversed(work):
            self._work = _Work(do, self._work)

    def catch_up(self) -> None:
        """Do what the current piece of work has left for later. This comes before a step that runs the user's code."""
        floor = self._floor
        try:
            while self._work and self._work is not floor:
                do, self._work = self._work
                self._floor = self._work
                self.when_possible(do)
        finally:
            self._floor = floor

    def finish(self) -> None:
        self.catch_up()
        while self._postponed:
            work, self._postponed = self._postponed, []
            for do in work:
                do()
                self.catch_up()

    @contextlib.contextmanager
    def trial(self, *errors: type[Exception]) -> Iterator[None]:
        """Take back all that is added in the block if it raises one of these errors."""
        grown: list[Any] = [self.steps, self.defined, self.kept, self._slots, self._cells, self._bound, self._postponed]
        sizes, work = list(map(len, grown)), self._work
        try:
            yield
        except errors:
            for part, size in zip(grown, sizes, strict=True):
                while len(part) > size:
                    part.popitem() if isinstance(part, dict) else part.pop()
            self._work = work
            raise
