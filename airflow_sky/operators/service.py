"""The operators for SkyServe's services."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow_sky.airflow_api import arguments
from airflow_sky.compat import XCOMS_TAKE_NONE, TaskKey
from airflow_sky.errors import SkyConfigError
from airflow_sky.operators._base import DEFAULT_DEFERRABLE, SkyUserOperator
from airflow_sky.operators._task_base import SkyTaskOperator

if TYPE_CHECKING:
    from airflow_sky.compat import Context
    from airflow_sky.jobs.plan import LaunchPlan
    from airflow_sky.request.serving import Rollback, ServiceRequest, ServiceVersion

__all__ = ["SkyServiceApplyOperator", "SkyServiceDownOperator", "SkyServiceRollbackOperator"]


class SkyServiceBaseOperator(SkyUserOperator):
    """An operator that gives a service another version, and waits until that answers all its requests.

    :param service: The service's name. (templated)
    :param update_mode: How an update replaces the replicas: ``rolling`` or ``blue_green``.
    :param deferrable: Wait for the replicas in the triggerer, and free the worker.
    :param poll_interval: Seconds between two status checks.
    :param start_timeout: Fail the task if the version is not ready within this time. By default there is no limit.
    """

    ui_color = "#d6ecff"

    def __init__(
        self,
        *,
        service: str,
        update_mode: str = "rolling",
        deferrable: bool = DEFAULT_DEFERRABLE,
        poll_interval: float | timedelta = 15,
        start_timeout: float | timedelta | None = None,
        **kwargs: Any,
    ) -> None:
        kwargs.setdefault("multiple_outputs", True)
        super().__init__(**kwargs)
        self.service = service
        self.update_mode = update_mode
        self.deferrable = deferrable
        self.poll_interval = poll_interval
        self.start_timeout = start_timeout

    def execute(self, context: Context) -> dict[str, Any]:
        return self._resume(context, None)

    def on_kill(self) -> None:
        self._kill.is_set = True

    def _resume(self, context: Context, event: Any, **wait: Any) -> dict[str, Any]:
        """Start the try, or go on after its trigger. Deferred tasks have stored this name, and its arguments."""
        from airflow_sky.attempt.deploy import Deploy, Wait
        from airflow_sky.waiting.events import decode_event
        from airflow_sky.waiting.waiter import value_of

        with arguments.no_retry_on_bad_input():
            deploy = Deploy(
                self._request(), self._task_context(context), self._connector(), Wait.decode(**wait) if wait else None
            )
            step = deploy.run(decode_event(event) if wait else None)
            result = value_of(step, "_resume", **(deploy.wait.encode() if deploy.wait else {}))
        # Airflow 3.0 fails on a value of None, and a missing key reads as None.
        return {key: value for key, value in result.items() if value is not None or XCOMS_TAKE_NONE}

    def _request(self) -> ServiceRequest:
        from airflow_sky.request.reading import Reading
        from airflow_sky.request.serving import ServiceRequest
        from airflow_sky.serving.common import UPDATE_MODES

        def version() -> ServiceVersion | Rollback:
            mode = arguments.one_of("update_mode", self.update_mode, UPDATE_MODES)
            return self._version(arguments.name("service", self.service), mode)

        # Airflow times a blocking task by itself, but on Airflow 3 not a deferred one.
        of_task = self.execution_timeout if self.deferrable else None
        limits = {"start_timeout": self.start_timeout, "execution_timeout": of_task}
        return ServiceRequest(
            version=Reading(version),
            credentials=arguments.mapping("credentials", getattr(self, "credentials", None)),
            poll_interval=arguments.seconds("poll_interval", self.poll_interval),
            time_limit=min((arguments.seconds(*it) for it in limits.items() if it[1] is not None), default=None),
            deferrable=bool(self.deferrable),
        )

    def _version(self, name: str, mode: str) -> ServiceVersion | Rollback:
        """Read the arguments that say which version."""
        raise NotImplementedError

    def check_arguments(self, context: Context) -> LaunchPlan | None:
        from airflow_sky.request.serving import ServiceVersion

        version = self._request().version.get()
        return version.plan(self._task_context(context)) if isinstance(version, ServiceVersion) else None


class SkyServiceApplyOperator(SkyServiceBaseOperator, SkyTaskOperator):
    """Creates or updates a SkyServe service, and waits until the new version answers all its requests.

    It returns a dict with ``service``, ``endpoint``, ``version``, ``previous_version`` and ``replicas``, the number
    that are READY. Applying the same spec and files again changes nothing. A version that cannot become ready fails the
    task with a replica's log. The last good version is then applied again, and a new service that has never served is
    taken down. Otherwise the service outlives the task, even one that is killed.

    .. code-block:: python

        SkyServiceApplyOperator(
            task_id="deploy", service="ranker", yaml_file="serve.yaml", inputs={"~/m": "s3://models/ranker.joblib"}
        )

    :param yaml_file: The service's YAML file, as a path or a URL. A relative path starts at the DAG file's folder.
        (templated)
    :param spec: Instead of a file: the service as a dict, or YAML text. (templated)
    :param ignore_changes: The names of what is no reason for a new version: a mount's or an input's path, an image,
        ``"workdir"`` for git, or a setting that SkyPilot cannot update. (templated)
    :param inputs: What each replica fetches before its ``run``, as ``{path: URL}``. Other content or another URL makes
        a new version. A task's output is served from a copy that does not expire. Other files must stay as they are
        for as long as the version serves. (templated)
    :param check: A function that is called with the endpoint of a candidate, which runs the new version on one replica
        and has no users. If it raises or returns False, the task fails and the service is untouched.
    """

    template_fields: Sequence[str] = (*SkyTaskOperator.template_fields, "service", "inputs")

    def __init__(
        self, *, inputs: Mapping[str, Any] | None = None, check: Callable[[str], object] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.inputs = inputs
        self.check = check

    def _version(self, name: str, mode: str) -> ServiceVersion:
        from airflow_sky.request.serving import ServiceVersion

        try:
            if self.check is not None:
                inspect.signature(self.check).bind("endpoint")
        except (TypeError, ValueError):
            raise SkyConfigError(
                "check must be a function that takes one argument, the candidate's endpoint."
            ) from None
        if hasattr(self.check, "operator_class"):
            raise SkyConfigError("check must be a plain function. Called in a task, a @task would check nothing.")
        return ServiceVersion(name, mode, self._source(), arguments.mapping("inputs", self.inputs), self.check)


class SkyServiceRollbackOperator(SkyServiceBaseOperator):
    """Brings back an earlier version of a service, with its spec, its files and its inputs, and waits until it serves.

    That can be any of the last five good versions, whichever DAG has deployed it. Its secrets are read again from their
    references. A retry does not go back twice. The task returns the same dict as `SkyServiceApplyOperator`.

    .. code-block:: python

        SkyServiceRollbackOperator(task_id="roll_back", service="ranker")

    :param to_version: The version's number. The default is the good version before the latest. (templated)
    :param ignore_changes: The version's inputs, mounts and images that may have changed since. For any other, the task
        fails, as it would not bring back what has served. (templated)
    """

    template_fields: Sequence[str] = (*SkyUserOperator.template_fields, "service", "to_version", "ignore_changes")

    def __init__(
        self, *, to_version: int | str | None = None, ignore_changes: Collection[str] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.to_version = to_version
        self.ignore_changes = ignore_changes

    def _version(self, name: str, mode: str) -> Rollback:
        from airflow_sky.request.serving import Rollback

        given = None if self.to_version in ("", "None") else self.to_version  # as a template gives a param that is null
        number, ignored = arguments.optional(arguments.count, "to_version", given), self.ignore_changes
        return Rollback(name, mode, number, arguments.names("ignore_changes", ignored))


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
