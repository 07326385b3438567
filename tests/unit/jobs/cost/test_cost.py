"""Cost and usage worked by hand, from rows as SkyPilot 0.14.1 sends them."""

import time
from dataclasses import replace

import pytest

from airflow_sky.cli import main
from airflow_sky.cli.usage import _as_text_in_a_spreadsheet
from airflow_sky.errors import SkyConfigError
from airflow_sky.jobs.backends.cluster import ClusterBackend
from airflow_sky.jobs.backends.hardware import Hardware
from airflow_sky.jobs.backends.managed import ManagedBackend
from airflow_sky.jobs.cost.charges import Cost
from airflow_sky.jobs.cost.lookup import read_costs
from airflow_sky.jobs.cost.meter import Prices
from airflow_sky.jobs.cost.usage import grouped, read_usage
from airflow_sky.jobs.model import job_cluster_name
from airflow_sky.jobs.owner import Owner
from tests.support.jobs import job, rental, row
from tests.support.scripted import Scripted, meter_of, table
from tests.support.virtual_time import run

HOUR = 3600
OWNER = Owner("prod", "nightly", "run", "train", -1, 0.0, 2, 1)
POOL = {"name": "gpus", "requested_resources_str": "1x[H100:8]", "user_hash": "team-a", "replica_info": []}


def ran(start, end, status="SUCCEEDED", **values):
    times = {"submitted_at": start - 600, "start_at": start, "last_recovered_at": start, "end_at": end}
    return row(status, **times | {"job_duration": end - start, "resources": "1x[H100:8]"} | values)


def cost(rows, report=(), prices=None, pools=()):
    server = Scripted({"/cost_report": list(report), "/jobs/queue/v2": table(*rows), "/jobs/pool_status": list(pools)})
    meter = meter_of(ManagedBackend(server.client()), prices)
    return run(read_costs(meter, [job(*rows)], 0))[7]


def usage(rows, report, by, since=0, prices=None, pools=()):
    server = Scripted({"/cost_report": report, "/jobs/queue/v2": table(*rows), "/jobs/pool_status": list(pools)})
    meter = meter_of(ManagedBackend(server.client()), prices)
    return {it.pop(by): it for it in grouped(run(read_usage(meter, since)), by, "prod")}


def test_a_stages_cluster_is_named_as_skypilot_names_it():
    assert job_cluster_name("My_long.name-that-is-longer-than-25", 1) == "my-long-name-that-is-l-4a-1"
    assert job_cluster_name("cancelled-in-skypilot-job-548afea8726e", 53) == "cancelled-in-skypilot-9x-53"
    assert job_cluster_name("Fit_2.b", 7) == "fit-2-b-7"


@pytest.mark.parametrize(
    ("text", "hardware"),
    [
        ("2x[H100:8][Spot]", Hardware(2, "H100", 16)),
        ("3x[CPU:4+]", Hardware(3, cpus=12)),
        ("1x[L4:0.125]", Hardware(1, "L4", 0.125)),
        ("2x[spot](gpus=A100-80GB:4, p4de.24xlarge, ...)", Hardware(2, "A100-80GB", 8)),
        ("1x(cpus=2, mem=24, process, ...)", Hardware(1, cpus=2)),
        ("1x[CPU:1+]", Hardware(1)),
        ("1x[A100:1, H100:1]", None),
        ("-", None),
    ],
)
def test_hardware(text, hardware):
    assert Hardware.parse(text) == hardware


def test_attempts_that_got_no_machines_and_an_older_tables_job_cost_nothing():
    failed = rental("stage0-7", 3000, 3500, 80, last_event="Provision failed: Reasons for provision failures")
    report = [rental("stage0-7", 10, 2000, 80), failed, rental("stage0-7", 3500, 3500 + HOUR, 80)]
    assert cost([ran(HOUR, 7000)], report).dollars == 80
    assert cost([ran(HOUR, 7000, "CANCELLED", start_at=None)], [failed]) == Cost(0.0, False, 0.0)


def test_stages_of_one_name_do_not_pay_twice():
    stages = [ran(1000, 2000, task_name="same"), ran(3000, 4000, task_id=1, task_name="same")]
    assert cost(stages, [rental("same-7", 400, 2200, 2), rental("same-7", 2400, 4200, 20)]).dollars == 11


def test_skypilots_price_comes_first_and_one_unknown_price_makes_the_sum_unknown():
    stages = [ran(1000, 2000), ran(5000, 6000, task_id=1)]
    report = [rental("stage0-7", 400, 4000, 80), rental("stage1-7", 4400, 8000, 0, "2x(cpus=4, mem=16, ...)")]
    assert cost(stages, report, {"H100": 1}).dollars is None
    assert cost(stages, report, {"H100": 1, "cpu": 0.25}).dollars == 80.5


def test_a_separate_controllers_job_is_an_estimate_by_its_run_time():
    stage = ran(1000, 1000 + 3 * HOUR, job_duration=2 * HOUR, recovery_count=1)
    assert cost([stage], prices={"h100": 2.5}) == Cost(40, True, 16 * HOUR, "stage0-7", "1x[H100:8]")
    assert cost([stage]).dollars is None
    assert cost([stage | {"resources": "1x[H100:8, A100:8]"}], prices={"H100": 2.5}).dollars is None


