"""Which job a sensor by name may pass on, in a scheduled run."""

import datetime

import pytest
from airflow.sdk import DAG
from airflow.sdk.exceptions import TaskDeferred

from airflow_sky.compat import state
from airflow_sky.hooks import SkyHook
from airflow_sky.sensors import SkyJobStatusSensor
from tests.support import tasks
from tests.support.virtual_time import Recorder, run

NOW = datetime.datetime.now(datetime.timezone.utc)
DAY = datetime.timedelta(days=1)


@pytest.fixture
def launch(sky_fake, monkeypatch):
    """Launches a job named `train`. Each run's XCom replaces that of the runs before it."""
    xcoms = {}
    monkeypatch.setattr(state, "xcom_set", lambda task, key, value: xcoms.update({key: value}))
    monkeypatch.setattr(state, "latest_xcom", lambda task, key: xcoms.get(key))
    monkeypatch.setattr("airflow_sky.jobs.owner.Owner.job_name", lambda owner, prefix: "train")
    return lambda: Recorder()(SkyHook()).launch(spec="run: a")


def sensor(**options):
    return Recorder()(SkyJobStatusSensor(task_id="task", dag=DAG("dag"), job_name="train", **options))


def context(run_type="scheduled", start=NOW, end=NOW):
    return tasks.context(run_type=run_type, data_interval_start=start, data_interval_end=end)


def passes_on(where, **options):
    return (found := sensor(**options).poke(where)) and found.xcom_value["job_id"]


def test_each_scheduled_run_needs_a_job_of_its_own(launch):
    first = launch()
    assert [passes_on(context()), passes_on(context())] == [first, False]
    assert passes_on(context("manual")) == passes_on(context(), submitted_after="1970-01-01") == first
    second = launch()
    assert [passes_on(context("manual")), passes_on(context()), passes_on(context())] == [second, second, False]


def test_a_job_from_before_the_data_interval_does_not_count(launch):
    job = launch()
    assert passes_on(context(start=NOW + DAY, end=NOW + 2 * DAY)) is False
    assert passes_on(context(start=NOW - DAY)) == job


def test_a_deferred_run_waits_on_if_the_run_before_it_has_meanwhile_had_that_job(launch):
    with pytest.raises(TaskDeferred) as deferred:
        sensor(deferrable=True).poke(today := context())
    job = launch()
    event = run(tasks._first(deferred.value.trigger.run())).payload
    assert passes_on(context()) == job
    with pytest.raises(TaskDeferred) as again:
        sensor(deferrable=True).resume_execution("_resume", deferred.value.kwargs | {"event": event}, today)
    assert again.value.kwargs == deferred.value.kwargs
