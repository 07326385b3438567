"""The sensor that waits for a service's replicas."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow_sky.operators._base import DEFAULT_DEFERRABLE, IDENTITY_FIELDS
from airflow_sky.runtime import arguments
from airflow_sky.sensors._base import SkyBaseSensor

if TYPE_CHECKING:
    from airflow_sky.jobs.sensing.condition import SensorCondition
    from airflow_sky.jobs.sensing.selection import JobSelection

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
    :param deferrable: Wait in the triggerer, and free the worker.
    :param user_id: The SkyPilot user to act as. The default is the connection's user. (templated)
    :param user_name: That user's name. If it is given without ``user_id``, it decides the id. (templated)
    :param workspace: The SkyPilot workspace. The default is the connection's workspace. (templated)
    :param sky_conn_id: A connection of type ``skypilot``. (templated)
    """

    template_fields: Sequence[str] = (*IDENTITY_FIELDS, "service", "min_replicas")
    _conn_types = ("skypilot",)

    def __init__(
        self,
        *,
        service: str,
        min_replicas: int | str = 1,
        any_version: bool = False,
        deferrable: bool = DEFAULT_DEFERRABLE,
        user_id: str | None = None,
        user_name: str | None = None,
        workspace: str | None = None,
        sky_conn_id: str = "skypilot_default",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.service = service
        self.min_replicas = min_replicas
        self.any_version = any_version
        self.deferrable = deferrable
        self.user_id = user_id
        self.user_name = user_name
        self.workspace = workspace
        self.sky_conn_id = sky_conn_id

    def _selection(self) -> JobSelection:
        from airflow_sky.jobs.sensing.selection import JobSelection

        return JobSelection(service=arguments.name("service", self.service))

    def _condition(self) -> SensorCondition:
        from airflow_sky.jobs.sensing.condition import SensorCondition

        least = arguments.whole_number("min_replicas", self.min_replicas, least=1)
        return SensorCondition(min_workers=least, any_version=arguments.flag("any_version", self.any_version))
