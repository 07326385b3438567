"""Keeps a task's metrics in XCom: while its job's log is followed, and at its end. The value is a stored format."""

from __future__ import annotations

from typing import Any

from airflow_sky.airflow_api.xcom_keys import METRICS_KEY
from airflow_sky.compat import TaskKey, redact, state
from airflow_sky.jobs.logs.metrics import FIRST_ATTEMPT, Attempts, joined
from airflow_sky.remote.curves import History

_FORMAT = 1


def attempts_in(stored: Any) -> Attempts:
    """Return the attempts in an XCom's value. One that is damaged has none."""
    value = state.as_dict(stored)
    return state.as_dict(value.get("attempts")) if value.get("format") == _FORMAT else {}


def history_in(stored: Any) -> tuple[History, bool]:
    """Return the history in an XCom's value, and whether its task has written that at its end."""
    return joined(attempts_in(stored)), state.as_dict(stored).get("is_final") is True


def read_attempts(task: TaskKey) -> Attempts:
    return attempts_in(state.xcom_get(task, METRICS_KEY))


def write_attempts(task: TaskKey, attempts: Attempts, is_final: bool = False) -> None:
    known = {key: it | {"curves": [its for its in it["curves"] if is_open(its[0])]} for key, it in attempts.items()}
    state.xcom_set(task, METRICS_KEY, {"format": _FORMAT, "attempts": known, "is_final": is_final})


def is_open(name: str) -> bool:
    """Return whether a metric's name may be stored. Airflow knows of more secrets than a job does."""
    return bool(redact(name) == name)


class LiveMetrics:
    """Writes what one watch sees in a job's log."""

    def __init__(self, task: TaskKey) -> None:
        self._task = task
        self._earlier: Attempts | None = None  # SkyPilot no longer has the logs in which an earlier watch saw these

    def write(self, attempts: Attempts) -> None:
        """Store the attempts. It calls Airflow."""
        if self._earlier is None:
            self._earlier = {} if FIRST_ATTEMPT in attempts else read_attempts(self._task)
        write_attempts(self._task, {**self._earlier, **attempts})
