"""Every night: prepare data, train a scikit-learn model on spot GPUs, and score it on a pool of warm workers."""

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
        spec={"resources": {"accelerators": "L4"}, "setup": "pip install --quiet --no-compile 'scikit-learn==1.7.*'"},
        workers=1,
    )
    pool_down = SkyPoolDownOperator(task_id="pool_down", sky_pool=POOL)

    preprocess = SkyJobOperator(
        task_id="preprocess",
        yaml_file="tasks/preprocess.yaml",
        envs={"RUN": "{{ run_id }}"},
        outputs={"data": "~/data"},
        user_id="data-team",
    )
    train = SkyJobOperator(
        task_id="train",
        yaml_file="tasks/fit.yaml",
        envs={"TREES": 50},
        inputs={"~/data": preprocess.output["outputs.data"]},
        outputs={"model": "~/model.joblib"},
        cache="v1",  # no job is launched on a night when the data is as it was
        sky_resources={"accelerators": "H100:8", "use_spot": True},
        user_id="ml-team",
        deferrable=True,  # no worker is held while the job runs
        execution_timeout=timedelta(hours=6),
    )
    evaluate = SkyJobOperator(
        task_id="evaluate",
        yaml_file="tasks/score.yaml",
        inputs={"~/model.joblib": train.output["outputs.model"], "~/data": preprocess.output["outputs.data"]},
        sky_pool=POOL,
        user_id="ml-team",
    )

    pool_up >> evaluate >> pool_down.as_teardown(setups=pool_up)
