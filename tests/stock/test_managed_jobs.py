"""Managed jobs, through a jobs controller on a cluster of its own."""

import pytest
from airflow.sdk.exceptions import AirflowSkipException

from airflow_sky.errors import SkyJobFailedError
from airflow_sky.operators import SkyCancelOperator, SkyJobOperator
from airflow_sky.sensors import SkyJobExitCodeSensor, SkyJobStatusSensor
from tests.stock import scripts, uploads
from tests.stock.case import Case
from tests.stock.rig.control import CONTROLLER

pytestmark = pytest.mark.side_by_side


@pytest.fixture(scope="module")
def new_case(rig):
    rig.start_controller()
    return lambda title: Case(title, rig)


def test_a_pipeline_gives_each_stages_result_and_rank_0s_from_two_nodes(case):
    spec = [
        {"name": "pair", "num_nodes": 2, "run": scripts.rank_1_prints_last(case)},
        {"name": "large", "setup": "echo set up", "run": scripts.PRINT_LARGE},
    ]
    result = case.run(SkyJobOperator, spec=spec, deferrable=True)
    assert (result["status"], result["recoveries"], result["results"][1] == scripts.LARGE) == ("SUCCEEDED", 0, True)
    assert [line for line in case.output() if line] == ["rank 0 is done", "rank 1 is done", "set up"]
    assert result["results"][0] == 0


def test_a_failure_on_one_of_two_nodes_has_each_nodes_exit_code(case):
    with pytest.raises(SkyJobFailedError, match=r"(?s)ended FAILED.*no space left"):
        case.run(SkyJobOperator, spec={"run": scripts.RANK_1_FAILS}, num_nodes=2)
    [job_id] = [row["job_id"] for row in case.rows() if row["status"] == "FAILED"]
    assert case.run(SkyJobExitCodeSensor, job_id=job_id, allowed_exit_codes=[7, 137]) == [7, 137]


def test_an_exit_code_skips_the_task(case):
    with pytest.raises(AirflowSkipException, match="99"):
        case.run(SkyJobOperator, spec={"run": case.script("exit 99")}, skip_on_exit_code=99, deferrable=True)
    assert len(case.runs) == 1


def test_uploads_and_a_bucket_reach_a_managed_job(case):
    result = case.run(SkyJobOperator, **uploads.options(case))
    assert (result["status"], result["exit_codes"]) == ("SUCCEEDED", [0])
    assert result["result"] == uploads.EXPECTED


def test_a_preempted_job_recovers_and_its_last_attempt_gives_the_result(case):
    run = 'echo "::sky-result::\\"$(hostname)\\""\n' + case.script('echo "ended on $(hostname)"', hold=True)
    task = case.start(case.task(SkyJobOperator, spec={"run": run}, deferrable=True))
    case.wait_for(lambda: case.runs and "RUNNING" in [row["status"] for row in case.rows()], "the job to run", task)
    case.rig.cloud.terminate(case.rig.cluster_of(case.runs[0]))
    case.release()
    result = task.result()
    _, second = case.runs
    assert (result["recoveries"], result["result"], case.output()) == (1, second, [f"ended on {second}"])


def test_sensors_and_a_cancel_go_through_the_controllers_skylet(case):
    job = case.run(SkyJobOperator, spec={"run": case.script(hold=True)}, wait_for_completion=False)
    skylet = case.connect_to_skylet(CONTROLLER)
    direct = {"sky_conn_id": skylet, "managed": True, "deferrable": True}
    assert case.run(SkyJobStatusSensor, job_id=job, target_statuses=["RUNNING"], **direct)["status"] == "RUNNING"

    assisted = case.connect("both", conn_type="skypilot", host=case.proxy.url, extra={"controller_conn_id": skylet})
    before = len(case.sent("/jobs/queue/v2"))
    wanted = {"job_id": job, "target_statuses": ["CANCELLED"], "poke_interval": 1, "deferrable": True}
    sensor = case.start(case.task(SkyJobStatusSensor, sky_conn_id=assisted, **wanted))
    case.wait_for(lambda: len(case.sent("/jobs/queue/v2")) > before, "the sensor's first look", sensor)
    assert case.run(SkyCancelOperator, job_id=job, sky_conn_id=skylet, managed=True) == [job["job_id"]]
    assert sensor.result()["status"] == "CANCELLED"
    assert len(case.sent("/jobs/queue/v2")) - before <= 2  # The task and its trigger each ask the API server once.
    assert {row["status"] for row in case.rows() if row["job_id"] == job["job_id"]} == {"CANCELLED"}
