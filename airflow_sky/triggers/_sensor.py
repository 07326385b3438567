"""The trigger that a sensor, or a task that has applied a service, defers to.

Its class path and its arguments are stored formats.
"""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Any

import anyio
from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_sky.client.masking import Masker
from airflow_sky.connections.connector import Connector
from airflow_sky.errors import SkyError
from airflow_sky.jobs.backends.base import BackendRef
from airflow_sky.jobs.sensing.selection import JobSelection
from airflow_sky.triggers._handover import await_worker_exit, connect
from airflow_sky.waiting.events import Failed, Sensed, Sent, TimeIsUp
from airflow_sky.waiting.goal import Goal, SensorCondition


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
        self._goal = Goal(JobSelection.decode(selection), SensorCondition.decode(goal), interval, silent)
        self._deadline = deadline

    @classmethod
    def of(cls, connector: Connector, goal: Goal, deadline: float) -> SensorTrigger:
        """Return the trigger that waits for a goal."""
        return cls(**_arguments(connector, goal, deadline))

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return "airflow_sky.triggers._sensor.SensorTrigger", _arguments(self._connector, self._goal, self._deadline)

    async def run(self) -> AsyncIterator[TriggerEvent]:
        began = anyio.current_time()
        try:
            opened = await connect(lambda: self._connector.open(self.log, Masker(), True), self.log)
            result = await self._goal.wait(opened, self._deadline, is_shared=True)
            event: Sent = Sensed(result) if result else TimeIsUp()
        except SkyError as error:
            event = Failed.of(error, self._deadline)
        await await_worker_exit(self, began)
        yield TriggerEvent(event.encode())


def _arguments(connector: Connector, goal: Goal, deadline: float) -> dict[str, Any]:
    return {
        **connector.trigger_arguments(),
        "selection": goal.selection.encode(),
        "goal": goal.condition.encode(),
        "interval": goal.interval,
        "deadline": deadline,
        "silent": goal.is_silent,
    }
