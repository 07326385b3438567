"""Makes the limits of a try that depend on other tasks' jobs. A trigger and a worker watch them alike."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from airflow_sky.airflow_api.record import FilesRecord, TaskRecord
from airflow_sky.budget.limit import RunBudget
from airflow_sky.connections.gateway import OpenConnection
from airflow_sky.jobs.background import BlockingCaller
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.stored import Stored
from airflow_sky.jobs.watch.loop import WatchOptions
from airflow_sky.jobs.watch.shared_limit import SharedLimit
from airflow_sky.metrics.stop_early import StopEarly
from airflow_sky.store.watched import WatchedStore


@dataclass(frozen=True)
class PlaceInRun(Stored):
    """What those limits need to know of a try, besides its options."""

    owner: Owner
    files: FilesRecord | None = None

    @classmethod
    def of(cls, owner: Owner, record: TaskRecord, options: WatchOptions) -> PlaceInRun | None:
        """Return a try's place, if it has such a limit."""
        if not (options.limits and (options.limits.stop_early or options.limits.max_run_cost)):
            return None
        return cls(owner, record.files and replace(record.files, inputs={}, cache_parts=None, references=None))

    def limits(
        self,
        opened: OpenConnection,
        handle: JobHandle,
        options: WatchOptions,
        credentials: Mapping[str, str],
        ask: BlockingCaller,
    ) -> list[SharedLimit[Any]]:
        """Make the limits. ``ask`` makes their calls to Airflow."""
        given, files, log, interval = options.limits, self.files, opened.jobs.log, options.poll_interval
        store, made = WatchedStore(files.store if files else None, credentials, ask), list[SharedLimit[Any]]()
        if given and given.stop_early and files and files.metrics:
            made.append(StopEarly(given.stop_early, files.metrics, store, handle, interval, log))
        if given and given.max_run_cost and opened.meter:
            made.append(RunBudget(given.max_run_cost, self.owner, handle, opened.meter, files, store, interval, log))
        return made
