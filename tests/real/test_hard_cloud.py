"""The operators on a server that is slow, has lost a log or a launch, or has an admin policy."""

import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest
from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowFailException

from airflow_sky.connections.connector import Connector
from airflow_sky.errors import SkyJobFailedError, SkyUnavailableError
from airflow_sky.hooks import SkyHook
from airflow_sky.jobs.backends.base import BackendRef
from airflow_sky.operators import SkyClusterJobOperator, SkyJobOperator, SkyPoolApplyOperator, SkyPoolDownOperator
from airflow_sky.reaper.reap import reap
from airflow_sky.sandbox.plugin.layout import Layout
from airflow_sky.sensors import SkyPoolSensor
from tests.support.held_launch import hold_launches
from tests.support.tasks import execute, where_every_task_is
from tests.support.virtual_time import Recorder
from tests.support.waiting import wait_for

POLICY = """
import sky

class Policy(sky.AdminPolicy):
    @classmethod
    def validate_and_mutate(cls, request):
        wanted = request.task.envs.get("POLICY", "")
        if "drop" in wanted:
            request.task._metadata = {}
        if "rename" in wanted:
            request.task.name = "renamed"
        return sky.MutatedUserRequest(request.task, request.skypilot_config)
"""


def task(kind, **options):
    return kind(task_id="task", dag=DAG("dag"), **options)


@pytest.fixture
def slow(sky_sandbox):
    sky_sandbox.set(provision_delay=22)
    yield
    sky_sandbox.set(provision_delay=0)


@pytest.fixture
def policy(sky_sandbox):
    layout = Layout(sky_sandbox.directory)
    config = layout.home / ".sky/config.yaml"
    before = config.read_text()
    (layout.lib / "test_policy.py").write_text(POLICY)
    config.write_text(f"{before}admin_policy: test_policy.Policy\n")
    yield
    config.write_text(before)


def test_two_nodes_that_are_slow_to_come_hold_no_worker_and_give_rank_0s_result(slow, proxy, sky_sandbox, logged):
    run = "sleep $SKYPILOT_NODE_RANK; echo ::sky-result::$SKYPILOT_NODE_RANK"
    job = task(SkyClusterJobOperator, spec={"run": run}, num_nodes=2, deferrable=True, poll_interval=1)
    assert (execute(logged(job))["result"], job.deferrals) == (0, ["LaunchTrigger", "JobTrigger"])
    assert (proxy.count("/launch"), proxy.count("/down")) == (1, 1)


@pytest.mark.full
def test_a_result_whose_log_skypilot_has_cleaned_up_is_unknown(raw, proxy, sky_sandbox):
    def attempt(number, **options):
        job = task(SkyJobOperator, spec="run: echo ::sky-result::1", poll_interval=1, **options)
        return execute(job, run_id="cleaned", try_number=number, max_tries=2)

    first = attempt(1)
    change_job_table(sky_sandbox, "UPDATE spot SET logs_cleaned_at = 1e9 WHERE spot_job_id = ?", first["job_id"])
    assert attempt(2, deferrable=True) == {key: first[key] for key in first.keys() - {"result", "results"}}
    with pytest.raises(AirflowFailException, match="never saved or has cleaned up"):
        attempt(3, expect_result=True)
    assert (first["result"], proxy.count("/jobs/launch")) == (1, 1)


def change_job_table(sandbox, statement, *values):
    with closing(sqlite3.connect(Layout(sandbox.directory).home / ".sky/spot_jobs.db", timeout=60)) as db, db:
        db.execute(statement, values)


@pytest.mark.full
def test_a_retry_finds_a_managed_job_whose_metadata_a_policy_has_dropped(policy, raw, proxy):
    def attempt(number):
        job = task(SkyJobOperator, spec="run: 'true'", envs={"POLICY": "drop"}, logs="off", poll_interval=1)
        return execute(job, run_id="dropped", try_number=number, max_tries=1)["job_id"]

    assert (job_id := attempt(1), proxy.count("/jobs/launch")) == (attempt(2), 1)
    assert "airflow_sky" not in raw.rows(job_id)[0]["metadata"]


@pytest.mark.full
@pytest.mark.parametrize("wanted", ["rename", "drop", "drop rename"])
def test_a_clusters_job_that_a_policy_has_changed_is_seen_to_its_end(policy, warm_cluster, logged, wanted):
    job = task(SkyClusterJobOperator, cluster="warm", spec="run: 'true'", envs={"POLICY": wanted}, poll_interval=1)
    returned = execute(logged(job))
    assert (returned["status"], returned["name"] == "renamed") == ("SUCCEEDED", "rename" in wanted)
    assert "some guarantees are off" in logged.text


@pytest.fixture(params=[None, "lost"], ids=["cluster", "pool"])
def pool(request, proxy):
    if request.param:
        execute(task(SkyPoolApplyOperator, sky_pool=request.param, spec="setup: 'true'", workers=1))
        execute(task(SkyPoolSensor, sky_pool=request.param, poke_interval=1))
    yield request.param
    if request.param:
        execute(task(SkyPoolDownOperator, sky_pool=request.param))


