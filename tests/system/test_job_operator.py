"""SkyJobOperator's results, in a real Airflow. What it does under faults is in test_faults.py."""

import pytest

from tests.support.case import both_modes
from tests.support.environments import sky_release
from tests.support.waiting import wait_for

pytestmark = pytest.mark.side_by_side


@both_modes
def test_success(case, deferrable):
    case.airflow.set_variable(case.name, "planted-value")
    case.start(
        spec={"run": case.script(r"printf '\e[31m%s\e[0m %s\n' $DAY $KEY", "echo done", hold=True)},
        envs={"DAY": "{{ run_id }}"},
        secrets={"KEY": f"{{{{ var.value.{case.name} }}}}"},
        sky_resources={"accelerators": "H100:8"},
        user_id="team-a",
        deferrable=deferrable,
    )
    wait_for(lambda: case.output() == ["run ***"], "the job's output while it runs", interval=1)
    [job] = case.jobs()
    url = f"{case.proxy.url}/dashboard/jobs/{job['job_id']}"
    assert case.state() == ("deferred" if deferrable else "running")
    assert case.task_api("GET", "/links")["extra_links"] == {"SkyPilot job": url}
    assert case.xcom("job_id") == job["job_id"]
    assert (job["user_hash"], job["owner"]["deployment"], job["owner"]["task_id"]) == ("team-a", "tests", "job")
    assert "H100:8" in job["resources"]

    case.release()
    assert case.wait_for_end() == "success"
    returned = case.xcom()
    assert min(returned.pop(key) for key in ("duration", "queue_time", "cost")) > 0
    assert returned.pop("cluster").endswith(f"-{job['job_id']}")
    assert "H100:8" in returned.pop("resources")
    assert returned == {
        **{"job_id": job["job_id"], "job_ids": [job["job_id"]], "name": job["job_name"], "url": url},
        **{"status": "SUCCEEDED", "exit_codes": [0], "recoveries": 0, "result": None, "results": [None]},
        **{"outputs": {}, "cached": False, "cost_is_estimate": False},
    }
    assert (case.xcom("status"), case.output(), case.runs) == ("SUCCEEDED", ["run ***", "done"], 1)
    assert case.task_api("GET", "/links")["extra_links"] == {"SkyPilot job": url}
    assert "sky-payload" not in case.log()


@both_modes
def test_a_failed_stage(case, deferrable):
    stages = [{"name": name, "run": run} for name, run in (("a", "echo A"), ("b", "echo B; exit 3"), ("c", "echo C"))]
    case.start_dag(f"""
        job = SkyJobOperator(task_id="job", spec={stages!r}, deferrable={deferrable}, skip_on_exit_code=99)
        job >> task(lambda: None, task_id="after")()
    """)
    assert (case.wait_for_end(), case.wait_for_end("after")) == ("failed", "upstream_failed")
    error = case.error()
    assert f"SkyJobFailedError: Job {case.xcom('job_id')} " in error
    assert "FAILED in stage b (2 of 3) with exit code 3.\nReason: " in error
    assert ") B" in error.partition("Last log lines:")[2]
    assert (case.output(), case.xcom("exit_codes")) == (["A", "B"], [3])


@both_modes
def test_skip(case, deferrable):
    case.start(spec="run: exit 99", skip_on_exit_code=[98, 99], deferrable=deferrable, logs="off")
    assert case.wait_for_end() == "skipped"
    assert case.proxy.count("/jobs/logs") == (sky_release() < "0.14")  # before that, only the log has the code


@pytest.mark.full
def test_a_failed_setup(case):
    case.start(spec={"setup": "echo no such package; exit 99", "run": "true"}, skip_on_exit_code=99)
    assert case.wait_for_end() == "failed"
    assert "FAILED_SETUP with exit code 99" in case.error()
    assert "no such package" in case.error()


def test_cancelled_in_skypilot(case):
    case.start(spec={"run": case.script(hold=True)}, logs="off")
    case.wait_for_runs()
    case.wait_for_statuses("RUNNING")
    case.raw.call("/jobs/cancel", job_ids=[case.jobs()[0]["job_id"]])
    assert case.wait_for_end() == "failed"
    assert "ended CANCELLED. It was cancelled outside this task." in case.error()


@pytest.mark.full
def test_on_a_pool_as_a_user(case):
    case.raw.apply_pool("warm", setup="echo from the pool > ~/mark")
    case.start(spec={"run": "cat ~/mark"}, sky_pool="warm", user_name="b@example.com")
    assert case.wait_for_end() == "success"
    [job] = case.jobs()
    assert (job["pool"], job["user_name"], case.output()) == ("warm", "b@example.com", ["from the pool"])
    case.raw.call("/jobs/pool_down", pool_names=["warm"])


def test_bad_input_uses_no_retry(case):
    case.start(spec="run: 'true'", user_id="ml@example.com", retries=3)
    assert (case.wait_for_end(), case.column("try_number"), case.proxy.seen) == ("failed", 1, [])
    assert "would be dropped by SkyPilot" in case.error()


def test_the_connection_test(case):
    body = {"connection_id": "form", "conn_type": "skypilot", "host": case.proxy.url}
    reply = case.airflow.api("POST", "/connections/test", body)
    assert (reply["status"], reply["message"][:28]) == (True, f"Connected to SkyPilot {sky_release()}")
