"""What one try asks of the cache: a key and an entry before the launch, and a new entry after a success."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from airflow_sky.airflow_api.record import TaskRecord
from airflow_sky.cache.entries import Cache, Entry, Trial
from airflow_sky.cache.key import with_cache_key
from airflow_sky.client.retry import Log, best_effort
from airflow_sky.connections.connector import Connector
from airflow_sky.content.description import describe, variables_of
from airflow_sky.content.lookup import Lookup
from airflow_sky.errors import SkyError
from airflow_sky.jobs.limits import Stop
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.jobs.watch.outcome import Outcome
from airflow_sky.metrics.median import still_holds
from airflow_sky.remote.curves import History
from airflow_sky.remote.transfer import TransferError
from airflow_sky.spec.files import StopRule
from airflow_sky.spec.fingerprint import Description
from airflow_sky.store.outputs import output_urls, place_of
from airflow_sky.store.task_store import TaskStore


@dataclass(frozen=True)
class TaskCache:
    """The cache, for a try's worker. Each method does nothing for a task that has no ``cache``."""

    connector: Connector
    store: TaskStore
    owner: Owner
    was_cleared: bool
    trials: Callable[[], list[str]]  # as in `TaskMetrics`
    log: Log

    def with_key(self, plan: LaunchPlan) -> LaunchPlan:
        """Return a pinned plan with its cache key, if it can have one."""
        return with_cache_key(plan, self.describe, self.was_cleared, self.log) if plan.cache_version else plan

    def describe(self, plan: LaunchPlan) -> Description:
        """Describe what a pinned plan's job is made of."""
        owner = self.owner
        return describe(plan, "job", owner.execution_id, self.connector, self.log, self.store.warn, owner.airflow_id)

    def find(self, plan: LaunchPlan) -> Entry | None:
        """Return the earlier success that makes the plan's job needless, if there is one."""
        if not (plan.cache_key and plan.spec.files):
            return None
        if self.was_cleared:
            self.log.info("Cache miss: the task was cleared, so it runs again.")
            return None
        rule = plan.spec.files.metrics.stop_early if plan.spec.files.metrics else None
        holds = functools.partial(self._holds, rule) if rule else None
        return self._entries(str(plan.spec.files.store), plan.credentials).find(plan.cache_key.parts, holds)

    def add(
        self,
        record: TaskRecord,
        url: str | None,
        outcome: Outcome,
        metrics: History,
        read_plan: Callable[[], LaunchPlan],
    ) -> None:
        """Record the success of a record's jobs, or their stop. The task's result stands even if that fails."""
        if (files := record.files) and files.cache_parts and (handle := record.handle):
            credentials, warn = record.credentials, self.store.warn
            try:
                lookup = Lookup(self.connector, credentials, lambda: variables_of(read_plan().spec), self.log, warn)
                entries = self._entries(files.store, credentials)
                outputs, stop = {} if outcome.stop else output_urls(files, handle), outcome.stop
                trial = Trial(metrics.encode() if metrics else None, self._siblings(stop) if stop else [])
                entries.add(files, handle, url, outcome, outputs, lookup, trial)
            except (SkyError, TransferError) as error:
                warn(f"This success could not be cached: {error}")

    def _siblings(self, stop: Stop) -> list[tuple[int, str]]:
        with best_effort(self.log, "A rerun will launch this trial again, as its siblings' arguments cannot be read."):
            trials = self.trials()
            return [(index, trials[index]) for index, _ in stop.compared if 0 <= index < len(trials)]
        return []

    def _holds(self, rule: StopRule, entry: Entry) -> bool:
        """Return whether a trial is still worse than those of its siblings that the task still has."""
        trials, stop = self.trials(), entry.outcome.stop
        present = {index for index, it in entry.siblings if it in trials}
        return stop is not None and len(trials) > rule.min_siblings and still_holds(stop, present, rule)

    def _entries(self, store: str | None, credentials: Mapping[str, str]) -> Cache:
        return Cache(place_of(store), self.store.access_to(store, credentials), self.owner, self.log)
