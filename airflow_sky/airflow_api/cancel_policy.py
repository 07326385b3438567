"""Decides whether a task that is being stopped also cancels its job.

A person's decision cancels the job, and so does a task that will not be retried. An infrastructure failure leaves it
for the next try, and so does doubt. These are blocking calls to Airflow.
"""

from __future__ import annotations

from collections.abc import Callable

from airflow_sky.client.retry import Log, best_effort
from airflow_sky.compat import ENDED_STATES, TaskKey
from airflow_sky.compat.state import from_a_task

CLEARED, NO_RETRY = "the task was cleared", "the task has stopped, and will not be retried"
OUT_OF_TIME = "it ran out of time"
# A scheduler gives these to a running task that it has not adopted, and runs it again even with no retry left.
_RESET_STATES = frozenset({"none", "scheduled", "queued"})


def reason_for_a_trigger(task: TaskKey, log: Log) -> str | None:
    """Say why nobody will come back for a deferred task's job, if that is so. Only a clear takes its state away."""
    state = _state(task, log)
    return CLEARED if state == "none" else _decision(state)


def reason_for_a_worker(task: TaskKey, log: Log, is_the_last_try: Callable[[], bool]) -> str | None:
    """Say why nobody will come back for a running task's job, if that is so."""
    state = _state(task, log)
    if state is None or state in _RESET_STATES:
        return None
    return _decision(state) or (NO_RETRY if is_the_last_try() else None)


def _decision(state: str | None) -> str | None:
    if state == "restarting":  # once the new try is under way, it cancels the older generation's job by itself
        return CLEARED
    return f"the task was set to {state}" if state in ENDED_STATES else None


def _state(task: TaskKey, log: Log) -> str | None:
    with best_effort(log, "Airflow could not say why the task was stopped."):
        return from_a_task().task_state(task) or "deleted"
    return None
