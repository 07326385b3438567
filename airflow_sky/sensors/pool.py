"""The sensor that waits for a pool's workers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow_sky.operators._base import (
    DEFAULT_DEFERRABLE,
    IDENTITY_FIELDS,
)
from airflow_sky.runtime import arguments
from airflow_sky.sensors._base import SkyBaseSensor

if TYPE_CHECKING:
    from airflow_sky.jobs.sensing.condition import SensorCondition
    from airflow_sky.jobs.sensing.selection import JobSelection

__all__ = ["SkyPoolSensor"]


class SkyPoolSensor(SkyBaseSensor):
    """Waits until enough workers of a pool's latest version are READY, and returns how many are.

    After an update it also waits until the older workers have gone, since a job could land on them. If the number can
    no longer be reached, the sensor fails at once, without retries, and shows the setup log of a failed worker.

    .. code-block:: python

        SkyPoolSensor(task_id="ready", sky_pool="gpus", min_workers=2)

    :param sky_pool: The pool's name. It need not exist yet. (templated)
    :param min_workers: How many READY workers are enough. (templated)
    :param deferrable: Wait in the triggerer, and free the worker.
    :param user_id: The SkyPilot user to act as. The default is the connection's user. (templated)
    :param user_name: That user's name. If it is given without ``user_id``, it decides the id. (templated)
    :param workspace: The SkyPilot workspace. The default is the connection's workspace. (templated)
    :param sky_conn_id: A connection of type ``skypilot``. (templated)
    """

    template_fields: Sequence[str] = (*IDENTITY_FIELDS, "sky_pool", "min_workers")
    _conn_types = ("skypilot",)

    def __init__(
        self,
        *,
        sky_pool: str,
        min_workers: int | str = 1,
        deferrable: bool = DEFAULT_DEFERRABLE,
        user_id: str | None = None,
        user_name: str | None = None,
        workspace: str | None = None,
        sky_conn_id: str = "skypilot_default",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.sky_pool = sky_pool
        self.min_workers = min_workers
        self.deferrable = deferrable
        self.user_id = user_id
        self.user_name = user_name
        self.workspace = workspace
        self.sky_conn_id = sky_conn_id

    def _selection(self) -> JobSelection:
        from airflow_sky.jobs.sensing.selection import JobSelection

        return JobSelection(pool=arguments.name("sky_pool", self.sky_pool))

    def _condition(self) -> SensorCondition:
        from airflow_sky.jobs.sensing.condition import SensorCondition

        return SensorCondition(min_workers=arguments.whole_number("min_workers", self.min_workers, least=1))
