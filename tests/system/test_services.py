"""A service's tasks on a real scheduler: through kills, beside the reaper, and in the web UI."""

import signal

import pytest

from tests.support.services import ask, model, record, replicas, spec
from tests.support.waiting import wait_for
from tests.support.web import web_server

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]


def deploy(case, text, **more):
    case.airflow.set_variable(case.name, "planted-key")
    secrets = {"KEY": f"{{{{ var.value.{case.name} }}}}"}
    held = spec(setup=case.script(hold=True))
    arguments = {"service": case.name, "spec": held, "inputs": model(case.folder, text), "secrets": secrets}
    case.start("SkyServiceApplyOperator", **arguments, **more)


def test_a_service_outlives_its_task(new_case):
    with new_case("outlives") as case:
        deploy(case, "one", retries=1)
        case.wait_for_runs()
        case.signal_worker("SIGKILL")
        if case.airflow.version == (3, 0):  # it does not retry a task whose process is killed
            case.wait_for_run()
            case.clear()
        case.wait_for_log("already has this spec, as version 1")
        case.mark("failed")
        case.wait_for_run()
        case.airflow.command("reap", "--cancel", program="airflow-sky")
        case.release()
        wait_for(lambda: replicas(case.raw, "outlives") == [(1, "READY")], "the service to be ready", interval=2)
        assert (case.runs, case.proxy.count("/serve/up"), case.proxy.count("/serve/update")) == (1, 1, 0)
        case.raw.call("/serve/down", service_names=["outlives"])


def test_a_deferred_task_survives_its_triggerer_and_its_tab_shows_no_secret(new_case):
    with new_case("shown") as case:
        deploy(case, "one", deferrable=True)
        case.wait_for_state("deferred")
        case.airflow.stop("triggerer", signal.SIGTERM)
        stored = str(case.airflow.sql("SELECT * FROM task_instance WHERE dag_id = %s", case.name))
        case.airflow.start("triggerer")
        case.release()
        assert (case.wait_for_run(), case.xcom("version"), ask(case.xcom("endpoint"))) == ("success", 1, "one")

        model(case.folder, "broken")
        case.clear()
        case.wait_for_log("cannot become ready")
        assert (case.wait_for_end(), "key is ***" in case.error()) == ("failed", True)
        assert "planted-key" not in stored + str(case.records(None)) + str(case.airflow.sql("SELECT value FROM xcom"))
        if case.airflow.version >= (3, 1):
            endpoint = record(case.raw, "shown")["endpoint"]
            facts = f"Endpoint {endpoint} only on the API server", "Latest version 2", "Versions that serve 1"
            facts += "cannot become ready", "key is ***", "the model cannot be loaded", "1 READY 1"
            with web_server(case.airflow, case.name) as web:
                page = web.page(
                    "/task/shown/job/-1/run", "UPDATE_FAILED Service shown", *facts, "2 FAILED 2", "1 READY 1"
                )
            assert "planted" not in page
        case.raw.call("/serve/down", service_names=["shown"])
