"""The operator for a command on a running cluster."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar

from airflow_sky.errors import SkyConfigError
from airflow_sky.operators._base import JobOperatorBase, Work
from airflow_sky.runtime import arguments

if TYPE_CHECKING:
    from airflow_sky.compat import Context, TaskKey
    from airflow_sky.hooks._connector import BackendRef
    from airflow_sky.jobs.backends.base import JobBackend, Sender
    from airflow_sky.jobs.owner import Owner


class SkyletJobOperator(JobOperatorBase):
    """Runs a shell command on the head node of a running cluster, as a job of its skylet, and ends as the job does.

    It reserves no GPUs and uses no other node. It returns what `SkyJobOperator` does, and takes the same arguments
    about waiting: ``wait_for_completion``, ``deferrable``, ``start_timeout``, ``skip_on_exit_code`` and ``logs``.

    :param command: A bash script. It starts in the cluster's workdir.
    :param envs: Its environment variables. They are kept on the node, in the job's program.
    :param sky_conn_id: A connection of type ``skylet``.
    :param poll_interval: Seconds between looks at the job's status.
    """

    template_fields: Sequence[str] = ("command", "envs", "sky_conn_id")
    template_fields_renderers: ClassVar[dict[str, str]] = {"command": "bash", "envs": "json"}

    def __init__(
        self,
        *,
        command: str,
        envs: Mapping[str, Any] | None = None,
        sky_conn_id: str = "skylet_default",
        poll_interval: float | timedelta = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(poll_interval=poll_interval, **kwargs)
        self.command = command
        self.envs = envs
        self.sky_conn_id = sky_conn_id

    def _target(self, task: TaskKey) -> BackendRef:
        from airflow_sky.hooks._connector import BackendRef

        return BackendRef(self.sky_conn_id, conn_type="skylet")

    def _work(self, context: Context) -> Work:
        from airflow_sky.jobs.backends.command import Command, CommandSender
        from airflow_sky.jobs.backends.skylet import SkyletBackend
        from airflow_sky.operators._run import run_variables

        envs = arguments.mapping("envs", self.envs)
        if unset := [name for name, value in envs.items() if value is None]:
            raise SkyConfigError(f"Env {unset[0]} is None. Give it a value, or leave it out.")
        command = Command(self.command, {str(name): str(value) for name, value in envs.items()}, run_variables(context))

        def sender(backend: JobBackend, owner: Owner) -> Sender:
            assert isinstance(backend, SkyletBackend)
            return CommandSender(backend.client, command, owner.job_name())

        return Work(sender)
