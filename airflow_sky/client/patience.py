"""Limits the time of work whose caller treats a late answer as it does a failure."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

import anyio

from airflow_sky.errors import SkyError, SkyUnavailableError

T = TypeVar("T")


@contextlib.contextmanager
def answer_within(seconds: float, if_late: str) -> Iterator[None]:
    """Cancel the block when its time is up, and raise `SkyUnavailableError` with the words ``if_late``."""
    with anyio.move_on_after(seconds) as limit:
        yield
    if limit.cancelled_caught:
        raise SkyUnavailableError(if_late)


async def ask_briefly(read: Callable[[], Awaitable[T]], seconds: float, errors: type[Exception] = SkyError) -> T | None:
    """Read what the caller can do without. None if it does not come in time, or fails with one of ``errors``."""
    with anyio.move_on_after(seconds), contextlib.suppress(errors):
        return await read()
    return None
