"""Makes a server's terminal output fit for a log."""

from __future__ import annotations

import re

# Colour and cursor sequences, window titles and hyperlinks, then any other control character that JSON cannot hold,
# but tab and line ends. A pattern that starts with one set of characters is searched for several times as fast.
_ESCAPES = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f](?:(?<=\x1b)(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)))?"
)


def plain(text: str) -> str:
    """Return the text without terminal escape sequences and control characters, except tabs and line ends."""
    return _ESCAPES.sub("", text)


def one_line(text: str, limit: int = 1000) -> str:
    """Return the text as one plain line, cut at ``limit`` characters."""
    line = " ".join(plain(text).split())
    return line if len(line) <= limit else line[:limit] + "..."
