"""A cluster's job and a launch of many ranks, when their task is stopped."""

import json

import pytest

from tests.support.case import both_modes
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.side_by_side, pytest.mark.full]


def cluster_of(case):
    return wait_for(lambda: case.xcom("_sky_link"), "the link").split("/")[-2]


@both_modes
def test_own_cluster_through_a_clear_and_a_mark(case, deferrable):
    case.deferrable = deferrable
    case.start("SkyClusterJobOperator", spec={"run": case.script(hold=True)}, deferrable=deferrable, retries=1)
    case.wait_until_watching()
    cluster = cluster_of(case)
    case.clear()
    case.wait_until_watching(runs=2)
    rows = case.raw.call("/queue", cluster_name=cluster, all_users=True)
    assert [row["status"] for row in rows] == ["RUNNING", "CANCELLED"]
    case.mark("failed")
    wait_for(lambda: cluster not in case.sandbox.status().clusters, "the cluster to go", 90)


def test_a_named_cluster_through_two_deaths(case):
    case.deferrable = False
    case.raw.workspace("deaths")
    case.start(
        "SkyClusterJobOperator", spec={"run": case.script(hold=True)}, cluster="kept", workspace="deaths", retries=1
    )
    case.wait_until_watching()
    case.signal_worker("SIGKILL")
    case.wait_for_log("Attaching to try 1's job")
    case.signal_worker("SIGKILL")
    assert (case.wait_for_end(), case.runs) == ("failed", 1)
    case.connect("deaths", conn_type="skypilot", host=case.sky_url, extra='{"workspace": "deaths"}')
    reaped = json.loads(
        case.airflow.command("reap", "--cancel", "--json", "--conn-id", "deaths", program="airflow-sky")
    )
    assert [(job["cluster"], job["cancelled"]) for job in reaped] == [("kept", True)]
    assert "kept" in case.sandbox.status().clusters


@both_modes
def test_ranks_are_cancelled_together(case, deferrable):
    case.deferrable = deferrable
    case.start(spec={"run": case.script(hold=True)}, num_jobs=2, deferrable=deferrable, retries=1)
    case.wait_until_watching(runs=2)
    if not deferrable:
        case.signal_worker("SIGKILL")
        case.wait_for_log("Attaching to try 1's job")
    case.mark("failed")
    case.expect("failed", 2, "CANCELLED", "CANCELLED")
