"""What one try of a task leaves for the next. Airflow deletes a try's XComs when the next one starts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from airflow_sky.client.retry import Log, best_effort
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.snapshot import JobSnapshot

_JOBS_KEY = "airflow_sky.jobs"
_UNUSABLE = "Airflow's task state store could not be used."
_MOST_STAGES = 50  # a value may have 64 kB


class RetryState:
    """Keeps values in the task state store, which Airflow has from 3.3. No job depends on them."""

    def __init__(self, context: Mapping[str, Any], owner: Owner, log: Log) -> None:
        self._store, self._owner, self._log = context.get("task_state_store"), owner, log

    def is_new(self, deed: str, send_id: str) -> bool:
        """Return whether the deed is yet to be done for that launch's jobs, and mark it as done."""
        key = f"airflow_sky.{deed}"
        with best_effort(self._log, _UNUSABLE):
            if self._store and send_id and self._owner.try_number > 1 and self._store.get(key) == send_id:
                return False
            if self._store and send_id and self._owner.may_retry:
                self._store.set(key, send_id)
        return True

    def jobs(self) -> list[JobSnapshot]:
        """Return the jobs that earlier tries have seen end."""
        with best_effort(self._log, _UNUSABLE):
            if self._store and self._owner.try_number > 1:
                return [JobSnapshot.decode(it) for it in self._store.get(_JOBS_KEY) or ()]
        return []

    def keep_jobs(self, snapshots: Sequence[JobSnapshot]) -> None:
        """Leave the task's newest jobs for the next try, which may not be able to ask SkyPilot about them."""
        with best_effort(self._log, _UNUSABLE):
            if self._store and snapshots:
                count = max(1, _MOST_STAGES // len(snapshots[-1].job.stages))
                self._store.set(_JOBS_KEY, [it.encode() for it in snapshots[-count:]])
