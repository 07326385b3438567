"""The promise in short, for every release of Airflow and SkyPilot. `make test-versions` runs it on each."""

import datetime
import json

import pytest

from tests.support.environments import sky_release
from tests.support.waiting import wait_for
from tests.support.web import web_server

pytestmark = pytest.mark.full
side_by_side = pytest.mark.side_by_side


@side_by_side
def test_attach_after_a_killed_worker(case):
    if case.airflow.version == (3, 0):
        pytest.skip("Airflow 3.0 does not retry a task whose process is killed")
    case.use("managed-blocking").run(case.script(hold=True), retries=1)
    case.wait_until_watching()
    case.signal_worker("SIGKILL")
    case.wait_for_log("Attaching to try 1's job")
    case.release()
    case.expect("success", 1, "SUCCEEDED")


@side_by_side
def test_clear_while_deferred(case):
    case.use("managed-deferred").run(case.script(hold=True))
    case.wait_until_watching()
    case.clear()
    case.wait_until_watching(runs=2)
    case.wait_for_statuses("CANCELLED", "RUNNING")
    case.release()
    case.expect("success", 2, "CANCELLED", "SUCCEEDED")


@side_by_side
@pytest.mark.parametrize("mode", ["blocking", "deferred"])
def test_marked_failed(case, mode):
    case.use(f"managed-{mode}").run(case.script(hold=True), retries=1)
    case.wait_until_watching()
    case.mark("failed")
    case.expect("failed", 1, "CANCELLED")


@side_by_side
def test_the_lists_of_mapped_tasks_stay_in_step(case):
    (store := case.airflow.home / "store").mkdir(exist_ok=True)
    extra = json.dumps({"store": f"file://{store}"})
    case.connect(f"{case.name}_store", conn_type="skypilot", host=case.proxy.url, extra=extra)
    case.start_dag(f"""
        stored = {{"outputs": {{"model": "~/model"}}, "sky_conn_id": "{case.name}_store"}}

        @task.sky(deferrable=True, **stored)
        def trial(rate):
            import os
            with open(os.path.expanduser("~/model"), "w") as model:
                model.write(str(1 / rate))
            return {{"loss": rate}} if rate > 1 else None

        run = "echo $N > ~/model; echo ::sky-result::$N; exit $((N % 2 * 99))"
        shards = SkyClusterJobOperator.partial(
            task_id="shard", cluster="warm", spec={{"run": run}}, skip_on_exit_code=99, **stored
        ).expand_kwargs(task(lambda: [{{"envs": {{"N": 1}}}}, {{"envs": {{"N": 2}}}}], task_id="numbers")())

        @task(trigger_rule="all_done")
        def job(summaries, values, models, statuses):
            def read(url):
                return url and open(url.removeprefix("file://")).read().strip()

            assert len(summaries) == len(values) == len(models) == len(statuses)
            return [
                [it | {{"outputs": read(it["outputs"].get("model")), "cost": type(it["cost"]).__name__}}, *others]
                for it, *others in zip(summaries, values, map(read, models), statuses)
            ]

        trials = trial.expand(rate=[1, 0, 2])
        job(trials["summary"], trials, trials["outputs.model"], trials["status"])
        job(*(shards.output[key] for key in ("summary", "result", "outputs.model", "status")))
        SkyClusterJobOperator(
            task_id="merge", cluster="warm", spec="run: echo ::sky-result::$(ls ~/parts)", trigger_rule="all_done",
            inputs={{"~/parts": shards.output["outputs.model"]}}, sky_conn_id="{case.name}_store", expect_result=True,
        )
    """)
    case.wait_for_run(timeout=580)

    def summary(index, arguments, status, result, model):
        values = {"map_index": index, "arguments": arguments, "status": status, "result": result, "outputs": model}
        is_on_a_kept_cluster = "envs" in arguments
        values |= {"metrics": {}, "stopped": None}
        return values | {"cost": "float", "cost_is_estimate": is_on_a_kept_cluster, "cached": False, "fallback": None}

    assert case.xcom() == [
        [summary(0, {"rate": 1}, "SUCCEEDED", None, "1.0"), None, "1.0", "SUCCEEDED"],
        [summary(1, {"rate": 0}, "FAILED", None, None), None, None, "FAILED"],
        [summary(2, {"rate": 2}, "SUCCEEDED", {"loss": 2}, "0.5"), {"loss": 2}, "0.5", "SUCCEEDED"],
    ]
    assert case.xcom("result", task="merge") == 1
    skipped, second = case.xcom(task="job__1")
    assert (skipped[0], skipped[2]) == (summary(0, {"envs": {"N": 1}}, "SKIPPED", None, None), None)
    assert second == [summary(1, {"envs": {"N": 2}}, "SUCCEEDED", 2, "2"), 2, "2", "SUCCEEDED"]


