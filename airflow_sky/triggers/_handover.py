"""The start and the end of a trigger's work."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import anyio
import tenacity

from airflow_sky.airflow_api.arguments import is_bad_input
from airflow_sky.airflow_api.outage import PAUSES
from airflow_sky.client.retry import Log, describe_error, failure_of
from airflow_sky.compat.triggerer import ask_airflow
from airflow_sky.connections.gateway import gateway
from airflow_sky.waiting.events import ConnectionUnreadable

T = TypeVar("T")

_SOONEST_EVENT = 8.0
_CONNECT_TIME = 90.0


async def connect(call: Callable[[], T], log: Log) -> T:
    """Make a trigger's first call to Airflow, repeating it for a while. Raises `ConnectionUnreadable` at last."""
    give_up_at = anyio.current_time() + _CONNECT_TIME

    def report(state: tenacity.RetryCallState) -> None:
        problem = describe_error(error := failure_of(state))
        if is_bad_input(error) or anyio.current_time() >= give_up_at:
            raise ConnectionUnreadable(f"The triggerer cannot use the connection. {problem}") from None
        log.warning("Could not read the connection or a secret. The job is left as it is. %s", problem)

    return await tenacity.AsyncRetrying(wait=PAUSES, before_sleep=report, sleep=anyio.sleep)(ask_airflow, call)


async def await_worker_exit(trigger: Any, began: float) -> None:
    """Hold back an early event until the scheduler has heard that the task's last process has ended.

    Airflow fails a task that is queued again before that, and on a busy scheduler it takes seconds. ``began`` is the
    loop's time at the trigger's start.
    """
    if getattr(trigger, "task_instance", None):
        await anyio.sleep_until(began + gateway().settle_time(_SOONEST_EVENT))
