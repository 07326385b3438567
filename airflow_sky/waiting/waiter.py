"""The one way in which jobs, services and sensors wait: in the triggerer if they may and it can, or on the worker."""

from __future__ import annotations

import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Generic, TypeVar

from airflow.triggers.base import BaseTrigger

from airflow_sky.airflow_api.kill import KillSwitch
from airflow_sky.airflow_api.outage import retry_blocking
from airflow_sky.client.masking import Masker
from airflow_sky.client.retry import Log
from airflow_sky.compat import TaskDeferred
from airflow_sky.connections.connector import Connector
from airflow_sky.waiting.events import Crashed, Event, Failed, WatchAgain

T = TypeVar("T")


@dataclass(frozen=True)
class Finished(Generic[T]):
    """A try has nothing more to wait for."""

    value: T


@dataclass(frozen=True)
class Defer:
    """A try has to go on after a trigger, which keeps the deadline itself."""

    trigger: BaseTrigger
    deadline: float | None


def value_of(step: Finished[T] | Defer, method_name: str, **kwargs: Any) -> T:
    """Return what a try has finished with, or else defer its task to a method. Deferred tasks store its name."""
    if isinstance(step, Finished):
        return step.value
    timeout = None if step.deadline is None else timedelta(seconds=max(0, step.deadline - time.time()), minutes=5)
    raise TaskDeferred(trigger=step.trigger, method_name=method_name, kwargs=kwargs or None, timeout=timeout)


class Waiter:
    """Knows whether a task may defer, which it no longer may once its trigger has proved unable to do the work."""

    def __init__(self, connector: Connector, deferrable: bool, kill: KillSwitch, log: Log) -> None:
        self._connector, self._kill, self._log = connector, kill, log
        self.may_defer = deferrable

    def receive(self, event: Event, patience: float) -> Event:
        """Return a trigger's event, or `WatchAgain` if it has crashed or could not read the connection."""
        if isinstance(event, Crashed):
            self._log.warning("The trigger has failed: %s", event.message)
            self.may_defer = False
        elif isinstance(event, Failed) and event.connection_unreadable:
            self._log.warning("%s", event.message)
            self.may_defer = self._has_the_same_trouble(patience)
        else:
            return event
        return WatchAgain()

    def _has_the_same_trouble(self, patience: float) -> bool:
        """Wait until the worker can read the connection, and return whether it too has failed at first."""
        failures: set[type] = set()

        def note(error: BaseException) -> None:
            failures.add(type(error))
            self._kill.check()

        retry_blocking(
            lambda: self._connector.open(self._log, Masker()), "read the connection", patience, self._log, note
        )
        return bool(failures)
