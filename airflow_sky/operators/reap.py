"""The operator that finds forgotten jobs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from airflow_sky.airflow_api import arguments
from airflow_sky.compat import variable_scope
from airflow_sky.operators._base import SkyUserOperator

if TYPE_CHECKING:
    from airflow_sky.compat import Context

__all__ = ["SkyReapOperator"]


class SkyReapOperator(SkyUserOperator):
    """Lists this deployment's live jobs whose task instance has ended or cannot be found, as one dict each.

    It leaves out the jobs that were launched with ``wait_for_completion=False``, and those whose task may run again. It
    also lists a cluster or a pool that its DAG meant to take down, and that no run needs. On Airflow 3, the scheduler
    does this by itself.

    .. code-block:: python

        SkyReapOperator(task_id="reap", cancel=True)

    :param cancel: Also cancel the jobs whose task instance has ended.
    :param workspace: The workspace in which jobs are looked for. If neither this nor the connection names one, every
        workspace that the user may see. (templated)
    :param sky_conn_id: A ``skypilot`` connection, for managed jobs and all clusters' jobs, or a ``skylet`` connection,
        for the jobs of its cluster. (templated)
    """

    ui_color = "#ffe3dc"
    _conn_type = None

    def __init__(self, *, cancel: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cancel = cancel

    def execute(self, context: Context) -> list[dict[str, Any]]:
        from airflow_sky.compat.state import from_a_task
        from airflow_sky.reaper.reap import reap

        with arguments.no_retry_on_bad_input():
            cancel = arguments.flag("cancel", self.cancel)
            return reap(self._connector(), cancel, from_a_task(variable_scope(context)), self.log)
