"""The operator for managed jobs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from airflow_sky.airflow_api import arguments
from airflow_sky.operators._task_job import SkyTaskJobOperator

if TYPE_CHECKING:
    from airflow_sky.request.job import ManagedJob

__all__ = ["SkyJobOperator"]

_OWN_FIELDS = ("sky_pool", "num_jobs", "job_name_prefix", "fallbacks")


class SkyJobOperator(SkyTaskJobOperator):
    """Runs a SkyPilot managed job. The task succeeds or fails as the job does.

    A retry attaches to the job that an earlier try has left running. Clearing or marking the task cancels the job.

    The task returns a dict of ``job_id``, ``job_ids``, ``name``, ``status``, ``exit_codes``, ``recoveries``,
    ``duration``, ``queue_time``, ``cost``, ``cost_is_estimate``, ``resources``, ``cluster``, ``url``, ``result``,
    ``results``, ``outputs`` and ``cached``. Each of them is also an XCom key. However the task ends, the XCom
    ``summary`` has its ``map_index``, ``arguments``, ``status``, ``result``, ``outputs``, ``cost``,
    ``cost_is_estimate``, ``cached``, ``fallback``, ``metrics`` and ``stopped``.

    .. code-block:: python

        SkyJobOperator(task_id="train", yaml_file="train.yaml", envs={"EPOCHS": 3}, sky_pool="gpus", deferrable=True)

    :param spec: Instead of a file: a task as a dict, a pipeline as a list of dicts, or YAML text. (templated)
    :param envs: Environment variables. They override those of the file, in every stage. (templated)
    :param sky_resources: Overrides for the ``resources`` of every stage, such as ``{"accelerators": "H100:1"}``.
        (templated)
    :param num_nodes: Overrides the ``num_nodes`` of every stage. (templated)
    :param sky_pool: The SkyPilot pool to run on. The job can then have no ``setup`` and no mounts. (templated)
    :param num_jobs: Launch this many copies of the job in one request, each with its own ``SKYPILOT_JOB_RANK``.
        (templated)
    :param job_name_prefix: The readable part of the job's name. The default is made of the DAG's id and the task's id.
        (templated)
    :param wait_for_cleanup: If False, the task ends when the job has ended and its log is read, while SkyPilot takes
        the job's cluster down. The task then does not fail if that fails, and its ``cost`` lacks that time.
    :param max_recoveries: Cancel the job, and fail, when it needs more recoveries than this.
    :param fallbacks: Overrides for a retry, by how the earlier jobs ended, such as ``[{"on": 137, "sky_resources":
        {"memory": "64+"}}]``. ``on`` is an exit code, ``"no_capacity"`` or ``"preempted"``, or a list of those. A
        fallback can set ``sky_resources``, ``num_nodes`` and ``envs``. (templated)
    """

    template_fields: Sequence[str] = (*SkyTaskJobOperator.template_fields, *_OWN_FIELDS)

    def __init__(
        self,
        *,
        sky_pool: str | None = None,
        num_jobs: int | str | None = None,
        job_name_prefix: str | None = None,
        wait_for_cleanup: bool = True,
        max_recoveries: int | None = None,
        fallbacks: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.sky_pool = sky_pool
        self.num_jobs = num_jobs
        self.job_name_prefix = job_name_prefix
        self.wait_for_cleanup = wait_for_cleanup
        self.max_recoveries = max_recoveries
        self.fallbacks = fallbacks

    def _job(self) -> ManagedJob:
        from airflow_sky.request.fallbacks import read_fallbacks
        from airflow_sky.request.job import ManagedJob

        return ManagedJob(
            self._source(),
            self._function(),
            pool=arguments.optional(arguments.name, "sky_pool", self.sky_pool or None),
            num_jobs=arguments.optional(arguments.count, "num_jobs", self.num_jobs),
            name_prefix=None if self.job_name_prefix is None else str(self.job_name_prefix),
            fallbacks=read_fallbacks(
                self.fallbacks, self.max_recoveries is not None, self.start_timeout is not None, bool(self.retries)
            ),
        )
