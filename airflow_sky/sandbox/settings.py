"""Checks what ``Sandbox.set`` is given."""

from __future__ import annotations

import re
from collections.abc import Iterable

from airflow_sky.errors import SkySandboxError

_LONGEST_DELAY = 7 * 24 * 3600


def checked_delay(seconds: object) -> float:
    """Return the provision delay, or raise if it is not a number of seconds in the allowed range."""
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 <= seconds <= _LONGEST_DELAY:
        raise SkySandboxError(
            f"The provision delay must be a number of seconds from 0 to {_LONGEST_DELAY}, and not {seconds!r}."
        )
    return seconds


def checked_accelerators(given: object) -> tuple[str, ...]:
    """Return the names, each once, as they were first spelled."""
    names: dict[str, str] = {}
    for name in given if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]:
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
            raise SkySandboxError(
                f"{name!r} is not an accelerator's name. Give each name by itself and with no count, such as H100."
            )
        names.setdefault(name.lower(), name)
    return tuple(names.values())
