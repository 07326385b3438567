"""The base class of the operators that run a SkyPilot task as a job."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from airflow_sky.airflow_api import arguments
from airflow_sky.operators._job_base import SkyJobBaseOperator
from airflow_sky.operators._link import SkyJobLink
from airflow_sky.operators._task_base import SkyTaskOperator

if TYPE_CHECKING:
    from airflow_sky.functions.call import FunctionCall
    from airflow_sky.store.arguments import FileOptions

_OWN_FIELDS = ("inputs", "outputs", "checkpoint", "cache", "stop_early")


class SkyTaskJobOperator(SkyTaskOperator, SkyJobBaseOperator):
    """A job operator whose job can use the connection's store.

    :param inputs: What to fetch before ``run`` starts, as ``{path: url}``. A URL is another task's output, or any
        ``s3://``, ``gs://`` or ``file://`` URL. A list of URLs goes to the names ``0``, ``1`` and so on under the
        path. (templated)
    :param outputs: The files or folders to save in the connection's store when ``run`` succeeds, as ``{name: path}``.
        Each one's URL is in the XCom ``outputs.<name>``. (templated)
    :param checkpoint: The folder in which the program keeps its checkpoint. It is saved in the connection's store while
        the job runs, and is back before ``run`` after a preemption, a retry or a clear. (templated)
    :param cache: A version text, such as ``"v1"``. The task then launches no job if an earlier success had the same
        version and was made of the same content, and returns that one's result and outputs. (templated)
    :param stop_early: For a mapped task, a rule such as ``{"metric": "loss", "mode": "min", "after": 3}``. From that
        step on, a trial that is worse than the median of its siblings is cancelled, and its task is skipped. It takes
        ``min_siblings`` siblings at the same step, by default 3, and the connection's store. (templated)
    """

    template_fields: Sequence[str] = (*SkyTaskOperator.template_fields, *_OWN_FIELDS, "max_cost", "max_run_cost")
    operator_extra_links = (SkyJobLink(),)

    def __init__(
        self,
        *,
        inputs: Mapping[str, Any] | None = None,
        outputs: Mapping[str, str] | None = None,
        checkpoint: str | None = None,
        cache: str | None = None,
        stop_early: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.inputs = inputs
        self.outputs = outputs
        self.checkpoint = checkpoint
        self.cache = cache
        self.stop_early = stop_early

    def _files(self) -> FileOptions:
        from airflow_sky.store.arguments import FileOptions, read_cache_version

        inputs, outputs = arguments.mapping("inputs", self.inputs), arguments.mapping("outputs", self.outputs)
        version = read_cache_version(self.cache, self.wait_for_completion)
        return FileOptions(inputs, outputs, self.checkpoint, version, self.logs != "off", self._stop_rule())

    def _function(self) -> FunctionCall | None:
        """Read the arguments about a function that runs in place of the task's own ``run``."""
        return None
