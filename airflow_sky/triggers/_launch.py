"""The trigger that waits while SkyPilot works on a launch. Its class path and its arguments are stored formats."""

from __future__ import annotations

import contextlib
import math
import time
from typing import Any

import anyio

from airflow_sky.airflow_api import settings
from airflow_sky.client.masking import HideAll, Masker
from airflow_sky.client.replies import RequestLost
from airflow_sky.connections.gateway import OpenConnection
from airflow_sky.errors import SkyAuthError, SkyConfigError, SkyRequestError
from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.launch.launcher import Launcher, LaunchState
from airflow_sky.jobs.launch.stop import stop
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.polling.schedule import FixedSchedule
from airflow_sky.jobs.watch.loop import retry_through_outage
from airflow_sky.triggers._base import AttemptTrigger
from airflow_sky.waiting.events import Launched, Sent, StartIsSlow, TimeIsUp


class LaunchTrigger(AttemptTrigger):
    """Fires when no launch of the task is in flight, or it is slow, or its time is up.

    The resumed task reads how the launch ended. The other arguments are `AttemptTrigger`'s.
    """

    _cancel_time = 3 * 3600.0  # a launch's job can be cancelled only when it exists, after its machines have come

    def __init__(self, owner: dict[str, Any], launch: dict[str, Any], **arguments: Any) -> None:
        super().__init__(**arguments)
        self._owner, self._launch = Owner.decode(owner), LaunchState.decode(launch)
        self._airflow_id = self._owner.airflow_id
        self._mask = HideAll()  # a launch's log and its error can quote the task

    def serialize(self) -> tuple[str, dict[str, Any]]:
        own = {"owner": self._owner.encode(), "launch": self._launch.encode()}
        return "airflow_sky.triggers._launch.LaunchTrigger", self._arguments() | own

    @property
    def _deadline(self) -> float:
        return min(super()._deadline, self._launch.deadline or math.inf)

    async def _watch(self, opened: OpenConnection, mask: Masker | None) -> Sent:
        backend, self._mask = opened.jobs, mask or self._mask
        slow_at = self._options.slow_start_at
        with anyio.move_on_after(min(self._deadline, slow_at) - time.time() + 0.1):
            schedule = FixedSchedule(self._options.poll_interval)
            await retry_through_outage(
                lambda: self._await_launches(backend), self._options, backend.log, schedule, may_be_slow=True
            )
            return Launched()
        if slow_at < self._deadline and time.time() < self._deadline:
            return StartIsSlow()
        if not backend.machines.are_own:  # the task cannot stay until there is a job to cancel
            self._start_cancelling()
        return TimeIsUp()

    async def _await_launches(self, backend: JobBackend) -> None:
        if self._launch.request_id is not None:
            with contextlib.suppress(RequestLost, SkyAuthError, SkyConfigError, SkyRequestError):
                await backend.launches.launched(self._launch.request_id)
        await backend.launches.await_launches(self._owner.key)

    async def _stop(self, opened: OpenConnection, why: str, keep_cluster: bool) -> None:
        patience = settings.retry_timeout()
        launcher = Launcher(opened.jobs, self._owner, patience, self._launch)
        await stop(opened.jobs, None, launcher, why, patience, keep_cluster=keep_cluster)
