"""The sensors that wait for a job."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from airflow_sky.errors import SkyConfigError
from airflow_sky.runtime import arguments
from airflow_sky.sensors._base import SensorBase

if TYPE_CHECKING:
    from airflow_sky.hooks._connector import BackendRef
    from airflow_sky.jobs.sensing.condition import SensorCondition
    from airflow_sky.jobs.sensing.selection import JobSelection


class JobSensorBase(SensorBase):
    template_fields: Sequence[str] = (*SensorBase.template_fields, "job_id", "job_name", "submitted_after", "cluster")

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

    def _question(self) -> tuple[BackendRef, JobSelection, SensorCondition]:
        from airflow_sky.runtime.job_selection import selection_of, target_of

        return target_of(self), selection_of(self.job_id, self.job_name, self.submitted_after), self._condition()

    def _condition(self) -> SensorCondition:
        raise NotImplementedError


class SkyJobStatusSensor(JobSensorBase):
    """Passes when a job is in a target status, or its record shows that it was. It never cancels a job.

    It fails at once, without retries, when the job has ended so that it never can. It returns a dict of ``job_id``,
    ``job_ids``, ``name`` and ``status``, which another sensor takes as its ``job_id``.

    :param target_statuses: Any of these passes. With several jobs, each must reach one.
    :param job_id: An id, a list of ids, or the dict that a job operator returned.
    :param job_name: In place of ``job_id``: the newest job with exactly this name, which need not exist yet.
    :param submitted_after: With ``job_name``, ignore jobs from before this time. Without a zone it is UTC.
    :param cluster: On a ``skypilot`` connection, means this cluster's job in place of a managed job.
    :param managed: On a ``skylet`` connection, means a managed job in place of its cluster's.
    :param workspace: Where a name is looked for. With none, every workspace that the user may see.
    :param sky_conn_id: A connection of type ``skypilot`` or ``skylet``.
    :param deferrable: Wait in the triggerer, and free the worker.
    """

    template_fields: Sequence[str] = (*JobSensorBase.template_fields, "target_statuses")

    def __init__(self, *, target_statuses: str | Collection[str] = "SUCCEEDED", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.target_statuses = target_statuses

    def _condition(self) -> SensorCondition:
        from airflow_sky.jobs.sensing.condition import SensorCondition

        return SensorCondition(statuses=arguments.statuses("target_statuses", self.target_statuses))


class SkyJobExitCodeSensor(JobSensorBase):
    """Waits for a job to end, judges every node's exit code, and returns the codes as a list. It never cancels a job.

    It fails, without retries, on a code that is not allowed, and on a job whose command has none: one that was
    cancelled, that failed in its setup, or whose code SkyPilot cannot tell. Its other arguments are those of
    `SkyJobStatusSensor`.

    :param allowed_exit_codes: The codes that pass.
    :param skip_on_exit_code: The codes that skip the task. They outrank ``allowed_exit_codes``.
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
        from airflow_sky.jobs.sensing.condition import SensorCondition

        allowed = sorted(arguments.exit_codes("allowed_exit_codes", self.allowed_exit_codes))
        if not allowed:
            raise SkyConfigError("allowed_exit_codes is empty, so the sensor could never pass.")
        skip = sorted(arguments.exit_codes("skip_on_exit_code", self.skip_on_exit_code))
        return SensorCondition(allowed_codes=allowed, skip_codes=skip)
