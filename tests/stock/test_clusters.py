"""Jobs on clusters of two nodes, through the API server and through a skylet."""

import re
import threading
import uuid

import pytest
import yaml
from airflow.sdk.exceptions import AirflowSkipException, TaskDeferred

from airflow_sky.connections.connector import Connector
from airflow_sky.errors import SkyError, SkyJobFailedError
from airflow_sky.jobs.backends.base import BackendRef
from airflow_sky.operators import SkyClusterJobOperator, SkyletJobOperator
from airflow_sky.reaper.reap import reap
from airflow_sky.sensors import SkyJobExitCodeSensor
from airflow_sky.spec.once import once
from tests.stock import scripts, uploads
from tests.stock.case import Case
from tests.support.tasks import where_every_task_is

pytestmark = pytest.mark.side_by_side
_turn = threading.Lock()  # A launch makes its cluster INIT for a while, so tests take turns on the warm one.


@pytest.fixture(scope="module")
def new_case(rig, warm):
    return lambda title: Case(title, rig)


def on_warm(case, run):
    with _turn:
        return case.run(SkyClusterJobOperator, cluster="warm", spec={"run": run}, num_nodes=2)


def exit_codes(case, **options):
    """Ask a sensor for the exit codes of the job that the case has run on the warm cluster."""
    name = yaml.safe_load(case.sent("/launch")[0]["task"])["name"]
    with _turn:
        return case.run(SkyJobExitCodeSensor, cluster="warm", job_name=name, **options)


def is_gone(case):
    return (case.rig.status(case.cluster), case.rig.on_cloud(case.cluster)) == (None, None)


def test_the_result_from_two_nodes_is_rank_0s(case):
    result = on_warm(case, scripts.rank_1_prints_last(case))
    assert [line for line in case.output() if line] == ["rank 0 is done", "rank 1 is done"]
    assert (result["status"], result["result"]) == ("SUCCEEDED", 0)


def test_a_large_result_that_is_the_jobs_last_act_arrives_whole(case):
    result = on_warm(case, f"[ $SKYPILOT_NODE_RANK = 0 ] || exit 0\n{scripts.PRINT_LARGE}")["result"]
    assert (len(result), result == scripts.LARGE) == (len(scripts.LARGE), True)


def test_a_bar_a_long_line_and_a_traced_secret_as_ray_forwards_them(case):
    run = """
        [ $SKYPILOT_NODE_RANK = 0 ] || exit 0
        python3 -c 'print("A" * 100_000)'
        python3 -c 'for i in range(20000): print(f"\\r{i}", end="")'
        echo; set -x; : "$KEY"; set +x; sleep 3
    """
    options = {"cluster": "warm", "spec": {"run": run}, "num_nodes": 2, "secrets": {"KEY": "pa55'w0rd-long"}}
    # In a saved log, a redraw that Ray has read alone looks like any line. How many there are depends on the load.
    for logs, most in (("live", 30), ("final", 300)):
        case.log.lines.clear()
        with _turn:
            case.run(SkyClusterJobOperator, logs=logs, **options)
        output = case.output()
        assert output[0].endswith("A [line cut at 32,000 characters]")
        assert (len(output) < most, "19999" in output, "+ : '***'" in output) == (True, True, True), output[1:40]


def test_the_failing_nodes_exit_code_comes_first(case):
    with pytest.raises(SkyJobFailedError, match=r"(?s)ended FAILED.*no space left"):
        on_warm(case, scripts.RANK_1_FAILS)
    assert exit_codes(case, allowed_exit_codes=[7, 137]) == [7, 137]


def test_a_job_that_is_killed_on_every_node_has_137_for_each(case):
    with pytest.raises(SkyJobFailedError) as raised:
        on_warm(case, "echo allocating; kill -KILL $$")
    assert "StopIteration" not in f"{raised.value}\n{case.log.text}"
    assert "137" in str(raised.value).splitlines()[0].partition("ended")[2]
    assert exit_codes(case, allowed_exit_codes=[137]) == [137, 137]


def test_skylet_jobs_succeed_fail_and_skip_through_a_tunnel(case):
    options = {"sky_conn_id": case.connect_to_skylet("warm"), "skip_on_exit_code": 99}
    result = case.run(SkyletJobOperator, command="whoami; echo ::sky-result::$N", envs={"N": 4}, **options)
    assert (result["result"], result["exit_codes"], case.output()) == (4, [0], ["node"])
    with pytest.raises(SkyJobFailedError, match="exit code 3"):
        case.run(SkyletJobOperator, command="exit 3", deferrable=True, **options)
    with pytest.raises(AirflowSkipException):
        case.run(SkyletJobOperator, command="exit 99", **options)


