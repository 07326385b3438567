"""The decorator that runs a Python function as a job."""

from __future__ import annotations

import contextlib
import inspect
import json
import os
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from airflow_sky.airflow_api import arguments
from airflow_sky.compat import AirflowFailException, DecoratedOperator, plain_xcom_arg, task_decorator_factory
from airflow_sky.errors import SkyConfigError, SkyJobFailedError
from airflow_sky.functions.xcom import allow_classes_of, for_xcom
from airflow_sky.operators._task_job import SkyTaskJobOperator
from airflow_sky.operators.cluster import SkyClusterJobOperator
from airflow_sky.operators.job import SkyJobOperator
from airflow_sky.remote.encoding import TAG, Uncarriable
from airflow_sky.remote.values import FAILED_FOR_GOOD
from airflow_sky.runtime.xcom_value import Value, passed_on

if TYPE_CHECKING:
    from airflow_sky.functions.call import FunctionCall
    from airflow_sky.jobs.handle import JobHandle
    from airflow_sky.jobs.watch.outcome import Outcome
    from airflow_sky.operators._xcoms import TaskXComs
    from airflow_sky.request.job import JobRequest

_OWN_FIELDS = ("op_args", "op_kwargs", "requirements", "index_urls_from_connection_ids")
_OF_A_CLUSTER_JOB = ("cluster", "keep_on_failure")
_OF_A_MANAGED_JOB = ("sky_pool", "num_jobs", "job_name_prefix", "wait_for_cleanup", "max_recoveries", "fallbacks")


class _FunctionOperator(DecoratedOperator, SkyTaskJobOperator):
    """Run the function as a SkyPilot job. The task returns what the function returns.

    That is a managed job, unless the decorator itself is given ``cluster`` or ``keep_on_failure``. It then takes the
    arguments of `SkyClusterJobOperator` in place of those that only `SkyJobOperator` has.

    .. code-block:: python

        @task.sky(sky_resources={"accelerators": "L4:1"}, requirements=["numpy"])
        def mean(values):
            import numpy

            return numpy.mean(values)

    :param requirements: The packages that the function needs: the lines of a requirements file, as a list or as
        text. A line that ends in ``.txt`` is the path of such a file. (templated)
    :param python_version: The Python to run in, such as ``"3.12"``. The default is the image's.
    :param index_urls_from_connection_ids: Connections whose host is a package index's URL. The first replaces the
        default index, and the others are added to it. (templated)
    :param include: More files to send with the function, as files, folders or patterns from the DAG file's folder.
    :param multiple_outputs: Push each key of the returned dict as an XCom of its own, as ``@task`` does.
    :param yaml_file: A SkyPilot task file, as a path or a URL. It gives everything but ``run``, which is the
        function. (templated)
    :param spec: Instead of a file: a task as a dict, or YAML text. (templated)
    :param logs: When the job's output is copied to the task's log: ``live``, ``final`` (at the job's end), or
        ``auto``. That is ``final`` for mapped tasks and ranks, and otherwise ``live`` within ``[skypilot]
        live_logs``. It cannot be ``off``.
    :param expect_result: This is not needed: a function's return value is always expected.
    """

    custom_operator_name = "@task.sky"
    num_jobs: int | str | None = None
    template_fields_renderers: ClassVar[dict[str, str]] = {
        **DecoratedOperator.template_fields_renderers,
        **SkyTaskJobOperator.template_fields_renderers,
    }

    def __init__(
        self,
        *,
        requirements: str | Sequence[str] | None = None,
        python_version: str | None = None,
        index_urls_from_connection_ids: str | Collection[str] | None = None,
        include: Sequence[str | os.PathLike[str]] | None = None,
        **kwargs: Any,
    ) -> None:
        if kwargs.get("num_jobs") is not None and kwargs.get("wait_for_completion", True):
            kwargs["multiple_outputs"] = False  # the task returns a list, whatever the function does
        super().__init__(**kwargs)
        self.requirements = requirements
        self.python_version = python_version
        self.index_urls_from_connection_ids = index_urls_from_connection_ids
        self.include = include

    def render_template(self, content: Any, context: Any, *args: Any, **kwargs: Any) -> Any:
        """Leave another function's arrays and tables as they are, so that they go from the store to the job.

        Airflow makes a ``Counter`` or any such subclass its built-in type. One that holds no template is kept.
        """
        given = (*self.op_args, *self.op_kwargs.values())
        is_argument = isinstance(content, plain_xcom_arg()) and any(content is it for it in given)
        with passed_on() if is_argument else contextlib.nullcontext():
            rendered = super().render_template(content, context, *args, **kwargs)
        return content if type(rendered) is not type(content) and _is_as_given(content, rendered) else rendered

    @property
    def _expects_result(self) -> bool:
        return True

    def _function(self) -> FunctionCall:
        from airflow_sky.functions.call import FunctionCall
        from airflow_sky.functions.environment import read_python_version

        if self.logs == "off":
            raise SkyConfigError('@task.sky reads its return value from the job\'s log, so logs cannot be "off".')
        return FunctionCall(
            self.python_callable,
            list(self.op_args),
            self.op_kwargs,
            requirements=self.requirements,
            python_version=read_python_version(self.python_version),
            index_conn_ids=arguments.texts("index_urls_from_connection_ids", self.index_urls_from_connection_ids),
            include=arguments.texts("include", self.include),
        )

    def _carry(self, value: Any) -> Any:
        try:
            return for_xcom(value, dict(self.credentials or {}))
        except Uncarriable:  # only a job can be given it, such as a function
            return f"<{getattr(value, '__qualname__', type(value).__qualname__)}>"

    def _conclude(
        self, handle: JobHandle, outcome: Outcome, job: dict[str, Any], request: JobRequest, xcoms: TaskXComs
    ) -> Any:
        from airflow_sky.attempt.conclusion import unread_result
        from airflow_sky.functions.reply import returned, with_traceback
        from airflow_sky.operators._xcoms import RESULT_KEYS

        job.update(result=None, results=[])  # the replies are not for users
        try:
            super()._conclude(handle, with_traceback(outcome), job, request, xcoms)
        except SkyJobFailedError as error:
            if any(FAILED_FOR_GOOD in codes for codes in (outcome.exit_codes or (), *outcome.rank_codes)):
                raise AirflowFailException(str(error)) from None
            raise
        xcoms.push({key: value for key, value in self._own_xcoms(job).items() if key not in (*RESULT_KEYS, "outputs")})
        if outcome.results.unread or not outcome.results.texts:
            raise unread_result(handle, outcome.results)
        values = returned(handle, outcome.results, self._read_value, self.multiple_outputs, self.log)
        job.update(result=values[0] if self.num_jobs is None else values, results=values)
        # A large value is stored once more only for a task that asks for it under that key.
        xcoms.push({key: job[key] for key in ("outputs", *xcoms.read_later.intersection(RESULT_KEYS))})
        return job["result"]

    def _own_xcoms(self, job: dict[str, Any]) -> dict[str, Any]:
        """With ``multiple_outputs`` a key such as ``cost`` may be the function's, and the job's must not stand in."""
        return {"cached": job["cached"]} if self.multiple_outputs else job

    def _read_value(self, node: Any) -> Any:
        """Build a return value for XCom. What is in the store stays there, unless Airflow must look inside it."""
        from airflow_sky.functions.value_reader import ValueReader

        credentials = dict(self.credentials or {})
        namespace = inspect.unwrap(self.python_callable).__globals__
        reader = ValueReader(credentials, lambda part: Value(part, credentials), namespace)
        is_split = self.multiple_outputs or next(iter(self.iter_mapped_dependants()), None) is not None
        if is_split and isinstance(node, dict) and node.get(TAG, [None])[0] == "json":
            node = json.loads(ValueReader(credentials).decode(node[TAG][1]))
        return for_xcom(reader.decode(node), credentials)


