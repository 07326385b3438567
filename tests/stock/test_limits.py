"""Limits, fallbacks and cost, with logs that come through SSH and a controller that keeps its machines to itself."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from airflow.sdk.exceptions import AirflowFailException

from airflow_sky.errors import SkyJobFailedError, SkyTimeoutError
from airflow_sky.operators import SkyClusterJobOperator, SkyJobOperator
from tests.stock.case import Case

pytestmark = pytest.mark.side_by_side

REPEATS = "yes same | head -600; for _ in $(seq 60); do echo same; sleep 1; done; echo last"


@pytest.fixture(scope="module")
def new_case(rig):
    rig.start_controller()
    return lambda title: Case(title, rig)


@pytest.mark.parametrize("kind", [SkyJobOperator, SkyClusterJobOperator], ids=["managed", "cluster"])
def test_a_job_that_repeats_one_line_is_not_silent_until_it_stops(case, kind):
    spec = {"run": f"{REPEATS}\n{case.script(hold=True)}"}
    with pytest.raises(SkyTimeoutError, match="printed nothing for no_output_timeout") as raised:
        case.run(kind, spec=spec, no_output_timeout=20, logs="final", deferrable=True)
    assert (len(case.runs), raised.value.job["status"]) == (1, "CANCELLED")
    assert (raised.value.job["cost"] is None) == (kind is SkyJobOperator)
    assert not any(body["follow"] for body in case.sent("/jobs/logs", "/logs"))


def test_a_preemption_brings_a_fallback_and_the_connections_prices_enforce_max_cost(case):
    extra = {"prices": {"CPU": 36}, "user_id": case.name}
    priced = case.connect("priced", conn_type="skypilot", host=case.proxy.url, extra=extra)
    options = {
        "spec": {"run": f'echo "on $KIND"\n{case.script(hold=True)}'},
        "sky_conn_id": priced,
        "max_recoveries": 0,
    }
    options |= {"envs": {"KIND": "spot"}, "fallbacks": [{"on": "preempted", "envs": {"KIND": "demand"}}], "retries": 1}
    where = {"run_id": case.name, "max_tries": 1}
    with pytest.raises(AirflowFailException, match="no price for CPU"):
        case.run(SkyJobOperator, spec={"run": "true"}, max_cost=1)
    task = case.start(case.task(SkyJobOperator, **options), **where)
    case.wait_for(lambda: case.runs and "RUNNING" in [row["status"] for row in case.rows()], "the job to run", task)
    case.rig.cloud.terminate(case.rig.cluster_of(case.runs[0]))
    with pytest.raises(SkyJobFailedError, match="max_recoveries is 0") as first:
        task.result()
    spent = first.value.job["cost"]
    with pytest.raises(AirflowFailException, match="and earlier tries") as second:
        case.start(case.task(SkyJobOperator, max_cost=spent + 0.6, **options), try_number=2, **where).result()
    assert ("on demand" in case.output(), second.value.job["cost_is_estimate"]) == (True, True)
    assert 0.6 < second.value.job["cost"] == pytest.approx(case.rows()[1]["job_duration"] / 100, abs=1e-4)
    command = [Path(sys.executable).with_name("airflow-sky"), "usage", "--conn-id", priced, "--json"]
    [usage] = [row for row in json.loads(subprocess.check_output(command)) if row["dag"] == "dag"]
    assert usage["failed_cost"] == pytest.approx(spent + second.value.job["cost"], abs=1e-4)