def test_a_tasks_own_cluster_that_the_report_lacks_is_not_free():
    backend = ClusterBackend(Scripted({"/cost_report": []}).client(), "own", owns_cluster=True)
    assert run(read_costs(meter_of(backend), [job("SUCCEEDED")], 0))[7] == Cost(cluster="own")


def test_a_pool_job_that_names_no_hardware_has_the_whole_worker():
    stage = ran(1000, 1000 + HOUR, resources="1x[CPU:1+]", pool="gpus", current_cluster_name="gpus-1")
    assert cost([stage], prices={"H100": 2, "CPU": 0.1}, pools=[POOL]).dollars == 16
    earlier_pool = rental("gpus-1", 0, 500, 1000)
    assert cost([stage], [earlier_pool, rental("gpus-1", 600, 9000, 80)]).dollars == 80


@pytest.mark.parametrize("given", ["H100: 2", [1], {"H100": "2"}, {"H100": -1}, {"H100": True}, '{"H100": NaN}'])
def test_prices_that_cannot_be_read_are_refused(given):
    with pytest.raises(SkyConfigError, match="`prices` must give dollars"):
        Prices(given)


def test_usage_takes_the_part_within_the_range_and_says_what_was_lost():
    failed = ran(HOUR, 3 * HOUR, "FAILED", submitted_at=HOUR, metadata=OWNER.to_metadata())
    recovered = ran(4 * HOUR, 8 * HOUR, job_id=8, recovery_count=1, job_duration=2.5 * HOUR)
    staging = ran(9 * HOUR, 10 * HOUR, job_id=9, metadata=replace(OWNER, deployment="staging").to_metadata())
    report = [
        rental("stage0-7", HOUR, 3 * HOUR, 80),
        rental("stage0-8", 4 * HOUR, 5 * HOUR, 40),
        rental("stage0-8", 6 * HOUR, 8 * HOUR, 40),
        rental("stage0-9", 9 * HOUR, 10 * HOUR, 0),
        rental("dev-box", 0, 12 * HOUR, 1, "1x(cpus=2, ...)"),
    ]
    rows = usage([failed, recovered | {"metadata": OWNER.to_metadata()}, staging], report, "task", since=2 * HOUR)
    assert list(rows) == ["nightly.train", "(not from a DAG)", "staging: nightly.train"]
    assert rows["nightly.train"] == {
        **{"jobs": 2, "accelerator_hours": 32, "cost": 200, "failed_accelerator_hours": 8, "failed_cost": 80},
        **{"recovery_accelerator_hours": 4, "recovery_cost": 20, "idle_accelerator_hours": 0, "idle_cost": 0},
        **{"has_unknown_prices": False, "has_estimates": False},
    }
    assert (rows["(not from a DAG)"]["cost"], rows["staging: nightly.train"]["cost"]) == (10, None)


@pytest.mark.parametrize(("resources", "idle"), [("1x[H100:2]", 160 - 3 * 20), ("1x[CPU:1+]", 80)])
def test_a_pools_jobs_and_its_idle_time_add_up_to_its_workers(resources, idle):
    jobs = [
        ran(HOUR, 2 * HOUR, job_id=number, resources=resources, pool="gpus", current_cluster_name="gpus-1")
        for number in range(3)
    ]
    pool = usage(jobs, [rental("gpus-1", HOUR, 3 * HOUR, 80)], "pool")["gpus"]
    assert (pool["jobs"], pool["cost"], pool["idle_cost"]) == (3, pytest.approx(160), idle)


def test_a_separate_controllers_idle_worker_is_priced_by_the_connection():
    pool = POOL | {"replica_info": [{"name": "gpus-3", "status": "READY", "launched_at": time.time() - 2 * HOUR}]}
    rows = usage([], [], "dag", time.time() - HOUR, {"H100": 2}, [pool])
    assert rows["(idle pool workers)"]["idle_cost"] == pytest.approx(16, abs=0.1)


@pytest.mark.parametrize("name", ["=1+1", "+x", "-x", "@x", "\t=x", " =x", "007", "1e5", "2026-01-02", "TRUE", "mar-1"])
def test_a_name_stays_text_in_a_spreadsheet(name):
    assert _as_text_in_a_spreadsheet(name) == f"'{name}"


@pytest.mark.parametrize("name", ["train_daily", "(no pool)", "ml@example.com", "größe"])
def test_an_ordinary_name_is_left_as_it_is(name):
    assert _as_text_in_a_spreadsheet(name) == name


@pytest.mark.parametrize("since", ["24", "0h", "yesterday", "99999w"])
def test_a_range_that_cannot_be_read_is_refused(since, capsys):
    with pytest.raises(SystemExit):
        main(["usage", "--since", since])
    assert "such as 90m, 24h or 7d" in capsys.readouterr().err
