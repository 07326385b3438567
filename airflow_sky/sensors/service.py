"""The sensor that waits for a service's replicas."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow_sky.airflow_api import arguments
from airflow_sky.sensors._base import SkyBaseSensor

if TYPE_CHECKING:
    from airflow_sky.jobs.sensing.selection import JobSelection
    from airflow_sky.waiting.goal import SensorCondition

__all__ = ["SkyServiceSensor"]


class SkyServiceSensor(SkyBaseSensor):
    """Waits until enough replicas of a service's latest version are READY.

    It returns a dict with ``service``, ``endpoint``, ``version`` and ``replicas``. If every replica has failed
    and SkyPilot starts no other, the sensor fails without retries, and shows the log of one.

    .. code-block:: python

        SkyServiceSensor(task_id="ready", service="ranker", min_replicas=2)

    :param service: The service's name. It need not exist yet. (templated)
    :param min_replicas: How many READY replicas are enough. (templated)
    :param any_version: Count older versions' replicas too, which serve during an update and after one that has failed.
    """

    template_fields: Sequence[str] = (*SkyBaseSensor.template_fields, "service", "min_replicas")

    def __init__(self, *, service: str, min_replicas: int | str = 1, any_version: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.service = service
        self.min_replicas = min_replicas
        self.any_version = any_version

    def _selection(self) -> JobSelection:
        from airflow_sky.jobs.sensing.selection import JobSelection

        return JobSelection(service=arguments.name("service", self.service))

    def _condition(self) -> SensorCondition:
        from airflow_sky.waiting.goal import SensorCondition

        least = arguments.count("min_replicas", self.min_replicas)
        return SensorCondition(min_workers=least, any_version=arguments.flag("any_version", self.any_version))
