"""The steps that a job takes for its checkpoint: before its ``run``, beside it and after it."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import time
from pathlib import Path
from typing import Any, Callable

from .checkpoints import Checkpoints, Origin
from .folders import remove
from .inputs import IN_USE_FOR, Spot
from .keeping import Keeper
from .resuming import Finish, Resuming, Start
from .store_urls import StoreUrl
from .transfer import Transfer, TransferError
from .turns import Node

_PATIENCE = 30.0  # with the store, for all but the restore. A save that fails is tried again.
_KILLED = 137


class CheckpointSteps:
    """One node's steps.

    :param path: The checkpoint's folder.
    :param open_store: Takes a patience, and what to tell of a call that is repeated.
    """

    def __init__(
        self,
        scratch: Path,
        plan: dict[str, Any],
        rank: str,
        node: Node,
        path: Path,
        open_store: Callable[[float, Callable[[str], None]], Transfer],
        say: Callable[[str], None],
    ) -> None:
        self._scratch, self._plan, self._rank, self._node, self._path = scratch, plan, rank, node, path
        self._open, self._say = open_store, say
        self._folder, self._origin = StoreUrl(*plan["checkpoint"]["folder"]), Origin(*plan["checkpoint"]["origin"])
        self._started, self._used_at = scratch / "start.json", 0.0
        self._spot = Spot(path, writer=[self._folder, rank, plan["stage"], plan["checkpoint"]["copy_of"]])

    @property
    def has_resumed(self) -> bool:
        return self._started.exists() and bool(Start.decode(json.loads(self._started.read_text())).saved_at)

    def result_if_finished(self) -> list[str | None] | None:
        """Return the result of an earlier start of this job that has run to its end."""
        return self._finish(self._open(self._plan["patience"], self._say)).result()

    def restore(self, has_own_home: bool) -> None:
        """See to it that the folder has the last save and nothing else."""

        def place(name: str, fill: Callable[[Path], object]) -> None:
            if has_own_home:  # where nothing else is, and nobody else looks
                remove(self._path)
                fill(self._path)
            else:
                job = [self._plan["folder"], self._rank, self._plan["stage"], self._node.start, name]
                self._spot.provide(job, lambda: name, lambda it: fill(it) or name, self._say)

        store = self._store(self._open(self._plan["patience"], self._say))
        resuming = Resuming(store, self._origin, self._node, self._path, place, self._say)
        if self._plan["checkpoint"]["copy_of"]:
            resuming.copy()
        else:
            self._started.write_text(json.dumps(resuming.take_over()))

    def keep(self, shell: int) -> None:
        """Save the folder until the shell has written the program's exit code, or has gone."""

        def exit_code() -> int | None:
            if time.time() > self._used_at + IN_USE_FOR / 6:
                self._used_at = time.time()
                self._spot.note_use(self._used_at)
            with contextlib.suppress(OSError, ValueError):
                return int((self._scratch / "code").read_text())
            return None if os.getppid() == shell else _KILLED

        if self._started.exists():
            self._keeper().run(exit_code, self._plan["is_last"])
        self._spot.note_use(0)

    def save_at_the_end(self) -> None:
        """Save the folder of a program that has succeeded, in a job that has failed after that."""
        if self._started.exists() and self._plan["is_last"]:
            self._keeper().finish(0)

    def remove(self, result: list[str | None]) -> None:
        """Remove the checkpoints if this is the last node of the last stage to succeed. It never fails the job."""
        if self._plan["is_last"] and not self._plan["checkpoint"]["copy_of"]:
            try:
                if self._finish(self._open(_PATIENCE, self._say)).note(result, self._folder / self._rank):
                    self._say("the job has succeeded, so its checkpoints are removed.")
            except TransferError as error:
                self._say(f"the checkpoints could not be removed: {error}. `airflow-sky forget` does that.")

    def _store(self, transfer: Transfer) -> Checkpoints:
        rank, stage = self._plan["checkpoint"]["copy_of"] or (self._rank, self._plan["stage"])
        return Checkpoints(transfer, self._folder, rank, stage)

    def _finish(self, transfer: Transfer) -> Finish:
        return Finish(transfer, StoreUrl(*self._plan["folder"]) / self._rank, self._node)

    def _keeper(self) -> Keeper:
        store, start = self._store(self._open(_PATIENCE, lambda _: None)), json.loads(self._started.read_text())
        job = self._origin, self._plan["try_number"], self._node
        return Keeper(store, Start.decode(start), *job, self._path, self._scratch / "aside", self._say_beside)

    def _say_beside(self, message: str) -> None:
        """Say something on a line of its own, unless the program is in the middle of its result."""
        with contextlib.ExitStack() as held:
            try:
                fcntl.flock(held.enter_context(open(self._scratch / "result.lock", "a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:  # any other means that the disk has no locks
                if isinstance(error, BlockingIOError):
                    return
            with contextlib.suppress(OSError):
                os.write(1, f"\nairflow-sky: {message}\n".encode(errors="backslashreplace"))
