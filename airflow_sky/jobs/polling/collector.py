"""Keeps Python's garbage collector from stalling a triggerer that holds more triggers than Airflow's default allows.

A full collection visits every object of every waiting trigger, and with 10,000 it blocks the loop for half a second.
Frozen objects are not visited. They are still freed when nothing refers to them, unless they are part of a cycle.
"""

from __future__ import annotations

import gc

_CROWD, _BATCH = 1000, 250
_TURNOVER = 3  # frozen cycles are collected when this many times the triggers that are left have come


class Freezer:
    """Counts the triggers of a process, and freezes its objects in batches while there are many."""

    def __init__(self) -> None:
        self._waiting = self._arrived = 0
        self._has_frozen = False

    def __enter__(self) -> None:
        self._waiting, self._arrived = self._waiting + 1, self._arrived + 1
        if self._waiting > _CROWD and self._arrived % _BATCH == 0:
            if self._has_frozen and self._arrived > _TURNOVER * self._waiting:
                self._thaw()
                gc.collect()
            gc.freeze()
            self._has_frozen = True

    def __exit__(self, *error: object) -> None:
        self._waiting -= 1
        if self._waiting < _CROWD // 2:
            self._thaw()

    def _thaw(self) -> None:
        if self._has_frozen:
            gc.unfreeze()
        self._arrived, self._has_frozen = self._waiting, False


freezer = Freezer()
