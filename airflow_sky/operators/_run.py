"""What a job is told of the run that it belongs to."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from airflow_sky import _settings
from airflow_sky.compat import TaskKey, context_to_airflow_vars
from airflow_sky.jobs.owner import Owner
from airflow_sky.operators._lineage import parent_run

if TYPE_CHECKING:
    from airflow_sky.compat import Context


def owner_of(context: Context, waited: bool = True) -> Owner:
    ti: Any = context["ti"]
    started = context["dag_run"].start_date
    return Owner(
        _settings.deployment(),
        *TaskKey.of(ti),
        run_started=started.timestamp() if started else 0.0,
        max_tries=ti.max_tries,
        try_number=ti.try_number,
        waited=waited,
    )


def run_variables(context: Context) -> dict[str, str]:
    return {
        **context_to_airflow_vars(context, in_env_var_format=True),
        "AIRFLOW_SKY_EXECUTION_ID": owner_of(context).execution_id,
        **parent_run(context["ti"]),
    }
