"""A pod that SkyPilot starts for a job that it has already cancelled."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from airflow_sky.connections.connector import Connector
from airflow_sky.errors import SkyJobFailedError
from airflow_sky.hooks import SkyHook
from airflow_sky.jobs.backends.base import BackendRef
from airflow_sky.operators import SkyJobOperator
from airflow_sky.reaper.reap import reap
from tests.kubernetes.case import Case
from tests.stock.rig.plugin.layout import API_URL, LIB, SERVER_HOME
from tests.support.held_launch import hold_launches
from tests.support.tasks import where_every_task_is
from tests.support.waiting import wait_for


@pytest.mark.parametrize("ours", [True, False], ids=["by our cancel", "by the reaper"])
def test_it_is_taken_down(rig, ours):
    """The case fails if it leaves a pod."""
    hold_launches(API_URL, SERVER_HOME, LIB)
    with Case("a lost launch", rig) as case, ThreadPoolExecutor() as threads:
        options = {"spec": {"run": case.script(hold=True)}, "envs": {"HOLD": str(case.folder)}, "logs": "off"}
        task = case.start(case.task(SkyJobOperator, **options))
        case.wait_for((case.folder / "held").exists, "the controller to begin the launch", task)
        job_id, hook = case.rows()[0]["job_id"], case.log(SkyHook(case.conn_id))
        cancel = threads.submit(hook.cancel if ours else partial(rig.raw.call, "/jobs/cancel"), job_ids=[job_id])
        wait_for(lambda: "has stopped" in case.log.text if ours else case.rows()[0]["end_at"], "the job's end")
        (case.folder / "go").touch()
        cancel.result()
        with pytest.raises(SkyJobFailedError):
            task.result()
        if not ours:
            case.wait_for(lambda: case.runs, "the command to run, though its job has ended")
            reap(Connector(BackendRef(case.conn_id)), True, where_every_task_is("running"), case.log)
        assert "It has now been stopped" in case.log.text
