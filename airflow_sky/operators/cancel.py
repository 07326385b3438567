"""The operator that cancels jobs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow_sky.errors import SkyConfigError
from airflow_sky.operators._mixins import WhoOperator
from airflow_sky.runtime import arguments

if TYPE_CHECKING:
    from airflow_sky.compat import Context
    from airflow_sky.jobs.backends.base import JobBackend


class SkyCancelOperator(WhoOperator):
    """Cancels jobs, waits until they have stopped, and returns their ids. Give one of the first three.

    :param job_id: An id, a list of ids, or the dict that a job operator returned. An empty list cancels nothing.
    :param job_name: The exact name of live jobs. If several users have one, nothing is cancelled.
    :param sky_pool: A pool, all of whose live jobs are cancelled. It is ignored beside an id or a name.
    :param cluster: On a ``skypilot`` connection, means this cluster's jobs in place of managed jobs.
    :param managed: On a ``skylet`` connection, means managed jobs in place of its cluster's.
    :param workspace: Where a name or a pool is looked for. With none, every workspace that the user may see.
    :param sky_conn_id: A connection of type ``skypilot`` or ``skylet``.
    """

    template_fields: Sequence[str] = (*WhoOperator.template_fields, "job_id", "job_name", "sky_pool", "cluster")
    ui_color = "#ffe3dc"

    def __init__(
        self,
        *,
        job_id: Any = None,
        job_name: str | None = None,
        sky_pool: str | None = None,
        cluster: str | None = None,
        managed: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.job_id = job_id
        self.job_name = job_name
        self.sky_pool = sky_pool
        self.cluster = cluster
        self.managed = managed
        # An id from a task that pushed none arrives as None. It must not hand the choice to a pool in default_args.
        self._named = sum(value is not None for value in (job_id, job_name))

    def execute(self, context: Context) -> list[int]:
        from airflow_sky.jobs.cancel import cancel_and_confirm
        from airflow_sky.runtime import settings
        from airflow_sky.runtime.job_selection import selection_of, target_of

        with arguments.no_retry_on_bad_input():
            if self._named > 1 or not (self._named or self.sky_pool is not None):
                raise SkyConfigError("Give exactly one of job_id, job_name and sky_pool.")
            selection = selection_of(self.job_id, self.job_name, sky_pool=None if self._named else self.sky_pool)
            timeout = settings.retry_timeout()

            async def cancel(backend: JobBackend) -> list[int]:
                jobs = await selection.live(backend)
                if not jobs:
                    self.log.info("No live job on %s matches, so there is nothing to cancel.", backend)
                await cancel_and_confirm(backend, jobs, "as asked", timeout)
                return [job.job_id for job in jobs]

            return target_of(self).run(cancel, self.log)
