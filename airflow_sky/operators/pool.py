"""The operators for pools."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from airflow_sky.compat import AirflowSkipException, TaskKey, variable_scope
from airflow_sky.operators._base import (
    IDENTITY_FIELDS,
    TASK_FIELDS,
    SkyBaseOperator,
    SkyTaskOperator,
)
from airflow_sky.runtime import arguments
from airflow_sky.runtime.secrets import checked_secrets, is_template

if TYPE_CHECKING:
    from airflow_sky.compat import Context
    from airflow_sky.jobs.plan import LaunchPlan

__all__ = ["SkyPoolApplyOperator", "SkyPoolDownOperator"]


class SkyPoolApplyOperator(SkyTaskOperator):
    """Creates, updates or resizes a pool, and returns its name.

    Applying the same content again changes nothing, unless its workers have failed to start. The task does not wait for
    the workers: `SkyPoolSensor` does that.

    .. code-block:: python

        SkyPoolApplyOperator(task_id="up", sky_pool="gpus", yaml_file="pool.yaml", workers=4).as_setup()

    :param sky_pool: The pool's name. (templated)
    :param workers: The number of workers. If it is given without ``yaml_file`` or ``spec``, the pool is resized.
        (templated)
    :param update_mode: How an update replaces the workers: ``rolling`` or ``blue_green``.
    :param yaml_file: The pool's YAML file, as a path or a URL. A relative path starts at the DAG file's folder.
        (templated)
    :param spec: Instead of a file: the pool as a dict, or YAML text. (templated)
    :param envs: Environment variables. They override those of the file. (templated)
    :param secrets: Like ``envs``, but masked in logs and never stored by Airflow. Give each one as a reference, such as
        ``"{{ var.value.hf_token }}"``.
    :param credentials: Airflow connections whose cloud credentials are passed on as secrets, as ``{"aws": conn_id,
        "gcp": conn_id}``. (templated)
    :param sky_resources: Overrides for the ``resources`` of the pool, such as ``{"accelerators": "H100:1"}``.
        (templated)
    :param num_nodes: Overrides the ``num_nodes`` of the pool. (templated)
    :param base_dir: The folder in which the task's relative paths start. The default is the folder of the task file, or
        for a spec that of the DAG file. (templated)
    :param env_file: A dotenv file, given like ``yaml_file``. Its variables override those of the task, and ``envs``
        override them. One that the task lists as a secret stays a secret. (templated)
    :param workdir: Overrides the task's ``workdir``: a folder, from the DAG file's folder, or ``{"url": ..., "ref":
        ...}`` for git. (templated)
    :param sky_config: SkyPilot's settings for this launch, as the CLI's ``--config`` gives them, such as
        ``{"kubernetes.provision_timeout": 600}``. They override the task's ``config`` and the connection's. (templated)
    :param ignore_changes: The names of what is no reason for new workers: a mount's path, an image, ``"workdir"`` for
        git, or ``"sky_config"``. (templated)
    :param render_yaml: Render ``yaml_file`` as a Jinja template.
    :param user_id: The SkyPilot user to act as. The default is the connection's user. (templated)
    :param user_name: That user's name. If it is given without ``user_id``, it decides the id. (templated)
    :param workspace: The SkyPilot workspace. The default is the connection's workspace. (templated)
    :param sky_conn_id: A connection of type ``skypilot``. (templated)
    """

    template_fields: Sequence[str] = (*TASK_FIELDS, *IDENTITY_FIELDS, "sky_pool", "workers")
    ui_color = "#d6ecff"

    def __init__(
        self,
        *,
        sky_pool: str,
        workers: int | str | None = None,
        update_mode: str = "rolling",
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
        user_id: str | None = None,
        user_name: str | None = None,
        workspace: str | None = None,
        sky_conn_id: str = "skypilot_default",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.sky_pool = sky_pool
        self.workers = workers
        self.update_mode = update_mode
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
        self.user_id = user_id
        self.user_name = user_name
        self.workspace = workspace
        self.sky_conn_id = sky_conn_id

    def execute(self, context: Context) -> str:
        from airflow_sky.execution.planning import owner_of, with_template_secrets
        from airflow_sky.execution.shared_pools import SharedPool

        with arguments.no_retry_on_bad_input():
            plan, owner = self.check_arguments(context), owner_of(context) if "ti" in context else None
            plan = plan and with_template_secrets(plan, self._lookups, context)
            pool = SharedPool(self._usable_hook(), self.sky_pool, variable_scope(context), self.log)
            pool.apply(owner, plan, self._workers, self.update_mode, self._is_temporary)
        return self.sky_pool

    def check_arguments(self, context: Context) -> LaunchPlan | None:
        from airflow_sky.jobs.serve.common import UPDATE_MODES
        from airflow_sky.jobs.serve.pools import check_pool

        arguments.name("sky_pool", self.sky_pool)
        arguments.one_of("update_mode", self.update_mode, UPDATE_MODES)
        plan = None if self.yaml_file is None and self.spec is None else self._plan_task(context, kind="pool")
        check_pool(plan.spec if plan else None, self._workers)
        return plan

    @property
    def _workers(self) -> int | None:
        return None if self.workers is None else arguments.whole_number("workers", self.workers)

    @property
    def _is_temporary(self) -> bool:
        """Whether a later task takes the pool down. That task's templates have not been rendered."""
        later: Any = self.get_flat_relatives(upstream=False) if self.get_dag() else []
        downs = [task for task in later if isinstance(task, SkyPoolDownOperator)]
        paired = self.downstream_task_ids if self.is_setup else set()
        return any(
            down.sky_pool == self.sky_pool or (down.is_teardown and down.task_id in paired and not _names_a_pool(down))
            for down in downs
        )


