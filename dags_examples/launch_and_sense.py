"""Launch a job without waiting, do other work once it runs, and cancel it if it takes too long."""

from __future__ import annotations

from datetime import timedelta

from airflow.providers.common.compat.sdk import DAG, task

from airflow_sky.operators import SkyCancelOperator, SkyJobOperator
from airflow_sky.sensors import SkyJobStatusSensor

with DAG("sky_launch_and_sense", schedule=None, doc_md=__doc__, tags=["skypilot"]):
    train = SkyJobOperator(task_id="train", yaml_file="tasks/train.yaml", envs={"EPOCHS": 3}, wait_for_completion=False)
    started = SkyJobStatusSensor(
        task_id="started",
        job_id=train.output,
        target_statuses=["RUNNING"],  # also passes if the job has already come and gone
        mode="reschedule",
        poke_interval=10,
        timeout=timedelta(hours=1),
    )
    finished = SkyJobStatusSensor(
        task_id="finished", job_id=train.output, deferrable=True, poke_interval=5, timeout=timedelta(hours=6)
    )

    @task
    def announce(job_id):
        print(f"Job {job_id} has its GPUs.")

    # A sensor never cancels a job, so a DAG that gives up on one has to.
    give_up = SkyCancelOperator(task_id="give_up", job_id=train.output, trigger_rule="one_failed")

    started >> announce(train.output["job_id"])
    [started, finished] >> give_up
