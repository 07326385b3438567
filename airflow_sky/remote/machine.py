"""What a machine keeps between its jobs."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
import sys
from pathlib import Path
from typing import Callable


def cache_folder() -> Path:
    """Return our folder on this machine, by its real path: a job's home may be its own, and go when it ends."""
    return (Path.home() / ".cache" / "airflow-sky").resolve()


def built_once(kind: str, recipe: object, build: Callable[[Path], None]) -> tuple[Path, bool]:
    """Return the folder that ``build`` fills for this recipe and this Python, and whether it was built just now."""
    key = hashlib.sha256(ascii((recipe, sys.executable, sys.version)).encode()).hexdigest()[:16]
    folder = cache_folder() / kind / key
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (folder / "ready").exists():
            return folder, False
        shutil.rmtree(folder, ignore_errors=True)  # what a killed job left half made
        build(folder)
        (folder / "ready").touch()
    return folder, True


def find_uv() -> str | None:
    """Return the path of uv. SkyPilot installs it on every node, but not on the PATH."""
    return shutil.which("uv") or shutil.which("uv", path=os.path.expanduser("~/.local/bin"))


def has_ended(process: int) -> bool:
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True
