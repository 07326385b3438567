"""A sandbox's folder as a stored format: claiming it, its state file, its lock."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from airflow_sky.errors import SkySandboxError
from airflow_sky.sandbox.plugin.layout import Layout, write_private

FORMAT = 1


@dataclasses.dataclass
class State:
    """What ``up`` chose. ``active`` lasts from ``up`` to ``down``, through any crash in between."""

    active: bool = False
    auth: bool = False
    grpc: bool = True
    port: int = 0
    server_pid: int = 0
    sky_version: str = "0.14.1"


def shell_safe(path: Path, advice: str) -> Path:
    """Return the path, or raise if it is not safe in a shell.

    SkyPilot puts paths into commands without quoting them.
    """
    if found := re.search(r"[^\w./+@-]", str(path)):
        raise SkySandboxError(f"SkyPilot cannot work in {path}, because the path contains {found[0]!r}. {advice}")
    return path


@contextlib.contextmanager
def locked(path: Path, on_wait: Callable[[], None]) -> Iterator[None]:
    """Hold a file lock. ``on_wait`` is called first if another process has it."""
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def claim(layout: Layout) -> None:
    """Make the folder a sandbox, unless it holds something else."""
    root = shell_safe(layout.root, "Choose another folder.")
    try:
        root.mkdir(parents=True, exist_ok=True)
        # The lock file is the first thing that a sandbox creates, so it also marks one that is just being made.
        if any(root.iterdir()) and not layout.lock.exists():
            raise SkySandboxError(f"{root} is not empty and is not a sandbox. Choose a new or empty folder.")
        layout.lock.touch()
    except OSError as error:
        raise SkySandboxError(f"{root} cannot hold a sandbox: {error.strerror}.") from error


def load(layout: Layout) -> State:
    """Read the sandbox's state file. With no file, the sandbox is not active."""
    try:
        stored = json.loads(layout.state.read_text())
        version = stored.pop("format")
        if version != FORMAT:
            raise SkySandboxError(
                f"The sandbox in {layout.root} has format {version}, and this airflow-sky reads format {FORMAT}. "
                "Use the version that made it, or another folder."
            )
        return State(**stored)
    except (FileNotFoundError, NotADirectoryError):
        return State()
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise SkySandboxError(f"{layout.state} is damaged. Run `airflow-sky sandbox down` on it.") from error


def save(layout: Layout, state: State) -> None:
    write_private(layout.state, json.dumps({"format": FORMAT, **dataclasses.asdict(state)}))
