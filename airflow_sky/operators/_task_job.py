"""The base class of the operators that run a SkyPilot task as a job."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from airflow_sky.operators._base import TASK_FIELDS, SkyTaskOperator
from airflow_sky.operators._job_base import SkyJobBaseOperator

if TYPE_CHECKING:
    from airflow_sky.compat import Context
    from airflow_sky.jobs.owner import Owner
    from airflow_sky.jobs.plan import LaunchPlan

JOB_FIELDS = (*TASK_FIELDS, "inputs", "outputs", "cache", "max_cost")


class SkyTaskJobOperator(SkyTaskOperator, SkyJobBaseOperator):
    """A job operator whose job can use the connection's store."""

    inputs: Any
    outputs: Any
    cache: Any

    def check_arguments(self, context: Context) -> LaunchPlan:
        from airflow_sky.execution.files import check_files

        check_files(plan := super().check_arguments(context), self)
        return plan

    def _with_files(self, plan: LaunchPlan, owner: Owner) -> LaunchPlan:
        from airflow_sky.execution.files import with_files
        from airflow_sky.runtime.expiry import check_keys_for_files
        from airflow_sky.runtime.exposure import without_open_secrets

        plan = with_files(without_open_secrets(plan), self, owner, self._usable_hook().store_url())
        check_keys_for_files(plan)
        return plan
