"""The operator that cancels jobs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow_sky.airflow_api import arguments, settings
from airflow_sky.errors import SkyConfigError
from airflow_sky.operators._base import SkyUserOperator

if TYPE_CHECKING:
    from airflow_sky.airflow_api.identity import Identity
    from airflow_sky.compat import Context
    from airflow_sky.connections.gateway import OpenConnection
    from airflow_sky.jobs.model import JobState
    from airflow_sky.jobs.sensing.selection import JobSelection

__all__ = ["SkyCancelOperator"]


class SkyCancelOperator(SkyUserOperator):
    """Cancels jobs, waits until they have stopped, and returns their ids.

    Give exactly one of ``job_id``, ``job_name`` and ``sky_pool``.

    .. code-block:: python

        SkyCancelOperator(task_id="cancel", job_name="tensorboard")

    :param job_id: An id, a list of ids, or the dict that a job operator has returned. An empty list cancels nothing.
        (templated)
    :param job_name: The exact name of live jobs. If several users have such a job, nothing is cancelled. (templated)
    :param sky_pool: A pool, all of whose live jobs are cancelled. It is ignored if an id or a name is given.
        (templated)
    :param cluster: On a ``skypilot`` connection, mean this cluster's jobs instead of managed jobs. (templated)
    :param managed: On a ``skylet`` connection, mean managed jobs instead of the cluster's own jobs.
    :param workspace: The workspace in which a name or a pool is looked for. If neither this nor the connection names
        one, every workspace that the user may see. (templated)
    :param sky_conn_id: A connection of type ``skypilot`` or ``skylet``. (templated)
    """

    template_fields: Sequence[str] = (*SkyUserOperator.template_fields, "job_id", "job_name", "sky_pool", "cluster")
    ui_color = "#ffe3dc"
    _conn_type = None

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
        from airflow_sky.airflow_api.identity import await_identity
        from airflow_sky.jobs.cancel import cancel_and_confirm

        with arguments.no_retry_on_bad_input():
            selection, timeout = self._selection(), settings.retry_timeout()
            this = await_identity(self.log)

            async def cancel(opened: OpenConnection) -> list[int]:
                backend = opened.jobs
                jobs = [it for it in await selection.live(backend) if self._may_cancel(it, this, context.get("ti"))]
                if not jobs:
                    self.log.info("No live job on %s matches, so there is nothing to cancel.", backend)
                await cancel_and_confirm(backend, jobs, "as asked", timeout)
                return [job.job_id for job in jobs]

            return self._connector(self.cluster, self.managed).run(cancel, self.log)

    def check_arguments(self, context: Context) -> None:
        self._selection()

    def _may_cancel(self, job: JobState, this: Identity, ti: Any) -> bool:
        """Spare a job of the same run in another Airflow. Its id can only have come with a copy of the XComs."""
        owner = job.owner
        if not (owner and ti and (owner.dag_id, owner.run_id) == (ti.dag_id, ti.run_id)):
            return True
        if self.job_id is not None:
            this.check(owner.airflow_id, f"Job {job}")
        return this.has(owner.airflow_id)

    def _selection(self) -> JobSelection:
        from airflow_sky.request.job_selection import selection_of

        if self._named > 1 or not (self._named or self.sky_pool is not None):
            raise SkyConfigError("Give exactly one of job_id, job_name and sky_pool.")
        return selection_of(self.job_id, self.job_name, sky_pool=None if self._named else self.sky_pool)
