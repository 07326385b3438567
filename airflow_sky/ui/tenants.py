"""Clusters' jobs as Airflow has recorded them. ``airflow-sky usage`` reads them too, also on Airflow 2."""

from __future__ import annotations

import contextlib
import time
from dataclasses import replace

from airflow_sky.airflow_api import settings
from airflow_sky.airflow_api.record import TaskRecord
from airflow_sky.airflow_api.xcom_keys import RECORD_KEY, SEEN_KEY
from airflow_sky.compat.xcoms import stored_xcoms
from airflow_sky.jobs.cost.charges import Tenant
from airflow_sky.jobs.model import CANCELLED, is_final
from airflow_sky.jobs.snapshot import JobSnapshot
from airflow_sky.jobs.stored import UnreadableValue
from airflow_sky.ui.lines import Line, recorded_lines

_CLOCK_SKEW = 86_400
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
    lines, deployment = list[Line](), settings.deployment()
    for (task, state), values in stored_xcoms([RECORD_KEY, SEEN_KEY], since, _MANAGED).items():
        with contextlib.suppress(UnreadableValue, IndexError, TypeError, ValueError):
            seen = [JobSnapshot.decode(it) for it in values.get(SEEN_KEY) or ()]
            lines += recorded_lines(task, TaskRecord.decode(values.get(RECORD_KEY) or {}), seen, deployment, state)
    return [tenant for line in lines if _has_possible_times(line) and (tenant := tenant_of(line))]


def _has_possible_times(line: Line) -> bool:
    """Return whether a job's times can be added up. Users can write any number in an XCom."""
    stages = line.job.stages
    times = [at for it in stages for at in (it.submitted_at, it.started_at, it.recovered_at, it.ended_at, it.ran)]
    return bool(times) and all(0 <= (it or 0) <= time.time() + _CLOCK_SKEW for it in (*times, line.owner.sent_at))
