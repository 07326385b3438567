"""What needs a real Airflow: a trigger's live log, and the reaper's view of task instances."""

import json
import re

import pytest

from tests.stock.case import airflow_cases
from tests.stock.rig.control import CONTROLLER
from tests.support.waiting import wait_for

pytestmark = pytest.mark.side_by_side


@pytest.fixture(scope="module")
def new_case(rig, warm):
    rig.start_controller()
    with airflow_cases() as new:
        yield new


def test_a_deferred_task_shows_its_log_while_the_job_runs(case):
    run = case.script("echo before", "echo after; echo ::sky-result::5", hold=True)
    case.start(spec={"run": run}, deferrable=True, logs="live")
    case.wait_for_state("deferred")
    case.wait_for_runs()
    case.wait_for_log(") before")
    assert (case.state(), case.output()) == ("deferred", ["before"])
    case.release()
    assert (case.wait_for_end(), case.output(), case.xcom()["result"]) == ("success", ["before", "after"], 5)


def test_the_reaper_cancels_the_jobs_of_killed_tasks(case):
    case.start_dag(f"""
        common = dict(spec={ {"run": case.script(hold=True)}!r}, logs="off")
        jobs = [SkyJobOperator(task_id="job", **common), SkyClusterJobOperator(task_id="on", cluster="warm", **common)]
        jobs >> SkyReapOperator(task_id="reap", cancel=True, trigger_rule="all_done")
    """)
    case.wait_for_runs(2)
    for task in ("job", "on"):
        case.signal_worker("SIGKILL", task=task)
    assert case.wait_for_end("reap") == "success"
    reaped = {(it["task_id"], it["cluster"], it["cancelled"]) for it in case.xcom(task="reap")}
    assert reaped == {("job", None, True), ("on", "warm", True)}
    on_warm = case.raw.call("/queue", cluster_name="warm", all_users=True)
    own = [job["status"] for job in on_warm if job["job_name"].startswith(case.name.replace("_", "-"))]
    assert (set(case.statuses()), own) == ({"CANCELLED"}, ["CANCELLED"])
    asked = [it.json()["cluster_name"] for it in case.proxy.seen if it.route in ("/queue", "/cancel")]
    assert not any(CONTROLLER in name for name in asked)


def test_a_later_shell_on_a_debug_cluster_runs_the_job_with_its_secret(case):
    case.airflow.set_variable(case.name, "planted-secret")
    (report := case.folder / "report").touch()
    report.chmod(0o666)
    spec, secrets = {"run": f"echo ${{#KEY}} $RATE >> {report}; exit 3"}, {"KEY": f"{{{{ var.value.{case.name} }}}}"}
    case.start_dag(
        f'SkyClusterJobOperator(task_id="job", cluster="warm", spec={spec}, secrets={secrets}, envs={{"RATE": 5}})'
    )
    assert case.wait_for_run() == "failed"
    said = case.airflow.command("debug", case.name, case.run_id, "job", program="airflow-sky")
    cluster, line = re.search(r"ssh (debug-\S+)\nRun the job: +(.*)", said).groups()
    try:
        case.raw.call("/exec", task=json.dumps({"run": f"env -i HOME=$HOME {line}"}), cluster_name=cluster)
        wait_for(lambda: report.read_text() == "14 5\n" * 2, "the job's line", 120)
    finally:
        case.raw.call("/down", cluster_name=cluster)
