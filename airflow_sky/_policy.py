"""Whether a task that is being stopped takes its job with it.

A person's decision cancels the job. A death of infrastructure leaves it for the next try, and so does doubt.
"""

from __future__ import annotations

from airflow_sky.client.retry import Log
from airflow_sky.compat import TaskKey, task_state
from airflow_sky.jobs.reap import ENDED_STATES

CLEARED = "the task was cleared"
# Only a clear leads to these. Once the new try is under way, it cancels the older generation's job by itself.
_CLEARED_STATES = frozenset({"restarting", "none"})


def reason_to_cancel(task: TaskKey, log: Log) -> str | None:
    """Why nobody will come back for the task's job, if that is so. This is a blocking call to Airflow."""
    try:
        state = task_state(task)
    except Exception as error:
        log.warning("Airflow could not say why the task was stopped: %r", error)
        return None
    if state in _CLEARED_STATES:
        return CLEARED
    return f"the task was set to {state}" if state in ENDED_STATES else None
