"""Keeps a job operator's record in XCom up to date, and goes on when Airflow cannot store it."""

from __future__ import annotations

from collections.abc import Callable

from airflow_sky.client.retry import Log, describe_error
from airflow_sky.compat import TaskKey
from airflow_sky.jobs.owner import Owner
from airflow_sky.runtime.record import TaskRecord, read_record, write_record


class RecordKeeper:
    """Holds one try's record, and knows whether Airflow has it."""

    def __init__(self, owner: Owner, log: Log) -> None:
        self._owner, self._task, self._log = owner, TaskKey.of(owner), log
        self.record: TaskRecord | None = None
        self.is_stored = False

    def load(self) -> TaskRecord | None:
        """Read the record that an earlier process of this try has stored."""
        self.record = read_record(self._task)
        self.is_stored = self.record is not None
        return self.record

    def keep(self, record: TaskRecord) -> None:
        """Replace the record, and try to store it."""
        self.record = record
        if self._owner.may_retry or not self.has_been_replaced():
            self.is_stored = self.try_to_store(self.store)

    def store(self) -> None:
        """Store the record as it is now, or raise."""
        assert self.record is not None
        write_record(self._task, self.record)

    def try_to_store(self, store: Callable[[], None]) -> bool:
        """Write an XCom that the task can do without, and return whether that worked."""
        try:
            store()
        except Exception as error:
            self._log.warning("The task goes on, although an XCom could not be stored. %s", describe_error(error))
            return False
        return True

    def has_been_replaced(self) -> bool | None:
        """Return whether a later try has started, or None if Airflow cannot say.

        Airflow reruns a try that it has lost track of, even with no retry left, and each try deletes the record.
        """
        if not self.is_stored:
            return False
        try:
            record = read_record(self._task)
        except Exception:
            return None
        return record is None or (record.owner or self._owner).try_number != self._owner.try_number
