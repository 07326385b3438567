"""The operator that finds forgotten jobs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from airflow_sky.operators._mixins import WhoOperator
from airflow_sky.runtime import arguments

if TYPE_CHECKING:
    from airflow_sky.compat import Context


class SkyReapOperator(WhoOperator):
    """Lists this deployment's live jobs whose task instance has ended or cannot be found, as one dict each.

    Jobs launched with ``wait_for_completion=False`` are left out, and so are those whose task may run again. A pool
    that its DAG meant to take down, and that no run needs, is listed too.

    :param cancel: Also cancel those whose task instance has ended. It needs ``[skypilot] deployment``.
    :param workspace: Where to look. With none, every workspace that the user may see.
    :param sky_conn_id: A ``skypilot`` connection for managed and cluster jobs, or a ``skylet`` one for its cluster's.
    """

    ui_color = "#ffe3dc"

    def __init__(self, *, cancel: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cancel = cancel

    def execute(self, context: Context) -> list[dict[str, Any]]:
        from airflow_sky.compat.state import from_a_task
        from airflow_sky.execution.reaper import reap

        with arguments.no_retry_on_bad_input():
            return reap(self._where(conn_type=None), arguments.flag("cancel", self.cancel), from_a_task(), self.log)
