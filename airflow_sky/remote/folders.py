"""Lists and removes local folders."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path
from typing import Iterator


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


def remove(path: Path) -> None:
    """Remove a file or a folder if it is there, with any read-only folders in it. Symlinks are not followed."""
    if path.is_symlink() or not path.is_dir():
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()
        return
    for parent, folders, _ in os.walk(path):
        for folder in (Path(parent, name) for name in folders):
            if not folder.is_symlink() and not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
                folder.chmod(0o700)
    shutil.rmtree(path)
