"""Tasks that an earlier release has started finish under this code, after `pip install` on a running deployment."""

import signal
import subprocess
import sys

import pytest

from airflow_sky import __version__
from tests.support import services
from tests.support.airflow import Airflow
from tests.support.case import Case
from tests.support.environments import CLIENTS, PROJECT, run_uv
from tests.support.postgres import database
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.full, pytest.mark.timeout(1500)]

RELEASES = {"0.1.0": "c5d1636", "0.2.0": "ddaa198"}
TASKS = ("deferred", "retried", "function", "sensor")


@pytest.fixture(params=RELEASES)
def old_airflow(request, tmp_path, sky_sandbox, warm_cluster):
    (source := tmp_path / "release").mkdir()
    archive = subprocess.check_output(["git", "archive", RELEASES[request.param]], cwd=PROJECT)
    subprocess.run(["tar", "x"], input=archive, cwd=source, check=True)
    run_uv("venv", "--quiet", "--python", sys.executable, env := tmp_path / "env")
    run_uv("pip", "install", "--quiet", "--python", env, source, "apache-airflow==3.3.2", *CLIENTS)
    with database() as url:
        (home := tmp_path / "airflow").mkdir()
        airflow = Airflow(home, url, sky_sandbox.status().url, warm_cluster, programs=env / "bin")
        airflow.env["PYTHONPATH"] = str(home / "config")
        try:
            airflow.up()
            assert version(airflow) == request.param
            yield airflow
        finally:
            airflow.down()


def version(airflow):
    return airflow.command("-I", "-c", "import airflow_sky; print(airflow_sky.__version__)", program="python").strip()


def upgrade(airflow):
    for part in ("scheduler", "triggerer"):  # the blocking task dies with its scheduler's workers
        airflow.stop(part, signal.SIGKILL)
    for part in list(airflow.processes):
        airflow.stop(part, signal.SIGTERM)
    run_uv("pip", "install", "--quiet", "--python", airflow.programs.parent, "--editable", PROJECT)
    assert str(PROJECT) in airflow.command("-I", "-c", "import airflow_sky; print(airflow_sky)", program="python")
    # The new scheduler retries the dead task only once it takes the old scheduler for dead.
    airflow.env["AIRFLOW__SCHEDULER__SCHEDULER_HEALTH_CHECK_THRESHOLD"] = "45"
    airflow.env["AIRFLOW__SCHEDULER__ORPHANED_TASKS_CHECK_INTERVAL"] = "15"
    airflow.up()  # a try that starts before the API server is lost

    assert version(airflow) == __version__


def test_deferred_tasks_finish_and_a_retry_attaches(old_airflow, sky_sandbox, tmp_path):
    airflow = old_airflow
    with Case(f"upgraded{version(airflow).replace('.', '')}", airflow, sky_sandbox, tmp_path) as case:
        airflow.set_variable("key", "planted-key")
        script = case.script("echo before $KEY", "echo after $KEY; echo ::sky-result::7", hold=True)
        case.start_dag(f"""
            job = dict(spec={{"run": {script!r}}}, secrets={{"KEY": "{{{{ var.value.key }}}}"}})
            SkyJobOperator(task_id="deferred", deferrable=True, job_name_prefix="{case.name}", **job)
            SkyJobOperator(task_id="retried", retries=3, job_name_prefix="{case.name}", **job)
            launch = SkyJobOperator(task_id="launch", wait_for_completion=False, job_name_prefix="{case.name}", **job)
            SkyJobExitCodeSensor(task_id="sensor", job_id=launch.output, deferrable=True, poke_interval=2)

            @task.sky(deferrable=True, job_name_prefix="{case.name}")
            def function():
                import os, time
                while not os.path.exists("{case.folder}/released"):
                    time.sleep(1)
                return {{"sum": 6}}

            function()
        """)
        case.wait_for_runs(3)
        wait_for(lambda: [case.state(it) for it in TASKS] == ["deferred", "running", "deferred", "deferred"], "them")
        wait_for(lambda: case.output("deferred"), "the first line")

        upgrade(airflow)
        case.wait_for_log("Attaching to try 1's job", "retried")
        case.release()
        assert case.wait_for_run() == "success"
        assert [case.xcom("result", it) for it in TASKS[:2]] == [7, 7]
        assert (case.xcom(task="function"), case.xcom(task="sensor")) == ({"sum": 6}, [0])
        *before, after = case.output("deferred")  # a new triggerer may repeat the last seconds of output
        assert (set(before), after, case.runs) == ({"before ***"}, "after ***", 3)
        assert case.statuses() == ["SUCCEEDED"] * 4


@pytest.mark.parametrize("old_airflow", ["0.2.0"], indirect=True)
def test_outputs_pools_and_services_are_still_ours(old_airflow, sky_sandbox, tmp_path):
    airflow = old_airflow
    with Case("stillours", airflow, sky_sandbox, tmp_path).with_store() as case:
        held = case.script(after="echo during > ~/m", hold=True)
        case.start_dag(f"""
            pool, model = dict(sky_pool="stillours", spec={{"setup": "true"}}, workers=1), {{"model": "~/m"}}
            service = dict(service="model", spec={services.spec()!r}, deferrable=True)
            up = SkyPoolApplyOperator(task_id="up", **pool)
            before = SkyJobOperator(task_id="before", spec={{"run": "echo before > ~/m"}}, outputs=model)
            first = before.output["outputs.model"]
            served = SkyServiceApplyOperator(task_id="served", inputs={{"~/model": first}}, **service)
            during = SkyJobOperator(
                task_id="during", spec={{"run": {held!r}}}, sky_pool="stillours", outputs=model, deferrable=True
            )
            up >> during

            second = during.output["outputs.model"]
            both = dict(spec={{"run": "cat ~/a ~/b"}}, inputs={{"~/a": first, "~/b": second}})
            after = SkyJobOperator(task_id="after", sky_pool="stillours", **both)
            again = SkyServiceApplyOperator(task_id="again", inputs={{"~/model": second}}, **service)
            served >> again
            during >> SkyPoolApplyOperator(task_id="up_again", **pool) >> after
            after >> SkyPoolDownOperator(task_id="down", sky_pool="stillours").as_teardown(setups=up)
        """)
        case.wait_for_runs(1)
        case.wait_for_state("deferred", task="during")
        case.wait_for_end("served")
        endpoint = case.xcom(task="served")["endpoint"]
        assert services.ask(endpoint) == "before\n"

        upgrade(airflow)
        case.release()
        assert case.wait_for_run(700) == "success"
        assert (case.output("after")[-2:], case.runs) == (["before", "during"], 1)
        assert "already as asked" in case.log("up_again")
        assert (case.state("down"), case.raw.pools("stillours")) == ("success", [])
        assert (case.xcom(task="again")["previous_version"], services.ask(endpoint)) == (1, "during\n")

        case.start_dag('SkyServiceDownOperator(task_id="job", service="model")', trigger=False, dag_id="gone")
        airflow.trigger("gone", "run", {})
        wait_for(lambda: not services.record(case.raw, "model"), "the service to go", 300)
