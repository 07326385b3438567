"""Run a task on a cluster of its own, with no jobs controller. The cluster goes when the task ends."""

from __future__ import annotations

from airflow.providers.common.compat.sdk import DAG

from airflow_sky.operators import SkyClusterJobOperator

with DAG("sky_own_cluster", schedule=None, doc_md=__doc__, tags=["skypilot"]):
    SkyClusterJobOperator(task_id="train", yaml_file="tasks/train.yaml", envs={"EPOCHS": 2}, deferrable=True)
