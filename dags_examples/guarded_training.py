"""A spot job with limits on its time and cost, fallbacks for its retries, and alerts to a chat's webhook.

Put the webhook's URL in the Variable `alerts_webhook_secret`, a name that makes Airflow mask it. Slack, Mattermost
and Google Chat all take this message.
"""

from __future__ import annotations

from datetime import timedelta

import httpx
from airflow.providers.common.compat.sdk import DAG, Variable

from airflow_sky.operators import SkyJobOperator


def post(context, *lines):
    ti = context["ti"]
    text = "\n".join([f"{ti.dag_id}.{ti.task_id}, run {ti.run_id}, try {ti.try_number}:", *filter(None, lines)])
    # The text may hold a job's own output, which must not mention anyone. The URL is a secret, so no error quotes it.
    reply = httpx.post(Variable.get("alerts_webhook_secret"), json={"text": text.replace("<", "&lt;")}, timeout=30)
    if not reply.is_success:
        raise RuntimeError(f"The webhook answered with HTTP {reply.status_code}.")


def tell_of_slow_start(context):
    post(context, "The job is still waiting to start.", context["reason"], (context["sky_job"] or {}).get("url"))


def tell_of_failure(context):
    error = context.get("exception")  # there is none if Airflow itself has failed the task
    job = getattr(error, "job", None) or {}
    cost = "an unknown amount" if job.get("cost") is None else f"${job['cost']:.2f}"
    spent = job.get("resources") and f"It cost {cost} on {job['resources']}, after waiting {job['queue_time']:.0f} s."
    post(context, str(error or "The task has failed.").partition("\n")[0], spent, job.get("url"))


PARAMS = {"budget": 200, "steps": 30}

with DAG("sky_guarded_training", schedule=None, params=PARAMS, doc_md=__doc__, tags=["skypilot"]):
    SkyJobOperator(
        task_id="train",
        yaml_file="tasks/resumable.yaml",
        envs={"STEPS": "{{ params.steps }}"},
        checkpoint="~/ckpt",
        start_timeout=timedelta(hours=1),
        run_timeout=timedelta(hours=6),
        no_output_timeout=timedelta(minutes=30),
        max_cost="{{ params.budget }}",
        max_recoveries=3,
        retries=2,
        fallbacks=[
            {"on": ["no_capacity", "preempted"], "sky_resources": {"use_spot": False}},
            {"on": 137, "sky_resources": {"memory": "1000+"}},
        ],
        slow_start_after=timedelta(minutes=20),
        on_slow_start_callback=tell_of_slow_start,
        on_failure_callback=tell_of_failure,
        deferrable=True,
    )
