"""Knows a progress bar's redraws where the carriage returns that marked them have been lost."""

from __future__ import annotations

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing

from airflow_sky.client.lines import Redraw
from airflow_sky.errors import SkyError
from airflow_sky.jobs.logs.framing import OWN_LINE

# tqdm's with a total and without one, and Keras's. What is printed while a bar is drawn lands at its end.
_BAR = re.compile(r"(?:%\|[^|]*\| *\S+|it) \[\d\d?:[^\]]*\]\s*$|\[=*>\.*\](?: - \w+: [\d.:e+-]+s?)*\s*$")
_FULL = re.compile(r"100%(?!\|[^|]*\| *(\S+)/(?!\1\b))")  # tqdm rounds 99.5% up, but then its count is short
_NUMBERS = re.compile(r"[\d\s]+")
_LOOKED_AT = 500  # characters; a bar fits a terminal


def is_bar(line: str) -> bool:
    return isinstance(line, Redraw) or ("]" in line and len(line) <= _LOOKED_AT and _BAR.search(line) is not None)


def is_redraw(line: str) -> bool:
    """Return whether a later line may replace this one. A full bar is kept, since the next is another bar."""
    return is_bar(line) and not _FULL.search(line, 0, _LOOKED_AT)


async def restored(lines: AsyncGenerator[str, None]) -> AsyncGenerator[str, None]:
    """Mark the redraws in a saved log, where the server has turned each carriage return into a line feed.

    Ray gives one prefix to the redraws that it reads together. So they show as lines with no prefix that differ from
    the line before only in their numbers.
    """
    held: str | None = None
    before: str | None = None  # the held line without its prefix, if it is the job's own
    broke: SkyError | None = None
    try:
        async with aclosing(lines):
            async for line in lines:
                own = OWN_LINE.match(line)
                goes_on = not own and before is not None and (not before.strip() or look_alike(before, line))
                if held is not None:
                    yield Redraw(held) if goes_on else held
                if own:
                    held, before = line, line[own.end() :]
                elif goes_on:  # after a bare prefix, it can also be an ordinary line
                    held = before = Redraw(line) if before and before.strip() else line
                else:
                    held = before = None
                    yield line
    except SkyError as error:
        broke = error
    if held is not None:
        yield held
    if broke:
        raise broke


def look_alike(one: str, other: str) -> bool:
    """Return whether two lines differ only in their numbers."""
    return _NUMBERS.sub("", one[:_LOOKED_AT]) == _NUMBERS.sub("", other[:_LOOKED_AT])
