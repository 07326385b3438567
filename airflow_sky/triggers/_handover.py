"""The hand-over between a task and its trigger, which may run different releases."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, TypeVar

import anyio

from airflow_sky import errors
from airflow_sky.client.retry import Log
from airflow_sky.compat.triggerer import ask_airflow
from airflow_sky.jobs.backends.cluster import LostNode
from airflow_sky.jobs.logs.result import Results
from airflow_sky.jobs.model import JobState, Stage
from airflow_sky.jobs.watch.outcome import Outcome
from airflow_sky.runtime.arguments import is_bad_input
from airflow_sky.runtime.outage import FIRST_PAUSE, LONGEST_PAUSE, reason

T = TypeVar("T")

_SOONEST_EVENT = 8.0
_CONNECT_TIME = 90.0


class ConnectionUnreadable(errors.SkyUnavailableError):
    """The triggerer cannot read the connection. A worker may: only it sees a team's own, for one."""


def backstop(deadline: float) -> timedelta:
    """Airflow's own timeout on a trigger, which comes after the deadline that the trigger keeps."""
    return timedelta(seconds=max(0, deadline - time.time()), minutes=5)


async def let_the_worker_go(trigger: Any, began: float) -> None:
    """Airflow fails a task that is queued again before the scheduler has heard that its last process has ended.

    On a busy scheduler that takes seconds. ``began`` is the loop's time at the trigger's start.
    """
    if getattr(trigger, "task_instance", None):
        await anyio.sleep_until(began + _SOONEST_EVENT)


def restore(cls: type[T], stored: Mapping[str, Any]) -> T:
    """Rebuild a dataclass, less the fields that a later release has added."""
    known = {field.name for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    return cls(**{name: value for name, value in stored.items() if name in known})


def restore_outcome(stored: Mapping[str, Any]) -> Outcome:
    return restore(Outcome, {**stored, "results": restore(Results, stored.get("results") or {})})


def restore_job(stored: Mapping[str, Any]) -> JobState:
    stages = (
        restore(Stage, {**it, "exit_codes": tuple(it.get("exit_codes") or ()) or None}) for it in stored["stages"]
    )
    return restore(JobState, {**stored, "stages": tuple(stages), "owner": None})


def error_event(error: errors.SkyError) -> dict[str, Any]:
    public = next(cls.__name__ for cls in type(error).__mro__ if cls.__name__ in errors.__all__)
    marks = {
        mark: True
        for mark, kind in (("lost_node", LostNode), ("unwatched", ConnectionUnreadable))
        if isinstance(error, kind)
    }
    return {"error": public, "message": str(error), **marks}


async def connect(call: Callable[[], T], log: Log) -> T:
    """Make a trigger's first call to Airflow, again and again for a while. Raises `ConnectionUnreadable` if it does not work."""
    give_up_at, pause = anyio.current_time() + _CONNECT_TIME, FIRST_PAUSE
    while True:
        try:
            return await ask_airflow(call)
        except Exception as error:
            if is_bad_input(error) or anyio.current_time() >= give_up_at:
                raise ConnectionUnreadable(f"The triggerer cannot use the connection. {reason(error)}") from None
            log.warning("Could not read the connection or a secret. The job is left as it is. %s", reason(error))
        await anyio.sleep(pause)
        pause = min(2 * pause, LONGEST_PAUSE)


def is_unwatched(event: Mapping[str, Any]) -> bool:
    """Whether a trigger has given up for want of a connection. Release 0.1.0 did that with these errors."""
    return bool(event.get("unwatched")) or event.get("error") in ("SkyAuthError", "SkyConfigError")


def raise_any_error(event: Mapping[str, Any]) -> None:
    if event.get("lost_node"):
        raise LostNode(event["message"])
    if "error" in event:
        raise getattr(errors, event["error"] if event["error"] in errors.__all__ else "SkyError")(event["message"])
