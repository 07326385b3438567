"""The operators for clusters."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow_sky.compat import TaskKey
from airflow_sky.errors import SkyConfigError
from airflow_sky.operators._base import (
    DEFAULT_DEFERRABLE,
    IDENTITY_FIELDS,
    SkyBaseOperator,
)
from airflow_sky.operators._link import SkyJobLink
from airflow_sky.operators._task_job import JOB_FIELDS, SkyTaskJobOperator
from airflow_sky.runtime import arguments, settings
from airflow_sky.runtime.secrets import checked_secrets

if TYPE_CHECKING:
    from airflow_sky.compat import Context
    from airflow_sky.jobs.plan import LaunchPlan

__all__ = ["SkyClusterDownOperator", "SkyClusterJobOperator"]

_IDLE_MINUTES = 10


class SkyClusterJobOperator(SkyTaskJobOperator):
    """Launches or reuses a cluster, and runs a task on it. The task succeeds or fails as the job does.

    Unlike a managed job, the job is not recovered after a preemption. The task returns what `SkyJobOperator` returns.

    .. code-block:: python

        SkyClusterJobOperator(task_id="evaluate", yaml_file="evaluate.yaml", cluster="warm", idle_minutes=30)

    :param yaml_file: A SkyPilot task file, as a path or a URL. A relative path starts at the DAG file's folder.
        (templated)
    :param spec: Instead of a file: a task as a dict, or YAML text. (templated)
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
        run. (templated)
    :param render_yaml: Render ``yaml_file`` as a Jinja template.
    :param inputs: What to fetch before ``run`` starts, as ``{path: url}``. A URL is another task's output, or any
        ``s3://``, ``gs://`` or ``file://`` URL. A list of URLs goes to the names ``0``, ``1`` and so on under the
        path. (templated)
    :param outputs: The files or folders to save in the connection's store when ``run`` succeeds, as ``{name: path}``.
        Each one's URL is in the XCom ``outputs.<name>``. (templated)
    :param cache: A version text, such as ``"v1"``. The task then launches no job if an earlier success had the same
        version and was made of the same content, and returns that one's result and outputs. (templated)
    :param cluster: The cluster's name. By default the task has a cluster of its own, with a generated name. (templated)
    :param down: Take the cluster down when the task ends. By default that is done only if its name was generated.
    :param idle_minutes: After this many minutes without a job, the cluster takes itself down if ``down`` is true, and
        otherwise stops. With ``down`` the default is 10, plus the time for a retry to come. Without it, the task file's
        own autostop applies, or the cluster's. A cluster that a task has created gets 60, if it can be stopped. -1
        turns autostop off, to keep the cluster up or for a cloud that has no autodown. (templated)
    :param wait_for_completion: If False, the task ends as soon as the job is launched, and the job runs on.
    :param deferrable: Wait in the triggerer, and free the worker.
    :param poll_interval: Seconds between two checks of the job's status.
    :param start_timeout: Cancel the job, and fail, if it has not started this many seconds after its launch.
    :param run_timeout: Cancel the job, and fail, when it has run for this many seconds. Waits for machines do not
        count.
    :param no_output_timeout: Cancel the job, and fail, when it has printed nothing for this many seconds. It does not
        go with ``logs="off"``.
    :param max_cost: Cancel the job, and fail with no retry, when the task's tries have cost this many dollars.
        (templated)
    :param slow_start_after: Seconds after which a job that has not started is reported to ``on_slow_start_callback``.
    :param on_slow_start_callback: A function or a notifier, or a list of them. It is called once with the task's
        context, in which ``reason`` says why the job waits. The job is not cancelled.
    :param skip_on_exit_code: Exit codes of the job's command that skip the task.
    :param logs: When the job's output is copied to the task's log: ``live``, ``final`` (at the job's end), ``off``, or
        ``auto``. That is ``final`` for mapped tasks and ranks, and otherwise ``live`` within ``[skypilot] live_logs``.
    :param expect_result: Fail if the job succeeds without printing a result, or if its log cannot be read for one.
    :param user_id: The SkyPilot user to act as. The default is the connection's user. (templated)
    :param user_name: That user's name. If it is given without ``user_id``, it decides the id. (templated)
    :param workspace: The SkyPilot workspace. The default is the connection's workspace. (templated)
    :param sky_conn_id: A connection of type ``skypilot``. (templated)
    """

    template_fields: Sequence[str] = (*JOB_FIELDS, *IDENTITY_FIELDS, "cluster", "idle_minutes")
    operator_extra_links = (SkyJobLink(),)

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
        inputs: Mapping[str, Any] | None = None,
        outputs: Mapping[str, str] | None = None,
        cache: str | None = None,
        cluster: str | None = None,
        down: bool | None = None,
        idle_minutes: int | str | None = None,
        wait_for_completion: bool = True,
        deferrable: bool = DEFAULT_DEFERRABLE,
        poll_interval: float | timedelta = 15,
        start_timeout: float | timedelta | None = None,
        run_timeout: float | timedelta | None = None,
        no_output_timeout: float | timedelta | None = None,
        max_cost: float | str | None = None,
        slow_start_after: float | timedelta = 900,
        on_slow_start_callback: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None,
        skip_on_exit_code: int | Collection[int] | None = None,
        logs: str = "auto",
        expect_result: bool = False,
        user_id: str | None = None,
        user_name: str | None = None,
        workspace: str | None = None,
        sky_conn_id: str = "skypilot_default",
        **kwargs: Any,
    ) -> None:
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
        self.inputs = inputs
        self.outputs = outputs
        self.cache = cache
        self.cluster = cluster
        self.down = down
        self.idle_minutes = idle_minutes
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
        self.user_id = user_id
        self.user_name = user_name
        self.workspace = workspace
        self.sky_conn_id = sky_conn_id

    def _backend_options(self, task: TaskKey) -> dict[str, Any]:
        from airflow_sky.jobs.owner import Owner
        from airflow_sky.runtime.identity import acting_id

        own = Owner.of_any_try(settings.deployment(), task, acting_id()).cluster_name()
        cluster = own if self.cluster is None else arguments.name("cluster", self.cluster)
        return {"cluster": cluster, "down": self._takes_down}

    def _plan(self, context: Context) -> LaunchPlan:
        plan = self._plan_task(context, resources=self._autostop(), expects_result=self._expects_result)
        if len(plan.spec.tasks) > 1:
            raise SkyConfigError("A cluster runs one task. A pipeline or a job group needs SkyJobOperator.")
        if self.cluster is not None or not self._takes_down:
            plan = replace(plan, shared_machine=f"cluster {self.cluster}" if self.cluster else "the task's cluster")
            plan = replace(plan, cluster=self.cluster, has_a_down_task=self._has_a_down_task())
        if self.idle_minutes is None and self._takes_down and self.retries:
            # An ended job's log is read again for a while, and the cluster must still be there for the next try.
            return replace(plan, extra_idle_minutes=math.ceil(2 * settings.retry_timeout() / 60))
        return plan

    @property
    def _takes_down(self) -> bool:
        return self.cluster is None if self.down is None else arguments.flag("down", self.down)

    def _has_a_down_task(self) -> bool:
        """Return whether the DAG has a task that takes this cluster down, or one whose name is not rendered yet."""
        tasks = dag.tasks if (dag := self.get_dag()) else []
        downs = (it for it in tasks if issubclass(getattr(it, "operator_class", type(it)), SkyClusterDownOperator))
        names = (getattr(it, "cluster", None) for it in downs)
        return any(not isinstance(name, str) or name == self.cluster or "{" in name for name in names)

    def _autostop(self) -> dict[str, Any]:
        """Return the override of ``resources`` that stands for ``idle_minutes``."""
        if str(self.idle_minutes).strip() == "-1":
            return {"autostop": False}
        idle = None if self.idle_minutes is None else arguments.whole_number("idle_minutes", self.idle_minutes, least=1)
        if idle is None and self._takes_down:  # long enough for a retry to find the job's result
            idle = _IDLE_MINUTES + (math.ceil(self.retry_delay.total_seconds() / 60) if self.retries else 0)
        return {} if idle is None else {"autostop": {"idle_minutes": idle, "down": self._takes_down}}


class SkyClusterDownOperator(SkyBaseOperator):
    """Takes a cluster down, with any jobs on it.

    The task also succeeds if the cluster does not exist. It is skipped while another Airflow has a live job there.

    .. code-block:: python

        SkyClusterDownOperator(task_id="down", cluster="warm").as_teardown()

    :param cluster: The cluster's name. (templated)
    :param purge: Make SkyPilot forget the cluster even if the cloud could not terminate it.
    :param user_id: The SkyPilot user to act as. The default is the connection's user. (templated)
    :param user_name: That user's name. If it is given without ``user_id``, it decides the id. (templated)
    :param workspace: The SkyPilot workspace. The default is the connection's workspace. (templated)
    :param sky_conn_id: A connection of type ``skypilot``. (templated)
    """

    template_fields: Sequence[str] = (*IDENTITY_FIELDS, "cluster")
    ui_color = "#ffe3dc"
    _conn_types = ("skypilot",)

    def __init__(
        self,
        *,
        cluster: str,
        purge: bool = False,
        user_id: str | None = None,
        user_name: str | None = None,
        workspace: str | None = None,
        sky_conn_id: str = "skypilot_default",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.cluster = cluster
        self.purge = purge
        self.user_id = user_id
        self.user_name = user_name
        self.workspace = workspace
        self.sky_conn_id = sky_conn_id

    def execute(self, context: Context) -> None:
        from airflow_sky.execution.shared_clusters import take_down

        with arguments.no_retry_on_bad_input():
            self.check_arguments(context)
            take_down(self._usable_hook(), self.cluster, self.purge, self.log)

    def check_arguments(self, context: Context) -> None:
        arguments.flag("purge", self.purge)
        arguments.name("cluster", self.cluster)
