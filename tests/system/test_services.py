"""A service's tasks on a real scheduler: through kills, beside the reaper, and in the web UI."""

import json
import re
import signal

import pytest

from tests.support.services import ask, model, record, replicas, spec
from tests.support.waiting import wait_for
from tests.support.web import web_server

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]


def choose_model(case, text):
    case.airflow.set_variable(f"{case.name}_model", model(case.folder / text, text)["~/model"])


def deploy(case, text, **more):
    choose_model(case, text)
    case.airflow.set_variable(case.name, "planted-key")
    secrets, inputs = {"KEY": f"{{{{ var.value.{case.name} }}}}"}, {"~/model": f"{{{{ var.value.{case.name}_model }}}}"}
    held = spec(setup=case.script(hold=True))
    arguments = {"service": case.name, "spec": held, "inputs": inputs, "secrets": secrets}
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

        choose_model(case, "broken")
        case.clear()
        case.wait_for_log("cannot become ready")
        assert (case.wait_for_end(), "key is ***" in case.error()) == ("failed", True)
        assert "planted-key" not in stored + str(case.records(None)) + str(case.airflow.sql("SELECT value FROM xcom"))
        if case.airflow.version >= (3, 1):
            endpoint = record(case.raw, "shown")["endpoint"]
            facts = f"Endpoint {endpoint} only on the API server", "Latest version 3", "Versions that serve 3"
            facts += "cannot become ready", "key is ***", "the model cannot be loaded", "GOOD version 1 again"
            with web_server(case.airflow, case.name) as web:
                page = web.page("/task/shown/job/-1/run", "READY Service shown", *facts, "2 FAILED 2", "3 READY 3")
            assert "planted" not in page
        case.raw.call("/serve/down", service_names=["shown"])


def candidates(case, service):
    names = [it["name"] for it in case.raw.call("/serve/status", service_names=None)]
    return [it for it in names if it.startswith(f"{service}-check")]


@pytest.mark.side_by_side
@pytest.mark.parametrize("how", ["blocking", "deferred", "killed"])
def test_the_candidate_goes_with_its_task(case, how):
    arguments = {"service": how, "spec": spec(setup=case.script(hold=True)), "deferrable": how == "deferred"}
    case.start_dag(f"SkyServiceApplyOperator(task_id='job', check=lambda endpoint: True, **{arguments!r})")
    case.wait_for_runs()
    case.wait_for_state("deferred" if how == "deferred" else "running")
    assert len(candidates(case, how)) == 1
    if how == "killed":
        case.signal_worker("SIGKILL")
        if case.airflow.version < (3, 0):  # it has no sweep
            case.wait_for_run()
            case.airflow.command("reap", "--cancel", program="airflow-sky")
    else:
        case.mark("failed")
    wait_for(lambda: not candidates(case, how), "the candidate to go", 400, 3)
    assert (record(case.raw, how), [it for it in case.sandbox.status().clusters if it.startswith(how)]) == (None, [])


@pytest.mark.side_by_side
def test_a_failed_check_shows_in_the_history(case):
    if case.airflow.version < (3, 1):
        pytest.skip("approvals and the tab need Airflow 3.1")
    inputs = model(case.folder, "one")
    case.start_dag(f"""
        from airflow.providers.standard.operators.hitl import ApprovalOperator

        ApprovalOperator(task_id="approve", subject="Deploy?") >> SkyServiceApplyOperator(
            task_id="job", service="judged", spec={spec()!r}, inputs={inputs!r}, deferrable=True,
            check=lambda endpoint: int("<b>no number</b>"),
        )
    """)
    wait_for(lambda: case.state("approve") in ("deferred", "awaiting_input"), "the question")
    # Airflow fails a task that is approved before its scheduler has heard of the end of the task's process.
    heard = re.compile(rf"state success for task instance .*\(dag_id='{case.name}', task_id='approve'")
    wait_for(lambda: heard.search((case.airflow.home / "scheduler.log").read_text()), "the scheduler to hear of it")
    case.task_api("PATCH", "/-1/hitlDetails", {"chosen_options": ["Approve"]}, task="approve")
    assert (case.wait_for_run(900), candidates(case, "judged"), record(case.raw, "judged")) == ("failed", [], None)
    asked = "service", "history", "judged", "--conn-id", case.name
    [entry] = json.loads(case.airflow.command(*asked, "--json", program="airflow-sky"))
    assert (entry["status"], entry["check"], entry["run_id"], entry["inputs"]) == ("REJECTED", "failed", "run", inputs)
    assert f"{case.name}.job in run run (check failed)" in case.airflow.command(*asked, program="airflow-sky")
    with web_server(case.airflow, case.name) as web:
        facts = "REJECTED failed", "ValueError", "The log of replica 1", "~/model"
        assert "<b>no number" not in web.page(f"/task/{case.name}/job/-1/run", *facts)