def test_uploads_and_a_bucket_reach_a_cluster_that_goes_with_its_task(case):
    result = case.run(SkyClusterJobOperator, **uploads.options(case))
    assert is_gone(case)
    assert result["result"] == uploads.EXPECTED


def test_a_task_defers_while_its_machines_are_provisioned(case):
    spec = {"run": case.script("echo ::sky-result::1")}
    task = case.task(SkyClusterJobOperator, cluster=case.name, down=True, spec=spec, deferrable=True)
    deferred, first_step = threading.Event(), task.execute

    def watched(context):
        try:
            return first_step(context)
        except TaskDeferred:
            deferred.set()
            raise

    task.execute = watched
    with case.rig.provisioning_held(case.name):
        running = case.start(task)
        case.wait_for(lambda: case.rig.status(case.name) == "INIT", "provisioning to begin", running)
        without_machines = deferred.wait(90) and not case.rig.on_cloud(case.name)
    assert (running.result()["result"], len(case.runs), is_gone(case)) == (1, 1, True)
    assert without_machines


def test_a_lost_worker_fails_the_task_and_its_cluster_is_taken_down(case):
    task = case.start(case.task(SkyClusterJobOperator, spec={"run": case.script(hold=True)}, num_nodes=2))
    case.wait_for(lambda: len(case.runs) == 2 and "is RUNNING" in case.log.text, "both nodes to run", task)
    case.rig.cloud.terminate(case.rig.on_cloud(case.cluster), True)
    with pytest.raises(SkyError, match=r"has lost a node|ended FAILED"):  # Ray's driver may notice first
        task.result()
    assert is_gone(case)


def test_a_kept_cluster_that_has_lost_a_worker_is_listed_by_the_reaper_and_started_by_the_retry(case):
    def attempt(number):
        options = {"cluster": case.name, "spec": {"run": case.script(hold=True)}, "num_nodes": 2, "deferrable": True}
        task = case.task(SkyClusterJobOperator, **options)
        return case.start(task, run_id=case.name, try_number=number, max_tries=1)

    task = attempt(1)
    case.wait_for(lambda: len(case.runs) == 2 and "is RUNNING" in case.log.text, "both nodes to run", task)
    case.rig.cloud.terminate(case.rig.on_cloud(case.name), True)
    with pytest.raises(SkyError, match=r"has lost a node|ended FAILED"):
        task.result()
    case.raw.call("/status", cluster_names=[case.name], all_users=True, refresh="FORCE")
    listed = reap(Connector(BackendRef(case.conn_id)), False, where_every_task_is("failed"), case.log)
    assert [(it["status"], it["run_id"]) for it in listed if it["cluster"] == case.name] == [("INIT", case.name)]

    # Once the cluster is whole again, Ray may run the lost rank anew. Then the first job is the one to wait for.
    retry = attempt(2)
    case.wait_for(lambda: re.search(r"Attaching to try 1's job 1|Launched job 2", case.log.text), "a job", retry)
    case.release()
    returned = retry.result()
    jobs = {it["job_id"]: it["status"] for it in case.raw.call("/queue", cluster_name=case.name, all_users=True)}
    assert ([job_id for job_id in jobs if jobs[job_id] == "SUCCEEDED"], max(jobs)) == ([max(jobs)], returned["job_id"])
    [record] = case.raw.call("/status", cluster_names=[case.name], all_users=True)
    assert (len(case.sent("/start")), record["autostop"], record["to_down"]) == (1, 60, False)
    case.raw.call("/down", cluster_name=case.name)


def test_cancelling_the_second_start_of_a_job_stops_the_first(case):
    spec = {
        "run": once(case.script(hold=True), uuid.uuid4().hex),
        "envs": {"SKYPILOT_TASK_ID": "sky-managed-now_job_7-0"},
    }
    spec["num_nodes"] = 2  # or the two might go to different machines
    with _turn:
        first = case.start(case.task(SkyClusterJobOperator, cluster="warm", spec=spec))
        case.wait_for(lambda: len(case.runs) == 2, "the job to run", first)
        second = case.start(case.task(SkyClusterJobOperator, task_id="again", cluster="warm", spec=spec))
        case.wait_for(lambda: case.log.text.count("started this job again") == 2, "the second start", first, second)
        rows = case.raw.call("/queue", cluster_name="warm", all_users=True)
        case.raw.call("/cancel", cluster_name="warm", job_ids=[max(it["job_id"] for it in rows)])
    with pytest.raises(SkyJobFailedError):
        first.result()
    assert len(case.runs) == 2
