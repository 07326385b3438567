"""Once a job runs, no trouble of Airflow's ends it, and no end of its task leaves it running."""

import datetime
import json
import time

import pytest

from tests.support.case import RUN_ID, matrix
from tests.support.waiting import wait_for

pytestmark = pytest.mark.side_by_side
MANAGED = ("managed-blocking", "managed-deferred")


def expect_untouched(case):
    case.release()
    case.expect("success", 1, "SUCCEEDED")
    assert (case.column("try_number"), case.proxy.count("/jobs/cancel")) == (1, 0)


@matrix("", variants=MANAGED)
def test_token_rotated(case, variant):
    """The old token is revoked before the connection has the new one."""
    tokens = case.use(variant).require_token("old-token")
    case.run(case.script(after="echo last", hold=True), logs="live")
    case.wait_until_watching()
    tokens[:] = ["new-token"]
    wait_for(lambda: case.proxy.refusals >= 2, "the refusals")
    case.set_token("new-token")
    expect_untouched(case)
    assert (case.output(), "new-token" in str(case.records())) == (["last"], False)


@pytest.mark.full
def test_the_vault_fails_for_a_minute_as_the_trigger_starts_and_as_the_task_resumes(case):
    connection = case.put_in_vault(f"{case.name}_sky", json.dumps({"conn_type": "skypilot", "host": case.proxy.url}))
    variable = case.put_in_vault(case.name, "planted-value")
    sealed = [path.with_suffix(".down") for path in (connection, variable)]
    case.proxy.on("/jobs/launch", lambda it: ([path.touch() for path in sealed], it.forward()), times=1)
    reference = f"{{{{ var.value.{case.name} }}}}"
    script = case.script("echo $KEY", hold=True)
    case.use("managed-deferred").run(script, logs="live", sky_conn_id=connection.name, envs={"KEY": reference})
    for phase in ("Could not read the connection", "Could not render the task's templates"):
        case.wait_for_log(phase)
        time.sleep(55)
        for path in sealed:
            path.unlink()
        if "connection" in phase:
            case.wait_until_watching()
            for path in sealed:
                path.touch()
            case.release()
    expect_untouched(case)
    assert case.output() == ["planted-value"]


@pytest.mark.full
def test_a_connection_that_the_triggerer_cannot_see(case):
    connection = case.put_in_vault(case.name + "_sky", json.dumps({"conn_type": "skypilot", "host": case.proxy.url}))
    connection.with_suffix(".team").touch()
    case.start_dag(f"""
        common = dict(sky_conn_id={connection.name!r}, deferrable=True)
        SkyJobOperator(task_id="job", spec={{"run": {case.script("echo first", hold=True)!r}}}, **common)
        SkyJobStatusSensor(task_id="sensor", job_name="{{{{ var.value.{case.name} }}}}", poke_interval=2, **common)
    """, trigger=False)  # fmt: skip
    case.airflow.set_variable(case.name, case.job_name())
    case.trigger()
    case.wait_for_log("waits for job")
    case.wait_for_log("The task waits on its worker", task="sensor")
    expect_untouched(case)
    assert (case.output(), case.wait_for_end("sensor")) == (["first"], "success")


@pytest.mark.full
def test_a_scheduler_that_does_not_adopt_the_last_try(case):
    """A new scheduler takes the state away from such a task, as here."""
    case.use("managed-blocking").run(case.script(hold=True))
    case.wait_until_watching()
    worker = case.worker()
    case.airflow.sql("UPDATE dag_run SET state = 'failed' WHERE dag_id = %s", case.name)  # so that it is not rerun yet
    case.airflow.sql("UPDATE task_instance SET state = NULL WHERE dag_id = %s", case.name)
    wait_for(lambda: not worker.is_running(), "the worker to end")
    case.airflow.sql("UPDATE dag_run SET state = 'running' WHERE dag_id = %s", case.name)
    case.wait_for_log("Attaching to try 1's job")
    case.release()
    case.expect("success", 1, "SUCCEEDED")


@pytest.mark.full
def test_a_retry_policy_that_overrules_the_retry(case):
    case.start_dag(f"""
        from airflow.sdk.definitions.retry_policy import RetryDecision, RetryPolicy

        class Never(RetryPolicy):
            def evaluate(self, *arguments, **more):
                return RetryDecision.fail()

        spec = {{"run": {case.script(hold=True)!r}}}
        SkyJobOperator(task_id="job", spec=spec, retries=3, retry_policy=Never(), logs="off")
    """)
    case.use("managed-blocking").wait_until_watching()
    case.signal_worker("SIGTERM")
    case.expect("failed", 1, "CANCELLED")
    assert case.column("try_number") == 1


@pytest.mark.full
def test_a_person_cancels_the_job_that_a_retry_has_attached_to(case):
    case.use("managed-blocking").run(case.script(hold=True), retries=1)
    case.wait_until_watching()
    case.signal_worker("SIGKILL")
    case.wait_for_log("Attaching to try 1's job")
    case.raw.call("/jobs/cancel", job_ids=[case.jobs()[0]["job_id"]])
    case.expect("failed", 1, "CANCELLED")
    assert "cancelled outside this task" in case.error()


