"""A spot job that resumes from its checkpoint. In the sandbox, try `airflow-sky sandbox preempt CLUSTER` on it."""

from __future__ import annotations

from airflow.providers.common.compat.sdk import DAG

from airflow_sky.operators import SkyJobOperator

with DAG("sky_resume_from_checkpoint", schedule=None, params={"steps": 30}, doc_md=__doc__, tags=["skypilot"]):
    SkyJobOperator(
        task_id="train",
        yaml_file="tasks/resumable.yaml",
        envs={"STEPS": "{{ params.steps }}"},
        checkpoint="~/ckpt",
        deferrable=True,
        poll_interval=5,
        retries=2,
    )
