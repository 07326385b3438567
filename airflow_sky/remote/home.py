"""Gives a job on a shared machine a home of its own, in which only its inputs and outputs differ from the real one."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path
from typing import Sequence

from .folders import remove

_WATCH_INTERVAL = 0.5
_MOST_ROUNDS = 120


def mirror(real: Path, own: Path, private: Sequence[tuple[str, ...]]) -> None:
    """Fill ``own`` with links to all that ``real`` holds, except on the way to the ``private`` paths."""
    own.mkdir(parents=True, exist_ok=True)
    on_the_way = {parts[0] for parts in private}
    for name in os.listdir(real) if real.is_dir() else ():
        if name not in on_the_way:
            (own / name).symlink_to(real / name)
    for name in on_the_way:
        deeper = [parts[1:] for parts in private if parts[0] == name]
        if all(deeper):
            if (real / name).is_symlink() or os.path.ismount(real / name):  # the job's other writes would not reach it
                raise OSError(f"{real / name} is a mount or a link, which other jobs share. Use a path outside it")
            mirror(real / name, own / name, deeper)


def remove_after(process: int, folders: Sequence[Path]) -> None:
    """Remove the folders once a process has ended, however it ends.

    A cancel kills the job's process group and its descendants, so this is done by a process that is in neither.
    """
    child = os.fork()
    if child:
        os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if not os.fork():
            os.chdir("/")
            os.closerange(0, 1024)  # the job ends only when nothing holds its output open
            _outlive(process, folders)
    finally:
        os._exit(0)


def _outlive(process: int, folders: Sequence[Path]) -> None:
    while not _has_ended(process):
        time.sleep(_WATCH_INTERVAL)
    for _ in range(_MOST_ROUNDS):  # the job's other processes may still be writing
        for folder in folders:
            with contextlib.suppress(OSError):
                remove(folder)
        if not any(folder.exists() for folder in folders):
            return
        time.sleep(_WATCH_INTERVAL)


def _has_ended(process: int) -> bool:
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True
