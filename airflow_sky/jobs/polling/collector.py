"""Keeps Python's garbage collector from stalling a triggerer that holds many triggers.

A full collection visits every object of every waiting trigger, and with 10,000 it blocks the loop for half a second.
Frozen objects are not visited. They are still freed when nothing refers to them, unless they are part of a cycle.
"""

from __future__ import annotations

import gc

_CROWD, _BATCH = 500, 250  # more triggers than a crowd grow Airflow's heap enough to start a full collection
# Frozen cycles are collected when each trigger has been replaced, or has read its status, this many times.
_TURNOVER, _READS = 3, 1000


class Freezer:
    """Counts the triggers of a process, and freezes its objects in batches while there are many."""

    def __init__(self) -> None:
        self._waiting = self._arrived = self._steps = 0
        self._has_frozen = False

    def __enter__(self) -> None:
        self._waiting, self._arrived = self._waiting + 1, self._arrived + 1
        self.step()

    def __exit__(self, *error: object) -> None:
        self._waiting -= 1
        if self._waiting < _CROWD // 2:
            self._thaw()

    def step(self) -> None:
        """Note that a trigger has made new objects that will last, as it does at its start and at each status read."""
        self._steps += 1
        if self._waiting > _CROWD and self._steps % _BATCH == 0:
            is_due = self._arrived > _TURNOVER * self._waiting or self._steps > _READS * self._waiting
            if is_due:
                self._thaw()
            gc.collect(2 if is_due else 1)
            gc.freeze()
            self._has_frozen = True

    def _thaw(self) -> None:
        if self._has_frozen:
            gc.unfreeze()
        self._arrived, self._steps, self._has_frozen = self._waiting, 0, False


freezer = Freezer()
