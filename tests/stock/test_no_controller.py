"""A jobs controller that does not exist yet, and then starts."""

import pytest

from airflow_sky.operators import SkyCancelOperator, SkyJobOperator, SkyPoolDownOperator, SkyReapOperator
from airflow_sky.sensors import SkyJobStatusSensor
from tests.stock.rig.control import CONTROLLER

LAUNCHES = 4


@pytest.fixture(autouse=True)
def _no_controller(rig):
    rig.remove_controller()


@pytest.mark.parametrize(
    ("kind", "options", "returned"),
    [
        (SkyPoolDownOperator, {"sky_pool": "none"}, None),
        (SkyCancelOperator, {"sky_pool": "none"}, []),
        (SkyReapOperator, {"cancel": True}, []),
    ],
    ids=["pool down", "cancel", "reaper"],
)
def test_an_absent_controller_has_nothing_to_clean_up(alone, rig, kind, options, returned):
    assert alone.run(kind, **options) == returned
    assert rig.status(CONTROLLER) is None


def test_many_launches_at_once_on_a_starting_controller_each_run_once(alone, rig):
    def launch(index):
        spec = {"run": f"echo {index} >> {alone.folder}/runs; echo ::sky-result::{index}"}
        return alone.start(alone.task(SkyJobOperator, spec=spec, logs="final", deferrable=bool(index % 2)))

    name = f"late-{alone.name[1:]}"  # of a job that a sensor waits for from before the controller is up
    with rig.provisioning_held(CONTROLLER):
        tasks = [launch(index) for index in range(LAUNCHES)]
        alone.wait_for(lambda: rig.status(CONTROLLER) == "INIT", "the controller to be starting", *tasks)
        sensor = alone.start(alone.task(SkyJobStatusSensor, job_name=name, deferrable=True))
        alone.wait_for(lambda: _asked(alone, name), "the sensor to look", sensor, *tasks)
    alone.wait_for(lambda: rig.status(CONTROLLER) == "UP", "the controller to be up", sensor, *tasks)
    late = rig.raw.launch({"name": name, "run": "true"})

    results = [task.result() for task in tasks]
    assert [result["result"] for result in results] == list(range(LAUNCHES))
    assert sorted(map(int, alone.runs)) == list(range(LAUNCHES))
    kept = {row["job_id"]: row["status"] for row in alone.rows() if row["status"] != "CANCELLED"}
    assert kept == {result["job_id"]: "SUCCEEDED" for result in results}
    assert sensor.result()["job_id"] == late


def _asked(case, name):
    return any(body.get("name_match") == name for body in case.sent("/jobs/queue/v2"))
