"""The decorator that runs a Python function as a managed job."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from airflow_sky.compat import DecoratedOperator, task_decorator_factory
from airflow_sky.errors import SkyConfigError
from airflow_sky.operators.job import SkyJobOperator

if TYPE_CHECKING:
    from airflow_sky.compat import Context
    from airflow_sky.jobs.handle import JobHandle
    from airflow_sky.jobs.watch.outcome import Outcome
    from airflow_sky.spec.function import Script


class _SkyDecoratedOperator(DecoratedOperator, SkyJobOperator):
    """Runs a function as a managed job. `_typed.pyi` documents the arguments."""

    custom_operator_name = "@task.sky"
    template_fields: Sequence[str] = ("op_args", "op_kwargs", "requirements", *SkyJobOperator.template_fields)
    template_fields_renderers: ClassVar[dict[str, str]] = {
        **DecoratedOperator.template_fields_renderers,
        **SkyJobOperator.template_fields_renderers,
    }

    def __init__(self, *, requirements: str | Sequence[str] | None = None, **kwargs: Any) -> None:
        if kwargs.get("num_jobs") is not None and kwargs.get("wait_for_completion", True):
            kwargs["multiple_outputs"] = False  # the task returns a list, whatever the function does
        super().__init__(**kwargs)
        self.requirements = requirements

    @property
    def _expects_result(self) -> bool:
        return True

    def _run_script(self, context: Context) -> Script:
        from airflow_sky.decorators._call import call_script

        if self.logs == "off":
            raise SkyConfigError('@task.sky reads its return value from the job\'s log, so logs cannot be "off".')
        return call_script(self, context)

    def _conclude(self, handle: JobHandle, outcome: Outcome, summary: Mapping[str, Any], context: Context) -> Any:
        from airflow_sky.decorators._reply import returned, with_traceback

        super()._conclude(handle, with_traceback(outcome), {**summary, "result": None, "results": []}, context)
        if summary["cached"]:
            self._publish({"job_id": summary["job_id"], "cached": True}, context)
        return returned(handle, outcome.results, self.num_jobs is not None, self.multiple_outputs)


def sky_task(
    python_callable: Callable[..., Any] | None = None, multiple_outputs: bool | None = None, **kwargs: Any
) -> Any:
    """Run the function as a SkyPilot managed job. It takes the arguments of `SkyJobOperator`, and ``requirements``."""
    return task_decorator_factory(
        python_callable, multiple_outputs=multiple_outputs, decorated_operator_class=_SkyDecoratedOperator, **kwargs
    )
