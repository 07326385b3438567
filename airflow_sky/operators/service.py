"""The operators for SkyServe's services."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow_sky.compat import XCOMS_TAKE_NONE, TaskKey
from airflow_sky.operators._base import (
    DEFAULT_DEFERRABLE,
    IDENTITY_FIELDS,
    TASK_FIELDS,
    SkyBaseOperator,
    SkyTaskOperator,
)
from airflow_sky.runtime import arguments
from airflow_sky.runtime.secrets import checked_secrets, secrets_in

if TYPE_CHECKING:
    from airflow_sky.compat import Context
    from airflow_sky.execution.service import ServiceTask
    from airflow_sky.jobs.plan import LaunchPlan

__all__ = ["SkyServiceApplyOperator", "SkyServiceDownOperator"]


class SkyServiceApplyOperator(SkyTaskOperator):
    """Creates or updates a SkyServe service, and waits until the new version answers all its requests.

    It returns a dict with ``service``, ``endpoint``, ``version`` and ``replicas``, the number that are READY. Applying
    the same spec and files again changes nothing. A version that cannot become ready fails the task with a replica's
    log. The version before it goes on serving, and a new service that has never served is taken down. Otherwise the
    service outlives the task, even one that is killed.

    .. code-block:: python

        SkyServiceApplyOperator(
            task_id="deploy", service="ranker", yaml_file="serve.yaml", inputs={"~/m": "s3://models/ranker.joblib"}
        )

    :param service: The service's name. (templated)
    :param update_mode: How an update replaces the replicas: ``rolling`` or ``blue_green``.
    :param yaml_file: The service's YAML file, as a path or a URL. A relative path starts at the DAG file's folder.
        (templated)
    :param spec: Instead of a file: the service as a dict, or YAML text. (templated)
    :param envs: Environment variables. They override those of the file. (templated)
    :param secrets: Like ``envs``, but masked in logs and never stored by Airflow. Give each one as a reference, such as
        ``"{{ var.value.hf_token }}"``.
    :param credentials: Airflow connections whose cloud credentials are passed on as secrets, as ``{"aws": conn_id,
        "gcp": conn_id}``. (templated)
    :param sky_resources: Overrides for the ``resources`` of the service, such as ``{"accelerators": "H100:1"}``.
        (templated)
    :param num_nodes: Overrides the ``num_nodes`` of the service. (templated)
    :param base_dir: The folder in which the task's relative paths start. The default is the folder of the task file, or
        for a spec that of the DAG file. (templated)
    :param env_file: A dotenv file, given like ``yaml_file``. Its variables override those of the task, and ``envs``
        override them. One that the task lists as a secret stays a secret. (templated)
    :param workdir: Overrides the task's ``workdir``: a folder, from the DAG file's folder, or ``{"url": ..., "ref":
        ...}`` for git. (templated)
    :param sky_config: SkyPilot's settings for this launch, as the CLI's ``--config`` gives them, such as
        ``{"kubernetes.provision_timeout": 600}``. They override the task's ``config`` and the connection's. (templated)
    :param ignore_changes: The names of what is no reason for a new version: a mount's or an input's path, an image,
        ``"workdir"`` for git, or a setting that SkyPilot cannot update. (templated)
    :param render_yaml: Render ``yaml_file`` as a Jinja template.
    :param inputs: What each replica fetches before its ``run``, as ``{path: URL}``. Other content or another URL makes
        a new version. A task's output is served from a copy that does not expire. Other files must stay where they are
        for as long as the version serves. (templated)
    :param deferrable: Wait for the replicas in the triggerer, and free the worker.
    :param poll_interval: Seconds between two status checks.
    :param start_timeout: Fail the task if the version is not ready within this time. By default there is no limit.
    :param user_id: The SkyPilot user to act as. The default is the connection's user. (templated)
    :param user_name: That user's name. If it is given without ``user_id``, it decides the id. (templated)
    :param workspace: The SkyPilot workspace. The default is the connection's workspace. (templated)
    :param sky_conn_id: A connection of type ``skypilot``. (templated)
    """

    template_fields: Sequence[str] = (*TASK_FIELDS, *IDENTITY_FIELDS, "service", "inputs")
    ui_color = "#d6ecff"

    def __init__(
        self,
        *,
        service: str,
        update_mode: str = "rolling",
        yaml_file: str | os.PathLike[str] | None = None,
        spec: str | Mapping[str, Any] | None = None,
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
        deferrable: bool = DEFAULT_DEFERRABLE,
        poll_interval: float | timedelta = 15,
        start_timeout: float | timedelta | None = None,
        user_id: str | None = None,
        user_name: str | None = None,
        workspace: str | None = None,
        sky_conn_id: str = "skypilot_default",
        **kwargs: Any,
    ) -> None:
        kwargs.setdefault("multiple_outputs", True)
        super().__init__(**kwargs)
        self.service = service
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
        self.inputs = inputs
        self.deferrable = deferrable
        self.poll_interval = poll_interval
        self.start_timeout = start_timeout
        self.user_id = user_id
        self.user_name = user_name
        self.workspace = workspace
        self.sky_conn_id = sky_conn_id

    def execute(self, context: Context) -> dict[str, Any]:
        with arguments.no_retry_on_bad_input():
            return self._deploy(context, self._deadline())

    def _deploy(self, context: Context, deadline: float | None, is_tried: bool = False) -> dict[str, Any]:
        plan, task = self.check_arguments(context), replace(self._task(context), is_tried=is_tried)
        rollout = task.apply(self.service, plan, self.inputs, self.update_mode)
        if self.deferrable and rollout.is_new:
            task.defer(rollout, deadline)
        result = task.wait(rollout, deadline)
        return self._deploy(context, deadline, is_tried=True) if rollout.is_trial else self._pushable(result)

    def check_arguments(self, context: Context) -> LaunchPlan:
        from airflow_sky.execution.planning import with_template_secrets
        from airflow_sky.jobs.serve.common import UPDATE_MODES
        from airflow_sky.spec.files import read_inputs

        arguments.name("service", self.service)
        arguments.one_of("update_mode", self.update_mode, UPDATE_MODES)
        arguments.seconds("poll_interval", self.poll_interval)
        self._deadline()
        read_inputs(arguments.mapping("inputs", self.inputs), False, lambda place: place)
        plan = self._plan_task(context, kind="service")
        plan.spec.as_service()
        return with_template_secrets(plan, self._lookups, context)

    def _resume(self, context: Context, event: Any, rollout: Any, deadline: float | None) -> dict[str, Any]:
        """Go on after the trigger has fired. Deferred tasks have stored this method's name and its arguments."""
        from airflow_sky.jobs.serve.rollout import Rollout

        with arguments.no_retry_on_bad_input():
            result = self._task(context).resume(event, rollout, deadline)
            is_trial = Rollout.decode(rollout).is_trial
            return self._deploy(context, deadline, is_tried=True) if is_trial else self._pushable(result)

    def _deadline(self) -> float | None:
        """Return when the wait ends. Airflow times a blocking task by itself, but on Airflow 3 not a deferred one."""
        limits = {"start_timeout": self.start_timeout, "execution_timeout": self.deferrable and self.execution_timeout}
        seconds = [arguments.seconds(name, it) for name, it in limits.items() if it is not None and it is not False]
        return time.time() + min(seconds) if seconds else None

    def _task(self, context: Context) -> ServiceTask:
        from airflow_sky.execution.planning import owner_of
        from airflow_sky.execution.service import ServiceTask
        from airflow_sky.runtime.credentials import credential_masks

        def masks() -> list[str]:
            looked_up = secrets_in(self._lookups, context) or {}
            return [*credential_masks(arguments.mapping("credentials", self.credentials)), *looked_up.values()]

        interval = arguments.seconds("poll_interval", self.poll_interval)
        return ServiceTask(self._usable_hook(), owner_of(context), interval, masks, self.log)

    def _pushable(self, result: dict[str, Any]) -> dict[str, Any]:
        """Leave out an endpoint of None where Airflow would fail on it. A missing key reads as None."""
        return {key: value for key, value in result.items() if value is not None or XCOMS_TAKE_NONE}


