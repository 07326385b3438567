"""The operators for SkyServe's services."""

from __future__ import annotations

import functools
import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow_sky.airflow_api import arguments
from airflow_sky.compat import XCOMS_TAKE_NONE, TaskKey
from airflow_sky.operators._base import DEFAULT_DEFERRABLE, SkyUserOperator
from airflow_sky.operators._task_base import SkyTaskOperator

if TYPE_CHECKING:
    from airflow_sky.compat import Context
    from airflow_sky.jobs.plan import LaunchPlan
    from airflow_sky.request.serving import ServiceRequest
    from airflow_sky.serving.rollout import Rollout
    from airflow_sky.waiting.events import Event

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
    :param ignore_changes: The names of what is no reason for a new version: a mount's or an input's path, an image,
        ``"workdir"`` for git, or a setting that SkyPilot cannot update. (templated)
    :param inputs: What each replica fetches before its ``run``, as ``{path: URL}``. Other content or another URL makes
        a new version. A task's output is served from a copy that does not expire. Other files must stay where they are
        for as long as the version serves. (templated)
    :param deferrable: Wait for the replicas in the triggerer, and free the worker.
    :param poll_interval: Seconds between two status checks.
    :param start_timeout: Fail the task if the version is not ready within this time. By default there is no limit.
    """

    template_fields: Sequence[str] = (*SkyTaskOperator.template_fields, "service", "inputs")

    def __init__(
        self,
        *,
        service: str,
        update_mode: str = "rolling",
        inputs: Mapping[str, Any] | None = None,
        deferrable: bool = DEFAULT_DEFERRABLE,
        poll_interval: float | timedelta = 15,
        start_timeout: float | timedelta | None = None,
        **kwargs: Any,
    ) -> None:
        kwargs.setdefault("multiple_outputs", True)
        super().__init__(**kwargs)
        self.service = service
        self.update_mode = update_mode
        self.inputs = inputs
        self.deferrable = deferrable
        self.poll_interval = poll_interval
        self.start_timeout = start_timeout

    def execute(self, context: Context) -> dict[str, Any]:
        with arguments.no_retry_on_bad_input():
            limit = (request := self._request()).time_limit
            return self._deploy(request, context, None if limit is None else time.time() + limit)

    def check_arguments(self, context: Context) -> LaunchPlan:
        return self._request().version.get().plan(self._task_context(context))

    def _resume(self, context: Context, event: Any, rollout: Any, deadline: float | None) -> dict[str, Any]:
        """Go on after the trigger has fired. Deferred tasks have stored this method's name and its arguments."""
        from airflow_sky.serving.rollout import Rollout
        from airflow_sky.waiting.events import decode_event

        with arguments.no_retry_on_bad_input():
            return self._deploy(self._request(), context, deadline, Rollout.decode(rollout), decode_event(event))

    def _request(self) -> ServiceRequest:
        from airflow_sky.request.reading import Reading
        from airflow_sky.request.serving import ServiceRequest, ServiceVersion
        from airflow_sky.serving.common import UPDATE_MODES

        def version() -> ServiceVersion:
            mode = arguments.one_of("update_mode", self.update_mode, UPDATE_MODES)
            name, source = arguments.name("service", self.service), self._source()
            return ServiceVersion(name, mode, source, arguments.mapping("inputs", self.inputs))

        # Airflow times a blocking task by itself, but on Airflow 3 not a deferred one.
        of_task = self.execution_timeout if self.deferrable else None
        limits = {"start_timeout": self.start_timeout, "execution_timeout": of_task}
        return ServiceRequest(
            version=Reading(version),
            credentials=arguments.mapping("credentials", self.credentials),
            poll_interval=arguments.seconds("poll_interval", self.poll_interval),
            time_limit=min((arguments.seconds(*it) for it in limits.items() if it[1] is not None), default=None),
            deferrable=bool(self.deferrable),
        )

    def _deploy(
        self,
        request: ServiceRequest,
        context: Context,
        deadline: float | None,
        rollout: Rollout | None = None,
        event: Event | None = None,
    ) -> dict[str, Any]:
        """Apply the service and wait for it. A resumed task has the ``rollout`` that its trigger's event is about."""
        from airflow_sky.attempt.goal_wait import await_goal
        from airflow_sky.serving.deployment import Deployment
        from airflow_sky.waiting.goal import Goal
        from airflow_sky.waiting.waiter import value_of

        task, connector, is_tried = self._task_context(context), self._connector(), False
        service = Deployment(connector, task.owner(), functools.partial(request.masks, task), self.log)
        while True:
            if not rollout:
                it = request.version.get()
                rollout = service.apply(it.name, it.plan(task), it.inputs, it.update_mode, is_tried)
            goal, may_defer = Goal.of_rollout(rollout, request.poll_interval), request.deferrable and rollout.is_new
            step = await_goal(connector, goal, deadline, may_defer, self.log, event)
            seen = value_of(step, "_resume", rollout=rollout.encode(), deadline=deadline)
            result = service.conclude(rollout, seen, request.poll_interval)
            if not rollout.is_trial:  # Airflow 3.0 fails on an endpoint of None, and a missing key reads as None
                return {key: value for key, value in result.items() if value is not None or XCOMS_TAKE_NONE}
            rollout, event, is_tried = None, None, True


class SkyServiceDownOperator(SkyUserOperator):
    """Takes a service down, and waits until it has gone. The task succeeds if the service does not exist.

    .. code-block:: python

        SkyServiceDownOperator(task_id="retire", service="ranker")

    :param service: The service's name. It is never a pattern. (templated)
    :param purge: Make SkyPilot forget a service that has failed, even if its replicas may still exist.
    """

    template_fields: Sequence[str] = (*SkyUserOperator.template_fields, "service")
    ui_color = "#ffe3dc"

    def __init__(self, *, service: str, purge: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.service = service
        self.purge = purge

    def execute(self, context: Context) -> None:
        from airflow_sky.airflow_api.record import SERVICE, TaskRecord, write_record_for_ui
        from airflow_sky.serving.services import take_down

        with arguments.no_retry_on_bad_input():
            self.check_arguments(context)
            write_record_for_ui(TaskKey.of(context["ti"]), TaskRecord(SERVICE), self.log)
            self._connector().call(lambda it: take_down(it, self.service, self.purge), self.log)

    def check_arguments(self, context: Context) -> None:
        arguments.name("service", self.service)
        arguments.flag("purge", self.purge)
