"""A task that resumes, and finds its arguments or its secrets otherwise than at its start."""

import pytest
from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowSkipException

from airflow_sky.client.masking import HideAll, Masker
from airflow_sky.hooks import SkyHook
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.watch.loop import WatchOptions, watch_to_completion
from airflow_sky.operators import SkyJobOperator, SkyServiceApplyOperator
from tests.support import tasks
from tests.support.jobs import PlaybackBackend, job, row
from tests.support.services import spec
from tests.support.virtual_time import run


@pytest.fixture(autouse=True)
def _xcoms(monkeypatch):
    tasks.keep_xcoms_here(monkeypatch.setattr)


def test_a_skip_holds_although_the_launchs_arguments_can_no_longer_be_read(sky_fake):
    sky_fake.script("task", exit_code=99)
    task = SkyJobOperator(task_id="task", dag=DAG("dag"), spec="run: a", skip_on_exit_code=99, deferrable=True)
    with pytest.raises(AirflowSkipException):
        tasks.execute(task, meanwhile=lambda: setattr(task, "envs", "no mapping"))
    assert task.deferrals == ["JobTrigger"]


def test_so_does_a_deploy(sky_fake):
    task = SkyServiceApplyOperator(task_id="task", dag=DAG("dag"), service="ranker", spec=spec(), deferrable=True)
    assert tasks.execute(task, meanwhile=lambda: setattr(task, "envs", "no mapping"))["version"] == 1
    assert task.deferrals == ["SensorTrigger"]


def test_a_trigger_that_cannot_mask_the_log_still_keeps_the_budget(sky_fake):
    arguments = {"spec": "run: a", "secrets": {"KEY": "no-reference"}, "max_cost": 5, "deferrable": True}
    task = SkyJobOperator(task_id="task", dag=DAG("dag"), **arguments)
    assert (tasks.execute(task)["status"], task.deferrals) == ("SUCCEEDED", ["JobTrigger"])


def test_the_controllers_log_is_hidden_where_the_jobs_secrets_are_unknown():
    def message(mask):
        backend = PlaybackBackend([job(row("FAILED_NO_RESOURCE", start_at=None))])
        backend.mask = mask
        return run(watch_to_completion(backend, JobHandle([7], "train", 0), WatchOptions(10, 60, "final"), {})).message

    assert ["no quota" in message(it) for it in (Masker(), HideAll())] == [True, False]


def test_a_users_hook_sees_the_tasks_workspace_as_it_does_in_the_triggerer(sky_fake, connect):
    connect("skypilot_default", conn_type="skypilot", host="http://sky.invalid")
    seen = set()

    class ByWorkspace(SkyHook):
        def get_connection(self, conn_id):
            seen.add(self.workspace)
            return SkyHook.get_connection(conn_id)

    task = SkyJobOperator(task_id="task", dag=DAG("dag"), spec="run: a", workspace="team")
    task.hook = ByWorkspace()
    tasks.execute(task)
    assert (seen, task.hook.workspace) == ({"team"}, None)
