"""A spot job that resumes from its checkpoint. In the sandbox, try `airflow-sky sandbox preempt CLUSTER` on it."""

from __future__ import annotations

from airflow.providers.common.compat.sdk import DAG

from airflow_sky.operators import SkyJobOperator

# On a cloud, `checkpoints` is where the task file mounts a bucket. In the sandbox, any folder outlives a node.
PARAMS = {"checkpoints": "/tmp/checkpoints", "steps": 30}

with DAG("sky_resume_from_checkpoint", schedule=None, params=PARAMS, doc_md=__doc__, tags=["skypilot"]):
    SkyJobOperator(
        task_id="train",
        yaml_file="tasks/resumable.yaml",
        envs={"CHECKPOINTS": "{{ params.checkpoints }}", "STEPS": "{{ params.steps }}"},
        deferrable=True,
        poll_interval=5,
        retries=2,
    )
