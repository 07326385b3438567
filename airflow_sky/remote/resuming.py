"""Puts a checkpoint back in place before a job's ``run``, and removes it when the job has succeeded."""

from __future__ import annotations

import contextlib
import json
import time
import uuid
from collections import Counter
from pathlib import Path
from typing import Any, Callable, NamedTuple

from .checkpoints import Checkpoints, Kept, Origin, Save, age, remove_all
from .folders import make_folder
from .settling import Entry, State, scan
from .store_urls import StoreUrl
from .transfer import Damaged, Transfer
from .turns import Node, Turn, TurnLost

Place = Callable[[str, Callable[[Path], object]], None]  # has a function fill a new folder, for the checkpoint's path


class Start(NamedTuple):
    """What a start of a job has found, for the process that goes on saving."""

    number: int  # of its turn. A start with a higher one takes over.
    line: str
    saved_at: float  # 0 if it has started afresh
    state: State
    own: dict[str, Kept]  # the entries that this node is to keep in later saves
    habits: list[dict[str, int]]

    @classmethod
    def decode(cls, stored: Any) -> Start:
        number, line, saved_at, state, own, habits = stored
        state, own = {name: Entry(*it) for name, it in state.items()}, {name: Kept(*it) for name, it in own.items()}
        return cls(number, line, saved_at, state, own, habits)


class Resuming:
    """One node's part in choosing the save that all nodes of a job start from."""

    def __init__(
        self, store: Checkpoints, origin: Origin, node: Node, path: Path, place: Place, say: Callable[[str], None]
    ) -> None:
        self._store, self._origin, self._node, self._path, self._place = store, origin, node, path, place
        self._say, self._tell = say, say if node.rank == 0 else lambda message: None

    def take_over(self) -> Start:
        """Restore the newest save that every node gets whole, and stop any earlier start from saving."""
        while True:
            turn = Turn(self._store.transfer, self._store.starts, self._node, lambda: False)
            with contextlib.suppress(TurnLost), turn.taken():
                names, why, line = turn.meet(None, lambda nodes: [self._choose()] * len(nodes))
                for name in names:
                    save = self._restore(name)
                    if turn.meet(bool(save), lambda each: [all(each)] * len(each)) and save:
                        return self._resumed(turn.number, save)
                    if self._node.rank == 0:  # or it would count as one of the two that are kept
                        self._store.remove(name, turn.hold)
                self._start_afresh(why)
                return Start(turn.number, line, 0.0, scan(self._path), {}, [])

    def copy(self) -> None:
        """Restore the newest save that is whole, and change nothing in the store."""
        names, why, _ = self._choose()
        if save := next(filter(None, map(self._restore, names)), None):
            self._resumed(0, save)
        else:
            self._start_afresh(why)

    def _choose(self) -> tuple[list[str], str, str]:
        saves, why = self._store.choose(self._origin)
        for name in (name for name, it in self._store.saves().items() if it is None):
            self._tell(f"the checkpoint {self._store.kept / 'saves' / name} is damaged, and is passed over.")
        return list(saves), why, uuid.uuid4().hex

    def _restore(self, name: str) -> Save | None:
        if save := self._store.saves().get(name):
            try:
                self._place(name, lambda path: self._store.fetch(save, self._node.rank, path))
                return save
            except Damaged as error:
                self._say(f"the checkpoint of {age(time.time() - save.at)} is passed over, as {error}.")
        return None

    def _resumed(self, number: int, save: Save) -> Start:
        rank, parts = self._node.rank, save.parts
        is_new = save.origin.execution != self._origin.execution
        why = ", as its last job did not succeed and it is made of the same things" if is_new else ""
        what = f"try {save.try_number}, saved {age(time.time() - save.at)} ({save.manifest(rank).amount})"
        self._tell(f"the task resumes from the checkpoint of {what}{why}.")
        own = dict(parts[rank].entries) if rank < len(parts) else {}
        if rank == 0:  # it keeps what nodes have written that this start does not have
            others = {name for part in parts[1 : self._node.of] for name in part.entries}
            own = {name: it for name, it in save.entries().items() if name in own or name not in others}
        habits = parts[rank].habits if rank < len(parts) else []
        return Start(number, save.line, save.at, scan(self._path), own, habits)

    def _start_afresh(self, why: str) -> None:
        self._place("afresh", make_folder)
        self._tell(f"the task starts afresh: {why}.")


class Finish:
    """Notes which nodes of a start have run to their end. Only when all have may the checkpoints go.

    A job can still be preempted after that, and must then not start from nothing.
    """

    def __init__(self, transfer: Transfer, launch: StoreUrl, node: Node) -> None:
        self._transfer, self._folder, self._node = transfer, launch / "finished.nodes", node

    def result(self) -> list[str | None] | None:
        """Return the result, as a `Record` has it, if all nodes of one start have finished."""
        marks = (it.partition("/") for it in self._transfer.list(self._folder))
        for start, count in Counter(start for start, _, rank in marks if rank.isdigit()).items():
            if count >= self._node.of:
                return list(json.loads(self._transfer.read(self._folder / start / 0) or b"[]"))
        return None

    def note(self, result: list[str | None], checkpoints: StoreUrl) -> int | None:
        """Note that this node has finished. The last one removes the checkpoints, and gets their size."""
        self._transfer.write(self._folder / self._node.start / self._node.rank, json.dumps(result).encode())
        return None if self.result() is None else remove_all(self._transfer, checkpoints)
