"""The operator for a command on a running cluster."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar

from airflow_sky.errors import SkyConfigError
from airflow_sky.operators._base import (
    DEFAULT_DEFERRABLE,
)
from airflow_sky.operators._job_base import SkyJobBaseOperator

if TYPE_CHECKING:
    from airflow_sky.compat import Context
    from airflow_sky.jobs.plan import LaunchPlan

__all__ = ["SkyletJobOperator"]


class SkyletJobOperator(SkyJobBaseOperator):
    """Runs a shell command on the head node of a running cluster, as a job of its skylet.

    The task succeeds or fails as the job does, and returns what `SkyJobOperator` returns. The job reserves no GPUs, and
    uses no other node.

    .. code-block:: python

        SkyletJobOperator(task_id="check", command="nvidia-smi", sky_conn_id="gpu_box")

    :param command: A bash script. It starts in the cluster's workdir. (templated)
    :param envs: The script's environment variables. They stay on the node, in the job's program. (templated)
    :param wait_for_completion: If False, the task ends as soon as the job is launched, and the job runs on.
    :param deferrable: Wait in the triggerer, and free the worker.
    :param poll_interval: Seconds between two checks of the job's status.
    :param start_timeout: Cancel the job, and fail, if it has not started this many seconds after its launch.
    :param run_timeout: Cancel the job, and fail, when it has run for this many seconds. Waits for machines do not
        count.
    :param no_output_timeout: Cancel the job, and fail, when it has printed nothing for this many seconds. It does not
        go with ``logs="off"``.
    :param max_cost: Must be None, since a skylet knows no prices. A value from ``default_args`` fails the task, rather
        than be ignored.
    :param slow_start_after: Seconds after which a job that has not started is reported to ``on_slow_start_callback``.
    :param on_slow_start_callback: A function or a notifier, or a list of them. It is called once with the task's
        context, in which ``reason`` says why the job waits. The job is not cancelled.
    :param skip_on_exit_code: Exit codes of the job's command that skip the task.
    :param logs: When the job's output is copied to the task's log: ``live``, ``final`` (at the job's end), ``off``, or
        ``auto``. That is ``final`` for mapped tasks, and otherwise ``live``.
    :param expect_result: Fail if the job succeeds without printing a result, or if its log cannot be read for one.
    :param sky_conn_id: A connection of type ``skylet``. (templated)
    """

    template_fields: Sequence[str] = ("command", "envs", "sky_conn_id")
    template_fields_renderers: ClassVar[dict[str, str]] = {"command": "bash", "envs": "json"}
    _conn_types = ("skylet",)

    def __init__(
        self,
        *,
        command: str,
        envs: Mapping[str, Any] | None = None,
        wait_for_completion: bool = True,
        deferrable: bool = DEFAULT_DEFERRABLE,
        poll_interval: float | timedelta = 1,
        start_timeout: float | timedelta | None = None,
        run_timeout: float | timedelta | None = None,
        no_output_timeout: float | timedelta | None = None,
        max_cost: None = None,
        slow_start_after: float | timedelta = 900,
        on_slow_start_callback: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None,
        skip_on_exit_code: int | Collection[int] | None = None,
        logs: str = "auto",
        expect_result: bool = False,
        sky_conn_id: str = "skylet_default",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.command = command
        self.envs = envs
        self.wait_for_completion = wait_for_completion
        self.deferrable = deferrable
        self.poll_interval = poll_interval
        self.start_timeout = start_timeout
        self.run_timeout = run_timeout
        self.no_output_timeout = no_output_timeout
        self.max_cost = max_cost
        self.slow_start_after = slow_start_after
        self.on_slow_start_callback = on_slow_start_callback
        self.skip_on_exit_code = skip_on_exit_code
        self.logs = logs
        self.expect_result = expect_result
        self.sky_conn_id = sky_conn_id

    def _plan(self, context: Context) -> LaunchPlan:
        from airflow_sky.execution.planning import plan_command

        self._tell_slips()
        if self.max_cost is not None:
            raise SkyConfigError(
                "max_cost cannot be enforced through a skylet, which knows no prices. Limit the job with run_timeout, "
                "and pass max_cost=None, which also overrides default_args."
            )
        return plan_command(self.command, self.envs, context)
