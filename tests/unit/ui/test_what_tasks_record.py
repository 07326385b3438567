"""What the tasks of pools, services and clusters leave for their tabs."""

import pytest
from airflow.sdk import DAG

from airflow_sky.airflow_api.record import read_record
from airflow_sky.compat import TaskKey, state
from airflow_sky.errors import SkyJobFailedError
from airflow_sky.hooks import SkyHook
from airflow_sky.operators import SkyClusterJobOperator, SkyPoolApplyOperator, SkyServiceApplyOperator
from airflow_sky.serving.shared_pools import SharedPool
from tests.support import services, tasks

TASK = TaskKey("dag", "run", "task", -1)


@pytest.fixture
def run(sky_fake, monkeypatch):
    tasks.keep_xcoms_here(monkeypatch.setattr)
    return lambda operator, **options: tasks.execute(operator(task_id="task", dag=DAG("dag"), **options), run_id="run")


def test_a_failed_deploy_records_its_error(run, sky_fake):
    sky_fake.script("task", exit_code=3)
    with pytest.raises(SkyJobFailedError, match="cannot become ready") as failure:
        run(SkyServiceApplyOperator, service="s", spec=services.spec(), poll_interval=0.1)
    assert read_record(TASK).ending.message == str(failure.value)


def test_a_pools_task_records_which_version_is_its_own(run, monkeypatch):
    monkeypatch.setattr(SharedPool, "_if_possible", lambda *_: None)
    run(SkyPoolApplyOperator, sky_pool="p", spec={"setup": "true"}, workers=1)
    [pool], record = SkyHook().pool_status("p"), read_record(TASK)
    assert record.version == record.mark_of(pool["spec_hash"]) != record.mark_of("another")


def test_a_jobs_end_is_recorded_before_its_cluster_goes(run, monkeypatch):
    recorded = []

    async def release(self, key=None):
        recorded.extend(it["job"]["stages"][0]["status"] for it in state.xcom_get(TASK, "_sky_seen"))

    monkeypatch.setattr("airflow_sky.testing._server.FakeBackend.release", release)
    run(SkyClusterJobOperator, spec={"run": "true"})
    assert recorded == ["SUCCEEDED"]
