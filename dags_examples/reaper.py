"""Every 15 minutes, cancel the jobs whose task has ended without them. On Airflow 3, the scheduler does that."""

from __future__ import annotations

from datetime import datetime, timezone

from airflow.providers.common.compat.sdk import DAG

from airflow_sky.operators import SkyReapOperator

with DAG(
    "sky_reaper",
    schedule="*/15 * * * *",
    start_date=datetime(2026, 1, 1, tzinfo=timezone.utc),
    catchup=False,
    max_active_runs=1,
    doc_md=__doc__,
    tags=["skypilot"],
):
    SkyReapOperator(task_id="reap", cancel=True)
