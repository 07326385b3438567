"""Fine-tunes a PyTorch model on spot machines. Its code needs only torch.save and torch.load to resume."""

from __future__ import annotations

from datetime import timedelta

from airflow.providers.common.compat.sdk import DAG

from airflow_sky.operators import SkyJobOperator

with DAG("sky_fine_tune", schedule=None, params={"steps": 600}, doc_md=__doc__, tags=["skypilot"]):
    SkyJobOperator(
        task_id="train",
        spec={"workdir": "tasks/fine_tune", "setup": "pip install --quiet torch==2.13.0", "run": "python train.py"},
        envs={"STEPS": "{{ params.steps }}"},
        sky_resources={"accelerators": "L4", "use_spot": True},
        checkpoint="~/ckpt",
        outputs={"model": "~/model.pt"},
        max_cost=20,
        fallbacks=[{"on": "preempted", "sky_resources": {"use_spot": False}}],
        max_recoveries=10,
        retries=2,
        retry_delay=timedelta(seconds=30),
        deferrable=True,
        poll_interval=5,
    )
