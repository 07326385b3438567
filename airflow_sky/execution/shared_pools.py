"""Applies a pool, or takes it down, in turn with the other DAG runs that use it."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from typing import TypeVar

from airflow_sky.client.masking import Masker
from airflow_sky.client.retry import Log
from airflow_sky.compat import TaskKey
from airflow_sky.compat.state import from_a_task
from airflow_sky.errors import SkyUnavailableError
from airflow_sky.execution.pool_users import APPLYING, LEAVING, PoolUsers
from airflow_sky.hooks.api_server import SkyHook
from airflow_sky.jobs.model import JobState
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.jobs.serve.pools import await_own_jobs, take_down
from airflow_sky.runtime import settings
from airflow_sky.runtime.outage import retry_blocking
from airflow_sky.runtime.record import POOL, TaskRecord, write_record_for_ui

T = TypeVar("T")

_VARIABLE_PATIENCE = 60.0


class SharedPool:
    """One task's access to a pool that other DAG runs may need too."""

    def __init__(self, hook: SkyHook, name: str, log: Log) -> None:
        self._hook, self._name, self._log = hook, name, log
        self._users = PoolUsers(from_a_task(), hook.create_client(log, Masker()).server.url, name, log)

    def apply(
        self, owner: Owner | None, plan: LaunchPlan | None, workers: int | None, mode: str, temporary: bool
    ) -> None:
        """Create, update or resize the pool. A ``temporary`` one is meant to go when no run needs it."""
        if task := owner and TaskKey.of(owner):
            write_record_for_ui(task, TaskRecord(POOL), self._log)
        turn = task and self._if_possible(lambda: self._users.take_turn(task, APPLYING, temporary))
        execution_id = owner.execution_id if owner else uuid.uuid4().hex
        spec_hash = self._hook.apply_plan(self._name, plan, workers, mode, execution_id, self._log)
        if turn:
            self._if_possible(lambda: self._users.applied(turn, spec_hash))

    def take_down(self, task: TaskKey, purge: bool) -> str | None:
        """Take the pool down after this run's own jobs have ended. If it is left up, return who still needs it."""
        run, name, hook = (settings.deployment(), task.dag_id, task.run_id), self._name, self._hook

        def is_ours(job: JobState) -> bool:
            return job.owner is not None and (job.owner.deployment, job.owner.dag_id, job.owner.run_id) == run

        write_record_for_ui(task, TaskRecord(POOL), self._log)
        hook.run_with_client(lambda client: await_own_jobs(hook.managed_jobs(client), name, is_ours), log=self._log)
        turn = self._if_possible(lambda: self._users.take_turn(task, LEAVING, temporary=True))
        needed_by: str | None
        if runs := turn and self._users.needing():
            needed_by = f"{len(runs)} other runs, such as {runs[0].run_id} of DAG {runs[0].dag_id}"
        else:
            jobs = hook.run_with_client(
                lambda it: take_down(hook.managed_jobs(it), name, purge, is_ours), log=self._log
            )
            needed_by = f"{len(jobs)} other jobs, such as {jobs[0]}" if jobs else None
        if turn:
            self._if_possible(lambda: self._users.leave(turn, pool_is_gone=not needed_by))
        return needed_by

    def _if_possible(self, step: Callable[[], T]) -> T | None:
        """Take a step that involves other runs, or warn: a deployment may not let tasks write Variables."""

        def unless_outside_airflow(error: Exception) -> None:
            if isinstance(error, ImportError | NameError):  # the SDK has no link to a supervisor
                raise SkyUnavailableError("No Airflow runs this task.")

        what = "note in a Variable which runs need the pool"
        try:
            return retry_blocking(step, what, _VARIABLE_PATIENCE, self._log, unless_outside_airflow)
        except SkyUnavailableError as error:
            self._log.warning("Only live jobs keep this pool from being taken down by another run. %s", error)
            return None