class _SkyDecoratedOperator(_FunctionOperator, SkyJobOperator):
    """Runs the function as a managed job.

    :param num_jobs: Launch this many copies of the job in one request, each with its own ``SKYPILOT_JOB_RANK``.
        The task then returns a list. (templated)
    """

    template_fields: Sequence[str] = (*_OWN_FIELDS, *SkyJobOperator.template_fields)


class _SkyDecoratedClusterOperator(_FunctionOperator, SkyClusterJobOperator):
    """Runs the function on a cluster.

    :param cluster: The cluster to run on, which is launched if it is not up. (templated)
    """

    template_fields: Sequence[str] = (*_OWN_FIELDS, *SkyClusterJobOperator.template_fields)


def _is_as_given(given: Any, rendered: Any) -> bool:
    """Return whether rendering has only copied the containers of a value."""
    if isinstance(given, dict) and isinstance(rendered, dict):
        return all(map(_is_as_given, given.values(), rendered.values()))
    if isinstance(given, list | tuple) and isinstance(rendered, list | tuple):
        return all(map(_is_as_given, given, rendered))
    return given == rendered if isinstance(given, set) else given is rendered


def sky_task(
    python_callable: Callable[..., Any] | None = None, multiple_outputs: bool | None = None, **kwargs: Any
) -> Any:
    """Run the function as a SkyPilot job. `_FunctionOperator` documents the arguments."""
    choice = [name for name in _OF_A_CLUSTER_JOB if kwargs.get(name) is not None]
    kind = _SkyDecoratedClusterOperator if choice else _SkyDecoratedOperator
    if choice and (others := [name for name in _OF_A_MANAGED_JOB if name in kwargs]):
        raise TypeError(f"@task.sky takes {others[0]} only for a managed job, so not with {min(choice)}.")
    kwargs = {name: it for name, it in kwargs.items() if choice or name not in _OF_A_CLUSTER_JOB}

    def decorate(function: Callable[..., Any]) -> Any:
        allow_classes_of(inspect.unwrap(function))
        return task_decorator_factory(
            function, multiple_outputs=multiple_outputs, decorated_operator_class=kind, **kwargs
        )

    if python_callable is not None and not callable(python_callable):
        raise TypeError("@task.sky takes only keyword arguments.")
    return decorate(python_callable) if python_callable else decorate
