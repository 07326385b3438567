"""Repeats in the real home what a job has done in its own. Names start with a slash, at the top of either home."""

from __future__ import annotations

import contextlib
import filecmp
import os
import shutil
from pathlib import Path
from typing import Callable, Dict, Iterator, List, Sequence

from .folders import entries_in, is_folder, make_folder, remove

LARGEST_COPY = 1 << 20  # of a file that cannot have a hard link, or that two jobs have made
OURS = 0o1000  # the sticky bit tells our folder from one made in its place, which may have the same inode

# For each name: the inode that was made, its time unless it is a hard link, and the inode of the real file if that is
# not only pointed to. For a folder, nothing.
Made = Dict[str, List[int]]


class HandBack:
    """Moves a job's files. ``borrowed`` names are not the job's work, and ``outputs`` were hidden from it."""

    def __init__(
        self, own: str, real: str, borrowed: Sequence[str], outputs: Sequence[str], say: Callable[[str], None]
    ) -> None:
        self._own, self._real, self._say = own, real, say
        self._borrowed, self._outputs = set(borrowed), tuple(f"{name}/" for name in outputs)
        self._errors: list[OSError] = []

    def run(self, trees: dict[str, Made]) -> list[OSError]:
        """Hand over the folders that were made for the job, and return what went wrong on the way."""
        for name in (it[:-1] for it in self._outputs if "" in trees):
            own, real = self._own + name, self._real + name
            if os.path.exists(own) and os.path.exists(real) and os.path.isdir(own) != os.path.isdir(real):
                with self._noting_errors():
                    self._put_aside(name, "an earlier job has also made")
        for top, made in trees.items():
            if not self._was_replaced(top, made):
                with self._noting_errors():
                    self._repeat_moves(top, made)
                for name in reversed(made):
                    if not os.path.lexists(self._own + name):
                        self._remove_real(name, made[name])
                left = [top]
                while left:
                    with self._noting_errors():
                        left += self._hand_over(left.pop(), made)
        return self._errors

    @contextlib.contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._errors.append(error)

    def _was_replaced(self, top: str, made: Made) -> bool:
        """Return whether the job has removed a folder, or put something of its own in its place."""
        if not is_folder(self._own + top):
            return True
        files = [_is_unchanged(self._own + name, mark) for name, mark in made.items() if mark]
        return bool(top and files) and not any(files) and not os.stat(self._own + top).st_mode & OURS

    def _repeat_moves(self, top: str, made: Made) -> None:
        """Move each real folder or file whose link the job has moved, before something else takes its place."""
        links = (name for name, mark in made.items() if mark and not mark[2])
        gone = {self._real + name: made[name] for name in links if not _is_unchanged(self._own + name, made[name])}
        left = [top] if gone else []
        while left:
            for entry in entries_in(self._own + (folder := left.pop())):
                name = f"{folder}/{entry.name}"
                if entry.is_dir(follow_symlinks=False):
                    left += [] if name in self._borrowed else [name]
                elif entry.is_symlink() and _is_unchanged(entry.path, gone.get(real := os.readlink(entry.path))):
                    make_folder(self._real + folder)
                    os.rename(real, self._real + name)
                    self._borrowed.add(name)

    def _hand_over(self, folder: str, made: Made) -> list[str]:
        """Move a folder's new and changed files, and return the folders in it."""
        entries = {f"{folder}/{it.name}": it for it in entries_in(self._own + folder)}
        if made.get(folder) != []:  # the job has made it
            if any(it.name in ("pyvenv.cfg", "conda-meta") for it in entries.values()):
                return []  # an environment has this home's path in its files
            if folder in made and not is_folder(self._real + folder):
                remove(Path(self._real + folder))
            make_folder(self._real + folder)
        inner = []
        for name, entry in entries.items():
            if name in self._borrowed:
                continue
            if entry.is_dir(follow_symlinks=False):
                inner.append(name)
            elif not _is_unchanged(entry.path, made.get(name)):
                with self._noting_errors():
                    self._move(name, is_new=name not in made and not f"{name}/".startswith(self._outputs))
        return inner

    def _move(self, name: str, is_new: bool) -> None:
        own, real = self._own + name, self._real + name
        if os.path.islink(own):
            target = os.readlink(own).replace(self._own, self._real, 1)
            if os.path.realpath(os.path.join(os.path.dirname(real), target)) == os.path.realpath(real):
                return
            os.unlink(own)
            os.symlink(target, own)
        elif not os.path.isfile(own):  # a socket or a pipe
            return
        elif os.path.isfile(real):
            if is_new and _may_both_be_wanted(name, own, real):
                self._put_aside(name, "another job has also made")
            elif os.stat(real).st_mtime_ns > os.stat(own).st_ctime_ns:
                return  # as in one home, the later write stands
        make_folder(os.path.dirname(real))
        try:
            os.replace(own, real)
        except OSError:  # the homes may be on two disks
            draft = Path(f"{real}.{os.getpid()}.new")
            try:
                shutil.copy2(own, draft, follow_symlinks=False)
                draft.replace(real)
            finally:
                remove(draft)

    def _put_aside(self, name: str, why: str) -> None:
        os.replace(self._real + name, f"{self._real}{name}.{os.getpid()}")
        self._say(f"{why} ~{name}. That one is now ~{name}.{os.getpid()}.")

    def _remove_real(self, name: str, mark: list[int]) -> None:
        with contextlib.suppress(OSError):  # it is gone, or holds what another job has put there
            if not mark:
                os.rmdir(self._real + name)
            elif os.lstat(self._real + name).st_ino == mark[2]:
                os.unlink(self._real + name)


def _may_both_be_wanted(name: str, own: str, real: str) -> bool:
    """Return whether two jobs may have meant to append to one small file, which each has made anew."""
    if "/__pycache__/" in name or "/.git/" in name or os.path.getsize(real) > LARGEST_COPY:
        return False
    return not filecmp.cmp(own, real, shallow=False)


def _is_unchanged(path: str, mark: list[int] | None) -> bool:
    if not mark or not os.path.lexists(path):
        return False
    stat = os.lstat(path)
    return stat.st_ino == mark[0] and mark[1] in (0, stat.st_mtime_ns)
