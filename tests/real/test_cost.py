"""Cost and usage, against sums worked from the sandbox's price list and against SkyPilot's own cost report."""

import csv
import io
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from airflow.sdk import DAG

from airflow_sky.errors import SkyJobFailedError
from airflow_sky.operators import (
    SkyClusterJobOperator,
    SkyPoolApplyOperator,
    SkyServiceApplyOperator,
    SkyServiceDownOperator,
)
from tests.support.tasks import execute
from tests.support.waiting import wait_for

full, side_by_side = pytest.mark.full, pytest.mark.side_by_side


def usage(case, *arguments):
    command = [Path(sys.executable).with_name("airflow-sky"), "usage", "--conn-id", case.name, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def reported(case):
    return pytest.approx(sum(row["total_cost"] for row in case.report()), abs=2e-6)


@side_by_side
def test_a_pipeline_costs_all_its_stages_machines_with_the_one_that_was_lost(case):
    preempted = case.sandbox.directory / case.name
    run = f"for _ in $(seq 400); do [ -e {preempted} ] && break; sleep 1; done; sleep 12"
    first = {"name": "A_stage.with-a-name-of-over-25-letters", "num_nodes": 2, "run": run}
    pipeline = [first | {"resources": {"accelerators": "H100:2", "use_spot": True}}, {"name": "last", "run": "true"}]
    task = case.start(pipeline, logs="off", deferrable=True)
    case.preempt()
    preempted.touch()
    result, rows = task.result(), case.report()
    on_gpus, on_cpus = ([row["duration"] for row in rows if row["num_nodes"] == nodes] for nodes in (2, 1))
    assert (len(on_gpus), len(on_cpus), result["recoveries"], result["cost_is_estimate"]) == (2, 1, 1, False)
    by_hand = sum(on_gpus) * 4 * 7.2 / 2 / 3600 + sum(on_cpus) * 0.36 / 3600
    assert (result["cost"], result["cost"]) == (pytest.approx(by_hand, abs=2e-6), reported(case))
    assert (result["cluster"], result["resources"]) == (rows[0]["name"], rows[0]["resources_str"])
    row = case.rows()[0]
    sent_at = json.loads(row["metadata"]["airflow_sky"])["sent_at"]
    assert result["queue_time"] == pytest.approx(row["start_at"] - sent_at, abs=0.01)
    logged = re.search(r"ended SUCCEEDED: cost \$([\d.]+),", case.log.lines[-1])[1]
    assert float(logged) == pytest.approx(result["cost"], abs=0.0051)

    [mine] = json.loads(usage(case, "--by", "task", "--json"))
    assert (mine["task"], mine["jobs"], mine["cost"], mine["failed_cost"]) == ("dag.task", 1, reported(case), 0)
    assert mine["accelerator_hours"] == pytest.approx(sum(on_gpus) * 4 / 3600, abs=2e-6)
    assert 0 < mine["recovery_cost"] < max(on_gpus) * 14.4 / 3600


@full
@side_by_side
def test_a_failed_try_has_a_cost_of_its_own(case):
    with pytest.raises(SkyJobFailedError) as raised:
        case.run("exit 1", sky_resources={"accelerators": "L4:1"}, max_tries=1)
    assert raised.value.job["cost"] == reported(case)
    result = case.run("true", sky_resources={"accelerators": "A100:1"}, try_number=2, max_tries=1)
    [mine] = json.loads(usage(case, "--json"))
    assert (mine["jobs"], mine["cost"], mine["failed_cost"]) == (2, reported(case), raised.value.job["cost"])
    assert mine["cost"] - mine["failed_cost"] == pytest.approx(result["cost"], abs=2e-6)


@side_by_side
def test_an_unknown_price_is_null_until_the_connection_gives_one(case):
    case.connect(user_name='=HYPERLINK("x")' + case.name)
    result = case.run("true", SkyClusterJobOperator, sky_resources={"accelerators": "OURS:2"}, logs="off")
    [row] = case.report()
    assert (row["total_cost"], result["cost"], result["cluster"]) == (0, None, row["name"])
    assert "cost unknown" in case.log.lines[-1]
    [mine] = csv.DictReader(io.StringIO(usage(case, "--by", "user", "--csv")))
    assert (mine["user"], mine["cost"], mine["has_unknown_prices"]) == (f'\'=HYPERLINK("x"){case.name}', "", "True")
    case.connect(prices='{"ours": 9}')
    [mine] = json.loads(usage(case, "--json"))
    assert (mine["dag"], mine["cost"]) == ("dag", pytest.approx(row["duration"] * 18 / 3600))


@full
@side_by_side
def test_a_tasks_own_cluster_costs_its_uptime(case):
    own = case.run("sleep 2", SkyClusterJobOperator, sky_resources={"accelerators": "A100:2"}, deferrable=True)
    [row] = case.report()
    assert (own["cost"], own["cost_is_estimate"]) == (pytest.approx(row["duration"] * 7.2 / 3600, abs=2e-6), False)


@full
@side_by_side
def test_each_job_on_a_kept_cluster_pays_for_its_own_time_and_the_rest_is_idle(case):
    shared = {"kind": SkyClusterJobOperator, "cluster": case.name, "logs": "off"}
    try:
        with pytest.raises(SkyJobFailedError) as raised:
            case.run("sleep 8; exit 1", sky_resources={"accelerators": "A100:4"}, run_id="first", **shared)
        first = raised.value.job
        second = case.run("true", sky_resources={"accelerators": "A100:1"}, run_id="second", **shared)
        [before], rows, [after] = case.report(), json.loads(usage(case, "--by", "run", "--json")), case.report()
    finally:
        case.raw.call("/down", cluster_name=case.name)
    by_hand = [pytest.approx(it["duration"] * gpus * 3.6 / 3600, abs=1e-5) for it, gpus in ((first, 4), (second, 1))]
    assert ([first["cost"], second["cost"]], second["cost_is_estimate"]) == (by_hand, True)
    rows = {row["run"].replace(f"{case.name}-", ""): row for row in rows}
    assert rows.keys() == {"dag/first", "dag/second", "(idle clusters)"}
    assert [rows[it]["cost"] for it in ("dag/first", "dag/second")] == by_hand
    assert [rows[it]["failed_cost"] for it in ("dag/first", "dag/second")] == [by_hand[0], 0]
    assert before["duration"] <= sum(it["cost"] for it in rows.values()) * 3600 / 14.4 + 0.01 <= after["duration"] + 1
    [gone] = json.loads(usage(case, "--json"))  # these tasks have left no records in Airflow's database
    assert (gone["dag"], gone["cost"]) == ("(clusters whose jobs are unknown)", reported(case))


@full
@side_by_side
def test_a_service_and_a_pool_that_ran_no_job_have_their_own_lines_also_when_they_have_gone(case):
    common, gpu = {"task_id": "it", "sky_conn_id": case.name}, {"accelerators": "A100:1"}
    service = {"service": {"readiness_probe": "/", "replicas": 1}, "resources": gpu | {"ports": 8080}}
    service["run"] = "exec python3 -m http.server 8080 --bind 0.0.0.0"
    pool = f"{case.name}-pool"
    try:
        execute(SkyPoolApplyOperator(dag=DAG("dag"), spec={"resources": gpu}, sky_pool=pool, workers=1, **common))
        execute(SkyServiceApplyOperator(dag=DAG("dag"), spec=service, service=case.name, poll_interval=2, **common))
        names = {row["dag"] for row in json.loads(usage(case, "--json"))}
    finally:
        case.raw.call("/jobs/pool_down", pool_names=[pool])
        execute(SkyServiceDownOperator(dag=DAG("dag"), service=case.name, **common))
    wait_for(lambda: not case.raw.pools(pool), "the pool to go", interval=2)
    lines = {f"{case.name}-1": f"(service {case.name})", f"{pool}-1": "(idle pool workers)"}
    by_hand = {lines[row["name"]]: pytest.approx(row["duration"] * 3.6 / 3600, abs=2e-6) for row in case.report()}
    assert ({row["dag"]: row["cost"] for row in json.loads(usage(case, "--json"))}, names) == (by_hand, {*by_hand})


@full
@side_by_side
def test_ranks_pay_their_share_of_a_pools_worker_and_the_rest_is_idle(case):
    pool = {"spec": {"resources": {"accelerators": "A100:4"}}, "sky_pool": case.name, "workers": 1}
    execute(SkyPoolApplyOperator(task_id="pool", dag=DAG("dag"), sky_conn_id=case.name, **pool))
    result = case.run("sleep 4", sky_pool=case.name, num_jobs=2, sky_resources={"accelerators": "A100:1"})
    case.raw.call("/jobs/pool_down", pool_names=[case.name])
    wait_for(lambda: not case.raw.pools(case.name), "the pool to go", interval=2)
    by_hand = sum(row["job_duration"] for row in case.rows()) * 3.6 / 3600
    assert (result["cost"], result["cost_is_estimate"]) == (pytest.approx(by_hand, abs=2e-6), True)
    assert (result["cluster"], "(estimate)" in case.log.lines[-1]) == (f"{case.name}-1", True)
    [mine] = json.loads(usage(case, "--by", "pool", "--json"))
    assert (mine["pool"], mine["jobs"], mine["cost"]) == (case.name, 2, reported(case))
    assert mine["idle_cost"] == pytest.approx(mine["cost"] - result["cost"], abs=4e-6)
    assert "(idle pool workers)" in usage(case, "--all-users")
    assert json.loads(usage(case, "--since", "0.001s", "--json")) == []


@full
@side_by_side
def test_a_cost_report_that_fails_does_not_fail_the_task(case):
    case.proxy.on("/cost_report", lambda exchange: exchange.reply(404, {"detail": "Not Found"}))
    result = case.run("true", logs="off")
    assert (result["status"], result["cost"], result["queue_time"] > 0) == ("SUCCEEDED", None, True)
