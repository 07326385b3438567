"""A spot job that keeps one MLflow run through its recoveries and retries. Set the Variable `mlflow_tracking_uri`."""

from __future__ import annotations

import os
import time
from datetime import timedelta
from pathlib import Path

from airflow.providers.common.compat.sdk import DAG, task

from airflow_sky import log_metrics

with DAG("sky_tracked_training", schedule=None, params={"steps": 60}, doc_md=__doc__, tags=["skypilot"]):

    @task.sky(
        sky_resources={"accelerators": "L4", "use_spot": True},
        requirements=["mlflow-skinny"],
        envs={"MLFLOW_TRACKING_URI": "{{ var.value.mlflow_tracking_uri }}", "MLFLOW_DISABLE_TELEMETRY": "true"},
        checkpoint="~/ckpt",
        retries=2,
        retry_delay=timedelta(seconds=5),
        deferrable=True,
        poll_interval=5,
    )
    def train(params):
        import mlflow

        # The id is the same after a preemption and a retry, and another after a clear.
        execution = os.environ["AIRFLOW_SKY_EXECUTION_ID"]
        mlflow.set_experiment("fine-tune")
        earlier = mlflow.search_runs(filter_string=f"tags.execution = '{execution}'", output_format="list")
        with mlflow.start_run(earlier[0].info.run_id if earlier else None, tags={"execution": execution}):
            saved = Path.home() / "ckpt" / "step"
            first = int(saved.read_text()) + 1 if saved.exists() else 1
            mlflow.log_metric("first_step", first)
            for step in range(first, params["steps"] + 1):
                time.sleep(0.5)  # in place of training
                mlflow.log_metric("loss", 1 / step, step=step)
                log_metrics(step=step, loss=1 / step)
                if step % 10 == 0:
                    saved.write_text(str(step))

    train()
