"""Tells when a checkpoint's folder holds a whole save, from how the program writes to it. The program says nothing.

A save has ended when no file of it is open for writing, and each has been still for half the time that it usually
lets pass between saves. So a pause within a save is seen through as long as it is the shorter one. Files that take
each other's place, as step-100/model.pt and step-200/model.pt do, are of one kind and count as one file.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
import stat
import time
from pathlib import Path
from typing import Dict, Iterable, NamedTuple

from .folders import NOT_CONTENT, entries_in
from .machine import has_ended

PATIENCE = 60.0  # the longest that a save waits for a file to be still, or for one that seems to be missing
_SHORTEST_QUIET = 0.02  # a file's time is no finer than the kernel's tick
_FIRST_GAP = 4.0  # until a program has shown its pace, it is taken to save no more often
_LONGEST_SAVE = 300.0  # in its pauses alone
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 0.25
_REST = 2.0  # a file whose lines come more often than this may never be still for long enough to be copied
_ONE_WRITE = 4096  # a file of up to this size is either empty or whole
_LOG = re.compile(r"\.(err|jsonl|lock|log|out|wandb)$|tfevents")
_NUMBER = re.compile(r"[0-9a-f]*\d[0-9a-f]*")
_NEW = ""  # stands for every kind of file that has not been seen before


class Entry(NamedTuple):
    """A file, a symlink or an empty folder. A folder's name ends in a slash."""

    size: int = 0
    mtime: int = 0  # in nanoseconds
    inode: int = 0
    is_executable: bool = False
    link: str | None = None


State = Dict[str, Entry]
Habit = Dict[str, int]  # how much of each kind of file one save has written


def scan(root: Path) -> State:
    """List what a folder holds. A symlink to a place inside it is made relative, as the folder may move."""
    found: State = {}
    left, inside = [""], (f"{root}/", f"{os.path.realpath(root)}/")
    while left:
        folder = left.pop()
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):  # the next look sees what has become of it
            entries = [it for it in entries_in(inside[0] + folder) if it.name not in NOT_CONTENT]
            found.update({folder: Entry()} if folder and not entries else {})
            for entry in entries:
                name, status = folder + entry.name, entry.stat(follow_symlinks=False)
                if stat.S_ISDIR(status.st_mode):
                    left.append(f"{name}/")
                elif stat.S_ISREG(status.st_mode):
                    found[name] = Entry(status.st_size, status.st_mtime_ns, status.st_ino, bool(status.st_mode & 0o100))
                elif stat.S_ISLNK(status.st_mode):
                    target = os.readlink(entry.path)
                    top = next((it for it in inside if target.startswith(it)), None)
                    found[name] = Entry(link=os.path.relpath(target, top + folder) if top else target)
    return found


class Moment:
    """A whole save, and for how long the folder is known to have held it. Logs may have grown meanwhile."""

    def __init__(self, state: State, since: float, quiet: float) -> None:
        self.state, self.since, self.until, self.quiet = state, since, since + quiet, quiet


class _Pace:
    """How long one kind of file has lately been still between its changes."""

    def __init__(self, changed_at: float, gap: float = 0.0) -> None:
        """``gap`` is a first guess, which holds for that long."""
        self.changed_at, self._gap, self._known_until = changed_at, gap, changed_at + gap

    def note(self, now: float) -> None:
        """Note a change that has come after a pause."""
        if (gap := now - self.changed_at) >= self._gap or now > self._known_until:
            self._gap = gap
        if gap >= self._gap / 2:
            self._known_until = now + min(3 * self._gap + 2, _LONGEST_SAVE)
        self.changed_at = now

    def go_on(self, now: float) -> None:
        """Note that a write has lasted until now."""
        self._known_until += now - self.changed_at
        self.changed_at = now

    @property
    def quiet(self) -> float:
        return min(PATIENCE, max(_SHORTEST_QUIET, self._gap / 2))


