"""The sensor that waits for a pool's workers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow_sky.airflow_api import arguments
from airflow_sky.sensors._base import SkyBaseSensor

if TYPE_CHECKING:
    from airflow_sky.jobs.sensing.selection import JobSelection
    from airflow_sky.waiting.goal import SensorCondition

__all__ = ["SkyPoolSensor"]


class SkyPoolSensor(SkyBaseSensor):
    """Waits until enough workers of a pool's latest version are READY, and returns how many are.

    After an update it also waits until the older workers have gone, since a job could land on them. If the number can
    no longer be reached, the sensor fails at once, without retries, and shows the setup log of a failed worker.

    .. code-block:: python

        SkyPoolSensor(task_id="ready", sky_pool="gpus", min_workers=2)

    :param sky_pool: The pool's name. It need not exist yet. (templated)
    :param min_workers: How many READY workers are enough. (templated)
    """

    template_fields: Sequence[str] = (*SkyBaseSensor.template_fields, "sky_pool", "min_workers")

    def __init__(self, *, sky_pool: str, min_workers: int | str = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sky_pool = sky_pool
        self.min_workers = min_workers

    def _selection(self) -> JobSelection:
        from airflow_sky.jobs.sensing.selection import JobSelection

        return JobSelection(pool=arguments.name("sky_pool", self.sky_pool))

    def _condition(self) -> SensorCondition:
        from airflow_sky.waiting.goal import SensorCondition

        return SensorCondition(min_workers=arguments.count("min_workers", self.min_workers))
