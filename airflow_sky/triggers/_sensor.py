"""The trigger that a job sensor defers to. Its class path and its arguments are stored formats."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator
from dataclasses import asdict
from typing import Any

import anyio
from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_sky.client.masking import Masker
from airflow_sky.errors import SkyError
from airflow_sky.hooks._connector import BackendRef
from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.polling.shared import shared
from airflow_sky.jobs.sensing.check import sense
from airflow_sky.jobs.sensing.condition import SensorCondition, SensorResult
from airflow_sky.jobs.sensing.selection import JobSelection
from airflow_sky.triggers._handover import connect, error_event, let_the_worker_go, restore

_LAST_LOOK = 10.0  # a trigger that starts after its deadline still looks


class SensorTrigger(BaseTrigger):
    """Fires with a verdict, or with none once ``deadline``, in seconds since the epoch, has passed.

    If ``silent``, an error is logged, and the wait goes on.
    """

    def __init__(
        self,
        target: dict[str, Any],
        selection: dict[str, Any],
        condition: dict[str, Any],
        interval: float,
        deadline: float,
        silent: bool = False,
    ) -> None:
        BaseTrigger.__init__(self)
        self._target, self._selection = restore(BackendRef, target), restore(JobSelection, selection)
        self._condition, self._interval, self._deadline = restore(SensorCondition, condition), interval, deadline
        self._silent = silent

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return "airflow_sky.triggers._sensor.SensorTrigger", {
            "target": asdict(self._target),
            "selection": asdict(self._selection),
            "goal": asdict(self._condition),
            "interval": self._interval,
            "deadline": self._deadline,
            "silent": self._silent,
        }

    async def run(self) -> AsyncIterator[TriggerEvent]:
        began = anyio.current_time()
        try:
            backend = await connect(lambda: self._target.open(self.log, Masker(), True), self.log)
            async with shared(backend) as backend:
                verdict = await self.wait(backend)
            event: dict[str, Any] = {"verdict": verdict and asdict(verdict)}
        except SkyError as error:
            event = error_event(error) | {"deadline": self._deadline}
        await let_the_worker_go(self, began)
        yield TriggerEvent(event)

    async def wait(self, backend: JobBackend) -> SensorResult | None:
        while True:
            left = self._deadline - time.time()
            try:
                question = sense(backend, self._selection, self._condition)
                return await question.wait(self._interval, left if left > 0 else _LAST_LOOK, once=left <= 0)
            except SkyError as error:
                if not self._silent:
                    raise
                backend.log.warning("The sensor goes on, as it has silent_fail. %s", error)
            if left <= 0:
                return None
            await anyio.sleep(min(left, self._interval))
