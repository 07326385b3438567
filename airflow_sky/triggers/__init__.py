"""Triggers for SkyPilot. Those that operators and sensors defer to are private."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from airflow_sky.triggers.event import SkyJobEventTrigger

__all__ = ["SkyJobEventTrigger"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(name)
    from airflow_sky.compat import AIRFLOW_3

    if not AIRFLOW_3:
        raise ImportError(
            "SkyJobEventTrigger needs Airflow 3. On Airflow 2, use SkyJobStatusSensor in a scheduled DAG."
        )
    from airflow_sky.triggers.event import SkyJobEventTrigger

    return SkyJobEventTrigger
