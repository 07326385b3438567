"""Remembers what a try has done for a job, so that a retry which attaches to that job does not do it again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from airflow_sky.client.retry import Log, describe_error
from airflow_sky.jobs.owner import Owner


class Once:
    """Keeps marks in the task state store, which Airflow has from 3.3. Without it, everything seems to be new."""

    def __init__(self, context: Mapping[str, Any], owner: Owner, log: Log) -> None:
        self._store, self._owner, self._log = context.get("task_state_store"), owner, log

    def is_new(self, deed: str, send_id: str) -> bool:
        """Return whether the deed is yet to be done for that launch's jobs, and mark it as done."""
        if self._store is None or not send_id:
            return True
        key = f"airflow_sky.{deed}"
        try:
            if self._owner.try_number > 1 and self._store.get(key) == send_id:
                return False
            if self._owner.may_retry:
                self._store.set(key, send_id)
        except Exception as error:
            self._log.warning("Airflow's task state store could not be used. %s", describe_error(error))
        return True
