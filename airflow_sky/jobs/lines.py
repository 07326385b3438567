"""Cuts a raw log stream into lines, free of colour codes and of the server's control messages."""

from __future__ import annotations

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing

from airflow_sky.client.text import plain

LONGEST_LINE = 2_000_000  # characters; the rest of a longer line is dropped, so that memory stays bounded

_LINE_END = re.compile(r"[\r\n]")
_CONTROL_START, _CONTROL_END = "<sky-payload", "</sky-payload>"


async def lines_of(
    chunks: AsyncGenerator[str, None], *, unfinished: bool = True, strip: bool = True
) -> AsyncGenerator[str, None]:
    """Yield the lines that are not blank, less the white space at their ends if ``strip``.

    The same log has other line ends on each way of reading it, and only this rule gives the same lines on all.
    A last line that has no end is yielded only if ``unfinished``: in a live stream, the rest of it is yet to come.
    """
    pending = ""
    async with aclosing(chunks):
        async for chunk in chunks:
            *whole, rest = _LINE_END.split(chunk)
            for piece in whole:
                line, pending = pending + piece, ""
                if line.endswith(_CONTROL_END) and (start := line.rfind(_CONTROL_START)) >= 0:
                    pending = line[:start]  # a control message can interrupt a line
                elif bare := (text := plain(line[:LONGEST_LINE])).rstrip():
                    yield bare if strip else text
            if len(pending) < LONGEST_LINE:
                pending += rest
    if unfinished and (text := plain(pending[:LONGEST_LINE]).rstrip()):
        yield text
