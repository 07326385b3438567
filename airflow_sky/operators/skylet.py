"""The operator for a command on a running cluster."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar

from airflow_sky.airflow_api import arguments
from airflow_sky.errors import SkyConfigError
from airflow_sky.operators._job_base import SkyJobBaseOperator

if TYPE_CHECKING:
    from airflow_sky.request.job import SkyletJob

__all__ = ["SkyletJobOperator"]


class SkyletJobOperator(SkyJobBaseOperator):
    """Runs a shell command on the head node of a running cluster, as a job of its skylet.

    The task succeeds or fails as the job does, and returns what `SkyJobOperator` returns. The job reserves no GPUs, and
    uses no other node.

    .. code-block:: python

        SkyletJobOperator(task_id="check", command="nvidia-smi", sky_conn_id="gpu_box")

    :param command: A bash script. It starts in the cluster's workdir. (templated)
    :param envs: The script's environment variables. They stay on the node, in the job's program. (templated)
    :param max_run_cost: Must be None, as ``max_cost`` must.
    :param max_cost: Must be None, since a skylet knows no prices. A value from ``default_args`` fails the task, rather
        than be ignored.
    :param logs: When the job's output is copied to the task's log: ``live``, ``final`` (at the job's end), ``off``, or
        ``auto``. That is ``final`` for mapped tasks, and otherwise ``live``.
    :param sky_conn_id: A connection of type ``skylet``. (templated)
    """

    template_fields: Sequence[str] = ("command", "envs", "sky_conn_id")
    template_fields_renderers: ClassVar[dict[str, str]] = {"command": "bash", "envs": "json"}
    _conn_type = "skylet"

    def __init__(
        self,
        *,
        command: str,
        envs: Mapping[str, Any] | None = None,
        poll_interval: float | timedelta = 1,
        max_cost: None = None,
        max_run_cost: None = None,
        sky_conn_id: str = "skylet_default",
        **kwargs: Any,
    ) -> None:
        super().__init__(
            poll_interval=poll_interval, max_cost=max_cost, max_run_cost=max_run_cost, sky_conn_id=sky_conn_id, **kwargs
        )
        self.command = command
        self.envs = envs

    def _job(self) -> SkyletJob:
        from airflow_sky.request.job import SkyletJob

        for name in (it for it in ("max_cost", "max_run_cost") if getattr(self, it) is not None):
            raise SkyConfigError(
                f"{name} cannot be enforced through a skylet, which knows no prices. Limit the job with run_timeout, "
                f"and pass {name}=None, which also overrides default_args."
            )
        return SkyletJob(self.command, arguments.mapping("envs", self.envs))
