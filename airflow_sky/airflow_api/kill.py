"""Passes on that Airflow has told a task to stop. That comes in a signal handler, where a call to Airflow can hang."""

from __future__ import annotations

from airflow_sky.errors import SkyError


class TaskKilled(SkyError):
    """Airflow has told the process to stop."""


class KillSwitch:
    """The flag that ``on_kill`` sets, and that the waiting thread acts on."""

    is_set = False

    def check(self, error: BaseException | None = None) -> None:
        """Raise if the flag is set. It takes an error so that it can be called between the tries of a call."""
        if self.is_set:
            raise TaskKilled("Airflow stopped the task.")
