"""Slow is not broken: a request that SkyPilot has accepted is awaited, and never sent again."""

import asyncio

import httpx
import pytest

from airflow_sky.client.label import Label
from airflow_sky.errors import SkyTimeoutError, SkyUnavailableError
from airflow_sky.jobs.backends.cluster import ClusterBackend
from airflow_sky.jobs.backends.managed import ManagedBackend
from airflow_sky.jobs.cancel import cancel_and_confirm
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.launch.launcher import Launcher, StillLaunching
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.jobs.watch.loop import WatchOptions, watch_to_completion
from airflow_sky.serving.pools import apply_pool, take_down
from airflow_sky.spec.fingerprint import Description
from airflow_sky.spec.model import Spec
from tests.support.jobs import job, row
from tests.support.scripted import NO_CLUSTER, Failed, Scripted, after, table
from tests.support.virtual_time import now, run

OWNER = Owner("ours", "dag", "run", "task", -1, 0.0, 1, 1)
SPEC = Spec({}, [{"run": "true"}])
HALF_AN_HOUR = 1800


def launch(server, owner=OWNER, limit=None, **options):
    backend = ClusterBackend(server.client(secrets=["hunter2"]), "gpus")
    return Launcher(backend, owner, 600, **options).launch(LaunchPlan(SPEC), limit)


def slow_cloud(**options):
    return Scripted({"/launch": after(HALF_AN_HOUR, {"job_id": 1}), "/queue": []}, **options)


