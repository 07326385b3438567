"""The operator for managed jobs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow_sky.operators._base import JobOperatorBase, Work
from airflow_sky.operators._link import SkyJobLink
from airflow_sky.operators._mixins import WhatOperator
from airflow_sky.runtime import arguments

if TYPE_CHECKING:
    from airflow_sky.compat import Context, TaskKey
    from airflow_sky.hooks._connector import BackendRef
    from airflow_sky.jobs.backends.base import JobBackend, Sender
    from airflow_sky.jobs.owner import Owner
    from airflow_sky.spec.function import Script


class SkyJobOperator(WhatOperator, JobOperatorBase):
    """Runs a SkyPilot managed job, and ends as the job does.

    Returns a dict of ``job_id``, ``job_ids``, ``name``, ``status``, ``exit_codes``, ``recoveries``, ``duration``,
    ``url``, ``result`` and ``results``. Each is also an XCom key. Its bases have the other arguments.

    :param sky_pool: The SkyPilot pool to run on.
    :param num_jobs: Launch this many copies in one call, each with its own ``SKYPILOT_JOB_RANK``.
    :param job_name_prefix: The readable part of the job's name. By default, the DAG's and the task's ids.
    """

    template_fields: Sequence[str] = (*WhatOperator.template_fields, "sky_pool", "num_jobs", "job_name_prefix")
    operator_extra_links = (SkyJobLink(),)

    def __init__(
        self,
        *,
        sky_pool: str | None = None,
        num_jobs: int | str | None = None,
        job_name_prefix: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.sky_pool = sky_pool
        self.num_jobs = num_jobs
        self.job_name_prefix = job_name_prefix

    def _target(self, task: TaskKey) -> BackendRef:
        return self._where()

    def _work(self, context: Context) -> Work:
        from airflow_sky.execution.planning import read_what
        from airflow_sky.jobs.backends.managed import ManagedBackend, ManagedSender
        from airflow_sky.runtime import settings

        ranks = 1 if self.num_jobs is None else arguments.whole_number("num_jobs", self.num_jobs, least=1)
        what = read_what(self, context, run=self._run_script(context), expects_result=self._expects_result)
        most = settings.launches_in_flight()

        def sender(backend: JobBackend, owner: Owner) -> Sender:
            assert isinstance(backend, ManagedBackend)
            name = owner.job_name(self.job_name_prefix)
            return ManagedSender(backend.client, what.spec, name, self.sky_pool or None, ranks, most)

        return what.work(sender, ranks)

    def _run_script(self, context: Context) -> Script | None:
        """What to run in place of the task's own ``run``."""
        return None
