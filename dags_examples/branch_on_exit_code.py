"""A check exits with 0 if the model is fine, and with 3 if it has drifted. Any other code fails the run."""

from __future__ import annotations

from airflow.providers.common.compat.sdk import DAG, task

from airflow_sky.operators import SkyJobOperator
from airflow_sky.sensors import SkyJobExitCodeSensor

DRIFTED = 3

with DAG("sky_branch_on_exit_code", schedule=None, doc_md=__doc__, tags=["skypilot"]):
    check = SkyJobOperator(
        task_id="check", spec={"run": f"echo drift found; exit {DRIFTED}"}, wait_for_completion=False
    )
    codes = SkyJobExitCodeSensor(
        task_id="codes", job_id=check.output, allowed_exit_codes=[0, DRIFTED], deferrable=True, poke_interval=5
    )

    @task.branch
    def choose(exit_codes):
        return "retrain" if DRIFTED in exit_codes else "publish"

    @task
    def retrain():
        print("The model has drifted.")

    @task
    def publish():
        print("The model is fine.")

    choose(codes.output) >> [retrain(), publish()]
