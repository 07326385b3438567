"""Passes a job's output on unchanged, and keeps the last result in it."""

from __future__ import annotations

import os
import re
import signal
import sys
from pathlib import Path

from .values import LARGEST, MARKER

_MARKER = MARKER.encode()
_COLOUR = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
_RESULT = re.compile(rb"[\r\n](?:%b)*%b([^\r\n]*)" % (_COLOUR.pattern, _MARKER))
_LONGEST_START = 200  # of a line that may yet turn out to be a result


def relay(kept: Path) -> None:
    """Copy standard input to standard output, and write the text of the last result to a file."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # a job that is being cancelled may still have something to say
    line, last = b"\n", None  # the unfinished line, from the line end before it
    for chunk in iter(lambda: os.read(0, 1 << 16), b""):
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()
        text = line + chunk
        if _MARKER in text:
            last = next(reversed(_RESULT.findall(text)), last)
        line = text[max(0, text.rfind(b"\n"), text.rfind(b"\r")) :]
        if len(line) > (LARGEST + _LONGEST_START if _RESULT.match(line) else _LONGEST_START):
            line = b""
    if line[:1] not in (b"\n", b"\r") or len(line) > 1:
        print()  # what is said about the outputs starts a line
    if last is not None:
        kept.write_bytes(_COLOUR.sub(b"", last).rstrip())
