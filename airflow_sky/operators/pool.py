"""The operators for pools."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow_sky.airflow_api import arguments
from airflow_sky.airflow_api.secrets import is_template
from airflow_sky.compat import AirflowSkipException, TaskKey, variable_scope
from airflow_sky.operators._base import SkyUserOperator
from airflow_sky.operators._task_base import SkyTaskOperator

if TYPE_CHECKING:
    from airflow_sky.compat import Context
    from airflow_sky.jobs.plan import LaunchPlan
    from airflow_sky.request.serving import PoolRequest

__all__ = ["SkyPoolApplyOperator", "SkyPoolDownOperator"]


class SkyPoolApplyOperator(SkyTaskOperator):
    """Creates, updates or resizes a pool, and returns its name.

    Applying the same content again changes nothing, unless its workers have failed to start. The task does not wait for
    the workers: `SkyPoolSensor` does that.

    .. code-block:: python

        SkyPoolApplyOperator(task_id="up", sky_pool="gpus", yaml_file="pool.yaml", workers=4).as_setup()

    :param sky_pool: The pool's name. (templated)
    :param workers: The number of workers. If it is given without ``yaml_file`` or ``spec``, the pool is resized.
        (templated)
    :param update_mode: How an update replaces the workers: ``rolling`` or ``blue_green``.
    :param yaml_file: The pool's YAML file, as a path or a URL. A relative path starts at the DAG file's folder.
        (templated)
    :param spec: Instead of a file: the pool as a dict, or YAML text. (templated)
    :param ignore_changes: The names of what is no reason for new workers: a mount's path, an image, ``"workdir"`` for
        git, or ``"sky_config"``. (templated)
    """

    template_fields: Sequence[str] = (*SkyTaskOperator.template_fields, "sky_pool", "workers")

    def __init__(
        self, *, sky_pool: str, workers: int | str | None = None, update_mode: str = "rolling", **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.sky_pool = sky_pool
        self.workers = workers
        self.update_mode = update_mode

    def execute(self, context: Context) -> str:
        from airflow_sky.serving.shared_pools import SharedPool

        with arguments.no_retry_on_bad_input():
            request, task = self._request(), self._task_context(context)
            plan, owner = request.plan(task), task.owner() if "ti" in context else None
            pool = SharedPool(self._connector(), request.name, variable_scope(context), self.log)
            pool.apply(owner, plan, request.workers, request.update_mode, request.is_temporary)
        return request.name

    def check_arguments(self, context: Context) -> LaunchPlan | None:
        return self._request().plan(self._task_context(context))

    def _request(self) -> PoolRequest:
        from airflow_sky.request.serving import PoolRequest
        from airflow_sky.serving.common import UPDATE_MODES

        return PoolRequest(
            name=arguments.name("sky_pool", self.sky_pool),
            update_mode=arguments.one_of("update_mode", self.update_mode, UPDATE_MODES),
            source=None if self.yaml_file is None and self.spec is None else self._source(),
            workers=arguments.optional(arguments.whole_number, "workers", self.workers),
            is_temporary=self._is_temporary,
        )

    @property
    def _is_temporary(self) -> bool:
        """Whether a later task takes the pool down. That task's templates have not been rendered."""
        later: Any = self.get_flat_relatives(upstream=False) if self.get_dag() else []
        downs = [task for task in later if isinstance(task, SkyPoolDownOperator)]
        paired = self.downstream_task_ids if self.is_setup else set()
        return any(
            down.sky_pool == self.sky_pool or (down.is_teardown and down.task_id in paired and not _names_a_pool(down))
            for down in downs
        )


class SkyPoolDownOperator(SkyUserOperator):
    """Takes a pool down, and waits until it has gone.

    The task first waits for this run's own jobs on the pool. If another run has applied the pool and still needs it, or
    someone else's job is live on it, the pool is left up and the task is skipped. The task succeeds if the pool does
    not exist.

    .. code-block:: python

        SkyPoolDownOperator(task_id="down", sky_pool="gpus").as_teardown()

    :param sky_pool: The pool's name. (templated)
    :param purge: Make SkyPilot forget a pool that has failed, even if its workers may still exist.
    """

    template_fields: Sequence[str] = (*SkyUserOperator.template_fields, "sky_pool")
    ui_color = "#ffe3dc"

    def __init__(self, *, sky_pool: str, purge: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sky_pool = sky_pool
        self.purge = purge

    def execute(self, context: Context) -> None:
        from airflow_sky.serving.shared_pools import SharedPool

        with arguments.no_retry_on_bad_input():
            self.check_arguments(context)
            pool = SharedPool(self._connector(), self.sky_pool, variable_scope(context), self.log)
            needed_by = pool.take_down(TaskKey.of(context["ti"]), self.purge)
        if needed_by:
            raise AirflowSkipException(f"Pool {self.sky_pool} is left up for {needed_by}.")

    def check_arguments(self, context: Context) -> None:
        arguments.name("sky_pool", self.sky_pool)
        arguments.flag("purge", self.purge)


def _names_a_pool(down: SkyPoolDownOperator) -> bool:
    return isinstance(down.sky_pool, str) and not is_template(down.sky_pool, down.get_dag())
