"""The sensor that waits for a pool's workers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow_sky.runtime import arguments
from airflow_sky.sensors._base import SensorBase

if TYPE_CHECKING:
    from airflow_sky.hooks._connector import BackendRef
    from airflow_sky.jobs.sensing.condition import SensorCondition
    from airflow_sky.jobs.sensing.selection import JobSelection


class SkyPoolSensor(SensorBase):
    """Passes when enough workers of a pool's latest version are READY, and returns how many are.

    When they cannot be, it fails at once, without retries, and with the failed worker's setup log.

    :param sky_pool: The pool's name. It need not exist yet.
    :param min_workers: How many are enough.
    """

    template_fields: Sequence[str] = (*SensorBase.template_fields, "sky_pool", "min_workers")

    def __init__(self, *, sky_pool: str, min_workers: int | str = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sky_pool = sky_pool
        self.min_workers = min_workers

    def _question(self) -> tuple[BackendRef, JobSelection, SensorCondition]:
        from airflow_sky.jobs.sensing.condition import SensorCondition
        from airflow_sky.jobs.sensing.selection import JobSelection

        condition = SensorCondition(min_workers=arguments.whole_number("min_workers", self.min_workers, least=1))
        return self._where(), JobSelection(pool=arguments.name("sky_pool", self.sky_pool)), condition