class SkyPoolDownOperator(SkyBaseOperator):
    """Takes a pool down, and waits until it has gone.

    The task first waits for this run's own jobs on the pool. If another run has applied the pool and still needs it, or
    someone else's job is live on it, the pool is left up and the task is skipped. The task succeeds if the pool does
    not exist.

    .. code-block:: python

        SkyPoolDownOperator(task_id="down", sky_pool="gpus").as_teardown()

    :param sky_pool: The pool's name. (templated)
    :param purge: Make SkyPilot forget a pool that has failed, even if its workers may still exist.
    :param user_id: The SkyPilot user to act as. The default is the connection's user. (templated)
    :param user_name: That user's name. If it is given without ``user_id``, it decides the id. (templated)
    :param workspace: The SkyPilot workspace. The default is the connection's workspace. (templated)
    :param sky_conn_id: A connection of type ``skypilot``. (templated)
    """

    template_fields: Sequence[str] = (*IDENTITY_FIELDS, "sky_pool")
    ui_color = "#ffe3dc"
    _conn_types = ("skypilot",)

    def __init__(
        self,
        *,
        sky_pool: str,
        purge: bool = False,
        user_id: str | None = None,
        user_name: str | None = None,
        workspace: str | None = None,
        sky_conn_id: str = "skypilot_default",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.sky_pool = sky_pool
        self.purge = purge
        self.user_id = user_id
        self.user_name = user_name
        self.workspace = workspace
        self.sky_conn_id = sky_conn_id

    def execute(self, context: Context) -> None:
        from airflow_sky.execution.shared_pools import SharedPool

        with arguments.no_retry_on_bad_input():
            self.check_arguments(context)
            pool = SharedPool(self._usable_hook(), self.sky_pool, variable_scope(context), self.log)
            needed_by = pool.take_down(TaskKey.of(context["ti"]), self.purge)
        if needed_by:
            raise AirflowSkipException(f"Pool {self.sky_pool} is left up for {needed_by}.")

    def check_arguments(self, context: Context) -> None:
        arguments.name("sky_pool", self.sky_pool)
        arguments.flag("purge", self.purge)


def _names_a_pool(down: SkyPoolDownOperator) -> bool:
    return isinstance(down.sky_pool, str) and not is_template(down.sky_pool, down.get_dag())
