"""The one retry policy, shared by every protocol. Time is the event loop's, so tests can supply their own."""

from __future__ import annotations

import asyncio
import traceback
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

import tenacity

from airflow_sky.errors import SkyError, SkyUnavailableError

T = TypeVar("T")

DEFAULT_RETRY_TIMEOUT = 600.0
_BACKOFF = tenacity.wait_random_exponential(multiplier=1, min=0.5, max=30)

on_retry: set[Callable[[], None]] = set()


class Log(Protocol):
    """What we need of a logger. Airflow 3's are not ``logging.Logger``."""

    def info(self, msg: str, /, *args: Any) -> Any: ...

    def warning(self, msg: str, /, *args: Any) -> Any: ...


class Refused(SkyUnavailableError):
    """The call failed for now, and certainly had no effect."""


class OutcomeUnknown(SkyUnavailableError):
    """The call failed for now, and may or may not have taken effect."""


def describe_error(error: BaseException) -> str:
    """Describe an error for a log. One that is not ours may quote a secret, so only its class and place are given."""
    if isinstance(error, SkyError):
        return str(error)
    cause = error.__cause__ or error
    places = [
        f" in {frame.name} ({frame.filename}:{frame.lineno})" for frame in traceback.extract_tb(cause.__traceback__)
    ]
    return f"{type(cause).__name__}{''.join(places[-1:])}."


@contextmanager
def best_effort(log: Log, warning: str) -> Iterator[None]:
    """End a block that fails with a warning, and go on."""
    try:
        yield
    except Exception as error:
        log.warning("%s %s", warning, describe_error(error))


def failure_of(state: tenacity.RetryCallState) -> BaseException:
    """Return the error for which tenacity is about to repeat a call, or to give it up."""
    error = state.outcome.exception() if state.outcome else None
    assert error is not None
    return error


def note_retry() -> None:
    """Tell those in `on_retry` that a call is about to be repeated."""
    for notify in tuple(on_retry):
        notify()


async def retrying(
    call: Callable[[], Awaitable[T]], *, what: str, timeout: float, log: Log, idempotent: bool = True
) -> T:
    """Repeat ``call`` with jittered backoff for ``timeout`` seconds from its first failure.

    Unless it is idempotent, `OutcomeUnknown` goes to the caller, who must check for its effect before sending it again.
    """
    clock = asyncio.get_running_loop().time
    deadline: float | None = None

    def time_left() -> float:
        nonlocal deadline
        deadline = clock() + timeout if deadline is None else deadline
        return max(0.0, deadline - clock())

    def report(state: tenacity.RetryCallState) -> None:
        log.warning("Could not %s: %s. Trying again in %.1f s.", what, failure_of(state), state.upcoming_sleep)
        note_retry()

    def give_up(state: tenacity.RetryCallState) -> None:
        effort = f" in {state.attempt_number} attempts over {timeout:g} s" if state.attempt_number > 1 else ""
        raise SkyUnavailableError(f"Could not {what}{effort}: {failure_of(state)}.")

    async def attempt() -> T:
        return await call()

    policy = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type((Refused, OutcomeUnknown) if idempotent else Refused),
        wait=lambda state: min(_BACKOFF(state), time_left()),
        stop=lambda state: not time_left(),
        sleep=asyncio.sleep,
        before_sleep=report,
        retry_error_callback=give_up,
    )
    return await policy(attempt)
