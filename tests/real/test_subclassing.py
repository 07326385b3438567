"""Users' subclasses: one that replaces the hook, and ones that defer by themselves."""

import functools
from datetime import timedelta

import pytest
from airflow.providers.standard.triggers.temporal import TimeDeltaTrigger
from airflow.sdk import DAG
from airflow.sdk.exceptions import TaskDeferralError, TaskDeferred

from airflow_sky.operators import SkyCancelOperator, SkyletJobOperator
from airflow_sky.sensors import SkyJobExitCodeSensor
from tests.support import tasks
from tests.support.hooks import SkyHookAt, SkyletHookAt
from tests.support.virtual_time import Recorder

SOON = TimeDeltaTrigger(timedelta(0))


def through(hook, base, **arguments):
    class Custom(base):
        @functools.cached_property
        def hook(self):
            return hook

    return Recorder()(Custom(task_id="task", dag=DAG("dag"), sky_conn_id="absent", **arguments))


def test_a_replaced_hook_is_used_on_the_worker_and_in_the_triggerer(sky_sandbox, warm_cluster):
    hook = SkyHookAt(sky_sandbox.status().url)
    task = through(SkyletHookAt(warm_cluster), SkyletJobOperator, command="true", deferrable=True)
    job_id = tasks.execute(task)["job_id"]
    assert (task.deferrals, "on its worker" in task.log.text) == (["JobTrigger"], False)
    sensor = through(hook, SkyJobExitCodeSensor, job_id=job_id, cluster="warm")
    assert tasks.execute(sensor) == [0]
    assert tasks.execute(through(hook, SkyCancelOperator, job_id=job_id, cluster="warm")) == []


def test_a_hook_that_the_triggerer_cannot_import_leaves_the_wait_to_the_worker(warm_cluster):
    class InTheDagFile(SkyletHookAt):
        pass

    task = through(InTheDagFile(warm_cluster), SkyletJobOperator, command="echo ::sky-result::7", deferrable=True)
    assert (tasks.execute(task)["result"], task.deferrals) == (7, ["JobTrigger"])
    assert "InTheDagFile cannot be built here" in task.log.text


class DefersFirst(SkyletJobOperator):
    def execute(self, context):
        self.defer(trigger=SOON, method_name="launch", kwargs={"word": "late"})

    def launch(self, context, event, word):
        self.command = f"echo '::sky-result::\"{word}\"'"
        return super().execute(context)


class DefersAfterwards(SkyletJobOperator):
    """As in docs/reference/subclassing.md."""

    def execute(self, context):
        self.cool_down(super().execute(context))

    def resume_execution(self, next_method, next_kwargs, context):
        returned = super().resume_execution(next_method, next_kwargs, context)
        return returned if next_method == "finish" else self.cool_down(returned)

    def cool_down(self, summary):
        self.defer(trigger=SOON, method_name="finish", kwargs={"summary": summary})

    def finish(self, context, event, summary):
        return {"doubled": 2 * summary["result"]}


@pytest.fixture
def skylet(connect, warm_cluster):
    connect("skylet_default", conn_type="skylet", host=warm_cluster)
    return {"task_id": "task", "dag": DAG("dag"), "command": "echo ::sky-result::7", "deferrable": True}


def test_a_subclass_defers_before_or_after_its_job(skylet):
    first = DefersFirst(**skylet)
    assert (tasks.execute(first)["result"], first.deferrals) == ("late", ["DateTimeTrigger", "JobTrigger"])
    after = DefersAfterwards(**skylet | {"task_id": "after"})
    assert (tasks.execute(after), after.deferrals) == ({"doubled": 14}, ["JobTrigger", "DateTimeTrigger"])


@pytest.mark.parametrize("waits", [True, False])
def test_a_subclass_whose_own_trigger_crashes_fails_although_its_job_has_not(skylet, waits):
    task = SkyletJobOperator(**skylet | {"deferrable": False, "wait_for_completion": waits})
    context = tasks.context()
    task.execute(context)
    with pytest.raises(TaskDeferralError):
        task.resume_execution("__fail__", {"error": "Trigger failure"}, context)


def test_a_crash_of_our_own_trigger_is_no_failure(skylet):
    task, context = SkyletJobOperator(**skylet), tasks.context()
    with pytest.raises(TaskDeferred):
        task.execute(context)
    assert task.resume_execution("__fail__", {"error": "Trigger failure"}, context)["result"] == 7
