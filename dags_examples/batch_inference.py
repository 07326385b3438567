"""Score many shards on a pool of warm workers: one task and one job for each, and one status call for all."""

from __future__ import annotations

from airflow.providers.common.compat.sdk import DAG, task

from airflow_sky.operators import SkyJobOperator, SkyPoolApplyOperator, SkyPoolDownOperator
from airflow_sky.sensors import SkyPoolSensor

POOL = "inference"

with DAG("sky_batch_inference", schedule=None, params={"shards": 8}, doc_md=__doc__, tags=["skypilot"]):

    @task
    def list_shards(params):
        return [{"SHARD": f"shard-{number}"} for number in range(params["shards"])]

    @task
    def merge(jobs):
        print(f"{len(jobs)} shards took {sum(job['duration'] for job in jobs):.0f} s of GPU time.")

    pool_up = SkyPoolApplyOperator(
        task_id="pool_up",
        sky_pool=POOL,
        spec={"resources": {"accelerators": "L4"}, "setup": "echo loading the model"},
        workers=2,
    )
    ready = SkyPoolSensor(task_id="ready", sky_pool=POOL, deferrable=True, poke_interval=5)
    score = SkyJobOperator.partial(
        task_id="score",
        spec={"resources": {"accelerators": "L4"}, "run": 'echo "scored $SHARD"'},
        sky_pool=POOL,
        deferrable=True,
        poll_interval=5,
        retries=2,
    ).expand(envs=list_shards())
    pool_down = SkyPoolDownOperator(task_id="pool_down", sky_pool=POOL)

    pool_up >> ready >> score >> pool_down.as_teardown(setups=pool_up)
    merge(score.output)
