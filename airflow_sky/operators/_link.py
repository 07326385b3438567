"""The button that leads from a task to its job."""

from __future__ import annotations

from typing import Any

from airflow_sky.compat import BaseOperatorLink, TaskKey

LINK_KEY = "_sky_link"


class SkyJobLink(BaseOperatorLink):
    """The task stores the URL as it launches. Airflow 3 itself asks for it only when the task's process ends."""

    @property
    def name(self) -> str:
        return "SkyPilot job"

    @property
    def xcom_key(self) -> str:
        return LINK_KEY

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        from airflow_sky.compat.state import xcom_get

        return str(xcom_get(TaskKey.of(ti_key), LINK_KEY) or "")
