"""The operators for pools."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from airflow_sky.compat import AirflowSkipException, TaskKey
from airflow_sky.operators._mixins import WhatOperator, WhoOperator
from airflow_sky.runtime import arguments
from airflow_sky.runtime.secrets import is_template

if TYPE_CHECKING:
    from airflow_sky.compat import Context
    from airflow_sky.execution.pool_users import PoolUsers
    from airflow_sky.jobs.model import JobState

T = TypeVar("T")

_VARIABLE_PATIENCE = 60.0


class SkyPoolApplyOperator(WhatOperator):
    """Creates or updates a pool, and returns its name without waiting for workers. The same spec again changes nothing.

    Its bases have the arguments for what the workers are, and who.

    :param sky_pool: The pool's name.
    :param workers: How many. Given with no ``yaml_file`` or ``spec``, it resizes the pool.
    :param update_mode: How workers are replaced: ``rolling`` or ``blue_green``.
    """

    template_fields: Sequence[str] = (*WhatOperator.template_fields, "sky_pool", "workers")
    ui_color = "#d6ecff"

    def __init__(
        self, *, sky_pool: str, workers: int | str | None = None, update_mode: str = "rolling", **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.sky_pool = sky_pool
        self.workers = workers
        self.update_mode = update_mode

    def execute(self, context: Context) -> str:
        from airflow_sky.execution.planning import read_what
        from airflow_sky.execution.pool_users import APPLYING
        from airflow_sky.jobs.pools import UPDATE_MODES, apply_pool

        with arguments.no_retry_on_bad_input():
            name = arguments.name("sky_pool", self.sky_pool)
            mode = arguments.one_of("update_mode", self.update_mode, UPDATE_MODES)
            workers = None if self.workers is None else arguments.whole_number("workers", self.workers)
            what = None if self.yaml_file is None and self.spec is None else read_what(self, context, pool=True)
            spec, masks = (what.spec, what.masks) if what else (None, [])
            users = _users(self, name)
            task = TaskKey.of(context["ti"]) if "ti" in context else None
            turn = task and _or_alone(lambda: users.take_turn(task, APPLYING, self._is_temporary), self)
            spec_hash = self._where().run(lambda it: apply_pool(it.client, name, spec, workers, mode), self.log, masks)
        if turn:
            _or_alone(lambda: users.applied(turn, spec_hash), self)
        return name

    @property
    def _is_temporary(self) -> bool:
        """Whether a task after this one takes the pool down. Its templates have not been rendered."""
        later: Any = self.get_flat_relatives(upstream=False) if self.get_dag() else []
        downs = [task for task in later if isinstance(task, SkyPoolDownOperator)]
        paired = self.downstream_task_ids if self.is_setup else set()
        return any(
            down.sky_pool == self.sky_pool or (down.is_teardown and down.task_id in paired and not _is_name(down))
            for down in downs
        )


class SkyPoolDownOperator(WhoOperator):
    """Takes a pool down, and waits until it has gone. One that is already gone is no error.

    It first waits for this run's own jobs there. If another run has applied the pool and still needs it, or it has
    anyone else's live job, it is left up and the task is skipped.

    :param sky_pool: The pool's name.
    :param purge: Have SkyPilot forget a pool that has failed, even if its workers may still exist.
    """

    template_fields: Sequence[str] = (*WhoOperator.template_fields, "sky_pool")
    ui_color = "#ffe3dc"

    def __init__(self, *, sky_pool: str, purge: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sky_pool = sky_pool
        self.purge = purge

    def execute(self, context: Context) -> None:
        from airflow_sky.execution.pool_users import LEAVING
        from airflow_sky.jobs.pools import await_own_jobs, take_down
        from airflow_sky.runtime import settings

        task = TaskKey.of(context["ti"])
        run = settings.deployment(), task.dag_id, task.run_id

        def is_ours(job: JobState) -> bool:
            return job.owner is not None and (job.owner.deployment, job.owner.dag_id, job.owner.run_id) == run

        with arguments.no_retry_on_bad_input():
            name, purge = arguments.name("sky_pool", self.sky_pool), arguments.flag("purge", self.purge)
            self._where().run(lambda backend: await_own_jobs(backend, name, is_ours), self.log)
            users = _users(self, name)
            turn = _or_alone(lambda: users.take_turn(task, LEAVING, temporary=True), self)
            if needing := turn and users.needing():
                reason = f"{len(needing)} other runs, such as {needing[0].run_id} of DAG {needing[0].dag_id}"
            else:
                others = self._where().run(lambda backend: take_down(backend, name, purge, is_ours), self.log)
                reason = f"{len(others)} other jobs, such as {others[0]}" if others else ""
        if turn:
            _or_alone(lambda: users.leave(turn, pool_is_gone=not reason), self)
        if reason:
            raise AirflowSkipException(f"Pool {name} is left up for {reason}.")


def _is_name(down: SkyPoolDownOperator) -> bool:
    return isinstance(down.sky_pool, str) and not is_template(down.sky_pool, down.get_dag())


def _users(task: WhoOperator, pool: str) -> PoolUsers:
    from airflow_sky.client.masking import Masker
    from airflow_sky.compat.state import from_a_task
    from airflow_sky.execution.pool_users import PoolUsers

    return PoolUsers(from_a_task(), str(task._where().open(task.log, Masker())), pool, task.log)


def _or_alone(step: Callable[[], T], task: WhoOperator) -> T | None:
    """Take a step that involves other runs. A deployment may not let tasks write Variables."""
    from airflow_sky.errors import SkyUnavailableError
    from airflow_sky.runtime.outage import persist

    def unless_outside_airflow(error: Exception) -> None:
        if isinstance(error, ImportError):
            raise SkyUnavailableError("No Airflow runs this task.")

    what = "note in a Variable which runs need the pool"
    try:
        return persist(step, what, _VARIABLE_PATIENCE, task.log, unless_outside_airflow)
    except SkyUnavailableError as error:
        task.log.warning("Only live jobs keep this pool from being taken down by another run. %s", error)
        return None
