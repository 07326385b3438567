"""Passes a job's output on unchanged, and keeps the last result in it."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import signal
from pathlib import Path

from .values import LARGEST, MARKER

_MARKER = MARKER.encode()
_COLOUR = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
_RESULT = re.compile(rb"[\r\n](?:%b)*%b([^\r\n]*)" % (_COLOUR.pattern, _MARKER))
_LONGEST_START = 200  # of a line that may yet turn out to be a result


def relay(kept: Path) -> None:
    """Copy standard input to standard output, and write the text of the last result to a file.

    A lock beside that file is held while a result's line is unfinished, so that nothing else of ours prints into it.
    """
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
        line = text[max(0, text.rfind(b"\n"), text.rfind(b"\r")) :]
        if len(line) > (LARGEST + _LONGEST_START if _RESULT.match(line) else _LONGEST_START):
            line = b""
        if has_marker and _MARKER not in line:
            _lock(lock, fcntl.LOCK_UN)
    if line[:1] not in (b"\n", b"\r") or len(line) > 1:
        _write(b"\n")  # what is said about the outputs starts a line
    if last is not None:
        kept.write_bytes(_COLOUR.sub(b"", last).rstrip())


def _write(chunk: bytes) -> None:
    with contextlib.suppress(BrokenPipeError):  # a cancel closes the log first, and the program may yet save its work
        while chunk:
            chunk = chunk[os.write(1, chunk) :]


def _lock(file: int, how: int) -> None:
    with contextlib.suppress(OSError):  # the disk has no locks
        fcntl.flock(file, how)