@pytest.mark.parametrize("proxy_timeout", [None, 5, 60])
def test_a_launch_of_half_an_hour_is_sent_once_and_narrated(proxy_timeout):
    server = slow_cloud(proxy_timeout=proxy_timeout)
    server.request_log = lambda: "\x1b[2mLaunching with hunter2\x1b[0m\n" + "Still out of stock\n" * int(now() // 600)
    assert (run(launch(server)).job_ids, len(server.sent("/launch"))) == ([1], 1)
    said = [line for line in server.log.lines if line.startswith("SkyPilot: ")]
    assert said == ["SkyPilot: Launching with ***", *["SkyPilot: Still out of stock"] * 2]
    assert server.log.text.count("is working on the request to launch the job") == 6


def test_only_the_tasks_own_limit_ends_the_wait():
    with pytest.raises(SkyTimeoutError, match=r"not launched within start_timeout \(900 s\)"):
        run(launch(slow_cloud(), limit=900))


def test_a_server_that_stops_answering_is_not_taken_for_slow():
    server = slow_cloud()
    server.direct["/api/status"] = lambda request: now() > 700 and httpx.Response(502, text="Bad Gateway")

    async def timed():
        with pytest.raises(SkyUnavailableError, match="HTTP 502"):
            await launch(server)
        return now()

    assert 1300 < run(timed()) < 1320


def test_a_task_that_may_defer_stops_waiting_and_goes_on_where_it_was():
    server = slow_cloud()

    async def in_two_processes():
        with pytest.raises(StillLaunching) as pending:
            await launch(server, may_defer=True)
        left_at, backend = now(), ClusterBackend(server.client(), "gpus")
        await backend.launches.await_launches(OWNER.key)
        return left_at, await Launcher(backend, OWNER, 600, pending.value.state, may_defer=True).resume()

    left_at, handle = run(in_two_processes())
    assert (left_at < 30, handle.job_ids, handle.name, len(server.sent("/launch"))) == (True, [1], OWNER.job_name(), 1)


def test_a_slow_status_call_is_sent_once_and_stays_out_of_the_queue_of_launches():
    server = Scripted({"/jobs/queue/v2": after(HALF_AN_HOUR, table(row("RUNNING")))})
    assert [it.status for it in run(ManagedBackend(server.client()).states([7]))] == ["RUNNING"]
    assert [body.get("refresh") for body in server.sent("/jobs/queue/v2")] == [None]


@pytest.mark.parametrize("takes", [HALF_AN_HOUR, 1e6])
def test_the_tasks_that_share_a_slow_status_call_hear_of_it_and_keep_their_own_limit(takes):
    server = Scripted({"/jobs/queue/v2": after(takes, table(row("SUCCEEDED")))})

    async def watch():
        async with ManagedBackend(server.client()).shared() as backend:
            try:
                return (
                    await watch_to_completion(backend, JobHandle([7], "train", 0), WatchOptions(15, 3000), {})
                ).status
            except SkyUnavailableError as error:
                return str(error)

    assert ("SUCCEEDED" if takes == HALF_AN_HOUR else "unavailable for 3000 s") in run(watch())
    assert len(server.sent("/jobs/queue/v2")) == 1
    assert "has been working on the status request for 120 s" in server.log.text


@pytest.mark.parametrize(("status", "withdrawn", "cancelled"), [("PENDING", 1, 0), ("RUNNING", 0, 1)])
def test_an_unwanted_launch_is_withdrawn_if_queued_and_else_loses_its_job(status, withdrawn, cancelled):
    async def queued(body):
        while not server.sent("/api/cancel") and now() < HALF_AN_HOUR:
            await asyncio.sleep(1)
        return Failed("RequestInterruptedError", "cancelled") if now() < HALF_AN_HOUR else {"job_id": 1}

    async def abandon():
        with pytest.raises(StillLaunching) as pending:
            await launch(server, may_defer=True)
        await Launcher(ClusterBackend(server.client(), "gpus"), OWNER, 600, pending.value.state).abandon()

    server = Scripted({"/launch": queued, "/queue": [], "/api/cancel": [], "/cancel": None})
    server.status_of_requests = status
    run(abandon())
    assert (len(server.sent("/api/cancel")), len(server.sent("/cancel"))) == (withdrawn, cancelled)


def test_slow_launches_that_are_all_lost_are_not_sent_for_ever():
    server = Scripted({"/launch": after(60, Failed("RequestInterruptedError", "stopping")), "/queue": []})

    async def deferring():
        state = None
        while True:
            backend = ClusterBackend(server.client(), "gpus")
            launcher = Launcher(backend, OWNER, 600, state, may_defer=True)
            try:
                await (launcher.resume() if state else asyncio.sleep(0))
                await launcher.launch(LaunchPlan(SPEC))
            except StillLaunching as pending:
                state = pending.state
                await backend.launches.await_launches(OWNER.key)

    with pytest.raises(SkyUnavailableError, match="has lost 3 launches"):
        run(deferring())
    assert len(server.sent("/launch")) == 3


def test_a_down_whose_reply_is_lost_is_awaited_before_another_is_sent():
    server = Scripted({"/down": lambda body: NO_CLUSTER if now() > 900 else asyncio.sleep(900)})

    def lose_the_reply(request):
        del server.direct["/down"]
        server.store("/down", {"entrypoint_command": str(Label("gpus"))})
        return httpx.Response(504)

    server.direct["/down"] = lose_the_reply
    run(server.client().cluster_down("gpus", purge=False))
    assert [it.sent_at > 900 for it in server.requests] == [False, True]


def test_a_launch_that_is_still_queued_goes_with_its_cluster():
    server = Scripted({"/launch": after(HALF_AN_HOUR, None), "/down": NO_CLUSTER, "/api/cancel": []})

    async def stop():
        for name in (OWNER.job_name(), "another-task"):
            server.store("/launch", {"entrypoint_command": str(Label(name))})
        return await ClusterBackend(server.client(), "gpus", owns_cluster=True).machines.release(OWNER.key)

    assert run(stop())
    assert ([body["request_ids"] for body in server.sent("/api/cancel")], len(server.sent("/down"))) == ([["0"]], 2)


def pool(status):
    return [{"name": "p", "status": status, "version": 1}]


def test_a_slow_apply_whose_reply_is_lost_makes_one_version():
    async def apply(body):
        await asyncio.sleep(HALF_AN_HOUR)
        server.routes["/jobs/pool_status"] = [{**pool("READY")[0], "yaml_content": body["task"]}]

    def lose_the_reply(request):
        del server.direct["/jobs/pool_apply"]
        server.store("/jobs/pool_apply", httpx.Response(200, content=request.content).json())
        return httpx.Response(504)

    server = Scripted({"/jobs/pool_apply": apply, "/jobs/pool_status": []})
    server.direct["/jobs/pool_apply"] = lose_the_reply
    run(apply_pool(server.client(), "p", SPEC, Description(), 1, "rolling"))
    assert (len(server.sent("/jobs/pool_apply")), server.log.lines[-1]) == (1, "Pool p is already as asked.")


def test_a_pool_goes_down_however_long_its_jobs_and_its_workers_take():
    def status(body):
        downs = [it.sent_at for it in server.requests if it.path == "/jobs/pool_down"]
        return pool("READY") if not downs else pool("SHUTTING_DOWN") if now() < downs[0] + HALF_AN_HOUR else []

    def jobs(body):
        return table(*[row("RUNNING", pool="p")] * (now() < 4 * 3600))

    server = Scripted({"/jobs/pool_status": status, "/jobs/queue/v2": jobs, "/jobs/pool_down": None})
    assert run(take_down(server.client(), "p", False, lambda job: True)) == []
    assert [it.sent_at > 4 * 3600 for it in server.requests if it.path == "/jobs/pool_down"] == [True]


def test_downs_that_have_no_effect_are_given_up_on():
    server = Scripted({"/jobs/pool_status": pool("READY"), "/jobs/queue/v2": table(), "/jobs/pool_down": None})
    with pytest.raises(SkyTimeoutError, match="Pool p is still READY"):
        run(take_down(server.client(), "p", False, lambda job: True))


@pytest.mark.parametrize("strict", [False, True])
def test_a_job_that_is_slow_to_stop_is_waited_for(strict):
    def jobs(body):
        return table(row("CANCELLING" if now() < HALF_AN_HOUR else "CANCELLED"))

    server = Scripted({"/jobs/queue/v2": jobs, "/jobs/cancel": None})
    cancel = cancel_and_confirm(ManagedBackend(server.client()), [job("RUNNING")], "as asked", 600, strict=strict)
    if strict:
        with pytest.raises(SkyTimeoutError, match="has not stopped 600 s after"):
            run(cancel)
    else:
        run(cancel)
        assert server.log.lines[-1] == "Job 7 (train) has stopped: CANCELLED."
    assert len(server.sent("/jobs/cancel")) == 1
