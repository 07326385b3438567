"""What a sensor or a deploy waits for, and the one check for it, which runs on the worker or in a trigger."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass

import anyio

from airflow_sky.client.serve import POOL, SERVICE
from airflow_sky.connections.gateway import OpenConnection
from airflow_sky.errors import SkyError
from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.sensing.check import JobCheck
from airflow_sky.jobs.sensing.condition import JobCondition, SensorResult
from airflow_sky.jobs.sensing.selection import JobSelection
from airflow_sky.serving.checks import CountCheck, RolloutCheck, ServeCheck
from airflow_sky.serving.records import Records
from airflow_sky.serving.rollout import Rollout

_LAST_CHECK = 10.0  # a wait that starts after its deadline still looks


@dataclass(frozen=True)
class SensorCondition(JobCondition):
    """A condition on jobs, or else a number of replicas, or a version of a service."""

    min_workers: int | None = None  # or a service's replicas
    any_version: bool | None = None
    rollout: Rollout | None = None


@dataclass(frozen=True)
class Goal:
    """A condition on some jobs, a pool or a service."""

    selection: JobSelection
    condition: SensorCondition
    interval: float
    is_silent: bool = False  # an error is logged, and the wait goes on

    @classmethod
    def of_rollout(cls, rollout: Rollout, interval: float) -> Goal:
        """Return the goal that a service's new version serves alone."""
        return cls(JobSelection(service=rollout.service), SensorCondition(rollout=rollout), interval)

    @property
    def is_about_jobs(self) -> bool:
        return self.condition.rollout is None and self.condition.min_workers is None

    async def look(self, opened: OpenConnection, patience: float) -> SensorResult | None:
        """Make one check, which is tried for ``patience`` seconds. None means that nothing is decided yet."""
        return await self._check(self._source(opened)).wait(self.interval, patience, once=True)

    async def wait(self, opened: OpenConnection, deadline: float, is_shared: bool = False) -> SensorResult | None:
        """Wait for the result, at most until the deadline. A trigger's ``is_shared``, and closes ``opened``."""
        source = self._source(opened)
        async with source.shared() if is_shared else contextlib.nullcontext(source) as source:
            while True:
                patience = left if (left := deadline - time.time()) > 0 else _LAST_CHECK
                try:
                    return await self._check(source).wait(self.interval, patience, once=left <= 0)
                except SkyError as error:
                    if not self.is_silent:
                        raise
                    opened.jobs.log.warning("The sensor goes on, as it has silent_fail. %s", error)
                if left <= 0:
                    return None
                await anyio.sleep(min(left, self.interval))

    def _source(self, opened: OpenConnection) -> JobBackend | Records:
        if self.is_about_jobs:
            return opened.jobs
        return Records(opened.require_api(), SERVICE if self.selection.service else POOL)

    def _check(self, source: JobBackend | Records) -> JobCheck | ServeCheck:
        if not isinstance(source, Records):
            return JobCheck(source, self.selection, self.condition)
        if rollout := self.condition.rollout:
            return RolloutCheck(source, rollout)
        name = str(self.selection.service or self.selection.pool)
        return CountCheck(source, name, self.condition.min_workers or 1, bool(self.condition.any_version))
