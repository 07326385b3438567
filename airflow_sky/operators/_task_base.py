"""The base class of the operators that send a SkyPilot task: as a job, a pool or a service."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from airflow_sky.airflow_api import arguments
from airflow_sky.airflow_api.secrets import checked_secrets
from airflow_sky.operators._base import SkyUserOperator

if TYPE_CHECKING:
    from airflow_sky.request.source import TaskSource


class SkyTaskOperator(SkyUserOperator):
    """An operator that sends a SkyPilot task, from a file or a spec.

    :param yaml_file: A SkyPilot task file, as a path or a URL. A relative path starts at the DAG file's folder.
        (templated)
    :param spec: Instead of a file: the task as a dict, or YAML text. (templated)
    :param envs: Environment variables. They override those of the file. (templated)
    :param secrets: Like ``envs``, but masked in logs and never stored by Airflow. Give each one as a reference, such as
        ``"{{ var.value.hf_token }}"``.
    :param credentials: Airflow connections whose cloud credentials are passed on as secrets, as ``{"aws": conn_id,
        "gcp": conn_id}``. (templated)
    :param sky_resources: Overrides for the ``resources`` of the task, such as ``{"accelerators": "H100:1"}``.
        (templated)
    :param num_nodes: Overrides the ``num_nodes`` of the task. (templated)
    :param base_dir: The folder in which the task's relative paths start. The default is the folder of the task file, or
        for a spec that of the DAG file. (templated)
    :param env_file: A dotenv file, given like ``yaml_file``. Its variables override those of the task, and ``envs``
        override them. One that the task lists as a secret stays a secret. (templated)
    :param workdir: Overrides the task's ``workdir``: a folder, from the DAG file's folder, or ``{"url": ..., "ref":
        ...}`` for git. (templated)
    :param sky_config: SkyPilot's settings for this launch, as the CLI's ``--config`` gives them, such as
        ``{"kubernetes.provision_timeout": 600}``. They override the task's ``config`` and the connection's. (templated)
    :param ignore_changes: The names of what does not matter to ``cache``, such as ``["/checkpoints"]``. A name is a
        mount's or an input's path, an image, ``"workdir"`` for git, a pool, a cluster, a secret or a variable of the
        run. A cleared task also resumes from its ``checkpoint`` in spite of these, and of any part of its own that you
        name, such as ``"workdir"``, ``"run"`` or an env. (templated)
    :param render_yaml: Render ``yaml_file`` as a Jinja template.
    """

    template_fields: Sequence[str] = (
        *("yaml_file", "spec", "envs", "credentials", "sky_resources", "num_nodes", "base_dir", "env_file", "workdir"),
        *("sky_config", "ignore_changes", *SkyUserOperator.template_fields),
    )
    template_fields_renderers: ClassVar[dict[str, str]] = {
        "spec": "yaml",
        **dict.fromkeys(("envs", "sky_resources", "sky_config", "fallbacks"), "json"),
    }
    ui_color = "#d6ecff"

    def __init__(
        self,
        *,
        yaml_file: str | os.PathLike[str] | None = None,
        spec: str | Mapping[str, Any] | list[Mapping[str, Any]] | None = None,
        envs: Mapping[str, Any] | None = None,
        secrets: Mapping[str, str] | None = None,
        credentials: Mapping[str, str] | None = None,
        sky_resources: Mapping[str, Any] | None = None,
        num_nodes: int | str | None = None,
        base_dir: str | os.PathLike[str] | None = None,
        env_file: str | os.PathLike[str] | None = None,
        workdir: str | os.PathLike[str] | Mapping[str, str] | None = None,
        sky_config: Mapping[str, Any] | None = None,
        ignore_changes: Collection[str] | None = None,
        render_yaml: bool = False,
        **kwargs: Any,
    ) -> None:
        if isinstance(kwargs.get("resources"), Mapping):
            raise arguments.resources_argument_error()
        super().__init__(**kwargs)
        self.yaml_file = yaml_file
        self.spec = spec
        self.envs = envs
        self.secrets = checked_secrets(secrets)
        self.credentials = credentials
        self.sky_resources = sky_resources
        self.num_nodes = num_nodes
        self.base_dir = base_dir
        self.env_file = env_file
        self.workdir = workdir
        self.sky_config = sky_config
        self.ignore_changes = ignore_changes
        self.render_yaml = render_yaml

    def _source(self, **resources: object) -> TaskSource:
        """Read the arguments that define the task. ``resources`` outrank the user's own."""
        from airflow_sky.request.source import TaskSource
        from airflow_sky.spec.config import read_config

        self._templates.problems.check()
        if self.resources is not None:  # a mapped task's are out of reach when the DAG is parsed
            raise arguments.resources_argument_error()
        return TaskSource(
            yaml_file=self.yaml_file,
            spec=self.spec,
            envs=arguments.mapping("envs", self.envs),
            secrets=self.secrets or {},
            credentials=dict(arguments.mapping("credentials", self.credentials)),
            resources={**arguments.mapping("sky_resources", self.sky_resources), **resources},
            num_nodes=arguments.optional(arguments.count, "num_nodes", self.num_nodes),
            base_dir=self.base_dir,
            env_file=self.env_file,
            workdir=self.workdir,
            config=read_config(self.sky_config, "sky_config"),
            ignore_changes=arguments.names("ignore_changes", self.ignore_changes),
            render_yaml=bool(self.render_yaml),
        )
