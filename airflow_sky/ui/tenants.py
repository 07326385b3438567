"""Clusters' jobs as Airflow has recorded them. ``airflow-sky usage`` reads them too, also on Airflow 2."""

from __future__ import annotations

from dataclasses import replace

from airflow_sky.airflow_api import settings
from airflow_sky.airflow_api.xcom_keys import RECORD_KEY, SEEN_KEY
from airflow_sky.compat.database import stored_xcoms
from airflow_sky.jobs.cost.charges import Tenant
from airflow_sky.jobs.model import CANCELLED, is_final
from airflow_sky.ui.lines import Line, decoded_lines

_MANAGED = ("SkyJobOperator", "_SkyDecoratedOperator")  # most tasks are these, and they have no cluster


def tenant_of(line: Line) -> Tenant | None:
    """Return the job of a line, if it is one of an API server's cluster. If its task has failed, so has the job."""
    if not ((at := line.recorded_at or line.ref) and at.cluster):
        return None
    job = line.job
    if line.task_state == "failed" and not (line.ref or is_final(job.status)):
        job = replace(job, stages=(replace(job.stages[0], status=CANCELLED, ended=True),))
    return Tenant(at.cluster, job, line.owner.sent_at, at.down, at.conn_id)


def read_tenants(since: float) -> list[Tenant]:
    """Read the jobs of the tasks that had not ended by then. A record that is damaged has none."""
    stored, deployment = stored_xcoms([RECORD_KEY, SEEN_KEY], since, _MANAGED), settings.deployment()
    lines = (it for (task, state), values in stored.items() for it in decoded_lines(task, values, deployment, state))
    return list(filter(None, map(tenant_of, lines)))
