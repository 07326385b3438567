"""Starting, finding and ending a sandbox's processes."""

from __future__ import annotations

import contextlib
import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from .layout import NODE_VAR, ROOT_VAR, Layout

_STOP_SECONDS = 0.25  # A signal takes effect when its process next runs.


def detach(command: list[str], env: dict[str, str], cwd: Path, log: Path) -> int:
    """Start a program that leads a session of its own and is nobody's child, so it outlives the caller's tree."""
    script = 'log=$1; shift; setsid "$@" </dev/null >>"$log" 2>&1 & echo $!'
    log.touch()
    return int(subprocess.check_output(["/bin/sh", "-c", script, "sh", str(log), *command], env=env, cwd=cwd))


def find(layout: Layout, node: str | None = None) -> list[psutil.Process]:
    """List the sandbox's processes: all of them, those of one node, or with ``node=""`` those of no node."""
    marks: dict[int, str | None] = {}
    parents: dict[int, int] = {}
    everyone = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.status() != psutil.STATUS_ZOMBIE:
                parents[pid], marks[pid] = process.ppid(), _mark(layout, process)
                everyone.append(process)

    def owner(pid: int) -> str | None:
        # A job can clear its environment, and is then known by its ancestors.
        for _ in parents:
            if pid not in marks or marks[pid] is not None:
                break
            pid = parents[pid]
        return marks.get(pid)

    owners = [(process, owner(process.pid)) for process in everyone if process.pid != os.getpid()]
    return [process for process, found in owners if found is not None and node in (None, found)]


def end(select: Callable[[], list[psutil.Process]], seconds: float = 20) -> list[int]:
    """Kill what ``select`` finds until it finds nothing, since a process may fork meanwhile. Return any survivors."""
    deadline = time.monotonic() + seconds
    while found := select():
        if time.monotonic() > deadline:
            return [process.pid for process in found]
        # Stopped first, so that none of them sees another die and reports it.
        for action, pause in ((psutil.Process.suspend, _STOP_SECONDS), (psutil.Process.kill, 0)):
            for process in found:
                with contextlib.suppress(psutil.Error):
                    action(process)
            time.sleep(pause)
        for process in found:
            wait_until_gone(process.pid, deadline - time.monotonic())
    return []


def wait_until_gone(pid: int, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while is_running(pid) and time.monotonic() < deadline:
        time.sleep(0.02)


def is_running(pid: int) -> bool:
    try:
        process = psutil.Process(pid)
        # A process shows as a zombie once its first thread has gone, while the others may still hold its sockets.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False


def is_ours(layout: Layout, pid: int) -> bool:
    """Return whether a stored process id still names a live process of this sandbox."""
    try:
        return pid > 0 and _mark(layout, psutil.Process(pid)) is not None
    except psutil.Error:
        return False


def session(process: psutil.Process) -> int | None:
    """Return a process's session id, or None if the process has gone."""
    try:
        return os.getsid(process.pid)
    except OSError:
        return None


def _mark(layout: Layout, process: psutil.Process) -> str | None:
    """Return the node that a process says it is on: "" for none, and None if it is not marked as ours."""
    try:
        environ = process.environ()
    except (psutil.Error, OSError):
        return None
    return environ.get(NODE_VAR, "") if environ.get(ROOT_VAR) == str(layout.root) else None
