"""What follows from the task instance: its job's owner and variables, and how it waits."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from airflow_sky.compat import TaskKey, context_to_airflow_vars
from airflow_sky.errors import SkyConfigError
from airflow_sky.execution.lineage import parent_run
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.watch.loop import WatchOptions
from airflow_sky.runtime import arguments, settings

if TYPE_CHECKING:
    from airflow_sky.compat import Context


def owner_of(context: Context, waited: bool = True) -> Owner:
    ti: Any = context["ti"]
    started = context["dag_run"].start_date
    return Owner(
        settings.deployment(),
        *TaskKey.of(ti),
        run_started=started.timestamp() if started else 0.0,
        max_tries=ti.max_tries,
        try_number=ti.try_number,
        waited=waited,
    )


def waiting_of(operator: Any, task: TaskKey, ranks: Callable[[], int]) -> WatchOptions:
    """Check and read a job operator's arguments about waiting."""
    arguments.exit_codes("skip_on_exit_code", operator.skip_on_exit_code)
    logs = arguments.one_of("logs", operator.logs, ("auto", "live", "final", "off"))
    if arguments.flag("expect_result", operator.expect_result) and (logs == "off" or not operator.wait_for_completion):
        raise SkyConfigError(
            'expect_result needs the job\'s log, so it goes with neither logs="off" nor wait_for_completion=False.'
        )
    if rationed := logs == "auto":  # each live log holds about 140 MB of the server's memory
        logs = "final" if task.map_index >= 0 or ranks() > 1 else "live"
    start = operator.start_timeout
    # Airflow times a blocking task by itself, and on Airflow 3 it does not time a deferred one at all.
    limit = operator.execution_timeout.total_seconds() if operator.execution_timeout and operator.deferrable else None
    return WatchOptions(
        poll_interval=arguments.seconds("poll_interval", operator.poll_interval),
        outage_timeout=settings.outage_timeout(),
        logs=logs,
        rationed=rationed,
        start_timeout=None if start is None else arguments.seconds("start_timeout", start),
        execution_timeout=limit,
        deadline=None if limit is None else time.time() + limit,
        retry_timeout=settings.retry_timeout(),
        log_limit=settings.log_limit(),
    )


def run_variables(context: Context) -> dict[str, str]:
    return {
        **context_to_airflow_vars(context, in_env_var_format=True),
        "AIRFLOW_SKY_EXECUTION_ID": owner_of(context).execution_id,
        **parent_run(context["ti"]),
    }