@side_by_side
def test_codes_secrets_and_functions(case):
    case.airflow.set_variable(case.name, "planted-value")
    case.start_dag(f"""
        secrets = {{"KEY": "{{{{ var.value.{case.name} }}}}"}}
        SkyJobOperator(task_id="job", spec={{"run": "echo $KEY; exit 3"}}, secrets=secrets, deferrable=True)
        SkyJobOperator(task_id="skip", spec={{"run": "exit 99"}}, skip_on_exit_code=99, logs="off")
        SkyJobOperator(task_id="wrong", spec="run: [", retries=2)

        @task.sky(deferrable=True)
        def function(numbers, params) -> dict:
            return {{"sum": sum(numbers)}}

        function(task(lambda: [2, 4], task_id="numbers")())
    """)
    case.wait_for_run()
    assert (case.state(), case.xcom("exit_codes"), case.output()) == ("failed", [3], ["***"])
    assert "with exit code 3" in case.error()
    assert "planted-value" not in str(case.records(None))
    assert (case.state("skip"), case.state("wrong"), case.column("try_number", "wrong")) == ("skipped", "failed", 1)
    assert case.xcom("sum", "function") == 6


@side_by_side
def test_a_result_that_is_unknown_fails_what_reads_it(case):
    cleaned = "Task job(0) log has been cleaned at 2026-01-01 00:00:00.\n"
    case.proxy.on("/jobs/logs", lambda exchange: exchange.reply(200, cleaned))
    case.start_dag("""
        job = SkyJobOperator(task_id="job", spec="run: echo ::sky-result::1", logs="final", deferrable=True)
        task(lambda value: value, task_id="reader")(job.output["result"])
        task(lambda value: value, task_id="status")(job.output["status"])
    """)
    case.wait_for_run()
    assert (case.state(), "result" in case.xcom(), case.xcom(task="status")) == ("success", False, "SUCCEEDED")
    assert (case.state("reader"), "The result of task job is unknown" in case.log("reader")) == ("failed", True)


@side_by_side
def test_names_that_are_not_ascii(case):
    script = case.script("echo début", "echo ::sky-result::7", hold=True)
    case.put_in_vault("réseau", json.dumps({"conn_type": "skypilot", "host": case.proxy.url}))
    case.start_dag(f"""
        SkyJobOperator(task_id="entraîner", spec={{"run": {script!r}}}, deferrable=True)
        SkyJobOperator(task_id="job", spec={{"run": "true"}}, sky_conn_id="réseau", deferrable=True, logs="off")
    """)
    if case.airflow.version < (3, 4):
        wait_for(lambda: "#" in (case.xcom("_sky_log_cursor", "entraîner") or {}), "the cursor to be saved", 400, 1)
    else:
        case.wait_for_log("on its worker", task="entraîner")
    case.release()
    assert (case.wait_for_run(), case.xcom("result", "entraîner")) == ("success", 7)
    assert case.output("entraîner") == ["début"]


@side_by_side
def test_the_listener_cancels_what_a_killed_task_has_left(case):
    if case.airflow.version < (3, 0):
        pytest.skip("the listener needs Airflow 3")
    case.listened_to = True
    case.use("managed-blocking").run(case.script(hold=True), retries=1, retry_delay=datetime.timedelta(hours=1))
    case.wait_until_watching()
    case.signal_worker("SIGKILL")
    if case.wait_for_state("up_for_retry", "failed") != "failed":  # as it is at once on Airflow 3.0
        look = "from airflow_sky.compat.database import open_xcoms; print(list(open_xcoms('_sky_job', 0)))"
        assert case.name in case.airflow.command("-c", look, program="python")  # as a new scheduler would
        case.mark("failed")
    case.wait_for_statuses("CANCELLED", timeout=240)


