"""Writes and reads the lines by which a job reports its metrics: ``::sky-metric::<json>``."""

from __future__ import annotations

import contextlib
import json
import math
import re
import sys
from typing import Any, Mapping

METRIC = "::sky-metric::"
STEP = "step"
LONGEST_LINE = 65_536
# JSON has no such numbers, and each language prints them in its own way.
_NOT_FINITE = re.compile(r"(:\s*)[-+]?(?:nan|inf|infinity)(?=\s*[,}])", re.IGNORECASE)
_EXACT = 2**53


class BadLine(ValueError):
    """A line, or a part of one, cannot be used. The message quotes none of it."""


def log_metrics(metrics: Mapping[str, Any] | None = None, /, *, step: float | None = None, **values: Any) -> None:
    """Report metrics from a ``@task.sky`` function, or from a module that it imports. Elsewhere it prints a line.

    Each keyword names a metric. Its value is a number, also as NumPy's scalar or as a tensor of one element.

    .. code-block:: python

        log_metrics(step=10, loss=0.31)

    :param metrics: More values, for names that are no keywords, as in ``{"val/loss": 0.4}``.
    :param step: The step or the epoch that they belong to. Without one, each metric's reports are counted.
    """
    report = {**({} if step is None else {STEP: step}), **(metrics or {}), **values}
    with contextlib.suppress(OSError, ValueError):  # the output is closed
        sys.stdout.write(f"{METRIC}{json.dumps({str(name): _plain(it) for name, it in report.items()})}\n")
        sys.stdout.flush()


def _plain(value: Any) -> float | str:
    """Return a number as Python's own. For anything else, return text that the line's reader warns about."""
    with contextlib.suppress(Exception):
        number = value.item() if hasattr(value, "item") else value
        return int(number) if isinstance(number, int) else float(number)
    return f"a {type(value).__name__}"


def read_object(text: str) -> dict[str, Any]:
    """Read what follows the marker. Raises `BadLine` unless that is a JSON object."""
    if len(text) > LONGEST_LINE:
        raise BadLine("it is over 64 kB")
    try:
        try:
            found = json.loads(text)
        except ValueError:
            found = json.loads(_NOT_FINITE.sub(r"\1null", text))
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict):
        raise BadLine('it must end in a JSON object, such as {"step": 10, "loss": 0.31}')
    return found


def read_number(value: Any) -> float | None:
    """Read a metric's value, with None for NaN and for infinity. Raises `BadLine` if it is no number."""
    if value is None or (type(value) is int and -_EXACT < value < _EXACT):
        return value
    try:
        number = float(value)
    except (OverflowError, TypeError, ValueError):
        raise BadLine("one of its values is not a number") from None
    return number if math.isfinite(number) else None
