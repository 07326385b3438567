"""Repeats calls through an outage on Airflow's side: of a secrets backend, of its API, or of XCom."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

import tenacity

from airflow_sky.airflow_api import settings
from airflow_sky.client.retry import Log, describe_error, failure_of
from airflow_sky.errors import SkyUnavailableError

T = TypeVar("T")
Between = Callable[[BaseException], None]

PAUSES = tenacity.wait_exponential(multiplier=2, max=20)


def patience_at_start(try_number: int, max_tries: int) -> float:
    """Return how many seconds a new try waits for Airflow. Only the last retry does, as a job may depend on it."""
    return settings.retry_timeout() if try_number > max(1, max_tries) else 0.0


def retry_blocking(
    call: Callable[[], T], what: str, patience: float, log: Log, between: Between = lambda error: None
) -> T:
    """Repeat a blocking call for ``patience`` seconds. ``between`` is called each second, and may raise."""
    give_up_at = time.monotonic() + patience

    def pause(state: tenacity.RetryCallState) -> None:
        between(error := failure_of(state))
        if time.monotonic() >= give_up_at:
            raise SkyUnavailableError(f"Could not {what} in {patience:g} s: {describe_error(error)}") from None
        log.warning("Could not %s, and will try again. %s", what, describe_error(error))
        for _ in range(round(state.upcoming_sleep)):
            time.sleep(1)
            between(error)

    return tenacity.Retrying(wait=PAUSES, before_sleep=pause, sleep=lambda seconds: None)(call) if patience else call()
