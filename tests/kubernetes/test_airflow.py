"""Deferred tasks on a real triggerer, and their tab."""

import pytest

from tests.kubernetes.case import SMALL
from tests.kubernetes.rig import layout
from tests.stock.case import airflow_cases
from tests.support.waiting import wait_for
from tests.support.web import web_server


@pytest.fixture(scope="module")
def new_case(rig):
    with airflow_cases() as new:
        yield new


def test_a_deferred_task_says_why_it_waits_shows_its_log_and_takes_its_pod_with_it(rig, new_case):
    with new_case("deferred") as case:
        label = case.name.replace("_", "-")
        resources = SMALL | {"image_id": f"docker:{layout.REGISTRY}/node-{label}:1"}
        with rig.registry_down(f"node-{label}"), web_server(case.airflow, case.name) as web:
            run = case.script("echo before", hold=True)
            case.start(spec={"run": run}, sky_resources=resources, deferrable=True, logs="live")
            case.wait_for_log("503 Service Unavailable")
            web.page(f"/task/{case.name}/job/-1/run", "ErrImagePull", "503 Service Unavailable")
        wait_for(lambda: case.runs, "the job to run", 600)
        case.wait_for_log(") before")
        assert (case.state(), case.output(), len(rig.pods(label))) == ("deferred", ["before"], 1)
        case.airflow.mark(case.name, case.run_id, "job", "failed")
        case.wait_for_statuses("CANCELLED")
        wait_for(lambda: not rig.pods(label), "the pod to go", 60)
