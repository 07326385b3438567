"""Passes a job's output on unchanged, keeps the last result in it, and hands its metrics to their own step."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import signal
import sys
from pathlib import Path
from typing import Any

from .metric_lines import LONGEST_LINE, METRIC
from .values import LARGEST, MARKER

_MARKER = MARKER.encode()
_COLOUR = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
_RESULT = re.compile(rb"[\r\n](?:%b)*%b([^\r\n]*)" % (_COLOUR.pattern, _MARKER))
_LONGEST_START = 200  # of a line that may yet turn out to be a result
_METRIC = METRIC.encode()
_METRICS = re.compile(_METRIC + rb"([^\r\n]*)")
_REPORT_WAIT = 30.0


class _Metrics:
    """Feeds the step that keeps metrics in the store. It starts at the first, so that other jobs pay nothing for it."""

    def __init__(self, step: str, job: Path) -> None:
        self._command, self._job = [sys.executable, "-I", "-c", step, str(job), "metrics", "0"], job
        self._process: Any = None
        self._rest, self._has_gone = b"", False

    def take(self, chunk: bytes) -> None:
        text = self._rest + chunk
        end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        self._rest = text[end:][-LONGEST_LINE:]
        if not self._has_gone and text.find(_METRIC, 0, end) >= 0:
            try:
                self._send(_COLOUR.sub(b"", b"\n".join(_METRICS.findall(text, 0, end))) + b"\n")
            except OSError:  # as on a node whose metrics do not count
                self._has_gone = True

    def close(self) -> None:
        """Wait for the last report, and say if that could not be written."""
        self.take(b"\n")
        if self._process:
            with contextlib.suppress(Exception):
                self._process.communicate(timeout=_REPORT_WAIT)
            self._process.kill()
            with contextlib.suppress(OSError):
                _write((self._job / "unreported").read_bytes())

    def _send(self, lines: bytes) -> None:
        if not self._process:
            from subprocess import DEVNULL, PIPE, Popen

            self._process = Popen(self._command, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL)
        self._process.stdin.write(lines)
        self._process.stdin.flush()


def relay(job: Path, step: str) -> None:
    """Copy standard input to standard output, and write the text of the last result to a file in the job's folder.

    A lock beside that file is held while a result's line is unfinished, so that nothing else of ours prints into it.
    ``step`` is the Python code that runs one of the job's steps.
    """
    kept, metrics = job / "result", _Metrics(step, job)
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # a job that is being cancelled may still have something to say
    line, last = b"\n", None  # the unfinished line, from the line end before it
    lock = os.open(kept.with_suffix(".lock"), os.O_CREAT | os.O_RDWR)
    for chunk in iter(lambda: os.read(0, 1 << 16), b""):
        text = line + chunk
        if has_marker := _MARKER in text:
            last = next(reversed(_RESULT.findall(text)), last)
            _lock(lock, fcntl.LOCK_EX)
        _write(chunk)
        metrics.take(chunk)
        line = text[max(0, text.rfind(b"\n"), text.rfind(b"\r")) :]
        if len(line) > (LARGEST + _LONGEST_START if _RESULT.match(line) else _LONGEST_START):
            line = b""
        if has_marker and _MARKER not in line:
            _lock(lock, fcntl.LOCK_UN)
    if line[:1] not in (b"\n", b"\r") or len(line) > 1:
        _write(b"\n")  # what is said about the outputs starts a line
    if last is not None:
        kept.write_bytes(_COLOUR.sub(b"", last).rstrip())
    metrics.close()


def _write(chunk: bytes) -> None:
    with contextlib.suppress(BrokenPipeError):  # a cancel closes the log first, and the program may yet save its work
        while chunk:
            chunk = chunk[os.write(1, chunk) :]


def _lock(file: int, how: int) -> None:
    with contextlib.suppress(OSError):  # the disk has no locks
        fcntl.flock(file, how)
