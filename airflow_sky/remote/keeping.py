"""Saves a job's checkpoint while its program runs, in a process beside it. Nothing that fails here stops the program.

Each node uploads its own part. On several nodes, each then offers its latest parts with the time for which its folder
held them, and parts become a save once all nodes have held theirs at the same time.
"""

from __future__ import annotations

import json
import math
import signal
import time
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Callable, NamedTuple

from .checkpoints import Checkpoints, Origin, Part, Save, age
from .resuming import Start
from .sending import Overwritten, Sender
from .settling import PATIENCE, Moment, Settling, State
from .transfer import TransferError
from .turns import Node
from .words import size_in_words

_PERIOD = 5.0  # a node begins at most one save in each, by the clock, so that all nodes choose the same one
_NAP = 0.25
_OFFERS = 3
_TOLD_EVERY, _SLOW = 60.0, 300.0


class _Stopped(Exception):
    """The save is no longer wanted."""


class _Offer(NamedTuple):
    content: str  # where its `Part` is, from `files`
    since: float
    until: float
    quiet: float
    is_empty: bool


class Keeper:
    """One node's saving.

    :param aside: A folder for the files that are being uploaded.
    """

    def __init__(
        self,
        store: Checkpoints,
        start: Start,
        origin: Origin,
        try_number: int,
        node: Node,
        root: Path,
        aside: Path,
        say: Callable[[str], None],
    ) -> None:
        self._store, self._start, self._origin, self._try, self._node = store, start, origin, try_number, node
        self._say, self._files = say, store.kept / "files"
        self._folder = Settling(root, start.state, start.habits, time.time())
        self._sender = Sender(store.transfer, self._files, node.rank, root, aside, start, self._hold)
        self._offers: list[tuple[Moment, Part, str]] = []  # this node's, oldest first
        self._sent: tuple[Moment, State] = self._folder.whole, start.state
        self._saved_at, self._sent_at, self._amount = start.saved_at, time.time(), 0
        self._save_at = 0.0
        self._covered = 0.0  # this node's changes up to then are in a save
        self._problem, self._is_stopped, self._sure_until = "", False, 0.0
        self._behind_since, self._warn_at, self._told_at = math.inf, math.inf, -math.inf

    def run(self, exit_code: Callable[[], int | None], is_last: bool) -> None:
        """Save until the program has an exit code, and then once more, unless the job has no more use for that."""
        stopped: list[float] = []
        signal.signal(signal.SIGTERM, lambda *_: stopped.append(time.time()))
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        work: Future[None] | None = None
        look_at = meet_at = 0.0
        with ThreadPoolExecutor(1) as beside:
            while (code := exit_code()) is None:
                if (now := time.time()) >= look_at:
                    self._folder.look(now)
                    look_at = time.time() + self._folder.pause
                    self._warn(now)
                if not self._is_stopped and (work is None or work.done()):
                    if now >= self._save_at and self._has_news(now, PATIENCE):
                        self._save_at = (now // _PERIOD + 1) * _PERIOD
                        work = beside.submit(self._step, (self._folder.whole, self._folder.state))
                    elif now >= meet_at and (self._node.of > 1 or self._is_uncovered):
                        meet_at, work = now + _PERIOD / 2, beside.submit(self._step, None)
                time.sleep(min(_NAP, max(0.0, look_at - time.time())))
            self._folder.look_last(time.time(), code, stopped[0] if stopped else None)
            is_done = code == 0 and is_last
            self._is_stopped |= is_done and self._node.of == 1
        if not self._is_stopped:
            self.finish(code, sends=not is_done)

    def finish(self, code: int, sends: bool = True) -> None:
        """Save what the program has left, if that is whole, and say how old the last save is."""
        if code == 0:
            self._folder.look_last(time.time(), code, None)
        self._told_at = math.inf
        news = sends and self._has_news(math.inf, 0.0)
        self._step((self._folder.whole, self._folder.state) if news else None, is_final=True)
        if sends and (self._node.rank == 0 or any(part.entries for _, part, _ in self._offers)):
            torn = "" if self._folder.is_whole else "the program may have ended in the middle of a save"
            waits = "not every node has sent its part" if self._is_uncovered else ""
            why = self._problem or self._folder.error or torn or waits
            if why or self._saved_at:
                self._say(f"the checkpoint is {f'behind, as {why}' if why else 'up to date'}. {self._last_save()}.")
            else:
                self._say("the program has written no checkpoint.")

    @property
    def _is_uncovered(self) -> bool:
        return self._sent[0].since > self._covered

    def _has_news(self, now: float, for_logs: float) -> bool:
        """Return whether the folder holds a whole save that has not been sent. Logs alone wait ``for_logs`` seconds."""
        folder, (moment, state) = self._folder, self._sent
        has_more_logs = now >= self._sent_at + for_logs and folder.state != state
        return folder.is_whole and (folder.whole is not moment or has_more_logs)

    def _step(self, news: tuple[Moment, State] | None, is_final: bool = False) -> None:
        began = time.time()
        try:
            if news:
                self._send(*news)
            elif not self._offers:
                self._offer(self._sent[0], Part(self._start.own, self._start.habits))
            self._conclude(is_final)
            self._problem = self._problem if self._has_news(0.0, math.inf) and not news else ""
        except Overwritten:
            self._problem = "the program has overwritten its files before they were sent"
            if time.time() < began + 1:  # then another try costs little
                self._save_at, self._problem = 0.0, ""
        except _Stopped:
            pass
        except Exception as error:
            self._problem = str(error).rstrip(".") if isinstance(error, (OSError, TransferError)) else repr(error)

    def _send(self, moment: Moment, state: State) -> None:
        entries, amount = self._sender.send(state, self._folder.is_log)
        if moment is self._sent[0]:  # only logs have changed, which makes it a later save all the same
            moment.since = max(moment.since + 0.001, min(moment.until, time.time()) - moment.quiet)
        self._offer(moment, Part(entries, self._folder.habits))
        self._sent, self._sent_at, self._amount = (moment, state), time.time(), amount

    def _offer(self, moment: Moment, part: Part) -> None:
        content = f"{self._node.rank}/{uuid.uuid4().hex}"
        if self._node.of > 1:
            self._store.transfer.write(self._files / content, json.dumps(part).encode(), hold=self._hold)
        earlier = [it for it in self._offers[1 - _OFFERS :] if it[0] is not moment and self._node.of > 1]
        self._offers = [*earlier, (moment, part, content)]

    def _conclude(self, is_final: bool) -> None:
        """Make a save of all nodes' parts, if they have ones that belong together."""
        own = [_Offer(content, it.since, it.until, it.quiet, not part.entries) for it, part, content in self._offers]
        transfer, folder, nodes = self._store.transfer, self._store.kept / "offers", range(self._node.of)
        if self._node.of > 1:
            transfer.write(folder / self._node.rank, json.dumps([self._start.number, own]).encode(), hold=self._hold)
        if not (self._is_uncovered or (is_final and self._node.of > 1)):
            return
        offers = [own if rank == self._node.rank else self._offers_of(rank, is_final) for rank in nodes]
        chosen = _together(offers)
        if not chosen or (at := max(it.since for it in chosen)) <= self._covered:
            return
        parts = {content: part for _, part, content in self._offers}
        for content in {it.content for it in chosen} - parts.keys():
            if (stored := transfer.read(self._files / content)) is None:  # it has just been withdrawn
                return
            parts[content] = Part.decode(json.loads(stored))
        save = Save(at, self._try, self._start.line, self._origin, [parts[it.content] for it in chosen])
        self._store.add(self._start.number, save, self._hold)
        self._saved_at = self._covered = at
        self._tell(save)
        offered = (it.content for _, part, _ in self._offers for it in part.entries.values())
        self._sender.sweep([*self._store.contents_in_use(), *offered, *parts])

    def _offers_of(self, rank: int, is_final: bool) -> list[_Offer]:
        number, offers = json.loads(self._store.transfer.read(self._store.kept / "offers" / rank) or "[0, []]")
        found = [_Offer(*it) for it in offers] if number == self._start.number else []
        # SkyPilot kills the other nodes when one fails. One that had no part in the saves so far has none in this.
        is_idle = is_final and self._saved_at and all(it.is_empty for it in found)
        return [it._replace(until=math.inf) for it in found] if is_idle else found

    def _hold(self) -> None:
        """Raise if a later start has taken over. This comes before each call that changes the store."""
        if not self._is_stopped and time.monotonic() > self._sure_until:
            if self._store.transfer.read(self._store.starts / (self._start.number + 1)) is not None:
                self._is_stopped = True
                self._say("another start of this task has taken over its checkpoint, so this one saves no more.")
            self._sure_until = time.monotonic() + 1
        if self._is_stopped:
            raise _Stopped

    def _tell(self, save: Save) -> None:
        if time.time() >= self._told_at + _TOLD_EVERY:
            self._told_at = time.time()
            self._say(f"saved the checkpoint ({save.manifest().amount}; this node sent {size_in_words(self._amount)}).")
        self._behind_since = self._warn_at = math.inf

    def _warn(self, now: float) -> None:
        """Say why the saves are behind, at ever longer intervals, so that a silent job is still seen to be silent."""
        if self._is_stopped or (self._folder.is_whole and not self._is_uncovered and not self._has_news(0.0, math.inf)):
            self._behind_since = self._warn_at = math.inf
        elif self._behind_since == math.inf:
            self._behind_since, self._warn_at = now, 0.0
        elif now >= self._warn_at and (self._problem or self._folder.error or now >= self._behind_since + _SLOW):
            self._warn_at, self._told_at = now + max(PATIENCE, now - self._behind_since), -math.inf
            waits = "it is still being sent" if not self._is_uncovered else "not every node has sent its part"
            why = self._problem or self._folder.hindrance or waits
            self._say(f"the checkpoint is behind, as {why}. The program goes on. {self._last_save()}.")

    def _last_save(self) -> str:
        return f"The last save is from {age(time.time() - self._saved_at)}" if self._saved_at else "There is no save"


def _together(offers: list[list[_Offer]]) -> list[_Offer] | None:
    """Return the newest parts, one of each node, that all were on their disks for as long as a save has to be still."""
    for since in sorted({it.since for node in offers for it in node}, reverse=True):
        earlier = ([it for it in node if it.since <= since] for node in offers)
        chosen = [max(node, key=lambda it: it.since) for node in earlier if node]
        if len(chosen) == len(offers) and min(it.until for it in chosen) >= max(it.since + it.quiet for it in chosen):
            return chosen
    return None
