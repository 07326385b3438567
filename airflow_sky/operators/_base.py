"""What every operator that runs a job has in common."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow_sky.compat import XCOMS_TAKE_NONE, conf
from airflow_sky.operators._mixins import TextOperator
from airflow_sky.runtime import arguments

if TYPE_CHECKING:
    from collections.abc import Callable

    from airflow_sky.compat import Context, TaskKey, XComArg
    from airflow_sky.hooks._connector import BackendRef
    from airflow_sky.jobs.backends.base import JobBackend, JobHandle, Sender
    from airflow_sky.jobs.owner import Owner
    from airflow_sky.jobs.watch.outcome import Outcome

DEFAULT_DEFERRABLE = conf.getboolean("operators", "default_deferrable", fallback=False)


@dataclass(frozen=True)
class Work:
    """What an operator would launch."""

    sender: Callable[[JobBackend, Owner], Sender]
    secrets: list[str] = field(default_factory=list, repr=False)
    references: list[str] | None = field(default_factory=list)  # templates for all the secrets, if each has one
    credentials: dict[str, str] = field(default_factory=dict)  # connection ids, by cloud
    ranks: int = 1
    buckets: list[dict[str, Any]] = field(default_factory=list)


class JobOperatorBase(TextOperator):
    """A subclass says where its job runs and what it is. The rest is in `Attempt`.

    :param wait_for_completion: If False, the task ends once the job is launched.
    :param deferrable: Wait in the triggerer, and free the worker.
    :param poll_interval: Seconds between looks at the job's status.
    :param start_timeout: Cancel the job and fail if it has not started this long after its launch.
    :param skip_on_exit_code: Exit codes of the job's command that skip the task.
    :param logs: When the job's output is copied to the task's log: ``live``, ``final``, ``off``, or ``auto``,
        which is ``final`` for mapped tasks and ranks, and otherwise ``live`` as far as the triggerer's ration goes.
    :param expect_result: Fail if the job succeeds without a result, or its log cannot be read for one.
    """

    ui_color = "#d6ecff"

    def __init__(
        self,
        *,
        wait_for_completion: bool = True,
        deferrable: bool = DEFAULT_DEFERRABLE,
        poll_interval: float | timedelta = 15,
        start_timeout: float | timedelta | None = None,
        skip_on_exit_code: int | Collection[int] | None = None,
        logs: str = "auto",
        expect_result: bool = False,
        **kwargs: Any,
    ) -> None:
        kwargs.setdefault("multiple_outputs", True)
        super().__init__(**kwargs)
        self.wait_for_completion = wait_for_completion
        self.deferrable = deferrable
        self.poll_interval = poll_interval
        self.start_timeout = start_timeout
        self.skip_on_exit_code = skip_on_exit_code
        self.logs = logs
        self.expect_result = expect_result
        self._killed = False
        self._record: dict[str, Any] | None = None

    @property
    def output(self) -> XComArg:
        """The task's XCom. Reading ``result`` or ``results`` from it fails if they are unknown."""
        from airflow_sky.operators._output import JobOutput

        return JobOutput(self)

    def execute(self, context: Context) -> Any:
        from airflow_sky.execution.attempt import Attempt

        return self._pushable(Attempt(self, context).start(), context)

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        """Also reached when the trigger crashed or timed out, where Airflow would skip our method and leak the job."""
        from airflow_sky.execution.attempt import Attempt

        kwargs = next_kwargs or {}
        returned = Attempt(self, context).resume(kwargs.get("event"), kwargs.get("error"), kwargs.get("traceback"))
        return self._pushable(returned, context)

    def _render_lookup(self, render: Callable[[], Any], context: Any) -> Any:
        """Airflow renders again when the task resumes, and would fail it before any code of ours has seen the job."""
        from airflow_sky.runtime.outage import patience_of, persist

        return persist(render, "render the task's templates", patience_of(context.get("ti")), self.log)

    def on_kill(self) -> None:
        # This runs in a signal handler, where a call to Airflow can deadlock. The waiting thread acts on the flag.
        self._killed = True

    def get_openlineage_facets_on_complete(self, task_instance: Any) -> Any:
        """OpenLineage also asks this of a task that has failed."""
        from airflow_sky.execution.lineage import lineage

        return lineage(self._record)

    @property
    def _expects_result(self) -> bool:
        return self.expect_result

    def _conclude(self, handle: JobHandle, outcome: Outcome, summary: Mapping[str, Any], context: Context) -> Any:
        """What the task returns, now that its jobs have ended."""
        from airflow_sky.execution.conclusion import error_of

        skip_codes = arguments.exit_codes("skip_on_exit_code", self.skip_on_exit_code)
        if error := error_of(handle, outcome, skip_codes, self.expect_result):
            self._publish(summary, context)
            raise error
        return summary

    def _publish(self, values: Mapping[str, Any], context: Context) -> None:
        if self.do_xcom_push:
            for key, value in values.items():
                if value is not None or XCOMS_TAKE_NONE:
                    context["ti"].xcom_push(key=key, value=value)

    def _pushable(self, returned: Any, context: Context) -> Any:
        """Push the keys in Airflow's place where it would fail on one that is None. A missing key reads as None."""
        if not XCOMS_TAKE_NONE and self.multiple_outputs and isinstance(returned, Mapping):
            self._publish(returned, context)
            self.multiple_outputs = False
        return returned

    def _target(self, task: TaskKey) -> BackendRef:
        raise NotImplementedError

    def _work(self, context: Context) -> Work:
        raise NotImplementedError