class Settling:
    """Watches a folder from the program's start, when it held ``state``.

    :param habits: What the saves of an earlier start have written.
    """

    def __init__(self, root: Path, state: State, habits: Iterable[Habit], now: float) -> None:
        self._root, self.state = root, state
        self.whole = Moment(state, 0.0, 0.0)  # the last one
        self.pause = _SHORTEST_PAUSE  # before the next look
        self.hindrance = ""  # why the folder holds no whole save just now
        self.error = ""  # why it cannot be read
        self._habits = {kind: habit for habit in habits for kind in habit}
        self._paces = {_NEW: _Pace(now - _FIRST_GAP)}
        self._changed: set[str] = set()  # since the last whole save
        self._changed_at = now
        self._doubt: tuple[float, set[str], float] | None = None
        self._writers: dict[str, set[int]] = {}
        self._may_have_writers = False  # whether a file has changed since the last search for them
        self._search_at = 0.0
        self._opened_at: dict[str, float] = {}
        self._growing: dict[str, tuple[float, float]] = {}  # from when until when each has gained lines with no rest
        self._logs: set[str] = set()
        self._was_cut_off = False  # whether a file was closed only by its writer's end, for all that we saw

    @property
    def habits(self) -> list[Habit]:
        return list({id(it): it for it in list(self._habits.values())}.values())

    @property
    def is_whole(self) -> bool:
        return not (self._changed or self.error)

    def is_log(self, name: str) -> bool:
        """Return whether a file is saved as far as it goes, and so holds up no save."""
        return name in self._logs or bool(_LOG.search(name))

    def look(self, now: float) -> None:
        """Look at the folder, and make `whole` what it holds if a save has ended."""
        began, has_changed = time.thread_time(), self._note_changes(now)
        searching = self._search_if_due(now)
        paces = {name: self._paces[_kind(name)] for name in self._changed}
        moving = [name for name, it in paces.items() if self._may_have_writers or now < it.changed_at + it.quiet]
        if self.error:
            self.hindrance = self.error
        elif self._writers or moving:
            self.hindrance = f"{min(self._writers)} is open for writing" if self._writers else f"{min(moving)} changes"
        elif self._changed and not self._is_as_usual() and self._may_be_unfinished(now):
            self.hindrance = "the save is smaller than the one before it"
        elif self._changed:
            self._accept(now - self._changed_at)
        if self.is_whole:
            self.whole.until, self.hindrance = now, ""
        soon = max(min((it.quiet for it in paces.values()), default=0.0), now - self._changed_at) / 4
        rest = _share(has_changed) * (time.thread_time() - began - searching)
        self.pause = max(min(max(soon, _SHORTEST_PAUSE), _LONGEST_PAUSE), rest)

    def look_last(self, now: float, code: int, stopped_at: float | None) -> None:
        """Look once more after the program's end, which may have come in the middle of a save.

        :param stopped_at: When it was sent a SIGTERM. A save that ends after that was made on purpose.
        """
        self._note_changes(now)
        self._note_writers(now)
        files = [self.state[it] for it in self._changed if it in self.state]
        lag = 0.05 if any(it.size > _ONE_WRITE for it in files) else -0.005
        went_on = stopped_at is not None and any(it.mtime / 1e9 > stopped_at + lag for it in files)
        is_known = all(_kind(it) in self._habits for it in self._changed if it in self.state)
        is_sure = self._is_as_usual() and not self._was_cut_off and (is_known or went_on or code < 128)
        if self._changed and not (self._writers or self.error) and (code == 0 or is_sure):
            self._accept(math.inf)
        if self.is_whole:  # a node that has failed may lack the next save, which other nodes have
            self.whole.until = max(now, self.whole.since + 2 * self.whole.quiet) if code else math.inf

    def _note_changes(self, now: float) -> bool:
        try:
            before, self.state, self.error = self.state, scan(self._root), ""
        except OSError as error:
            before, self.error = self.state, f"{error.filename} cannot be read ({error.strerror})"
        differing = () if before == self.state else {name for name, _ in before.items() ^ self.state.items()}
        fresh = {name for name in differing if not self.is_log(name)}
        self._note_growth(fresh, before, now)
        fresh -= self._logs
        if fresh:
            self._changed_at, self._was_cut_off, self._may_have_writers = now, False, True
            self._changed = {it for it in self._changed | fresh if self.state.get(it) != self.whole.state.get(it)}
        being_written = set(map(_kind, self._writers))
        kinds, newcomers = set(map(_kind, fresh)) - being_written, self._paces[_NEW]
        if not kinds <= self._paces.keys():
            newcomers.note(now)
        for kind in kinds:
            if kind in self._paces:
                self._paces[kind].note(now)
            else:
                self._paces[kind] = _Pace(now, 2 * newcomers.quiet)
        for kind in being_written:
            self._paces[kind].go_on(now)
        return bool(fresh)

    def _note_growth(self, names: set[str], before: State, now: float) -> None:
        """Take a text file for a log once it has gained lines for `PATIENCE`, though it is closed after each."""
        for name in names:
            since, until = self._growing.pop(name, (now, now))
            if not _has_gained_lines(self._root / name, before.get(name), self.state.get(name)):
                continue
            since = since if now - until < _REST + self.pause else now
            self._growing[name] = since, now
            if now > since + PATIENCE:
                self._take_for_log(name)

    def _take_for_log(self, name: str) -> None:
        if _is_text(self._root / name):
            self._logs.add(name)
            self._changed.discard(name)
            self._writers.pop(name, None)

    def _search_if_due(self, now: float) -> float:
        """Search for writers if that is due, and return the CPU time that it took.

        The search has pauses of its own. If it slowed the looks, each look on a busy machine would meet a change.
        """
        if now < self._search_at:
            return 0.0
        share, began = _share(self._may_have_writers), time.thread_time()
        self._note_writers(now)
        cost = time.thread_time() - began
        self._search_at = now + share * cost
        return cost

    def _note_writers(self, now: float) -> None:
        if not (self._may_have_writers or self._writers):
            return
        before, self._writers, self._may_have_writers = self._writers, writers_of(self._root, self._changed), False
        self._opened_at = {name: self._opened_at.get(name, now) for name in self._writers}
        for name, since in self._opened_at.items():
            if now > since + PATIENCE:  # it is written for as long as the program runs
                self._take_for_log(name)
        if any(has_ended(it) for name in before.keys() - self._writers.keys() for it in before[name]):
            self._was_cut_off = True

    def _is_as_usual(self) -> bool:
        """Return whether at least as much has been written as when these files last changed."""
        written, before = self._written(), self.whole.state
        habits = {id(self._habits[it]): self._habits[it] for it in written if it in self._habits}.values()
        replaced = ((before[it], self.state[it]) for it in self._changed if it in before and it in self.state)
        is_enough = all(written.get(kind, 0) >= amount for habit in habits for kind, amount in habit.items())
        return bool(written) and is_enough and all(_weight(new) >= _weight(old) for old, new in replaced)

    def _may_be_unfinished(self, now: float) -> bool:
        """Return whether to wait for more of a small save. One that the program has made twice has no more.

        If its writer has died, no wait makes it whole, so only the next change ends the doubt.
        """
        since, names, changed_at = self._doubt = self._doubt or (now, set(self._changed), self._changed_at)
        if changed_at == self._changed_at:
            return self._was_cut_off or now < since + PATIENCE
        return now < since + PATIENCE and names != self._changed

    def _written(self) -> Habit:
        written: Habit = {}
        for name in self._changed.intersection(self.state):
            written[_kind(name)] = written.get(_kind(name), 0) + _weight(self.state[name])
        return written

    def _accept(self, quiet: float) -> None:
        written, present = self._written(), {_NEW, *map(_kind, self.state)}
        self._habits = {kind: it for kind, it in self._habits.items() if kind in present and kind not in written}
        self._habits.update(dict.fromkeys(written, written))
        self._paces = {kind: it for kind, it in self._paces.items() if kind in present}
        self.whole = Moment(self.state, self._changed_at, min(quiet, *(self._quiet_of(it) for it in self._changed)))
        self._changed, self._doubt, self._was_cut_off = set(), None, False

    def _quiet_of(self, name: str) -> float:
        return self._paces[_kind(name)].quiet if _kind(name) in self._paces else PATIENCE


