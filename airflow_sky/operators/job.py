"""The operator for managed jobs."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow_sky.operators._base import (
    DEFAULT_DEFERRABLE,
    IDENTITY_FIELDS,
)
from airflow_sky.operators._link import SkyJobLink
from airflow_sky.operators._task_job import JOB_FIELDS, SkyTaskJobOperator
from airflow_sky.runtime import arguments, settings
from airflow_sky.runtime.secrets import checked_secrets

if TYPE_CHECKING:
    from airflow_sky.compat import Context
    from airflow_sky.jobs.plan import LaunchPlan
    from airflow_sky.spec.script import Script

__all__ = ["SkyJobOperator"]


class SkyJobOperator(SkyTaskJobOperator):
    """Runs a SkyPilot managed job. The task succeeds or fails as the job does.

    A retry attaches to the job that an earlier try has left running. Clearing or marking the task cancels the job.

    The task returns a dict of ``job_id``, ``job_ids``, ``name``, ``status``, ``exit_codes``, ``recoveries``,
    ``duration``, ``queue_time``, ``cost``, ``cost_is_estimate``, ``resources``, ``cluster``, ``url``, ``result``,
    ``results``, ``outputs`` and ``cached``. Each of them is also an XCom key. However the task ends, the XCom
    ``summary`` has its ``map_index``, ``arguments``, ``status``, ``result``, ``outputs``, ``cost``, ``cached`` and
    ``fallback``.

    .. code-block:: python

        SkyJobOperator(task_id="train", yaml_file="train.yaml", envs={"EPOCHS": 3}, sky_pool="gpus", deferrable=True)

    :param yaml_file: A SkyPilot task file, as a path or a URL. A relative path starts at the DAG file's folder.
        (templated)
    :param spec: Instead of a file: a task as a dict, a pipeline as a list of dicts, or YAML text. (templated)
    :param envs: Environment variables. They override those of the file, in every stage. (templated)
    :param secrets: Like ``envs``, but masked in logs and never stored by Airflow. Give each one as a reference, such as
        ``"{{ var.value.hf_token }}"``.
    :param credentials: Airflow connections whose cloud credentials are passed on as secrets, as ``{"aws": conn_id,
        "gcp": conn_id}``. (templated)
    :param sky_resources: Overrides for the ``resources`` of every stage, such as ``{"accelerators": "H100:1"}``.
        (templated)
    :param num_nodes: Overrides the ``num_nodes`` of every stage. (templated)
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
    :param sky_pool: The SkyPilot pool to run on. The job can then have no ``setup`` and no mounts. (templated)
    :param num_jobs: Launch this many copies of the job in one request, each with its own ``SKYPILOT_JOB_RANK``.
        (templated)
    :param job_name_prefix: The readable part of the job's name. The default is made of the DAG's id and the task's id.
        (templated)
    :param wait_for_completion: If False, the task ends as soon as the job is launched, and the job runs on.
    :param wait_for_cleanup: If False, the task ends when the job has ended and its log is read, while SkyPilot takes
        the job's cluster down. The task then does not fail if that fails, and its ``cost`` lacks that time.
    :param deferrable: Wait in the triggerer, and free the worker.
    :param poll_interval: Seconds between two checks of the job's status.
    :param start_timeout: Cancel the job, and fail, if it has not started this many seconds after its launch.
    :param run_timeout: Cancel the job, and fail, when it has run for this many seconds. Waits for machines do not
        count.
    :param no_output_timeout: Cancel the job, and fail, when it has printed nothing for this many seconds. It does not
        go with ``logs="off"``.
    :param max_cost: Cancel the job, and fail with no retry, when the task's tries have cost this many dollars.
        (templated)
    :param max_recoveries: Cancel the job, and fail, when it needs more recoveries than this.
    :param fallbacks: Overrides for a retry, by how the earlier jobs ended, such as ``[{"on": 137, "sky_resources":
        {"memory": "64+"}}]``. ``on`` is an exit code, ``"no_capacity"`` or ``"preempted"``, or a list of those. A
        fallback can set ``sky_resources``, ``num_nodes`` and ``envs``. (templated)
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

    template_fields: Sequence[str] = (
        *(*JOB_FIELDS, *IDENTITY_FIELDS),
        *("sky_pool", "num_jobs", "job_name_prefix", "fallbacks"),
    )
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
        sky_pool: str | None = None,
        num_jobs: int | str | None = None,
        job_name_prefix: str | None = None,
        wait_for_completion: bool = True,
        wait_for_cleanup: bool = True,
        deferrable: bool = DEFAULT_DEFERRABLE,
        poll_interval: float | timedelta = 15,
        start_timeout: float | timedelta | None = None,
        run_timeout: float | timedelta | None = None,
        no_output_timeout: float | timedelta | None = None,
        max_cost: float | str | None = None,
        max_recoveries: int | None = None,
        fallbacks: Sequence[Mapping[str, Any]] | None = None,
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
        self.sky_pool = sky_pool
        self.num_jobs = num_jobs
        self.job_name_prefix = job_name_prefix
        self.wait_for_completion = wait_for_completion
        self.wait_for_cleanup = wait_for_cleanup
        self.deferrable = deferrable
        self.poll_interval = poll_interval
        self.start_timeout = start_timeout
        self.run_timeout = run_timeout
        self.no_output_timeout = no_output_timeout
        self.max_cost = max_cost
        self.max_recoveries = max_recoveries
        self.fallbacks = fallbacks
        self.slow_start_after = slow_start_after
        self.on_slow_start_callback = on_slow_start_callback
        self.skip_on_exit_code = skip_on_exit_code
        self.logs = logs
        self.expect_result = expect_result
        self.user_id = user_id
        self.user_name = user_name
        self.workspace = workspace
        self.sky_conn_id = sky_conn_id

    def _plan(self, context: Context) -> LaunchPlan:
        from airflow_sky.execution.controls import with_fallbacks
        from airflow_sky.execution.planning import check_has_run

        ranks = 1 if self.num_jobs is None else arguments.whole_number("num_jobs", self.num_jobs, least=1)
        plan = self._plan_task(context, run=self._run_script(context), expects_result=self._expects_result)
        check_has_run(plan, self.log)
        return replace(
            with_fallbacks(plan, self),
            name_prefix=None if self.job_name_prefix is None else str(self.job_name_prefix),
            pool=arguments.name("sky_pool", self.sky_pool) if self.sky_pool else None,
            shared_machine=f"pool {self.sky_pool}" if self.sky_pool else None,
            ranks=ranks,
            lists_ranks=self.num_jobs is not None,
            launches_in_flight=settings.launches_in_flight(),
        )

    def _run_script(self, context: Context) -> Script | None:
        """Return what to run instead of the task's own ``run``, if anything."""
        return None
