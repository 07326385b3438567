"""A jobs controller that is up, but locked, slow to take a job, or out of reach."""

from contextlib import ExitStack

import pytest
from airflow.sdk.exceptions import AirflowFailException, TaskDeferred

from airflow_sky.errors import SkyError, SkyTimeoutError
from airflow_sky.hooks import SkyHook, SkyletHook
from airflow_sky.jobs.watch import anomalies
from airflow_sky.operators import SkyJobOperator, SkyPoolApplyOperator, SkyPoolDownOperator
from airflow_sky.sensors import SkyPoolSensor
from tests.stock.rig.control import CONTROLLER
from tests.support.tasks import context

QUEUE = "/jobs/queue/v2"


@pytest.fixture(autouse=True)
def _controller(rig):
    rig.start_controller()


def test_a_launch_that_meets_the_controllers_lock_runs_once(alone, rig):
    def attempt(number):
        task = alone.task(SkyJobOperator, spec={"run": alone.script("echo ::sky-result::1")})
        return alone.start(task, run_id=alone.name, try_number=number, max_tries=1)

    # A launch takes the lock before it writes its row, and again after. Only the second meeting leaves a row behind.
    with ExitStack() as locked:
        with rig.command_held("set_job_info_without_job_id") as reached:
            task = attempt(1)
            alone.wait_for(reached, "the launch to write its row", task)
            locked.enter_context(rig.controller_locked())
        alone.wait_for(rig.launch_is_waiting, "the launch to meet the lock", task)
    first = task.result()
    extra = [row["status"] for row in alone.rows() if row["job_id"] != first["job_id"]]
    second = attempt(2).result()
    assert (second["job_id"], second["result"], len(alone.runs)) == (first["job_id"], 1, 1)
    assert set(extra) == {"CANCELLED"}


def test_a_retry_attaches_to_a_job_that_is_still_inactive(alone, rig):
    options = {"spec": {"run": alone.script()}, "deferrable": True}
    with rig.command_held("-m sky.jobs.scheduler"):
        with pytest.raises(TaskDeferred):  # and its trigger never runs
            alone.log(alone.task(SkyJobOperator, **options)).execute(context(alone.name, max_tries=1))
        [row] = alone.wait_for(alone.rows, "the job's row")
        assert (row["status"], row["schedule_state"]) == ("PENDING", "INACTIVE")
        looks = len(alone.sent(QUEUE))
        retry = alone.start(alone.task(SkyJobOperator, **options), run_id=alone.name, try_number=2, max_tries=1)
        alone.wait_for(lambda: len(alone.sent(QUEUE)) >= looks + 4, "the retry to look at the job", retry)
    assert retry.result()["job_id"] == row["job_id"]
    assert (len(alone.sent("/jobs/launch")), alone.sent("/jobs/cancel"), len(alone.runs)) == (1, [], 1)
    assert not any(body.get("refresh") for body in alone.sent(QUEUE, "/jobs/logs"))


def test_a_job_that_the_controller_fails_to_hand_over_fails_its_task(alone, rig, monkeypatch):
    monkeypatch.setattr(anomalies, "_HAND_OVER_TIME", 0)
    monkeypatch.setattr(anomalies, "_ASK_AGAIN", 0)
    skylet = SkyletHook(alone.connect_to_skylet(CONTROLLER))
    with rig.command_held("-m sky.jobs.scheduler") as reached:
        task = alone.start(alone.task(SkyJobOperator, spec={"run": alone.script()}))
        alone.wait_for(lambda: reached() and "has not reached SkyPilot's" in alone.log.text, "a warning", task)
        skylet.cancel_jobs([job["job_id"] for job in skylet.get_job_queue(all_jobs=False)])
        with pytest.raises(SkyTimeoutError, match=r"will never start.* has been cancelled"):
            task.result()
    assert ([row["status"] for row in alone.rows()], alone.runs) == (["CANCELLED"], [])


@pytest.fixture(scope="class")
def pool(rig):
    """The name of a pool, which is taken down afterwards unless a test has done so."""
    yield "pool"
    if rig.raw.pools("pool"):
        rig.raw.call("/jobs/pool_down", pool_names=["pool"])


class TestAPool:
    @pytest.fixture(autouse=True)
    def _applied(self, alone, pool):
        alone.run(SkyPoolApplyOperator, sky_pool=pool, spec={"setup": "echo loaded > ~/model"}, workers=1)

    def test_is_not_gone_while_its_controller_is_unreachable(self, alone, rig, pool, monkeypatch):
        monkeypatch.setenv("AIRFLOW__SKYPILOT__RETRY_TIMEOUT", "10")
        with rig.controller_unreachable(), pytest.raises((SkyError, AirflowFailException)):
            alone.run(SkyPoolDownOperator, sky_pool=pool)
        assert "is gone" not in alone.log.text
        assert len(rig.raw.pools(pool)) == 1

    def test_runs_ranks_on_its_worker_and_goes_down(self, alone, rig, pool):
        assert alone.run(SkyPoolSensor, sky_pool=pool, deferrable=True) == 1
        spec = {"run": alone.script('echo "::sky-result::[$SKYPILOT_JOB_RANK, \\"$(cat ~/model)\\"]"')}
        result = alone.run(SkyJobOperator, spec=spec, sky_pool=pool, num_jobs=2)
        assert (result["results"], len(set(alone.runs))) == ([[0, "loaded"], [1, "loaded"]], 1)
        worker = rig.cluster_of(alone.runs[0])
        alone.run(SkyPoolDownOperator, sky_pool=pool)
        assert (SkyHook(alone.conn_id).pool_status(pool), rig.on_cloud(worker)) == ([], None)
