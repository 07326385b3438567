"""The operators for pools."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow_sky import _arguments as arguments
from airflow_sky.compat import AirflowSkipException, TaskKey
from airflow_sky.operators._mixins import WhatOperator, WhoOperator

if TYPE_CHECKING:
    from airflow_sky.compat import Context
    from airflow_sky.jobs.model import JobState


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
        from airflow_sky.jobs.pools import UPDATE_MODES, apply_pool
        from airflow_sky.operators._what import read_what

        with arguments.no_retry_on_bad_input():
            name = arguments.name("sky_pool", self.sky_pool)
            mode = arguments.one_of("update_mode", self.update_mode, UPDATE_MODES)
            workers = None if self.workers is None else arguments.whole_number("workers", self.workers)
            what = None if self.yaml_file is None and self.spec is None else read_what(self, context, pool=True)
            spec, masks = (what.spec, what.masks) if what else (None, [])
            self._where().run(lambda site: apply_pool(site.client, name, spec, workers, mode), self.log, masks)
        return name


class SkyPoolDownOperator(WhoOperator):
    """Takes a pool down, and waits until it has gone. One that is already gone is no error.

    It first waits for this run's own jobs there. If the pool has anyone else's, it is left up and the task is skipped.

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
        from airflow_sky import _settings
        from airflow_sky.jobs.pools import take_down

        run = _settings.deployment(), *TaskKey.of(context["ti"])[:2]

        def is_ours(job: JobState) -> bool:
            return job.owner is not None and (job.owner.deployment, job.owner.dag_id, job.owner.run_id) == run

        with arguments.no_retry_on_bad_input():
            name, purge = arguments.name("sky_pool", self.sky_pool), arguments.flag("purge", self.purge)
            others = self._where().run(lambda site: take_down(site, name, purge, is_ours), self.log)
        if others:
            raise AirflowSkipException(f"Pool {name} is left up for {len(others)} other jobs, such as {others[0]}.")
