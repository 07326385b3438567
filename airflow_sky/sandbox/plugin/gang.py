"""Runs one script on each of a job's nodes at once, and ends the others when one fails."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path

KILLED = 137
_CYAN, _RESET = "\x1b[36m", "\x1b[0m"
_CANCEL_GRACE_SECONDS = 5
_LAST_OUTPUT_SECONDS = 2
_RAY_READS_EVERY = 0.1


class _Output:
    """The job's log. As under Ray, a progress bar's redraws that are read together share one prefix."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._redrawing, self._until = "", 0.0

    def write(self, prefix: str, text: str) -> None:
        with self._lock:
            shared = prefix == self._redrawing and time.monotonic() < self._until
            self._until = self._until if shared else time.monotonic() + _RAY_READS_EVERY
            self._redrawing = prefix if text.endswith("\r") else ""
            # The next prefix must start a line, also after output that lacks its last newline.
            sys.stdout.write(("" if shared else prefix) + text + ("" if text.endswith(("\n", "\r")) else "\n"))


_output = _Output()


@dataclasses.dataclass
class Part:
    """One node's share of the work. Its lines get the prefix ``({before}pid=N{after})``."""

    script: str
    env: dict[str, str]
    log: str
    before: str
    after: str


@dataclasses.dataclass
class Outcome:
    """How one part ended. ``by_itself`` is False if it was killed because another part failed."""

    pid: int
    code: int = KILLED
    by_itself: bool = False


def run(parts: Sequence[Part]) -> list[Outcome]:
    """Run the parts until all have succeeded or one has failed, and return how each ended."""
    ended: queue.SimpleQueue[tuple[int, int]] = queue.SimpleQueue()
    started: list[subprocess.Popen[bytes]] = []
    readers = []
    with contextlib.ExitStack() as scripts:
        try:
            for index, part in enumerate(parts):
                started.append(_start(part, scripts))
                readers.append(threading.Thread(target=_follow, args=(index, part, started[-1], ended), daemon=True))
                readers[-1].start()
            outcomes = [Outcome(process.pid) for process in started]
            failed = False
            for _ in parts:
                if failed and ended.empty():
                    break
                index, code = ended.get()
                outcomes[index].code, outcomes[index].by_itself = code, True
                failed |= code != 0
        except BaseException:
            _cancel(started)
            raise
        for outcome in outcomes:
            if not outcome.by_itself:
                _kill(outcome.pid)
    deadline = time.monotonic() + _LAST_OUTPUT_SECONDS
    for reader in readers:
        reader.join(max(0, deadline - time.monotonic()))
    return outcomes


def _start(part: Part, scripts: contextlib.ExitStack) -> subprocess.Popen[bytes]:
    file = scripts.enter_context(tempfile.NamedTemporaryFile("w", prefix="sky_app_", dir=part.env["TMPDIR"]))  # noqa: SIM115
    file.write(part.script)
    file.flush()
    return subprocess.Popen(
        ["/bin/bash", file.name],
        env=os.environ | part.env,
        cwd=part.env["HOME"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )


def _follow(
    index: int, part: Part, process: subprocess.Popen[bytes], ended: queue.SimpleQueue[tuple[int, int]]
) -> None:
    """Copy a process's output to the job's log and to the node's own, then report its exit code."""
    assert process.stdout
    prefix = f"{_CYAN}({part.before}pid={process.pid}{part.after}){_RESET} "
    log, code = Path(part.env["HOME"], part.log.removeprefix("~/")), 1
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("a", newline="") as copy:
            for line in io.TextIOWrapper(process.stdout, encoding="utf-8", errors="replace", newline=""):
                text = line[:-2] + "\n" if line.endswith("\r\n") else line
                copy.write(text)
                _output.write(prefix, text)
        code = process.wait()
    finally:
        ended.put((index, code if code >= 0 else 128 - code))


def _kill(pid: int) -> None:
    """Kill a script with its descendants, since launchers such as torchrun give theirs a session each."""
    import psutil  # Only now: most jobs never need it.

    family = []
    with contextlib.suppress(psutil.Error):
        family = psutil.Process(pid).children(recursive=True)
    _signal_group(pid, signal.SIGKILL)
    for process in family:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _cancel(started: Sequence[subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + _CANCEL_GRACE_SECONDS
    left = [process for process in started if _signal_group(process.pid, signal.SIGTERM)]
    while left and time.monotonic() < deadline:
        time.sleep(0.05)
        for process in left:
            process.poll()
        left = [process for process in left if _signal_group(process.pid, 0)]
    for process in left:
        _kill(process.pid)


def _signal_group(pid: int, number: int) -> bool:
    """Signal a process group, and tell whether it still exists."""
    try:
        os.killpg(pid, number)
    except ProcessLookupError:
        return False
    return True
