"""Lists, makes and removes local folders. Nothing here recurses, as the standard library does for each level."""

from __future__ import annotations

import contextlib
import os
import uuid
from pathlib import Path
from typing import Iterable, Iterator

DESK = ".airflow-sky-inputs"  # the folder that `inputs.py` works in. It is no part of an input or an output.
_LONG_PATH = 2000  # half of what the system takes


def walk(path: Path) -> Iterator[tuple[str, Path, bool]]:
    """Yield each file and each empty folder: its name, its path, and whether it is a file. ``path`` is named "".

    A symlink counts as what it leads to, which must be inside ``path``. Sockets and pipes are left out.
    """
    root = Path(os.path.realpath(path))
    if root.is_file():
        yield "", root, True
        return
    left: list[tuple[str, tuple[Path, ...]]] = [("", (root,))]
    while left:
        name, trail = left.pop()
        with os.scandir(trail[-1]) as listing:
            entries = [entry for entry in listing if entry.is_symlink() or entry.is_dir() or entry.is_file()]
        entries = [entry for entry in entries if entry.name != DESK]
        if not entries:
            yield name, trail[-1], False
        for entry in entries:
            inner = f"{name}/{entry.name}" if name else entry.name
            target = _link_target(entry.path, trail) if entry.is_symlink() else Path(entry.path)
            if entry.is_dir():
                left.append((inner, (*trail, target)))
            elif entry.is_file():
                yield inner, target, True


def _link_target(link: str, trail: tuple[Path, ...]) -> Path:
    target = Path(os.path.realpath(link))
    if trail[0] not in target.parents or target in trail or not os.path.exists(link):
        raise OSError(f"the symlink {link} leads to {target}, not to something else in {trail[0]}. Copy with `cp -L`")
    return target


def entries_in(path: str | Path) -> list[os.DirEntry[str]]:
    """Return what a folder holds."""
    with os.scandir(path) as listing:
        return list(listing)


def is_folder(path: str | Path) -> bool:
    """Return whether there is a folder at a path, and not only a symlink to one."""
    return os.path.isdir(path) and not os.path.islink(path)


def make_folder(path: str | Path) -> None:
    """Make a folder and those that lead to it, unless they are there."""
    missing, folder = [], os.fspath(path)
    while folder and not os.path.isdir(folder):
        missing.append(folder)
        folder = os.path.dirname(folder)
    for folder in reversed(missing):
        Path(folder).mkdir(exist_ok=True)


def remove(path: Path) -> None:
    """Remove a file or a folder if it is there, with any read-only folders in it. Symlinks are not followed."""
    if not is_folder(path):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()
        return
    left = [_writable(str(path))]
    while left:
        folder = left[-1]
        for entry in entries_in(folder):
            if not entry.is_dir(follow_symlinks=False):
                os.unlink(entry.path)
            elif len(os.fsencode(entry.path)) < _LONG_PATH:
                left.append(_writable(entry.path))
            else:  # it goes to the top, so that what it holds has a path that can be used
                left.append(os.path.join(path, uuid.uuid4().hex))
                os.rename(_writable(entry.path), left[-1])
        if left[-1] == folder:
            os.rmdir(left.pop())


def _writable(folder: str) -> str:
    if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
        os.chmod(folder, 0o700)
    return folder


def overlap(paths: Iterable[tuple[str, str]]) -> tuple[str, str] | None:
    """Return the names of two paths of which one is the other or is in it. Each is given as its name and its path."""
    ordered = sorted((f"{path}/", name) for name, path in paths)
    pairs = zip(ordered, ordered[1:])
    return next(((outer[1], inner[1]) for outer, inner in pairs if inner[0].startswith(outer[0])), None)
