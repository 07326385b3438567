"""The limits that depend on other tasks' jobs. A process measures each once, for all its tasks that have it."""

from __future__ import annotations

import asyncio
import contextvars
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from airflow_sky.client.patience import answer_within
from airflow_sky.client.retry import Log, describe_error
from airflow_sky.jobs.limits import LimitReached
from airflow_sky.jobs.model import JobState

L = TypeVar("L", bound="SharedLimit[Any]")
G = TypeVar("G", bound="Gauge[Any]")

_PATIENCE, _AFTER_A_FAILURE = 600.0, 15.0
_gauges: WeakKeyDictionary[asyncio.AbstractEventLoop, dict[Hashable, Gauge[Any]]] = WeakKeyDictionary()


class Gauge(ABC, Generic[L]):
    """Measures for the limits of several tasks, for as long as it has any."""

    def __init__(self) -> None:
        self.limits: dict[L, Callable[[], None]] = {}  # each with what wakes its watch
        self.problem: str | None = None  # why the last measurement has failed, or is incomplete
        # It works for no one task, so it must not inherit the log of the first.
        self.task = contextvars.Context().run(asyncio.get_running_loop().create_task, self._keep_measuring())

    @abstractmethod
    async def measure(self) -> float:
        """Set ``reached`` on the limits that are, and return the seconds until the next measurement."""

    async def _keep_measuring(self) -> None:
        while True:
            try:
                with answer_within(_PATIENCE, "There was no answer."):
                    pause = await self.measure()
            except Exception as error:
                self.problem, pause = describe_error(error), _AFTER_A_FAILURE
            for wake in [wake for limit, wake in self.limits.items() if limit.reached]:
                wake()
            await asyncio.sleep(pause)


class SharedLimit(ABC, Generic[G]):
    """One task's limit. While it cannot be measured, it is not reached."""

    name: str  # of its argument

    def __init__(self, log: Log) -> None:
        self._log = log
        self.reached: LimitReached | None = None
        self.jobs: Sequence[JobState] = ()  # as they were last seen
        self._has_warned = False

    @property
    @abstractmethod
    def key(self) -> Hashable:
        """What the limits have in common that one gauge measures."""

    @abstractmethod
    def new_gauge(self) -> G:
        """Make the gauge for this limit and for all that have its key."""

    def join(self, wake: Callable[[], None]) -> None:
        """Have the limit measured until `leave`. ``wake`` is called once it is reached."""
        gauges = _gauges.setdefault(asyncio.get_running_loop(), {})
        self._gauge = gauges[self.key] = gauges.get(self.key) or self.new_gauge()
        self._gauge.limits[self] = wake

    def leave(self) -> None:
        del self._gauge.limits[self]
        if not self._gauge.limits:
            _gauges[asyncio.get_running_loop()].pop(self.key).task.cancel()

    async def update(self, jobs: Sequence[JobState]) -> LimitReached | None:
        """Take note of the jobs' states, and return the limit if they are to be cancelled now."""
        self.jobs, problem = jobs, self._gauge.problem
        if problem and not self._has_warned:
            self._log.warning("%s may not hold for now, and the job goes on. %s", self.name, problem)
        self._has_warned = bool(problem)
        return self.reached
