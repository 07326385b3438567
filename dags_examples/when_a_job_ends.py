"""Starts whenever anyone's job named `finetune-...` succeeds, such as one from `sky jobs launch`. Needs Airflow 3."""

from __future__ import annotations

from airflow_sky.triggers import SkyJobEventTrigger  # isort: skip  # first, so that Airflow 2 is told what is missing
from airflow.sdk import DAG, Asset, AssetWatcher, task

succeeded = SkyJobEventTrigger(name_pattern="finetune-*", target_statuses=["SUCCEEDED"], poll_interval=15)
finetuned = Asset("finetuned_model", watchers=[AssetWatcher(name="finetune_jobs", trigger=succeeded)])

with DAG("sky_when_a_job_ends", schedule=[finetuned], doc_md=__doc__, tags=["skypilot"]):

    @task
    def announce(triggering_asset_events=None):
        # One run can stand for several events.
        jobs = [event.extra["payload"] for event in triggering_asset_events.get(finetuned, [])]
        for job in jobs:
            print(f"Job {job['job_id']} ({job['name']}) of {job['user_id']} took {job['duration']:.0f} s: {job['url']}")
        return [job["name"] for job in jobs]

    announce()
