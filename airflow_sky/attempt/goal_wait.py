"""Takes a sensor, or a task that has applied a service, through its wait."""

from __future__ import annotations

import time

from airflow_sky.airflow_api import settings
from airflow_sky.airflow_api.kill import KillSwitch
from airflow_sky.client.retry import Log
from airflow_sky.connections.connector import Connector
from airflow_sky.jobs.sensing.condition import SensorResult
from airflow_sky.triggers._sensor import SensorTrigger
from airflow_sky.waiting.events import Event, Failed, Sensed, TimeIsUp
from airflow_sky.waiting.goal import Goal
from airflow_sky.waiting.waiter import Defer, Finished, Waiter

_NO_LIMIT = 10 * 365 * 86400.0  # a trigger's deadline is a number in JSON


def await_goal(
    connector: Connector,
    goal: Goal,
    deadline: float | None,
    deferrable: bool,
    log: Log,
    event: Event | None = None,
    kill: KillSwitch | None = None,
) -> Finished[SensorResult | None] | Defer:
    """Start the wait, or go on after its trigger's event. It finishes with None if the deadline has passed."""
    kill = kill or KillSwitch()
    waiter, until = Waiter(connector, deferrable, kill, log), deadline or time.time() + _NO_LIMIT
    match event and waiter.receive(event, max(1.0, deadline - time.time()) if deadline else settings.outage_timeout()):
        case Sensed(result):
            return Finished(result)
        case TimeIsUp():
            return Finished(None)
        case Failed() as failed:
            raise failed.as_error()
    if waiter.may_defer:
        return Defer(SensorTrigger.of(connector, goal, until), deadline)
    if deferrable:
        log.info("The task waits on its worker.")
    return Finished(connector.run(lambda opened: goal.wait(opened, until), log, has_worked=True, check=kill.check))
