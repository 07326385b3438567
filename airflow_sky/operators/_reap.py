"""The operator that finds forgotten jobs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow_sky.compat import BaseOperator, task_state
from airflow_sky.errors import SkyConfigError
from airflow_sky.operators import _arguments as arguments

if TYPE_CHECKING:
    from airflow_sky.compat import Context


class SkyReapOperator(BaseOperator):
    """Lists this deployment's live jobs whose task instance has ended or cannot be found, as one dict each.

    Jobs launched with ``wait_for_completion=False`` are left out, and so are those whose task may run again.

    :param cancel: Also cancel those whose task instance has ended. It needs ``[skypilot] deployment``.
    :param user_id: Whom to act as. The user and the workspace default to the connection's.
    :param user_name: That user's name.
    :param workspace: Where to look. With none, every workspace that the user may see.
    :param sky_conn_id: A connection of type ``skypilot`` for managed jobs, or ``skylet`` for that cluster's.
    """

    template_fields: Sequence[str] = ("user_id", "user_name", "workspace", "sky_conn_id")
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
        from airflow_sky.hooks._target import Target
        from airflow_sky.operators._reaper import reap

        with arguments.no_retry_on_bad_input():
            if not isinstance(self.cancel, bool):  # the text "False" would count as true
                raise SkyConfigError(f"cancel must be True or False, not {self.cancel!r}.")
            target = Target(self.sky_conn_id, self.user_id, self.user_name, self.workspace, conn_type=None)
            return reap(target, self.cancel, task_state, self.log)
