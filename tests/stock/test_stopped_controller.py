"""A jobs controller that has stopped itself for being idle."""

import pytest

from airflow_sky.hooks import SkyHook
from airflow_sky.operators import SkyReapOperator
from airflow_sky.sensors import SkyJobStatusSensor
from tests.stock.rig.control import CONTROLLER


@pytest.fixture(scope="module")
def job_id(rig):
    """A job that has succeeded, after which the controller's skylet has stopped its cluster."""
    with rig.controller_stops_when_idle():
        job_id = rig.raw.launch({"name": "finished", "run": "echo all done"})
    rig.wait_for_controller_to_stop()
    return job_id


@pytest.fixture(autouse=True)
def _stopped(rig, job_id):
    """Stop the controller again if a test has restarted it, without waiting for another autostop."""
    rig.stop_controller()


def test_the_reaper_leaves_it_stopped(alone, rig):
    assert (alone.run(SkyReapOperator, cancel=True), rig.status(CONTROLLER)) == ([], "STOPPED")


def test_a_sensor_passes_on_a_finished_job(alone, job_id):
    assert alone.run(SkyJobStatusSensor, job_id=job_id, deferrable=True)["status"] == "SUCCEEDED"


def test_reading_a_log_restarts_it(alone, rig, job_id):
    lines = list(SkyHook(alone.conn_id).logs(job_id))
    assert any(line.endswith(") all done") for line in lines)
    assert rig.status(CONTROLLER) in ("UP", "AUTOSTOPPING")  # it keeps its autostop, which has no delay here
