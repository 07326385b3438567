"""Applies a pool, or takes it down, in turn with the other DAG runs that use it."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from typing import TypeVar

from airflow_sky.airflow_api.identity import await_identity
from airflow_sky.airflow_api.outage import retry_blocking
from airflow_sky.airflow_api.record import POOL, TaskRecord, write_record_for_ui
from airflow_sky.client.masking import Masker
from airflow_sky.client.retry import Log
from airflow_sky.compat import TaskKey
from airflow_sky.compat.state import from_a_task
from airflow_sky.connections.connector import Connector
from airflow_sky.content.description import describe, pin
from airflow_sky.errors import SkyUnavailableError
from airflow_sky.jobs.model import JobState
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.serving.claims import APPLYING, LEAVING, Use, key_of
from airflow_sky.serving.pool_users import PoolUsers
from airflow_sky.serving.pools import apply_pool, await_own_jobs, check_pool, take_down
from airflow_sky.spec.fingerprint import Description

T = TypeVar("T")

_VARIABLE_PATIENCE = 60.0


def apply_pool_plan(
    connector: Connector,
    name: str,
    plan: LaunchPlan | None,
    workers: int | None,
    mode: str,
    execution_id: str,
    airflow_id: str | None,
    log: Log,
) -> str | None:
    """Apply a pool's plan, or only its size, and return the hash of the version if there is a plan."""
    check_pool(plan.spec if plan else None, workers)
    plan = plan and pin(plan)
    description = describe(plan, "pool", execution_id, connector, log) if plan else Description()
    change = name, plan.spec if plan else None, description, workers, mode, airflow_id
    return connector.call(lambda client: apply_pool(client, *change), log, plan.secrets if plan else ())


class SharedPool:
    """One task's access to a pool that other DAG runs may need too.

    :param scope: The task's team.
    """

    def __init__(self, connector: Connector, name: str, scope: str | None, log: Log) -> None:
        self._connector, self._name, self._log, self._this = connector, name, log, await_identity(log)
        self._users = PoolUsers(
            from_a_task(scope), connector.api_client(log, Masker()).server.url, key_of(name, scope), log
        )

    def apply(
        self, owner: Owner | None, plan: LaunchPlan | None, workers: int | None, mode: str, temporary: bool
    ) -> None:
        """Create, update or resize the pool. A ``temporary`` one is meant to go when no run needs it."""
        if task := owner and TaskKey.of(owner):
            write_record_for_ui(task, TaskRecord(POOL), self._log)
        turn = task and self._if_possible(lambda: self._take_turn(task, APPLYING, temporary))
        execution_id = owner.execution_id if owner else uuid.uuid4().hex
        spec_hash = apply_pool_plan(
            self._connector, self._name, plan, workers, mode, execution_id, self._this.id, self._log
        )
        if task and plan and spec_hash:
            write_record_for_ui(task, TaskRecord.of_version(POOL, spec_hash, plan), self._log)
        if turn:
            self._if_possible(lambda: self._users.applied(turn, spec_hash))

    def take_down(self, task: TaskKey, purge: bool) -> str | None:
        """Take the pool down after this run's own jobs have ended. If it is left up, return who still needs it."""
        run, name, this = (task.dag_id, task.run_id), self._name, self._this

        def is_ours(job: JobState) -> bool:
            return job.owner is not None and this.owns(job.owner) and (job.owner.dag_id, job.owner.run_id) == run

        write_record_for_ui(task, TaskRecord(POOL), self._log)
        for use in self._if_possible(self._users.uses) or ():
            if use.run == run:
                this.check(use.airflow_id, f"This run's use of pool {name}")
        self._connector.call(lambda client: await_own_jobs(client, name, is_ours), self._log)
        turn = self._if_possible(lambda: self._take_turn(task, LEAVING, temporary=True))
        needed_by: str | None
        if runs := turn and self._users.needing():
            needed_by = f"{len(runs)} other runs, such as {runs[0].run_id} of DAG {runs[0].dag_id}"
        elif turn and self._users.another_team_needs():
            needed_by = "another team's run"
        elif self._is_another_airflows():
            needed_by = "the Airflow that has applied it"
        else:
            jobs = self._connector.call(lambda it: take_down(it, name, purge, is_ours), self._log)
            needed_by = f"{len(jobs)} other jobs, such as {jobs[0]}" if jobs else None
        if turn:
            self._if_possible(lambda: self._users.leave(turn, pool_is_gone=not needed_by))
        return needed_by

    def _take_turn(self, task: TaskKey, state: str, temporary: bool) -> Use:
        target = self._connector.ref.encode()
        return self._users.take_turn(task, state, temporary, airflow_id=self._this.id, target=target)

    def _is_another_airflows(self) -> bool:
        """Return whether another Airflow has made the pool's version. If that may have been this one, raise."""
        pools = self._connector.call(lambda client: client.pool_status([self._name]), self._log)
        maker = pools[0]["airflow_id"] if pools else None
        if maker in self._this.former:
            self._this.check(maker, f"Pool {self._name}")
        return bool(maker and self._this.id and not self._this.has(maker))

    def _if_possible(self, step: Callable[[], T]) -> T | None:
        """Take a step that involves other runs, or warn: a deployment may not let tasks write Variables."""

        def unless_outside_airflow(error: BaseException) -> None:
            if isinstance(error, ImportError | NameError):  # the SDK has no link to a supervisor
                raise SkyUnavailableError("No Airflow runs this task.")

        what = "note in a Variable which runs need the pool"
        try:
            return retry_blocking(step, what, _VARIABLE_PATIENCE, self._log, unless_outside_airflow)
        except SkyUnavailableError as error:
            self._log.warning("Only live jobs keep this pool from being taken down by another run. %s", error)
            return None
