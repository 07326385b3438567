"""The operator for managed jobs."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from airflow_sky._secrets import check_secrets
from airflow_sky.operators import _arguments as arguments
from airflow_sky.operators._base import JobOperatorBase, Work
from airflow_sky.operators._link import SkyJobLink

if TYPE_CHECKING:
    from airflow_sky.compat import Context
    from airflow_sky.hooks._target import Target
    from airflow_sky.jobs.owner import Owner
    from airflow_sky.jobs.site import Sender, Site
    from airflow_sky.spec.model import Spec


class SkyJobOperator(JobOperatorBase):
    """Runs a SkyPilot managed job, and ends as the job does.

    Returns a dict of ``job_id``, ``job_ids``, ``name``, ``status``, ``exit_codes``, ``recoveries``, ``duration``,
    ``url`` and ``result``. Each is also an XCom key.

    :param yaml_file: A SkyPilot task file, as a path or a URL. A relative path starts at the DAG file's folder.
    :param spec: In place of a file: a task as a dict, a pipeline as a list of dicts, or YAML text.
    :param envs: Environment variables for every stage, over those of the file.
    :param secrets: Like ``envs``, but masked and never stored. Give each as a reference, such as
        ``"{{ var.value.hf_token }}"``.
    :param credentials: Connections whose cloud credentials the job gets, as ``{"aws": conn_id, "gcp": conn_id}``.
    :param base_dir: Where the task's relative paths start. By default the file's folder, or for a spec the DAG's.
    :param render_yaml: Treat ``yaml_file`` as a Jinja template.
    :param sky_resources: Overrides of each stage's ``resources``.
    :param num_nodes: Overrides each stage's ``num_nodes``.
    :param sky_pool: The SkyPilot pool to run on.
    :param job_name_prefix: The readable part of the job's name. By default, the DAG's and the task's ids.
    :param user_id: Whom the job is filed under. The user and the workspace default to the connection's.
    :param user_name: That user's name. Given alone, it decides the id.
    :param workspace: The SkyPilot workspace.
    :param sky_conn_id: A connection of type ``skypilot``.
    :param wait_for_completion: If False, the task ends once the job is launched.
    :param deferrable: Wait in the triggerer, and free the worker.
    :param poll_interval: Seconds between looks at the job's status.
    :param start_timeout: Cancel the job and fail if it has not started this long after its launch.
    :param skip_on_exit_code: Exit codes of the job's command that skip the task.
    :param logs: When the job's output is copied to the task's log: ``live``, ``final``, ``off``, or ``auto``,
        which is ``final`` for a mapped task and ``live`` otherwise.
    """

    template_fields: Sequence[str] = (
        *("yaml_file", "spec", "envs", "sky_resources", "num_nodes", "sky_pool", "job_name_prefix"),
        *("credentials", "base_dir"),
        *("user_id", "user_name", "workspace", "sky_conn_id"),
    )
    template_fields_renderers: ClassVar[dict[str, str]] = {"spec": "yaml", "envs": "json", "sky_resources": "json"}
    operator_extra_links = (SkyJobLink(),)

    def __init__(
        self,
        *,
        yaml_file: str | os.PathLike[str] | None = None,
        spec: str | Mapping[str, Any] | list[Mapping[str, Any]] | None = None,
        envs: Mapping[str, Any] | None = None,
        secrets: Mapping[str, str] | None = None,
        credentials: Mapping[str, str] | None = None,
        base_dir: str | os.PathLike[str] | None = None,
        render_yaml: bool = False,
        sky_resources: Mapping[str, Any] | None = None,
        num_nodes: int | str | None = None,
        sky_pool: str | None = None,
        job_name_prefix: str | None = None,
        user_id: str | None = None,
        user_name: str | None = None,
        workspace: str | None = None,
        sky_conn_id: str = "skypilot_default",
        **kwargs: Any,
    ) -> None:
        if isinstance(kwargs.get("resources"), Mapping):
            raise arguments.airflows_resources()
        super().__init__(**kwargs)
        check_secrets(secrets)
        self.yaml_file = yaml_file
        self.spec = spec
        self.envs = envs
        self.secrets = secrets
        self.credentials = credentials
        self.base_dir = base_dir
        self.render_yaml = render_yaml
        self.sky_resources = sky_resources
        self.num_nodes = num_nodes
        self.sky_pool = sky_pool
        self.job_name_prefix = job_name_prefix
        self.user_id = user_id
        self.user_name = user_name
        self.workspace = workspace
        self.sky_conn_id = sky_conn_id

    def _target(self) -> Target:
        from airflow_sky.hooks._target import Target

        return Target(self.sky_conn_id, self.user_id, self.user_name, self.workspace)

    def _work(self, context: Context) -> Work:
        from airflow_sky.jobs.managed import ManagedSender, ManagedSite
        from airflow_sky.operators._what import describe_work

        def sender(spec: Spec, site: Site, owner: Owner) -> Sender:
            assert isinstance(site, ManagedSite)
            return ManagedSender(site.client, spec, owner.job_name(self.job_name_prefix), self.sky_pool or None)

        return describe_work(self, context, sender)