@pytest.mark.full
def test_a_retry_does_not_attach_to_a_job_whose_cancel_does_not_show_yet(case):
    case.use("managed-blocking").run(case.script(hold=True), retries=1)
    case.wait_until_watching()
    job_id, asked = case.jobs()[0]["job_id"], []

    def cancel_first(exchange):
        if "all_status" in exchange.path and not asked:
            asked.append(case.raw.call("/jobs/cancel", job_ids=[job_id]))
        exchange.forward()

    case.proxy.on("/api/status", cancel_first)
    case.signal_worker("SIGKILL")
    case.wait_for_runs(2)
    case.release()
    case.expect("success", 2, "CANCELLED", "SUCCEEDED")
    assert "Attaching" not in case.log()


@pytest.mark.parametrize(
    "end",
    [
        "killed on its last try",
        *(pytest.param(it, marks=pytest.mark.full) for it in ("marked between tries", "run failed between tries")),
    ],
)
def test_the_listener_cancels(case, end):
    case.listened_to, retries = True, int("between" in end)
    case.use("managed-blocking").run(case.script(hold=True), retries=retries, retry_delay=datetime.timedelta(hours=1))
    case.wait_until_watching()
    case.signal_worker("SIGKILL")
    if retries:
        case.wait_for_state("up_for_retry")
        time.sleep(60)
        assert case.statuses() == ["RUNNING"]
    if end.startswith("marked"):
        case.mark("success")
    elif end.startswith("run"):
        case.airflow.api("PATCH", f"/dags/{case.name}/dagRuns/{RUN_ID}", {"state": "failed"})
    case.wait_for_statuses("CANCELLED", timeout=240)


@pytest.mark.full
def test_the_listener_takes_down_a_cluster_that_was_the_tasks_own(case):
    case.listened_to = True
    case.use("managed-blocking").start("SkyClusterJobOperator", spec={"run": case.script(hold=True)}, logs="off")
    case.wait_until_watching()
    cluster = case.xcom("_sky_job")["target"]["cluster"]
    assert cluster in case.sandbox.status().clusters
    case.signal_worker("SIGKILL")
    wait_for(lambda: cluster not in case.sandbox.status().clusters, "the cluster to go", interval=2)


@pytest.mark.full
def test_a_dags_own_delimiters_and_default_arguments(case):
    case.airflow.set_variable(f"{case.name}_token", "planted-in-envs")
    case.airflow.set_variable(case.name, "planted'in secrets")
    script = case.script('echo $RUN $TOKEN; set -x; : "$KEY"; set +x', hold=True)
    options = {"jinja_environment_kwargs": {"variable_start_string": "[[", "variable_end_string": "]]"}}
    case.start_dag(
        f"""
        envs = {{"RUN": "[[ run_id ]]", "TOKEN": "[[ var.value.{case.name}_token ]]"}}
        job = SkyJobOperator(
            task_id="job", spec={{"run": {script!r}}}, envs=envs, secrets={{"KEY": "[[ var.value.{case.name} ]]"}},
            deferrable=True,
        )
        job >> SkyCancelOperator(task_id="cancel", job_id=job.output, default_args={{"sky_pool": "everyones"}})
        """,
        **options,
    )
    wait_for(lambda: len(case.output()) >= 2, "the job's output while it runs", interval=1)
    assert (case.state(), case.output()[:2]) == ("deferred", ["run ***", "++ : '***'"])
    case.release()
    assert (case.wait_for_end("cancel"), "planted" in str(case.records(None))) == ("success", False)


@pytest.mark.full
def test_deferred_sensors_heed_never_fail_and_silent_fail(case):
    case.start_dag("""
        common = dict(job_name="later", deferrable=True, poke_interval=2)
        SkyJobStatusSensor(task_id="never", never_fail=True, **common)
        SkyJobStatusSensor(task_id="silent", silent_fail=True, **common)
    """)
    for task in ("never", "silent"):
        case.wait_for_state("deferred", task=task)
    case.proxy.on("/jobs/queue/v2", lambda exchange: exchange.reply(403, {"detail": "Forbidden"}))
    case.wait_for_log("as it has silent_fail", task="silent")
    assert (case.wait_for_end("never"), case.state("silent")) == ("skipped", "deferred")
    case.airflow.mark(case.name, case.run_id, "silent", "failed")


@matrix("", variants=("managed-blocking", "managed-deferred", "skylet-deferred"))
def test_a_bar_and_a_long_line(case, variant):
    script = """
        python3 -c 'print("A" * 3_000_000)'
        python3 -c 'for i in range(60000): print(f"\\r{i}", end="")'
    """
    case.use(variant).run(script, logs="final" if variant == "managed-blocking" else "live")
    assert case.wait_for_end() == "success"
    output = case.output()
    assert output[0].endswith("A [line cut at 32,000 characters]")
    assert (len(output) < 20, output[-1]) == (True, "59999")


@pytest.mark.full
def test_no_deferred_task_loses_the_end_of_its_log(case):
    case.start_dag("""
        spec = {"run": "seq 400; echo ::sky-result::$N"}
        envs = [{"N": number} for number in range(8)]
        SkyJobOperator.partial(task_id="job", spec=spec, deferrable=True).expand(envs=envs)
        SkyJobOperator(task_id="bulk", spec={"run": "seq 200000; echo ::sky-result::7"}, deferrable=True)
    """)
    assert case.wait_for_run(900) == "success"
    assert sorted(map(int, case.output())) == sorted([*range(1, 401)] * 8)
    assert (case.output("bulk"), case.xcom("result", "bulk")) == ([str(n) for n in range(1, 200_001)], 7)
    assert "more than a triggerer may copy" in case.log("bulk")
