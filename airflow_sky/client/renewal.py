"""Reads a connection again when it has stopped working, since tokens are rotated and servers move."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import anyio

from airflow_sky.client.retry import Log, best_effort

T = TypeVar("T")

_INTERVAL = 10.0
_PATIENCE = 60.0


class Renewal(Generic[T]):
    """Holds what a connection said when it was last read. However many calls fail, it is read once in a while."""

    def __init__(self, value: T, read: Callable[[], Awaitable[T]] | None = None) -> None:
        self.value, self._read = value, read
        self._lock: anyio.Lock | None = None
        self._read_at = -math.inf

    async def renew(self, log: Log) -> None:
        """Read the connection again, unless that was just done. A read that fails changes nothing."""
        if self._read is None:
            return
        self._lock = self._lock or anyio.Lock()
        async with self._lock:
            if anyio.current_time() < self._read_at + _INTERVAL:
                return
            with best_effort(log, "The connection could not be read again."), anyio.fail_after(_PATIENCE):
                self.value = await self._read()
            self._read_at = anyio.current_time()