@pytest.mark.full
@pytest.mark.parametrize("ours", [True, False], ids=["by our cancel", "by the reaper"])
def test_a_launch_that_skypilot_sends_after_the_jobs_cancel_is_stopped(pool, raw, sky_sandbox, tmp_path, ours):
    def reaped(cancel):
        found = reap(Connector(BackendRef("skypilot_default")), cancel, where_every_task_is("running"), Recorder())
        return [(it["job_id"], it["status"], it["cancelled"]) for it in found]

    def is_running():
        beat.unlink(missing_ok=True)
        time.sleep(3)
        return beat.exists()

    beat, envs, log = tmp_path / "beat", {"HOLD": str(tmp_path)}, Recorder()
    spec = {"run": f"for _ in $(seq 400); do touch {beat}; sleep 0.5; done"}
    hold_launches(sky_sandbox.status().url, (layout := Layout(sky_sandbox.directory)).home, layout.lib)
    with ThreadPoolExecutor() as threads:
        job = task(SkyJobOperator, spec=spec, envs=envs, sky_pool=pool, logs="off", poll_interval=1)
        watching = threads.submit(execute, job)
        wait_for((tmp_path / "held").exists, "the controller to begin the launch")
        job_id = raw.call("/jobs/queue/v2", all_users=True)["jobs"][0]["job_id"]
        cancel = threads.submit(log(SkyHook()).cancel if ours else partial(raw.call, "/jobs/cancel"), job_ids=[job_id])
        wait_for(lambda: "has stopped" in log.text if ours else raw.rows(job_id)[0]["end_at"], "the job's end")
        (tmp_path / "go").touch()
        cancel.result()
        assert isinstance(watching.exception(), SkyJobFailedError)
    if ours:
        time.sleep(20)  # in which the command would start
    else:
        wait_for(is_running, "the command to run, though its job has ended")
        assert (reaped(False), is_running()) == ([(job_id, "CANCELLED", False)], True)
        assert reaped(True) == [(job_id, "CANCELLED", True)]
        wait_for(lambda: not is_running(), "the command to stop", timeout=30)
    assert (is_running(), reaped(False)) == (False, [])


@pytest.mark.full
def test_a_pool_with_local_files_says_that_it_needs_an_object_store(sky_sandbox, tmp_path, logged):
    (tmp_path / "model").write_text("one")
    execute(logged(task(SkyPoolApplyOperator, sky_pool="files", spec="workdir: .", base_dir=tmp_path, workers=1)))
    assert "only through an object store" in logged.text
    execute(task(SkyPoolSensor, sky_pool="files", poke_interval=1))
    with pytest.raises(AirflowFailException, match="this server has no object store"):
        execute(task(SkyPoolApplyOperator, sky_pool="files", workers=2))
    execute(task(SkyPoolDownOperator, sky_pool="files"))
    assert SkyHook().pool_status("files") == []


@pytest.mark.full
def test_a_cluster_whose_autodown_is_off_is_left_to_the_reaper(raw, proxy, monkeypatch):
    def autostop():
        return [it["autostop"] for it in raw.call("/status", cluster_names=["no-autodown"], all_users=True)]

    monkeypatch.setenv("AIRFLOW__SKYPILOT__DEPLOYMENT", "no-autodown")
    proxy.on("/down", lambda exchange: exchange.reply(403, {"detail": "not today"}), times=1)
    options = {"cluster": "no-autodown", "down": True, "idle_minutes": -1, "poll_interval": 1}
    execute(task(SkyClusterJobOperator, spec="run: 'true'", **options))
    assert (
        reap(Connector(BackendRef("skypilot_default")), True, where_every_task_is("running"), Recorder()),
        autostop(),
    ) == (
        [],
        [-1],
    )
    [found] = reap(Connector(BackendRef("skypilot_default")), True, where_every_task_is("success"), Recorder())
    assert (found["cluster"], found["job_id"], found["cancelled"], autostop()) == ("no-autodown", None, True, [])


@pytest.mark.full
def test_a_tasks_own_cluster_stays_for_the_retry_that_reads_its_result(raw, proxy, monkeypatch, tmp_path):
    def attempt(number):
        spec = {"run": f"echo ran >> {tmp_path}/runs; echo ::sky-result::1"}
        options = {"cluster": "unread", "down": True, "expect_result": True, "retries": 1, "poll_interval": 1}
        return execute(task(SkyClusterJobOperator, spec=spec, **options), run_id="r", try_number=number, max_tries=1)

    def autostop():
        return [it["autostop"] for it in raw.call("/status", cluster_names=["unread"], all_users=True)]

    monkeypatch.setenv("AIRFLOW__SKYPILOT__RETRY_TIMEOUT", "5")
    proxy.on("/logs", lambda exchange: exchange.reply(200, ""))
    with pytest.raises(SkyUnavailableError, match="A retry reads it again"):
        attempt(1)
    assert autostop() == [10 + 5 + 1]
    proxy.heal()
    assert (attempt(2)["result"], (tmp_path / "runs").read_text(), autostop()) == (1, "ran\n", [])
