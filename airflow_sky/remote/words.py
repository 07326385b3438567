"""Writes sizes and lists the same way in every message, in a job and in Airflow."""

from __future__ import annotations

from typing import Sequence

_MOST_NAMED = 12


def size_in_words(size: float) -> str:
    """Return a number of bytes in kB or MB."""
    return f"{size / 1e3:,.1f} kB" if size < 1e6 else f"{size / 1e6:,.1f} MB"


def files_in_words(count: int, size: float) -> str:
    return f"{count:,} file{'' if count == 1 else 's'}, {size_in_words(size)}"


def some_of(names: Sequence[str]) -> str:
    """List the first few names, and count the others."""
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
