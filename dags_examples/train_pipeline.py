"""Every night: preprocess, train on spot GPUs, and evaluate on a pool of warm workers."""

from __future__ import annotations

from datetime import datetime, timedelta, timezone

from airflow.providers.common.compat.sdk import DAG

from airflow_sky.operators import SkyJobOperator, SkyPoolApplyOperator, SkyPoolDownOperator

POOL = "evaluators"

with DAG(
    "sky_train_pipeline",
    schedule="0 2 * * *",
    start_date=datetime(2026, 1, 1, tzinfo=timezone.utc),
    catchup=False,
    max_active_runs=1,
    default_args={"retries": 1, "retry_delay": timedelta(seconds=30), "poll_interval": 3},
    doc_md=__doc__,
    tags=["skypilot"],
):
    pool_up = SkyPoolApplyOperator(
        task_id="pool_up",
        sky_pool=POOL,
        spec={"resources": {"accelerators": "L4"}, "setup": "echo worker ready"},
        workers=1,
    )
    pool_down = SkyPoolDownOperator(task_id="pool_down", sky_pool=POOL)

    preprocess = SkyJobOperator(
        task_id="preprocess",
        yaml_file="tasks/preprocess.yaml",
        envs={"RUN": "{{ run_id }}"},
        user_id="data-team",
    )
    train = SkyJobOperator(
        task_id="train",
        yaml_file="tasks/train.yaml",
        envs={"EPOCHS": 5},
        sky_resources={"accelerators": "H100:8", "use_spot": True},
        user_id="ml-team",
        deferrable=True,  # no worker is held while the job runs
        execution_timeout=timedelta(hours=6),
    )
    evaluate = SkyJobOperator(
        task_id="evaluate",
        spec={"resources": {"accelerators": "L4"}, "run": 'echo "scoring the model of job $TRAIN_JOB"'},
        envs={"TRAIN_JOB": train.output["job_id"]},
        sky_pool=POOL,
        user_id="ml-team",
    )

    pool_up >> evaluate >> pool_down.as_teardown(setups=pool_up)
    preprocess >> train >> evaluate
