"""The trigger that starts DAGs when jobs reach a status. Its class path and its arguments are stored formats."""

from __future__ import annotations

from collections.abc import AsyncIterator, Collection
from datetime import timedelta
from typing import Any

from airflow.triggers.base import BaseEventTrigger, TriggerEvent

from airflow_sky.airflow_api import arguments
from airflow_sky.compat.triggerer import asset_stores
from airflow_sky.errors import SkyConfigError

__all__ = ["SkyJobEventTrigger"]


class SkyJobEventTrigger(BaseEventTrigger):
    """Fires once for each managed job, whoever launched it, and each target status that the job reaches.

    It is made for an ``AssetWatcher``, and needs Airflow 3. An event's payload has ``job_id``, ``name``, ``status``,
    ``exit_codes``, ``recoveries``, ``duration``, ``url``, ``user_id``, ``workspace`` and ``sky_pool``.

    .. code-block:: python

        SkyJobEventTrigger(name_pattern="train-*", target_statuses=["SUCCEEDED", "FAILED"])

    :param name_pattern: The job's whole name, in which ``*``, ``?`` and ``[abc]`` work as in a shell.
    :param sky_pool: Fire only for jobs on this pool.
    :param workspace: Fire only for jobs in this workspace. The default is the connection's workspace, or if it has
        none, every workspace that its user may see.
    :param target_statuses: The statuses to fire on.
    :param poll_interval: Seconds between two reads of the job queue.
    :param sky_conn_id: A connection of type ``skypilot``.
    """

    def __init__(
        self,
        *,
        name_pattern: str = "*",
        sky_pool: str | None = None,
        workspace: str | None = None,
        target_statuses: str | Collection[str] = ("SUCCEEDED",),
        poll_interval: float | timedelta = 60,
        sky_conn_id: str = "skypilot_default",
    ) -> None:
        from airflow_sky.jobs.model import MANAGED_STATUSES

        BaseEventTrigger.__init__(self)
        if not isinstance(name_pattern, str) or not name_pattern:
            raise SkyConfigError(f"name_pattern must be text such as 'train-*', not {name_pattern!r}.")
        self.name_pattern = name_pattern
        self.sky_pool = None if sky_pool is None else arguments.name("sky_pool", sky_pool)
        self.workspace = workspace
        self.target_statuses = [
            arguments.one_of("target_statuses", status, MANAGED_STATUSES)
            for status in arguments.statuses("target_statuses", target_statuses)
        ]
        self.poll_interval = arguments.seconds("poll_interval", poll_interval)
        self.sky_conn_id = sky_conn_id

    def serialize(self) -> tuple[str, dict[str, Any]]:
        names = "name_pattern", "sky_pool", "workspace", "target_statuses", "poll_interval", "sky_conn_id"
        return "airflow_sky.triggers.SkyJobEventTrigger", {name: getattr(self, name) for name in names}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        from airflow_sky.triggers._event_stream import payloads

        async for payload in payloads(self.serialize()[1], asset_stores(self), self.log):
            yield TriggerEvent(payload)
