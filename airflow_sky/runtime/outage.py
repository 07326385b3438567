"""Repeats calls through an outage on Airflow's side: of a secrets backend, of its API, or of XCom."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

from airflow_sky.client.retry import Log, describe_error
from airflow_sky.errors import SkyUnavailableError
from airflow_sky.runtime import settings

T = TypeVar("T")

FIRST_PAUSE, LONGEST_PAUSE = 2.0, 20.0


def patience_at_start(try_number: int, max_tries: int) -> float:
    """Return how many seconds a new try waits for Airflow. Only the last retry does, as a job may depend on it."""
    return settings.retry_timeout() if try_number > max(1, max_tries) else 0.0


def retry_blocking(
    call: Callable[[], T], what: str, patience: float, log: Log, between: Callable[[Exception], None] | None = None
) -> T:
    """Repeat a blocking call for ``patience`` seconds. ``between`` is called each second, and may raise."""
    give_up_at, pause = time.monotonic() + patience, FIRST_PAUSE
    while True:
        try:
            return call()
        except Exception as error:
            if not patience:
                raise
            if between:
                between(error)
            if time.monotonic() >= give_up_at:
                raise SkyUnavailableError(f"Could not {what} in {patience:g} s: {describe_error(error)}") from None
            log.warning("Could not %s, and will try again. %s", what, describe_error(error))
            for _ in range(round(pause)):
                time.sleep(1)
                if between:
                    between(error)
        pause = min(2 * pause, LONGEST_PAUSE)


def await_connection(
    connect: Callable[[], object], patience: float, log: Log, between: Callable[[Exception], None] | None = None
) -> bool:
    """Wait until the connection can be read, and return whether it failed at first."""
    failures: list[Exception] = []

    def note(error: Exception) -> None:
        failures[:] = [error]
        if between:
            between(error)

    retry_blocking(connect, "read the connection", patience, log, note)
    return bool(failures)
