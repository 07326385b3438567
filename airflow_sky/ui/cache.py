"""Answers from memory, and reads in the background. No request of Airflow's API server ever waits for SkyPilot."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from airflow_sky.client.patience import answer_within
from airflow_sky.errors import SkyError

T = TypeVar("T")

log = logging.getLogger(__name__)

_LATE_AFTER, _PATIENCE = 15.0, 90.0
_RETRY_AFTER, _LIVE_FOR = 10.0, 60.0
_FORGET_AFTER = 3600.0


@dataclass(frozen=True)
class Reading(Generic[T]):
    """What the cache knows for one key."""

    value: T | None = None  # from the last read that succeeded
    at: float = 0.0  # when that read began
    error: str | None = None  # why the last read failed
    pending: bool = False  # whether a read is under way
    is_late: bool = False  # the error is only that this read is taking long

    @property
    def is_stale(self) -> bool:
        """Whether the value can no longer be passed off as live."""
        return bool(self.error) or time.time() - self.at > _LIVE_FOR


@dataclass
class _Entry:
    reading: Reading[Any] = field(default_factory=Reading)
    due: float = 0.0
    used: float = 0.0
    began: float = 0.0


class Cache:
    """Keeps the last value of each read, and refreshes it on an event loop in a thread of its own."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._lock = clock, threading.Lock()
        self._entries: dict[Hashable, _Entry] = {}
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="airflow-sky-ui", daemon=True).start()

    def get(self, key: Hashable, read: Callable[[], Awaitable[T]], max_age: float) -> Reading[T]:
        """Return what is known now. If that is too old, one read starts, however many ask."""
        with self._lock:
            entry = self._entries.setdefault(key, _Entry())
            now = entry.used = self._clock()
            if not entry.reading.pending and now >= entry.due:
                entry.reading, entry.began = replace(entry.reading, pending=True), now
                self._entries = {key: it for key, it in self._entries.items() if now - it.used < _FORGET_AFTER}
                self.start(self._read(entry, read, max_age))
            if entry.reading.pending and not entry.reading.error and (waited := now - entry.began) > _LATE_AFTER:
                return replace(entry.reading, error=f"There has been no answer for {waited:.0f} s.", is_late=True)
            return entry.reading

    def last(self, key: Hashable) -> Any:
        """Return the value that was last read for a key, if any, and start no read."""
        if entry := self._entries.get(key):
            entry.used = self._clock()
        return entry.reading.value if entry else None

    def has(self, key: Hashable) -> bool:
        """Return whether the key has been asked for."""
        return key in self._entries

    def expire(self, key: Hashable) -> None:
        """Make the next `get` of the key start a read."""
        with self._lock:
            if entry := self._entries.get(key):
                entry.due = 0.0

    def start(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        return contextvars.Context().run(asyncio.run_coroutine_threadsafe, work, self._loop)

    async def _read(self, entry: _Entry, read: Callable[[], Awaitable[Any]], max_age: float) -> None:
        before, began = replace(entry.reading, pending=False), time.time()
        try:
            with answer_within(_PATIENCE, f"There was no answer in {_PATIENCE:g} s."):
                reading = Reading(await read(), began)
        except SkyError as error:
            reading = replace(before, error=str(error))
        except Exception as error:  # its text may hold anything, so the page gets only its kind
            log.exception("A read for the SkyPilot pages failed.")
            reading = replace(before, error=f"{type(error).__name__}. The API server's log has more.")
        with self._lock:
            entry.reading, entry.due = reading, self._clock() + (_RETRY_AFTER if reading.error else max_age)