@side_by_side
def test_a_job_in_a_loop_is_refused_before_its_launch(case):
    if case.airflow.version < (3, 4):
        pytest.skip("loops need Airflow 3.4")
    case.start_dag("""
        from airflow.sdk import task_group

        @task_group(prefix_group_id=False)
        def again():
            SkyJobOperator(task_id="job", spec={"run": "true"})

        again.loop(max_iterations=2)
    """)
    assert (case.wait_for_run(), case.jobs()) == ("failed", [])
    assert "cannot be in a task group's loop" in case.log()


@side_by_side
def test_a_pool_is_left_to_the_run_that_needs_it(case):
    script = "[ $AIRFLOW_CTX_DAG_RUN_ID = run ] || exit 0\n" + case.script(hold=True)
    case.start_dag(f"""
        up = SkyPoolApplyOperator(task_id="up", sky_pool="needed", spec={{"setup": "true"}}, workers=0)
        wait = SkyletJobOperator(task_id="wait", command={script!r}, sky_conn_id="skylet_default")
        up >> wait >> SkyPoolDownOperator(task_id="down", sky_pool="needed")
    """)
    case.wait_for_runs()
    case.airflow.trigger(case.name, "second", {})
    downs = "SELECT run_id, state FROM task_instance WHERE dag_id = %s AND task_id = 'down' AND end_date IS NOT NULL"
    assert wait_for(lambda: case.airflow.sql(downs, case.name), "a down", 400, 1) == [("second", "skipped")]
    case.release()
    assert (case.wait_for_run(), case.raw.call("/jobs/pool_status", pool_names=["needed"])) == ("success", [])


def test_the_pages_or_their_absence(new_case, airflow):
    said = airflow.command("plugins", "--output", "json")
    [ours] = [it for it in json.loads(said[said.index("[{") :]) if it["name"] == "skypilot"]
    assert bool(ours.get("external_views")) == (airflow.version >= (3, 1))
    assert f"SkyPilot {sky_release()}" in airflow.command("check", program="airflow-sky")
    if airflow.version >= (3, 1):
        with new_case("paged") as case, web_server(airflow, case.name) as web:
            airflow.set_variable(case.name, "planted-value")
            secrets = {"KEY": "{{ var.value.paged }}"}
            case.run_id = "manual__2026-01-01T00:00:00+00:00"
            spec = {"run": "exit 3", "resources": {"accelerators": "L4"}}
            case.start(spec=spec, secrets=secrets, wait_for_completion=False)
            case.wait_for_end()
            # An older SkyPilot's whole reason is advice to run its CLI, which is left out.
            facts = ["FAILED Job", "Infra Sandbox", "L4:1"] + ["user program failure"] * (sky_release() >= "0.14")
            assert "sky jobs logs" not in web.page(f"/task/paged/job/{{MAP_INDEX}}/{case.run_id}", *facts)
            web.page("/?dag=paged", "1 job", "Accelerator-hours", user="viewer")


def test_a_scheduled_sensor_does_not_pass_on_the_job_of_the_run_before(new_case, request):
    with new_case("scheduled") as case:

        def states():
            statement = "SELECT state FROM task_instance WHERE dag_id = %s ORDER BY run_id, task_id"
            return [state for (state,) in case.airflow.sql(statement, case.name)]

        def launch():
            case.raw.call("/launch", task="name: nightly\nrun: 'true'", cluster_name="warm")

        case.airflow.keep_schedules(request)
        launch()
        case.start_dag(
            """
            for name, how in {"deferred": {"deferrable": True}, "rescheduled": {"mode": "reschedule"}}.items():
                SkyJobStatusSensor(task_id=name, job_name="nightly", cluster="warm", poke_interval=15, **how)
            """,
            trigger=False,
            schedule="@daily",
            start_date=datetime.datetime(2026, 1, 1),
            end_date=datetime.datetime(2026, 1, 2),
            catchup=True,
            max_active_runs=1,
        )
        waiting = ["success", "success", "deferred", "up_for_reschedule"]
        wait_for(lambda: states() == waiting, "the second run to wait", 400, 1)
        launch()
        wait_for(lambda: states() == ["success"] * 4, "the second run to pass", 400, 1)
        found = case.airflow.sql("SELECT value FROM xcom WHERE dag_id = %s AND key = 'return_value'", case.name)
        assert len({case.airflow.xcom_value(value)["job_id"] for (value,) in found}) == 2
