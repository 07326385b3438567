"""Makes a server's terminal output fit for a log."""

from __future__ import annotations

import re

# Colour and cursor sequences, window titles and hyperlinks, then any other control character that JSON cannot hold,
# but tab and line ends.
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)|[\x00-\x08\x0b\x0c\x0e-\x1f]")


def plain(text: str) -> str:
    return _ESCAPES.sub("", text)


def one_line(text: str, limit: int = 1000) -> str:
    line = " ".join(plain(text).split())
    return line if len(line) <= limit else line[:limit] + "..."
