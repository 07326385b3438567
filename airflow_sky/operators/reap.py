"""The operator that finds forgotten jobs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow_sky.compat import variable_scope
from airflow_sky.operators._base import (
    IDENTITY_FIELDS,
    SkyBaseOperator,
)
from airflow_sky.runtime import arguments

if TYPE_CHECKING:
    from airflow_sky.compat import Context

__all__ = ["SkyReapOperator"]


class SkyReapOperator(SkyBaseOperator):
    """Lists this deployment's live jobs whose task instance has ended or cannot be found, as one dict each.

    It leaves out the jobs that were launched with ``wait_for_completion=False``, and those whose task may run again. It
    also lists a cluster or a pool that its DAG meant to take down, and that no run needs. On Airflow 3, the scheduler
    does this by itself.

    .. code-block:: python

        SkyReapOperator(task_id="reap", cancel=True)

    :param cancel: Also cancel the jobs whose task instance has ended.
    :param user_id: The SkyPilot user to act as. The default is the connection's user. (templated)
    :param user_name: That user's name. If it is given without ``user_id``, it decides the id. (templated)
    :param workspace: The workspace in which jobs are looked for. If neither this nor the connection names one, every
        workspace that the user may see. (templated)
    :param sky_conn_id: A ``skypilot`` connection, for managed jobs and all clusters' jobs, or a ``skylet`` connection,
        for the jobs of its cluster. (templated)
    """

    template_fields: Sequence[str] = IDENTITY_FIELDS
    ui_color = "#ffe3dc"

    def __init__(
        self,
        *,
        cancel: bool = False,
        user_id: str | None = None,
        user_name: str | None = None,
        workspace: str | None = None,
        sky_conn_id: str = "skypilot_default",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.cancel = cancel
        self.user_id = user_id
        self.user_name = user_name
        self.workspace = workspace
        self.sky_conn_id = sky_conn_id

    def execute(self, context: Context) -> list[dict[str, Any]]:
        from airflow_sky.compat.state import from_a_task
        from airflow_sky.execution.reaper import reap

        with arguments.no_retry_on_bad_input():
            cancel = arguments.flag("cancel", self.cancel)
            return reap(self._connector(), cancel, from_a_task(variable_scope(context)), self.log)
