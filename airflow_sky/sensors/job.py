"""The sensors that wait for a job."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, Any

from airflow_sky.airflow_api import arguments, settings
from airflow_sky.airflow_api.xcom_keys import SENSED_KEY
from airflow_sky.compat import TaskKey
from airflow_sky.errors import SkyConfigError
from airflow_sky.sensors._base import SkyBaseSensor

if TYPE_CHECKING:
    from airflow_sky.compat import Context
    from airflow_sky.jobs.sensing.condition import SensorResult
    from airflow_sky.jobs.sensing.selection import JobSelection
    from airflow_sky.waiting.goal import SensorCondition

__all__ = ["SkyJobExitCodeSensor", "SkyJobStatusSensor"]

_OWN_FIELDS = ("job_id", "job_name", "submitted_after", "cluster")


class _JobSensor(SkyBaseSensor):
    """A sensor that selects jobs by their ids or by a name.

    :param job_id: An id, a list of ids, or the dict that a job operator has returned. (templated)
    :param job_name: Instead of ``job_id``: the newest job with exactly this name. It need not exist yet. (templated)
    :param submitted_after: With ``job_name``, ignore the jobs from before this time. A time without a zone is in UTC.
        By default, a scheduled run ignores those from before its data interval, and the job of the run before it.
        (templated)
    :param cluster: On a ``skypilot`` connection, mean this cluster's jobs instead of managed jobs. (templated)
    :param managed: On a ``skylet`` connection, mean managed jobs instead of the cluster's own jobs.
    :param workspace: The workspace in which a name is looked for. If neither this nor the connection names one, every
        workspace that the user may see. (templated)
    :param sky_conn_id: A connection of type ``skypilot`` or ``skylet``. (templated)
    """

    template_fields: Sequence[str] = (*SkyBaseSensor.template_fields, *_OWN_FIELDS)
    _conn_type = None

    def __init__(
        self,
        *,
        job_id: Any = None,
        job_name: str | None = None,
        submitted_after: datetime | str | None = None,
        cluster: str | None = None,
        managed: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.job_id = job_id
        self.job_name = job_name
        self.submitted_after = submitted_after
        self.cluster = cluster
        self.managed = managed

    def _selection(self) -> JobSelection:
        from airflow_sky.request.job_selection import selection_of

        return selection_of(self.job_id, self.job_name, self.submitted_after)

    def _selection_in(self, context: Context) -> JobSelection:
        """Unless told otherwise, a scheduled run wants a job of its own time, and not the one of the run before it."""
        from airflow_sky.airflow_api.outage import retry_blocking
        from airflow_sky.compat import state

        selection = self._selection()
        if not (key := self._memory_key(context)):
            return selection
        run, task = context["dag_run"], TaskKey.of(context["ti"])
        used = retry_blocking(lambda: state.latest_xcom(task, key), "read XCom", settings.retry_timeout(), self.log)
        start = run.data_interval_start if run.data_interval_start != run.data_interval_end else None
        used = (used["job_id"], used["submitted_at"]) if used else None
        return replace(selection, submitted_after=start.timestamp() if start else None, used=used)

    def _conclude(self, result: SensorResult, context: Context) -> Any:
        from airflow_sky.compat import state

        if (job := result.job) and (key := self._memory_key(context)):
            state.xcom_set(TaskKey.of(context["ti"]), key, {"job_id": job.job_id, "submitted_at": job.submitted_at})
        return super()._conclude(result, context)

    def _memory_key(self, context: Context) -> str | None:
        """Return the key of the XCom in which each run notes its job for the next, if this is such a run."""
        from airflow_sky.spec.fingerprint import hash_of

        run_type = getattr(context.get("dag_run"), "run_type", None)
        is_scheduled = getattr(run_type, "value", run_type) == "scheduled"
        if not is_scheduled or self.job_name is None or self.submitted_after is not None:
            return None
        return f"{SENSED_KEY}_{hash_of([self.job_name, self.sky_conn_id, self.cluster, self.workspace])[:12]}"


class SkyJobStatusSensor(_JobSensor):
    """Waits until a job is in a target status, or until its record shows that it was.

    The sensor never cancels a job. It fails at once, without retries, when the job has ended and can no longer reach a
    target. It returns a dict of ``job_id``, ``job_ids``, ``name`` and ``status``, which another sensor accepts as its
    ``job_id``.

    .. code-block:: python

        SkyJobStatusSensor(task_id="started", job_name="train", target_statuses=["RUNNING"], deferrable=True)

    :param target_statuses: The statuses that pass. If there are several jobs, each must reach one of them. (templated)
    """

    template_fields: Sequence[str] = (*_JobSensor.template_fields, "target_statuses")

    def __init__(self, *, target_statuses: str | Collection[str] = "SUCCEEDED", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.target_statuses = target_statuses

    def _condition(self) -> SensorCondition:
        from airflow_sky.waiting.goal import SensorCondition

        return SensorCondition(statuses=arguments.statuses("target_statuses", self.target_statuses))


class SkyJobExitCodeSensor(_JobSensor):
    """Waits until a job has ended, checks the exit code of every node, and returns the codes as a list.

    The sensor never cancels a job. It fails without retries if a code is not allowed. It also does so if the job's
    command has no exit code: because the job was cancelled, because its setup failed, or because SkyPilot cannot tell
    the code.

    .. code-block:: python

        SkyJobExitCodeSensor(task_id="ended", job_id=42, allowed_exit_codes=[0, 3], skip_on_exit_code=99)

    :param allowed_exit_codes: The codes that pass.
    :param skip_on_exit_code: The codes that skip the task, even if they are also allowed.
    """

    def __init__(
        self,
        *,
        allowed_exit_codes: int | Collection[int] = (0,),
        skip_on_exit_code: int | Collection[int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.allowed_exit_codes = allowed_exit_codes
        self.skip_on_exit_code = skip_on_exit_code

    def _condition(self) -> SensorCondition:
        from airflow_sky.waiting.goal import SensorCondition

        allowed = sorted(arguments.exit_codes("allowed_exit_codes", self.allowed_exit_codes))
        if not allowed:
            raise SkyConfigError("allowed_exit_codes is empty, so the sensor could never pass.")
        skip = sorted(arguments.exit_codes("skip_on_exit_code", self.skip_on_exit_code))
        return SensorCondition(allowed_codes=allowed, skip_codes=skip)
