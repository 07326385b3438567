"""With the OpenLineage provider, the task reports its job, and tools inside the job file their runs under the task."""

from __future__ import annotations

from airflow.providers.common.compat.sdk import DAG

from airflow_sky.operators import SkyJobOperator

with DAG("sky_lineage", schedule=None, doc_md=__doc__, tags=["skypilot"]):
    SkyJobOperator(
        task_id="features",
        # On a cloud, add "file_mounts": {"/raw": "s3://lake/raw"}, and the bucket is reported as an input.
        spec={"run": r'echo "::sky-result::\"${OPENLINEAGE_PARENT_ID:-no parent}\""'},
        deferrable=True,
        poll_interval=5,
    )