def _share(has_changed: bool) -> int:
    """Return how many times its own CPU time to rest after a piece of work."""
    return 20 if has_changed else 100


def _kind(name: str) -> str:
    return _NUMBER.sub("#", name)


def _weight(entry: Entry) -> int:
    return entry.size if entry.size > _ONE_WRITE else min(entry.size, 1)


def writers_of(root: Path, names: set[str]) -> dict[str, set[int]]:
    """Return the processes that have each of these files open for writing."""
    found: dict[str, set[int]] = {}
    top = f"{os.path.realpath(root)}/"
    for process in filter(str.isdigit, os.listdir("/proc")) if names else ():
        with contextlib.suppress(OSError):  # it has ended, or is another user's
            for entry in entries_in(f"/proc/{process}/fd"):
                with contextlib.suppress(OSError):
                    path = os.readlink(entry.path)
                    name = path[len(top) :] if path.startswith(top) else None
                    if name in names and entry.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                        found.setdefault(str(name), set()).add(int(process))
    return found


def _has_gained_lines(path: Path, old: Entry | None, new: Entry | None) -> bool:
    """Return whether a file goes on from the end of its last line. A JSON file that is written anew does not."""
    if old and new and old.inode == new.inode and 0 < old.size < new.size:
        with contextlib.suppress(OSError), path.open("rb", 0) as file:
            return os.pread(file.fileno(), 1, old.size - 1) == b"\n"
    return False


def _is_text(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        start = file.read(_ONE_WRITE)
        return b"\0" not in start and (b"\n" in start or b"\r" in start)
    return False
