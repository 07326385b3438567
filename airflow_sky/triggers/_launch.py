"""The trigger that waits while SkyPilot works on a launch. Its class path and its arguments are stored formats."""

from __future__ import annotations

import contextlib
import math
import time
from dataclasses import asdict
from typing import Any

import anyio

from airflow_sky import _settings
from airflow_sky.client.masking import Masker, Withholder
from airflow_sky.client.replies import RequestLost
from airflow_sky.errors import SkyAuthError, SkyConfigError, SkyRequestError
from airflow_sky.jobs.launch import Launcher, LaunchState
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.pace import Timer
from airflow_sky.jobs.site import Site
from airflow_sky.jobs.stop import stop
from airflow_sky.jobs.watch import patiently
from airflow_sky.triggers._base import TryTrigger
from airflow_sky.triggers._events import restore


class LaunchTrigger(TryTrigger):
    """Fires when no launch of the task is in flight, or its time is up. The resumed task reads how the launch ended.

    The other arguments are `TryTrigger`'s.
    """

    _cancel_time = 3 * 3600.0  # a launch's job can be cancelled only when it exists, after its machines have come

    def __init__(
        self,
        target: dict[str, Any],
        owner: dict[str, Any],
        launch: dict[str, Any],
        waiting: dict[str, Any],
        secrets: list[str] | None,
        credentials: dict[str, str] | None = None,
    ) -> None:
        super().__init__(target, waiting, secrets, credentials)
        self._owner, self._launch = restore(Owner, owner), restore(LaunchState, launch)
        self._mask = Withholder()  # a launch's log and its error can quote the task

    def serialize(self) -> tuple[str, dict[str, Any]]:
        own = {"owner": asdict(self._owner), "launch": asdict(self._launch)}
        return "airflow_sky.triggers._launch.LaunchTrigger", self._arguments() | own

    @property
    def _deadline(self) -> float:
        return min(super()._deadline, self._launch.deadline or math.inf)

    async def _watch(self, site: Site, mask: Masker | None) -> dict[str, Any]:
        self._mask = mask or self._mask
        with anyio.move_on_after(self._deadline - time.time() + 0.1):
            pace = Timer(self._waiting.poll_interval)
            await patiently(lambda: self._await_launches(site), self._waiting, site.log, pace, may_be_slow=True)
            return {"launched": True}
        if not self._target.down:  # the task cannot stay until there is a job to cancel
            self._start_cancelling()
        return {"launched": False}

    async def _await_launches(self, site: Site) -> None:
        if self._launch.request_id is not None:
            with contextlib.suppress(RequestLost, SkyAuthError, SkyConfigError, SkyRequestError):
                await site.launched(self._launch.request_id)
        await site.await_launches(self._owner.key)

    async def _stop(self, site: Site, why: str, keep_cluster: bool) -> None:
        patience = _settings.retry_timeout()
        launcher = Launcher(site, self._owner, patience, self._launch)
        await stop(site, None, launcher, why, patience, keep_cluster=keep_cluster)
