"""What one try asks of its store: a cache key and an entry before the launch, and results after the job."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from airflow_sky.client.masking import Masker
from airflow_sky.client.retry import Log
from airflow_sky.errors import SkyError
from airflow_sky.execution.cache import Cache, Entry
from airflow_sky.execution.cache_key import with_cache_key
from airflow_sky.execution.files import lacks_result, place_of, store_errors, stored_results, with_blame
from airflow_sky.hooks.api_server import SkyHook
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.jobs.watch.outcome import Outcome
from airflow_sky.remote.transfer import TransferError
from airflow_sky.runtime import settings
from airflow_sky.runtime.description import variables_of
from airflow_sky.runtime.record import TaskRecord
from airflow_sky.runtime.store import StoreAccess
from airflow_sky.spec.fingerprint import Description


class TaskStore:
    """The store, for a try's worker. Each method does nothing for a task that has no use for it.

    :param check_not_killed: Is called between the tries of a call that fails, and raises to end them.
    """

    def __init__(
        self, hook: SkyHook, owner: Owner, was_cleared: bool, log: Log, check_not_killed: Callable[[], None]
    ) -> None:
        self._hook, self._owner, self._was_cleared = hook, owner, was_cleared
        self._log, self._check_not_killed = log, check_not_killed
        self._access: StoreAccess | None = None

    def with_cache_key(self, plan: LaunchPlan) -> LaunchPlan:
        """Return a pinned plan with its cache key, if it can have one."""

        def describe(plan: LaunchPlan) -> Description:
            return self._hook.describe(plan, "job", self._owner.execution_id, self._warn)

        return with_cache_key(plan, describe, self._was_cleared, self._log) if plan.cache_version else plan

    def find(self, plan: LaunchPlan) -> Entry | None:
        """Return the earlier success that makes the plan's job needless, if there is one."""
        if not (plan.cache_key and plan.spec.files):
            return None
        if self._was_cleared:
            self._log.info("Cache miss: the task was cleared, so it runs again.")
            return None
        return self._cache(str(plan.spec.files.store), plan.credentials).find(plan.cache_key.parts)

    def upload(self, plan: LaunchPlan) -> None:
        """Put a function's call in the store, if it is too large to go in its job."""
        if (function := plan.spec.function) and function.upload and (files := plan.spec.files):
            place = files.arguments[function.upload_name]
            with store_errors("The function's call cannot be put in the store"):
                self._access_to(str(files.store), plan.credentials).transfer(place).write(place, function.upload)
            self._log.info("The function's call (%.1f MB) goes through %s.", len(function.upload) / 1e6, files.store)

    def add(
        self,
        record: TaskRecord,
        handle: JobHandle,
        url: str | None,
        outcome: Outcome,
        outputs: Mapping[str, Any],
        read_plan: Callable[[], LaunchPlan],
    ) -> None:
        """Record a success in the cache. The task succeeds even if that fails."""
        if (files := record.files) and files.cache_parts:
            try:
                lookup = self._hook.lookup(record.credentials, lambda: variables_of(read_plan().spec), self._warn)
                self._cache(files.store, record.credentials).add(files, handle, url, outcome, outputs, lookup)
            except (SkyError, TransferError) as error:
                self._check_not_killed()
                self._log.warning("This success could not be cached: %s", error)

    def complete(
        self,
        record: TaskRecord,
        handle: JobHandle,
        outcome: Outcome,
        expects_result: bool,
        masker: Callable[[], Masker | None],
    ) -> Outcome:
        """Return the outcome with any results that the log has lost, or with the files' part in a failure."""
        if not (files := record.files):
            return outcome
        if files.store and lacks_result(outcome, expects_result):
            access = self._access_to(files.store, record.credentials)
            if results := stored_results(files, handle, access, masker, self._log):
                return replace(outcome, results=results)
        return with_blame(outcome, files)

    def _cache(self, store: str | None, credentials: Mapping[str, str]) -> Cache:
        return Cache(place_of(store), self._access_to(store, credentials), self._owner, self._log)

    def _access_to(self, store: str | None, credentials: Mapping[str, str]) -> StoreAccess:
        self._access = self._access or StoreAccess(place_of(store), credentials, self._warn, settings.retry_timeout())
        return self._access

    def _warn(self, message: str) -> None:
        self._check_not_killed()
        self._log.warning("%s", message)
