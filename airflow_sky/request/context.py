"""The running task, as the code below the operators sees it."""

from __future__ import annotations

import importlib.util
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from airflow_sky.airflow_api import settings
from airflow_sky.airflow_api.kill import KillSwitch
from airflow_sky.client.retry import Log
from airflow_sky.compat import TaskKey, context_to_airflow_vars
from airflow_sky.errors import SkyConfigError
from airflow_sky.jobs.owner import Owner
from airflow_sky.request.templates import TemplateNotes
from airflow_sky.spec.variables import EXECUTION_ID

if TYPE_CHECKING:
    from airflow.sdk import DAG

    from airflow_sky.compat import Context


@dataclass(frozen=True)
class TaskContext:
    """What Airflow has given a task besides its arguments. Nothing below the operators holds more of one than this."""

    context: Context
    dag: DAG | None
    templates: TemplateNotes
    kill: KillSwitch
    retries: int
    pushes_xcoms: bool
    log: Log

    def owner(self, airflow_id: str | None = None, waited: bool = True) -> Owner:
        """Return the owner for the jobs that this try launches under an Airflow's id."""
        if "loop" in self.context:  # since Airflow 3.4
            raise SkyConfigError(
                "This task cannot be in a task group's loop. All iterations have the same task id and map index, so "
                "one would take another's job for its own. Map the task with expand(), or chain copies of it."
            )
        ti: Any = self.context["ti"]
        started = self.context["dag_run"].start_date
        return Owner(
            settings.deployment(),
            *TaskKey.of(ti),
            run_started=started.timestamp() if started else 0.0,
            max_tries=ti.max_tries,
            try_number=ti.try_number,
            waited=waited,
            airflow_id=airflow_id,
        )

    def run_variables(self, owner: Owner) -> dict[str, str]:
        """Return the environment variables that tell a job which Airflow run it belongs to."""
        return {
            **context_to_airflow_vars(self.context, in_env_var_format=True),
            EXECUTION_ID: owner.execution_id,
            **_openlineage_parent(self.context["ti"]),
        }


def _openlineage_parent(ti: Any) -> dict[str, str]:
    """Return the variables by which OpenLineage's tools inside a job file their runs under the task's."""
    if importlib.util.find_spec("airflow.providers.openlineage") is None:
        return {}
    from airflow.providers.openlineage import conf

    if conf.is_disabled():
        return {}
    from airflow.providers.openlineage.plugins import macros

    found = {"OPENLINEAGE_PARENT_ID": macros.lineage_parent_id(ti)}
    if hasattr(macros, "lineage_root_parent_id"):
        found["OPENLINEAGE_ROOT_PARENT_ID"] = macros.lineage_root_parent_id(ti)
    return found
