"""Run tasks on clusters, with no jobs controller: one on a cluster of its own, and two on one that they share."""

from __future__ import annotations

from airflow.providers.common.compat.sdk import DAG

from airflow_sky.operators import SkyClusterDownOperator, SkyClusterJobOperator

with DAG("sky_own_cluster", schedule=None, doc_md=__doc__, tags=["skypilot"]):
    SkyClusterJobOperator(task_id="train", yaml_file="tasks/train.yaml", envs={"EPOCHS": 2}, deferrable=True)

    # A cluster that is named stays up, so the second task finds the first one's files.
    build = SkyClusterJobOperator(
        task_id="build", cluster="shared", spec={"run": "echo built > ~/out"}, idle_minutes=30
    )
    use = SkyClusterJobOperator(task_id="use", cluster="shared", spec={"run": "cat ~/out"})
    down = SkyClusterDownOperator(task_id="down", cluster="shared")
    build >> use >> down.as_teardown()
