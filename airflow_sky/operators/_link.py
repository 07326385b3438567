"""The button that leads from a task to its job. Serialized DAGs hold its class path."""

from __future__ import annotations

from typing import Any

from airflow_sky.airflow_api.xcom_keys import LINK_KEY
from airflow_sky.compat import BaseOperatorLink, TaskKey


class SkyJobLink(BaseOperatorLink):
    """Links to SkyPilot's dashboard. The task stores the URL at its launch: Airflow 3 would ask only at its end."""

    @property
    def name(self) -> str:
        return "SkyPilot job"

    @property
    def xcom_key(self) -> str:
        return LINK_KEY

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        from airflow_sky.compat.state import xcom_get

        return str(xcom_get(TaskKey.of(ti_key), LINK_KEY) or "")
