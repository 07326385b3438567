"""Tells folders with a job's code from datasets and installed software, without reading all of a large one."""

from __future__ import annotations

import heapq
import itertools
import os
import re
from typing import Iterator

CODE, SMALL, BULK = "code", "small", "bulk"  # it has code somewhere; it has none; it is large, installed or a mount

_SUFFIXES = (".py", ".sh", ".bash", ".ipynb", ".r", ".jl", ".js", ".mjs", ".ts", ".rb", ".pl", ".lua")
# A name that shows its folder to be an environment or a tool's cache.
_INSTALLED = re.compile(r"pyvenv\.cfg|conda-meta|CACHEDIR\.TAG|\.install|.*\.dist-info")  # .install is in gcloud's
_INSTALLED_FOLDERS = ("site-packages", "node_modules", "__pycache__")
# How many names are read to judge a folder: its share of what is read for it and its siblings, within these bounds.
_NAMES, _FEWEST_NAMES, _MOST_NAMES = 20_000, 50, 5_000


def is_code(entry: os.DirEntry[str]) -> bool:
    """Return whether a folder's entry is a script, a program or a git repository's own folder."""
    if "." in entry.name:
        return entry.name == ".git" or entry.name.lower().endswith(_SUFFIXES)
    return entry.is_file(follow_symlinks=False) and os.access(entry.path, os.X_OK)


def scripts_named(run: str, home: str, workdir: str) -> Iterator[str]:
    """Yield the scripts that a job's ``run`` names by a path from its home or its workdir."""
    for word in set(re.findall(r"[\w~${}./+-]{1,1000}", run)):
        if word.lower().endswith(_SUFFIXES):
            inner, count = re.subn(r"^(~|\$HOME|\$\{HOME\})/", "", word)
            path = os.path.normpath(os.path.join(home if count else workdir, inner))
            if os.path.isfile(path):
                yield path


class Survey:
    """Judges the folders in a home, and remembers what it has seen on the way. Its paths are real paths."""

    def __init__(self, home: str, bulk: str) -> None:
        self._home, self._device, self._kinds = home, os.stat(home).st_dev, {bulk: BULK}

    def note_code(self, folder: str) -> None:
        """Count a folder as code, with those that lead to it."""
        while folder.startswith(f"{self._home}/") and folder not in self._kinds:
            self._kinds[folder] = CODE
            folder = os.path.dirname(folder)

    def kind(self, folder: str, siblings: int) -> str:
        """Return what a folder is. One at the top of the home whose name is hidden belongs to some tool."""
        parent, name = os.path.split(folder)
        if not self._is_on_this_disk(folder):
            return BULK
        if folder in self._kinds:
            return self._kinds[folder]
        if parent == self._home and name.startswith("."):
            return BULK
        if name == ".git":  # it has to stay in step with the files beside it
            return CODE
        return self._search(folder, min(max(_NAMES // siblings, _FEWEST_NAMES), _MOST_NAMES))

    def _search(self, top: str, names: int) -> str:
        """Look for code, first in the folders that have the fewest like them, as a dataset's have many."""
        left, seen, is_whole, at_once = [(1, top)], [], True, names // 2
        while left and names > 0:
            crowd, folder = heapq.heappop(left)
            entries = self._some_entries(folder, at_once + 1)
            if entries is None:
                self._kinds[folder] = BULK
                continue
            if any(map(is_code, entries)):
                self.note_code(folder)
                return CODE
            names -= min(len(entries), at_once)
            seen.append(folder)
            is_whole = is_whole and len(entries) <= at_once
            inner = [it.path for it in entries if it.is_dir(follow_symlinks=False)]
            for path in inner:
                heapq.heappush(left, (crowd * len(inner), path))
        if left or not is_whole or not seen:
            return BULK
        self._kinds.update(dict.fromkeys(seen, SMALL))
        return SMALL

    def _some_entries(self, folder: str, most: int) -> list[os.DirEntry[str]] | None:
        """Return a folder's first entries, or None for a folder that is to be left alone."""
        is_left = self._kinds.get(folder) == BULK or os.path.basename(folder) in _INSTALLED_FOLDERS
        if is_left or not self._is_on_this_disk(folder):
            return None
        try:
            with os.scandir(folder) as listing:
                entries = list(itertools.islice(listing, most))
        except OSError:
            return None
        return None if any(_INSTALLED.fullmatch(it.name) for it in entries) else entries

    def _is_on_this_disk(self, folder: str) -> bool:
        try:
            return os.stat(folder).st_dev == self._device
        except OSError:
            return False
