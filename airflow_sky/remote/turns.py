"""Lets one start of a job at a time write to its folder in the store, and lets that start's nodes agree on each step.

A job starts again after a preemption, and the start before it may be dead, or only cut off. So a turn is a numbered
file, which the node of rank 0 creates and keeps rewriting. One that has stayed the same for a while is overtaken.
None is ever removed, since the next number is what tells a start that it has been overtaken.
"""

from __future__ import annotations

import contextlib
import json
import threading
import time
import uuid
from typing import Any, Callable, Iterator, NamedTuple

from .store_urls import StoreUrl
from .stores import Taken
from .transfer import Transfer, TransferError

_BEAT = 5.0  # a turn is renewed and checked this often
_SILENCE = 30.0
_FIRST_PAUSE = 0.05


class Node(NamedTuple):
    rank: int = 0
    of: int = 1
    start: str = ""  # is the same on the nodes of one start, and differs on any others that are alive


class TurnLost(Exception):
    """Another start of the job has the turn, or has already done the work."""


class Turn:
    """One node's part in a turn. Any wait raises `TurnLost` once ``is_done`` says that the work has been done."""

    def __init__(self, transfer: Transfer, folder: StoreUrl, node: Node, is_done: Callable[[], object]) -> None:
        self._transfer, self._folder, self._node, self._is_done = transfer, folder, node, is_done
        self._own = self._token = uuid.uuid4().hex  # the token is that of the node of rank 0
        self.number, self._meetings, self._sure_until = 0, 0, 0.0

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        """Wait for the turn, and keep it while the block runs."""
        if self._node.rank:
            self._join()
            yield
            return
        self._take()
        ended = threading.Event()
        renewal = threading.Thread(target=self._renew, args=(ended,), daemon=True)
        renewal.start()
        try:
            yield
        finally:
            ended.set()
        renewal.join()
        with contextlib.suppress(TransferError, TurnLost):  # the next start then only has to wait
            if not self._is_done():
                self._write(None)
            elif self._node.of > 1:
                self._transfer.remove(self._folder / "meetings")

    def hold(self) -> None:
        """Raise `TurnLost` unless the turn is still ours. This comes before each call that changes the store."""
        while (now := time.monotonic()) > self._sure_until:
            if self._read(self.number + 1) or self._read(self.number).get("token") != self._token:
                raise TurnLost
            if time.monotonic() < now + _SILENCE / 2:  # or else the answer is itself too old
                self._sure_until = now + _BEAT
                return

    def meet(self, message: Any, decide: Callable[[list[Any]], list[Any]]) -> Any:
        """Wait until each node has brought a message, and return this node's answer. Both are JSON.

        :param decide: Runs on the node of rank 0, and gives an answer for each message.
        """
        self._meetings += 1
        folder = self._folder / "meetings" / f"{self._token}.{self._meetings}"
        if self._node.rank:
            self._send(folder / self._node.rank, [self._own, message])
            return self._receive(folder / self._own)[0]
        others = [self._receive(folder / rank) for rank in range(1, self._node.of)]
        own, *answers = decide([json.loads(json.dumps(message)), *(it for _, it in others)])
        for (sender, _), answer in zip(others, answers):
            self._send(folder / sender, [answer])
        return own

    def _join(self) -> None:
        """Wait for the turn of the node of rank 0. That one may train for hours yet, so an outage is waited out."""
        while self._token == self._own:
            try:
                self._token = next(it for it in self._latest() if it.get("start") == self._node.start)["token"]
            except TransferError as error:
                if not error.may_pass:
                    raise
                time.sleep(_BEAT)

    def _take(self) -> None:
        seen, since = None, 0.0
        for latest in self._latest():
            if latest != seen:
                seen, since = latest, time.monotonic()
            if latest.get("beat") is None or time.monotonic() - since > _SILENCE:
                self.number += 1
                with contextlib.suppress(Taken):  # which may be our own doing, if a reply was lost
                    self._transfer.write(self._folder / self.number, self._content(self._own), once=True)
                self.hold()
                if self._is_done():  # just now, by the start that seemed to be dead
                    raise TurnLost
                return

    def _renew(self, ended: threading.Event) -> None:
        while not ended.wait(_BEAT):
            with contextlib.suppress(TransferError, TurnLost):
                self._write(uuid.uuid4().hex)

    def _write(self, beat: str | None) -> None:
        self._transfer.write(self._folder / self.number, self._content(beat), hold=self.hold)

    def _content(self, beat: str | None) -> bytes:
        return json.dumps({"token": self._token, "start": self._node.start, "beat": beat}).encode()

    def _latest(self) -> Iterator[dict[str, Any]]:
        """Keep yielding the latest turn, which is empty if there has been none."""
        for _ in self._polls():
            while self._read(self.number + 1):
                self.number += 1
            yield self._read(self.number) if self.number else {}

    def _read(self, number: int) -> dict[str, Any]:
        return dict(json.loads(self._transfer.read(self._folder / number) or "{}"))

    def _send(self, place: StoreUrl, value: list[Any]) -> None:
        self._transfer.write(place, json.dumps(value).encode(), hold=self.hold)

    def _receive(self, place: StoreUrl) -> Any:
        for _ in self._polls():
            if content := self._transfer.read(place):
                return json.loads(content)
            self.hold()

    def _polls(self) -> Iterator[None]:
        """Yield for ever. SkyPilot ends a node that waits for one that has failed."""
        began = time.monotonic()
        while not self._is_done():
            yield
            time.sleep(min(_FIRST_PAUSE + (time.monotonic() - began) / 4, _BEAT))
        raise TurnLost
