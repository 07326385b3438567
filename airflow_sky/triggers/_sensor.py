"""The trigger that a sensor, or a task that has applied a service, defers to.

Its class path and its arguments are stored formats.
"""

from __future__ import annotations

import time
from collections.abc import AsyncIterator
from typing import Any

import anyio
from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_sky.client.masking import Masker
from airflow_sky.errors import SkyError
from airflow_sky.hooks._connector import Connector
from airflow_sky.jobs.backends.base import BackendRef, JobBackend
from airflow_sky.jobs.sensing.check import check_for
from airflow_sky.jobs.sensing.condition import SensorCondition, SensorResult
from airflow_sky.jobs.sensing.selection import JobSelection
from airflow_sky.triggers._handover import TriggerResult, await_worker_exit, connect

_LAST_CHECK = 10.0  # a trigger that starts after its deadline still looks


class SensorTrigger(BaseTrigger):
    """Fires with the sensor's result, or with none once its deadline has passed.

    :param target: An encoded `BackendRef`.
    :param selection: An encoded `JobSelection`.
    :param goal: An encoded `SensorCondition`.
    :param interval: Seconds between two status checks.
    :param deadline: In seconds since the epoch.
    :param silent: Log an error and go on waiting, instead of failing.
    :param hook: The import path of the sensor's hook class, if that is the user's own.
    """

    def __init__(
        self,
        target: dict[str, Any],
        selection: dict[str, Any],
        goal: dict[str, Any],
        interval: float,
        deadline: float,
        silent: bool = False,
        hook: str | None = None,
    ) -> None:
        BaseTrigger.__init__(self)
        self._connector = Connector(BackendRef.decode(target), hook_path=hook)
        self._selection, self._condition = JobSelection.decode(selection), SensorCondition.decode(goal)
        self._interval, self._deadline, self._silent = interval, deadline, silent

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return "airflow_sky.triggers._sensor.SensorTrigger", {
            **self._connector.trigger_arguments(),
            "selection": self._selection.encode(),
            "goal": self._condition.encode(),
            "interval": self._interval,
            "deadline": self._deadline,
            "silent": self._silent,
        }

    async def run(self) -> AsyncIterator[TriggerEvent]:
        began = anyio.current_time()
        try:
            backend = await connect(lambda: self._connector.open(self.log, Masker(), True), self.log)
            async with backend.shared() as backend:
                event = TriggerResult(sensor_result=await self.wait(backend))
        except SkyError as error:
            event = TriggerResult.of_error(error, self._deadline)
        await await_worker_exit(self, began)
        yield TriggerEvent({"verdict": None, **event.encode()})  # a worker of release 0.1.0 needs that key

    async def wait(self, backend: JobBackend) -> SensorResult | None:
        """Wait for the sensor's result, until the deadline."""
        while True:
            left = self._deadline - time.time()
            try:
                check = check_for(backend, self._selection, self._condition)
                return await check.wait(self._interval, left if left > 0 else _LAST_CHECK, once=left <= 0)
            except SkyError as error:
                if not self._silent:
                    raise
                backend.log.warning("The sensor goes on, as it has silent_fail. %s", error)
            if left <= 0:
                return None
            await anyio.sleep(min(left, self._interval))
