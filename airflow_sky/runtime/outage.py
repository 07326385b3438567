"""Bears with Airflow's own trouble while a job runs: a secrets backend, its API or XCom that fails for a time."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from airflow_sky.compat import is_resuming
from airflow_sky.errors import SkyError, SkyUnavailableError
from airflow_sky.runtime import settings

if TYPE_CHECKING:
    from airflow_sky.client.retry import Log
    from airflow_sky.hooks._connector import BackendRef

T = TypeVar("T")

FIRST_PAUSE, LONGEST_PAUSE = 2.0, 20.0


def patience_of(ti: Any) -> float:
    """Seconds for which a process that is just starting bears with trouble, as a job may depend on it."""
    if is_resuming(ti):
        return settings.outage_timeout()
    return settings.retry_timeout() if ti is not None and ti.try_number > max(1, ti.max_tries) else 0.0


def persist(
    call: Callable[[], T], what: str, patience: float, log: Log, between: Callable[[Exception], None] | None = None
) -> T:
    """Repeat a blocking call for ``patience`` seconds. ``between`` hears of each failure each second, and may raise."""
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
                raise SkyUnavailableError(f"Could not {what} in {patience:g} s: {reason(error)}") from None
            log.warning("Could not %s, and will try again. %s", what, reason(error))
            for _ in range(round(pause)):
                time.sleep(1)
                if between:
                    between(error)
        pause = min(2 * pause, LONGEST_PAUSE)


def await_connection(
    target: BackendRef, patience: float, log: Log, between: Callable[[Exception], None] | None = None
) -> bool:
    """Wait until the connection can be read, and say whether that took more than one go."""
    from airflow_sky.client.masking import Masker

    goes = itertools.count()
    persist(lambda: (next(goes), target.open(log, Masker())), "read the connection", patience, log, between)
    return next(goes) > 1


def reason(error: Exception) -> str:
    """Only our own errors are known to quote no secret."""
    return str(error) if isinstance(error, SkyError) else f"Airflow raised {type(error).__name__}."