class SkyServiceDownOperator(SkyBaseOperator):
    """Takes a service down, and waits until it has gone. The task succeeds if the service does not exist.

    .. code-block:: python

        SkyServiceDownOperator(task_id="retire", service="ranker")

    :param service: The service's name. It is never a pattern. (templated)
    :param purge: Make SkyPilot forget a service that has failed, even if its replicas may still exist.
    :param user_id: The SkyPilot user to act as. The default is the connection's user. (templated)
    :param user_name: That user's name. If it is given without ``user_id``, it decides the id. (templated)
    :param workspace: The SkyPilot workspace. The default is the connection's workspace. (templated)
    :param sky_conn_id: A connection of type ``skypilot``. (templated)
    """

    template_fields: Sequence[str] = (*IDENTITY_FIELDS, "service")
    ui_color = "#ffe3dc"
    _conn_types = ("skypilot",)

    def __init__(
        self,
        *,
        service: str,
        purge: bool = False,
        user_id: str | None = None,
        user_name: str | None = None,
        workspace: str | None = None,
        sky_conn_id: str = "skypilot_default",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.service = service
        self.purge = purge
        self.user_id = user_id
        self.user_name = user_name
        self.workspace = workspace
        self.sky_conn_id = sky_conn_id

    def execute(self, context: Context) -> None:
        from airflow_sky.jobs.serve.services import take_down
        from airflow_sky.runtime.record import SERVICE, TaskRecord, write_record_for_ui

        with arguments.no_retry_on_bad_input():
            self.check_arguments(context)
            write_record_for_ui(TaskKey.of(context["ti"]), TaskRecord(SERVICE), self.log)
            self._usable_hook().run_with_client(lambda it: take_down(it, self.service, self.purge), log=self.log)

    def check_arguments(self, context: Context) -> None:
        arguments.name("service", self.service)
        arguments.flag("purge", self.purge)
