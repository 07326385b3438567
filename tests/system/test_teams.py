"""An Airflow whose teams have their own connections and Variables."""

import json
import signal

import pytest

from tests.support.airflow import Airflow
from tests.support.case import Case
from tests.support.postgres import database
from tests.support.waiting import wait_for

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def teams(tmp_path_factory, sky_sandbox):
    with database() as url:
        airflow = Airflow(home := tmp_path_factory.mktemp("teams"), url, sky_sandbox.status().url, "unused", "")
        airflow.env |= {"AIRFLOW__CORE__MULTI_TEAM": "True", "AIRFLOW__CORE__PARALLELISM": "4"}
        airflow.command("db", "migrate")
        airflow.sql("INSERT INTO team (name) VALUES ('a'), ('b')")
        local = "airflow.dag_processing.bundles.local.LocalDagBundle"
        bundles = [{"name": it, "classpath": local, "kwargs": {"path": str(home / it)}, "team_name": it} for it in "ab"]
        airflow.env["AIRFLOW__DAG_PROCESSOR__DAG_BUNDLE_CONFIG_LIST"] = json.dumps(bundles)
        for name in "ab":
            (home / name).mkdir()
        try:
            for part in ("api", "scheduler", "dag-processor"):
                airflow.start(part)
            airflow.wait_for_api()
            yield airflow
        finally:
            airflow.down()


def of_team(case, team):
    case.airflow.sql("UPDATE connection SET team_name = %s WHERE conn_id = %s", team, case.name)
    case.airflow.dags, case.listened_to = case.airflow.home / team, True
    return case


@pytest.fixture
def team_case(teams, sky_sandbox, tmp_path_factory):
    return lambda name: Case(name, teams, sky_sandbox, tmp_path_factory.mktemp(name))


def test_a_teams_job_is_swept_through_its_own_connection(team_case):
    with team_case("team_job") as case:
        of_team(case, "a").use("managed-blocking").run(case.script(hold=True))
        case.wait_until_watching()
        case.worker().send_signal(signal.SIGKILL)
        case.wait_for_statuses("CANCELLED", timeout=300)


def test_a_pool_stays_until_no_team_needs_it(team_case):
    body = """
        up = SkyPoolApplyOperator(task_id="up", sky_pool="teams", spec={"setup": "true"}, workers=0)
        from airflow.providers.standard.sensors.bash import BashSensor
        work = BashSensor(task_id="work", bash_command=%r, poke_interval=10)
        up >> work >> SkyPoolDownOperator(task_id="down", sky_pool="teams").as_teardown(setups=up)
    """
    with team_case("team_a") as a, team_case("team_b") as b:
        a.airflow.sql("UPDATE connection SET host = %s WHERE conn_id = %s", a.proxy.url, b.name)
        of_team(a, "a").start_dag(body % "false")
        a.wait_for_state("success", task="up")
        of_team(b, "b").start_dag(body.replace('spec={"setup": "true"}, ', "") % "sleep 30")
        assert b.wait_for_end("down") == "skipped"
        assert "is left up for another team's run" in str(b.records("down"))
        assert [it["name"] for it in a.raw.call("/jobs/pool_status", pool_names=["teams"])] == ["teams"]

        a.airflow.sql("DELETE FROM dag_run WHERE dag_id = %s", a.name)
        wait_for(lambda: not a.raw.call("/jobs/pool_status", pool_names=["teams"]), "the sweep", 300, 5)
