"""Keeps a job's metrics in the store, in a process beside its program. Nothing that fails here stops the program.

Each start of a job has a file of its own, which it writes again when it has more. That file is a stored format.
"""

from __future__ import annotations

import contextlib
import json
import threading
import time
import uuid
from typing import Any, Callable, Iterable, NamedTuple

from .curves import History
from .metric_lines import BadLine
from .store_urls import StoreUrl
from .transfer import Transfer

_FORMAT = 1
_SOONEST, _LATEST = 2.0, 30.0  # between two writes. In between it is a twentieth of the time so far.
_LAST_PATIENCE = 10.0


class Start(NamedTuple):
    """The start of a job that a file is about. A task's starts sort in the order in which they came."""

    run_started: float
    try_number: int
    stage: int
    began_at: float
    max_tries: int
    launch_id: str
    has_resumed: bool = False  # from a checkpoint

    @property
    def generation(self) -> tuple[float, int]:
        """What a retry keeps, and a clear changes."""
        return self.run_started, self.max_tries


class Report(NamedTuple):
    """What a start has reported, and whether its program has ended."""

    start: Start
    history: History
    has_ended: bool
    written_at: float

    def encode(self) -> bytes:
        fields = {**self._asdict(), "start": self.start._asdict(), "history": self.history.encode()}
        return json.dumps({"format": _FORMAT, **fields}, separators=(",", ":")).encode()

    @classmethod
    def decode(cls, content: bytes, only: str | None = None) -> Report | None:
        """Read a file, or ``only`` one metric. Return None if it is damaged, or is from a later release."""
        with contextlib.suppress(LookupError, OverflowError, RecursionError, TypeError, ValueError):
            stored: dict[str, Any] = json.loads(content)
            kinds: tuple[Any, ...] = (float, int, int, float, int, str, bool)
            start = Start(*(kinds[at](stored["start"][name]) for at, name in enumerate(Start._fields)))
            if stored["format"] == _FORMAT:
                history = History.decode(stored["history"], only)
                return cls(start, history, bool(stored["has_ended"]), float(stored["written_at"]))
        return None


def new_file(folder: StoreUrl) -> StoreUrl:
    """Return a place for a start's report, in its task instance's folder."""
    return folder / f"{uuid.uuid4().hex[:16]}.json"


def keep_reporting(
    lines: Iterable[bytes],
    start: Start,
    folder: StoreUrl,
    open_store: Callable[[float], Transfer],
    is_secret: Callable[[str], bool],
) -> None:
    """Write the history of the lines until they end. Raises if it cannot be written then."""
    history, lock, has_news, has_ended = History(), threading.Lock(), threading.Event(), threading.Event()

    def read() -> None:
        try:
            for line in lines:
                with lock, contextlib.suppress(BadLine):  # the task warns of it, from the log
                    history.take(line.decode(errors="replace"), is_secret)
                if not has_news.is_set():
                    has_news.set()
        finally:
            has_ended.set()

    def write(is_last: bool) -> None:
        has_news.clear()
        with lock:
            content = history and Report(start, history, is_last, time.time()).encode()
        if isinstance(content, bytes):
            open_store(_LAST_PATIENCE if is_last else 0).write(place, content)

    place, pause = new_file(folder), 0.1
    threading.Thread(target=read, daemon=True).start()
    while not has_ended.wait(pause):
        try:
            if has_news.is_set():
                write(False)
        except Exception:
            has_news.set()
        pause = min(_LATEST, max(_SOONEST, (time.time() - start.began_at) / 20))
    write(True)
