"""Cuts a raw log stream into lines, free of colour codes and of the server's control messages."""

from __future__ import annotations

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing

from airflow_sky.client.text import plain

LONGEST_LINE = 2_000_000  # characters; the rest of a longer line is dropped, so that memory stays bounded

_LINE_END = re.compile(r"([\r\n])")
_CONTROL_START, _CONTROL_END = "<sky-payload", "</sky-payload>"


class Redraw(str):
    """A line that the next one is drawn over, as a progress bar's are."""


def cut_label(width: int) -> str:
    """Return the note that ends a line which was cut."""
    return f" [line cut at {width:,} characters]"


async def lines_of(
    chunks: AsyncGenerator[str, None], *, unfinished: bool = True, strip: bool = True
) -> AsyncGenerator[str, None]:
    """Yield the lines that are not blank, without the white space at their ends if ``strip``.

    The same log has other line ends on each way of reading it, and only this rule gives the same lines on all.
    A last line that has no end is yielded only if ``unfinished``: in a live stream, the rest of it is yet to come.
    """
    pending = returns = ""
    async with aclosing(chunks):
        async for chunk in chunks:
            chunk = returns + chunk
            body = chunk.rstrip("\r")  # only the next chunk shows whether a line feed follows
            returns = chunk[len(body) :][:2]
            parts = _LINE_END.split(body.replace("\r\n", "\n").replace("\r\n", "\n"))  # each terminal adds a return
            for piece, end in zip(parts[::2], parts[1::2], strict=False):
                line, pending = pending + piece, ""
                if line.endswith(_CONTROL_END) and (start := line.rfind(_CONTROL_START)) >= 0:
                    pending = line[:start]  # a control message can interrupt a line
                elif bare := (text := _bounded(line)).rstrip():
                    text = bare if strip else text
                    yield Redraw(text) if end == "\r" else text
            if len(pending) <= LONGEST_LINE:
                pending += parts[-1]
    if (unfinished or returns) and (text := _bounded(pending).rstrip()):
        yield text


def _bounded(line: str) -> str:
    return plain(line) if len(line) <= LONGEST_LINE else plain(line[:LONGEST_LINE]) + cut_label(LONGEST_LINE)
