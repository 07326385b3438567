"""Lists, makes and removes local folders. Nothing here recurses, as the standard library does for each level."""

from __future__ import annotations

import collections
import contextlib
import errno
import math
import os
import stat
import uuid
from pathlib import Path
from typing import Callable, Iterable, Iterator

DESK = ".airflow-sky-inputs"  # the folder that `inputs.py` works in. It is no part of an input or an output.
NOT_CONTENT = (DESK, "lost+found")
_MOST_SEARCHED = 100_000  # of the old files and folders behind one link
_LARGEST_KEY = 1 << 20
_LONG_PATH = 2000  # half of what the system takes


def _refuse(problem: str, is_lost: bool) -> None:
    raise OSError(problem)


def walk(
    path: Path, leave_out: Callable[[str, bool], None] = _refuse, since: float = math.inf
) -> Iterator[tuple[str, Path, bool]]:
    """Yield each file and each empty folder: its name, its path, and whether it is a file. ``path`` is named "".

    A symlink counts as what it leads to. Outside ``path`` only what has been written ``since`` counts, so that a link
    brings in a job's own work, and not a machine's keys or a mounted data set. A link straight to a large file
    always counts, as that may be the checkpoint of an earlier start. Sockets and pipes hold nothing.

    :param leave_out: Is told of all else that is not yielded, and whether that may have content that is now lost.
    """
    root = os.path.realpath(path)
    if os.path.isfile(root):
        yield "", Path(root), True
        return
    left: list[tuple[str, tuple[str, ...], str]] = [("", (root,), "")]  # the last is the link that has led out
    old: collections.Counter[str] = collections.Counter()
    while left:
        name, trail, way_out = left.pop()
        try:
            entries = [entry for entry in entries_in(trail[-1]) if entry.name != DESK]
        except OSError as error:
            leave_out(str(error), not (way_out or isinstance(error, FileNotFoundError)))
            continue
        is_empty = not way_out
        for entry in entries:
            inner = f"{name}/{entry.name}" if name else entry.name
            target = os.path.realpath(entry.path) if entry.is_symlink() else entry.path
            found = _content_of(entry, target, trail, leave_out, is_ours=not way_out)
            if found is None:
                continue
            link = "" if target.startswith(f"{root}/") else way_out or inner
            is_old = link and max(found.st_mtime, found.st_ctime) < since
            if link == inner and stat.S_ISREG(found.st_mode) and found.st_size > _LARGEST_KEY:
                is_old = False
            if is_old:
                old[link] += 1
            if is_old and (stat.S_ISREG(found.st_mode) or old[link] > _MOST_SEARCHED):
                what = "what this job has not written there is left out. To keep that, copy it with `cp -L`"
                leave_out(f"{root}/{link} leads out of {root}, and {what}", False)
            elif stat.S_ISDIR(found.st_mode):
                is_empty = is_empty and bool(link)
                left.append((inner, (*trail, target), link))
            else:
                is_empty = False
                yield inner, Path(target), True
        if is_empty:
            yield name, Path(trail[-1]), False


def _content_of(
    entry: os.DirEntry[str], target: str, trail: Iterable[str], leave_out: Callable[[str, bool], None], is_ours: bool
) -> os.stat_result | None:
    """Return the status of the file or the folder that an entry is or leads to, if there is one to go on with."""
    try:
        found = entry.stat()
    except OSError as error:
        if is_ours and error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            leave_out(str(error), True)
        elif entry.is_symlink():
            leave_out(f"{entry.path} is left out, as it leads to nothing", False)
        return None
    if entry.is_symlink() and any(f"{it}/".startswith(f"{target.rstrip('/')}/") for it in trail):
        leave_out(f"{entry.path} is left out, as it leads to a folder that holds it", False)
        return None
    return found if stat.S_ISDIR(found.st_mode) or stat.S_ISREG(found.st_mode) else None


def entries_in(path: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(path) as listing:
        return list(listing)


def is_folder(path: str | Path) -> bool:
    """Return whether there is a folder at a path, and not only a symlink to one."""
    return os.path.isdir(path) and not os.path.islink(path)


def make_folder(path: str | Path, inside: str = "") -> None:
    """Make a folder and those that lead to it, unless they are there. The folder ``inside`` is never made."""
    missing, folder = [], os.fspath(path)
    while folder not in ("", inside) and not os.path.isdir(folder):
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
