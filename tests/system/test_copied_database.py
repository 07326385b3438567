"""An Airflow on a copy of another's database, with the same settings, while the original's jobs run."""

import copy
import json
import re
import signal
import uuid
from contextlib import ExitStack

import pytest

from tests.support.postgres import copy_of, database
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]

HELD = "this one's database was copied or moved from there"


@pytest.fixture
def twin_of(tmp_path, sky_sandbox, warm_cluster):
    """Copies a case's database, and returns the same case in an Airflow on the copy, which is not started yet."""

    def twin_of(case):
        url, twin, original = stack.enter_context(database()), copy.copy(case), case.airflow
        twin.airflow = type(original)(tmp_path, url, case.sky_url, warm_cluster, programs=original.programs)
        stack.callback(twin.airflow.down)
        twin.airflow.env["AIRFLOW__CORE__FERNET_KEY"] = original.env["AIRFLOW__CORE__FERNET_KEY"]
        twin.airflow.env["AIRFLOW__CORE__DAGS_FOLDER"] = str(original.dags)
        twin.airflow.env["AIRFLOW__CORE__PARALLELISM"] = "4"
        copy_of(original.database, url)
        return twin

    with ExitStack() as stack:
        yield twin_of


def start(twin):
    twin.airflow.sql("UPDATE job SET state = 'failed'")  # as it would be after a while
    for part in twin.airflow.parts:
        if part != "dag-processor":
            twin.airflow.start(part)
    twin.airflow.wait_for_api()


def test_another_user_and_password_keep_the_id(airflow):
    user, url = f"rotated_{uuid.uuid4().hex[:8]}", airflow.env["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"]
    airflow.sql(f"CREATE USER {user} PASSWORD 'new'; GRANT SELECT ON ALL TABLES IN SCHEMA public TO {user}")
    script = "from airflow_sky.airflow_api.identity import of_database; print(of_database().id)"
    try:
        ids = [
            airflow.command("-c", script, program="python", AIRFLOW__DATABASE__SQL_ALCHEMY_CONN=it).split()[-1]
            for it in (url, re.sub("//.*@", f"//{user}:new@", url))
        ]
    finally:
        airflow.sql(f"DROP OWNED BY {user}; DROP USER {user}")
    assert ids == [airflow.identity()["id"]] * 2


def test_a_copy_touches_nothing_of_the_original(new_case, twin_of):
    with new_case("original") as case:
        case.start_dag(f"""
            common = dict(spec={{"run": {case.script("echo id=$AIRFLOW_SKY_EXECUTION_ID", hold=True)!r}}})
            SkyJobOperator(task_id="job", deferrable=True, **common)
            on = SkyClusterJobOperator(task_id="on", cluster="original", deferrable=True, retries=1, **common)
            on >> SkyClusterDownOperator(task_id="down", cluster="original", trigger_rule="all_done")
        """)
        case.wait_for_runs(2)
        wait_for(lambda: case.state() == case.state("on") == "deferred", "the tasks to defer")
        start(twin := twin_of(case))
        for task in ("job", "on"):
            twin.wait_for_log(HELD, task)

        twin.airflow.mark(case.name, case.run_id, "on", "failed")
        assert (twin.wait_for_state("failed", "skipped", "success", task="down"), HELD in twin.log("down")) == (
            "failed",
            True,
        )
        assert json.loads(twin.airflow.command("reap", "--cancel", "--json", program="airflow-sky")) == []
        twin.clear("job")
        case.wait_for_runs(3)
        case.wait_for_statuses("RUNNING", "RUNNING")

        case.release()
        assert (case.wait_for_run(), twin.wait_for_end(), case.runs) == ("success", "success", 3)
        assert (case.column("try_number", "on"), case.statuses()) == (1, ["SUCCEEDED"] * 2)
        [ours], [theirs] = case.output(), twin.output()
        assert ours != theirs
        assert re.fullmatch(r"id=\w+", ours)


def test_a_database_that_has_moved_goes_on_with_its_jobs(new_case, twin_of):
    with new_case("moved") as case:
        case.start_dag(f"""
            common = dict(spec={{"run": {case.script(hold=True)!r}}}, logs="off")
            SkyJobOperator(task_id="job", deferrable=True, **common)
            SkyClusterJobOperator(task_id="own", retries=1, retry_delay=3600, **common)
        """)
        case.wait_for_runs(2)
        case.wait_for_state("deferred")
        case.wait_for_log("is RUNNING", "own")
        cluster = case.xcom("_sky_job", "own")["target"]["cluster"]
        case.worker("own").send_signal(signal.SIGKILL)
        case.wait_for_state("up_for_retry", task="own")
        start(moved := twin_of(case))
        moved.airflow.sql("UPDATE task_instance SET end_date = end_date - interval '1 day' WHERE task_id = 'own'")
        for task in ("job", "own"):
            moved.wait_for_log(HELD, task)

        moved.airflow.set_variable(*re.search(r"set the Variable (\w+) to (\w+)", moved.log("own")).groups())
        moved.wait_for_log("Attaching to try 1's job", "own")
        case.release()
        assert (moved.wait_for_run(), case.runs, case.statuses()) == ("success", 2, ["SUCCEEDED"])
        assert cluster not in case.sandbox.status().clusters
