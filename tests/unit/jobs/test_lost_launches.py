"""What a cancel does about a launch that SkyPilot's controller has lost track of."""

from dataclasses import replace

import httpx
import pytest

from airflow_sky.jobs.backends.managed import ManagedBackend
from airflow_sky.jobs.cancel import cancel_and_confirm
from airflow_sky.jobs.owner import Owner
from tests.support.jobs import job, row
from tests.support.scripted import Failed, Scripted, table
from tests.support.virtual_time import run

OWNER = Owner("ours", "dag", "run", "task", -1, 0.0, 1, 1, send_id="first")
ON_A_POOL = {"pool": "p", "current_cluster_name": "p-1"}


def cancelled(**values):
    return row("CANCELLED", **{"start_at": None, "metadata": OWNER.to_metadata(), **values})


def on_worker(job_id, owner, status="RUNNING"):
    return {"job_id": job_id, "job_name": "train", "status": status, "submitted_at": 1, "metadata": owner.to_metadata()}


def cancel(ended, routes=(), requests=()):
    routes = {"/jobs/events": [{}], "/cost_report": [{"name": "stage0-7", "status": "UP"}], **dict(routes)}
    server = Scripted({"/jobs/queue/v2": table(), "/down": None, "/cancel": None, "/api/cancel": [], **routes})
    server.direct["/api/status"] = lambda request: httpx.Response(200, json=list(requests))
    run(cancel_and_confirm(ManagedBackend(server.client()), [job(ended)], "as asked", 60))
    return server


@pytest.mark.parametrize("values", [{}, {"start_at": 100.0, "job_duration": 90.0}], ids=["starting", "recovering"])
def test_a_cluster_that_has_outlived_its_job_is_taken_down(values):
    server = cancel(cancelled(**values))
    assert [body["cluster_name"] for body in server.sent("/down")] == ["stage0-7"]
    assert "but not its launch on stage0-7" in server.log.text


def test_a_launch_that_has_no_cluster_yet_is_withdrawn_and_no_other():
    requests = [{"request_id": it, "name": "sky.launch", "cluster_name": it} for it in ("stage0-7", "stage0-70")]
    server = cancel(cancelled(), {"/cost_report": []}, requests)
    assert [body["request_ids"] for body in server.sent("/api/cancel")] == [["stage0-7"]]
    assert [body["cluster_name"] for body in server.sent("/down")] == ["stage0-7"]


@pytest.mark.parametrize(
    "values",
    [{"start_at": 100.0}, {"submitted_at": None}, {"metadata": {}}, {"pool": "p"}],
    ids=["it ran", "it was queued", "it is not ours", "it had no worker"],
)
def test_a_job_that_had_no_launch_on_its_way_costs_no_request(values):
    assert cancel(cancelled(**values)).requests == []


@pytest.mark.parametrize(
    "routes",
    [{"/jobs/events": []}, {"/cost_report": [{"name": "stage0-7", "status": None}]}],
    ids=["a separate controller's cluster is not the server's", "it has gone"],
)
def test_a_cluster_that_only_has_the_name_is_left_alone(routes):
    assert cancel(cancelled(), routes).sent("/down") == []


def test_on_a_worker_only_that_launchs_job_is_cancelled():
    retry = replace(OWNER, send_id="second")
    there = [on_worker(1, OWNER, "CANCELLED"), on_worker(2, OWNER), on_worker(3, retry)]
    server = cancel(cancelled(**ON_A_POOL), {"/queue": there})
    assert [(body["cluster_name"], body["job_ids"]) for body in server.sent("/cancel")] == [("p-1", [2])]
    assert server.sent("/down") == []


def test_a_workers_job_that_may_be_another_ranks_is_left_alone():
    other_rank = row("RUNNING", job_id=8, metadata=OWNER.to_metadata(), **ON_A_POOL)
    server = cancel(cancelled(**ON_A_POOL), {"/queue": [on_worker(2, OWNER)], "/jobs/queue/v2": table(other_rank)})
    assert server.sent("/cancel") == []


def test_a_worker_that_is_not_up_is_left_to_its_pool():
    server = cancel(cancelled(**ON_A_POOL), {"/queue": Failed("ClusterNotUpError", "Cluster p-1 (status: INIT)")})
    assert (len(server.sent("/queue")), server.sent("/cancel"), server.log.text) == (1, [], "")


def test_a_cancel_stands_if_the_clusters_cannot_be_read():
    server = cancel(cancelled(), {"/cost_report": Failed("RuntimeError", "no report")})
    assert (server.sent("/down"), "The reaper will have to check" in server.log.text) == ([], True)
