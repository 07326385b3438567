"""Run short commands on a cluster that is already up. The connection skylet_default says which."""

from __future__ import annotations

from airflow.providers.common.compat.sdk import DAG

from airflow_sky.operators import SkyletJobOperator

with DAG("sky_warm_cluster", schedule=None, doc_md=__doc__, tags=["skypilot"]):
    check_disk = SkyletJobOperator(
        task_id="check_disk",
        command='[ "$(df --output=avail . | tail -1)" -gt 100000 ] || exit 99\necho enough room',
        skip_on_exit_code=99,
    )
    report = SkyletJobOperator(
        task_id="report",
        command='echo "report for $RUN"',
        envs={"RUN": "{{ run_id }}"},  # a value that comes from outside belongs here, where no shell reads it
        deferrable=True,
    )
    check_disk >> report
