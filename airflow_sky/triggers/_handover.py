"""The hand-over between a task and its trigger, which may run different releases."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, ClassVar, TypeVar

import anyio

from airflow_sky import errors
from airflow_sky.client.retry import Log, describe_error
from airflow_sky.compat.triggerer import ask_airflow
from airflow_sky.jobs.backends.base import LostNode
from airflow_sky.jobs.logs.cursor import LogCursor
from airflow_sky.jobs.sensing.condition import SensorResult
from airflow_sky.jobs.stored import Stored
from airflow_sky.jobs.watch.outcome import Outcome
from airflow_sky.runtime.arguments import is_bad_input
from airflow_sky.runtime.outage import FIRST_PAUSE, LONGEST_PAUSE

T = TypeVar("T")

_SOONEST_EVENT = 8.0
_CONNECT_TIME = 90.0


class ConnectionUnreadable(errors.SkyUnavailableError):
    """The triggerer cannot read the connection. A worker may be able to: only it sees a team's own, for example."""


@dataclass(frozen=True)
class TriggerResult(Stored):
    """The payload of a trigger's event. Airflow writes it into the task's log."""

    stored_names: ClassVar[Mapping[str, str]] = {"sensor_result": "verdict", "connection_unreadable": "unwatched"}

    # From `JobTrigger`
    outcome: Outcome | None = None
    results_key: str | None = None  # the XCom that holds the outcome's results
    unread: bool = False  # the task has to read the rest of the log
    again: bool = False  # the job is still running, and the task has to defer again
    cursor: LogCursor | None = None
    # From `JobTrigger` or `LaunchTrigger`
    slow_start: bool = False  # the task has to call its callback, and defer again
    # From `LaunchTrigger`
    launched: bool = False
    # From `SensorTrigger`
    sensor_result: SensorResult | None = None
    deadline: float | None = None
    # From any trigger that has failed
    error: str | None = None  # the name of a public error class
    message: str | None = None
    lost_node: bool = False
    connection_unreadable: bool = False

    @classmethod
    def of_error(cls, error: errors.SkyError, deadline: float | None = None) -> TriggerResult:
        """Report an error, so that the task raises it."""
        return cls(
            error=next(kind.__name__ for kind in type(error).__mro__ if kind.__name__ in errors.__all__),
            message=str(error),
            lost_node=isinstance(error, LostNode),
            connection_unreadable=isinstance(error, ConnectionUnreadable),
            deadline=deadline,
        )

    @property
    def lacks_connection(self) -> bool:
        """Whether a job's trigger gave up because it had no connection. Release 0.1.0 said so with these errors."""
        return self.connection_unreadable or self.error in ("SkyAuthError", "SkyConfigError")

    def raise_error(self) -> None:
        """Raise the error that the trigger has reported, if any."""
        if self.lost_node:
            raise LostNode(self.message)
        if self.error:
            raise getattr(errors, self.error if self.error in errors.__all__ else "SkyError")(self.message)


def trigger_timeout(deadline: float) -> timedelta:
    """Return Airflow's own timeout for a trigger, which comes after the deadline that the trigger keeps."""
    return timedelta(seconds=max(0, deadline - time.time()), minutes=5)


async def await_worker_exit(trigger: Any, began: float) -> None:
    """Hold back an early event until the scheduler has heard that the task's last process has ended.

    Airflow fails a task that is queued again before that, and on a busy scheduler it takes seconds. ``began`` is the
    loop's time at the trigger's start.
    """
    if getattr(trigger, "task_instance", None):
        await anyio.sleep_until(began + _SOONEST_EVENT)


async def connect(call: Callable[[], T], log: Log) -> T:
    """Make a trigger's first call to Airflow, repeating it for a while. Raises `ConnectionUnreadable` at last."""
    give_up_at, pause = anyio.current_time() + _CONNECT_TIME, FIRST_PAUSE
    while True:
        try:
            return await ask_airflow(call)
        except Exception as error:
            problem = describe_error(error)
            if is_bad_input(error) or anyio.current_time() >= give_up_at:
                raise ConnectionUnreadable(f"The triggerer cannot use the connection. {problem}") from None
            log.warning("Could not read the connection or a secret. The job is left as it is. %s", problem)
        await anyio.sleep(pause)
        pause = min(2 * pause, LONGEST_PAUSE)
