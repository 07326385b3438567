"""What cannot be seen is not called absent, and decides nothing."""

import asyncio

import httpx
import pytest

from airflow_sky.client.label import Label
from airflow_sky.errors import SkyAuthError, SkyConfigError, SkyProtocolError, SkyRequestError, SkyUnavailableError
from airflow_sky.jobs.backends.base import LostNode
from airflow_sky.jobs.backends.cluster import ClusterBackend
from airflow_sky.jobs.backends.managed import ManagedBackend
from airflow_sky.jobs.cancel import cancel_and_confirm
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.sensing.check import JobCheck
from airflow_sky.jobs.sensing.selection import JobSelection
from airflow_sky.jobs.watch.loop import WatchOptions, watch_to_completion
from airflow_sky.serving.pools import apply_pool, take_down
from airflow_sky.spec.fingerprint import Description
from airflow_sky.waiting.goal import SensorCondition
from tests.support.jobs import job, row
from tests.support.scripted import IDLE, NO_CLUSTER, UNREACHABLE, Failed, Scripted, controller, table
from tests.support.virtual_time import now, run

QUESTIONS = {
    "pool down": lambda backend: take_down(backend._client, "p", False, lambda job: True),
    "resize": lambda backend: apply_pool(backend._client, "p", None, Description(), 2, "rolling"),
    "cancel by pool": lambda backend: JobSelection(pool="p").live(backend),
    "pool status": lambda backend: backend._client.pool_status(None),
    "cancel": lambda backend: backend.cancel([7], None),
}


def controller_that_says(error, *records, refresh=None):
    def queue(body):
        return refresh if refresh and body.get("refresh") else error

    routes = {"/jobs/pool_status": error, "/jobs/cancel": error, "/jobs/queue/v2": queue, "/status": list(records)}
    return Scripted(routes)


@pytest.mark.parametrize("question", QUESTIONS)
@pytest.mark.parametrize(("error", "says"), [(UNREACHABLE, "cannot reach"), (IDLE, "is INIT")])
def test_a_controller_that_does_not_answer_is_not_one_with_nothing_on_it(question, error, says):
    server = controller_that_says(error, controller("INIT"))
    with pytest.raises(SkyUnavailableError, match=says):
        run(QUESTIONS[question](ManagedBackend(server.client())))
    assert "is gone" not in server.log.text
    assert not any(body.get("refresh") for body in server.sent("/jobs/queue/v2"))


@pytest.mark.parametrize("question", ["pool down", "cancel by pool", "pool status"])
def test_a_controller_that_never_existed_has_nothing_on_it(question):
    server = controller_that_says(IDLE, refresh=NO_CLUSTER)
    assert run(QUESTIONS[question](ManagedBackend(server.client()))) == []


def stopped_controller():
    def woken():
        return any(body.get("refresh") for body in server.sent("/jobs/queue/v2"))

    def once_woken(result):
        return lambda body: result if woken() else IDLE

    routes = {"/jobs/queue/v2": table(row("SUCCEEDED")), "/jobs/logs": "the log\n", "/jobs/pool_status": []}
    server = Scripted({path: once_woken(it) for path, it in routes.items()} | {"/status": [controller("STOPPED")]})
    return server, woken


async def whole(chunks):
    return "".join([chunk async for chunk in chunks])


@pytest.mark.parametrize(
    ("question", "answer", "wakes"),
    [
        (lambda backend: backend.states([7]), [job("SUCCEEDED")], True),
        (lambda backend: whole(backend._client.logs(7, follow=False)), "the log\n", True),
        (QUESTIONS["pool down"], [], True),
        (lambda backend: backend.live(), [], False),
        (QUESTIONS["pool status"], [], False),
    ],
)
def test_a_stopped_controller_is_restarted_only_for_what_is_on_its_disk(question, answer, wakes):
    server, woken = stopped_controller()
    assert (run(question(ManagedBackend(server.client()))), woken()) == (answer, wakes)


def test_a_viewer_is_told_that_it_cannot_restart_the_controller():
    server = controller_that_says(IDLE, controller("STOPPED"))

    def sense(selection):
        return run(JobCheck(ManagedBackend(server.client()), selection, SensorCondition(["SUCCEEDED"])).wait(60, 300))

    with pytest.raises(SkyAuthError, match="does not let a viewer restart it"):
        sense(JobSelection([7]))
    assert sense(JobSelection(name="tomorrows")) is None
    assert "does not let a viewer restart it" in server.log.text


def test_a_stream_that_has_failed_is_an_error_and_not_an_empty_log():
    server = Scripted({"/jobs/logs": Failed("RuntimeError", "ssh has failed")})
    with pytest.raises(SkyRequestError, match="ssh has failed"):
        run(whole(server.client().logs(7, follow=False)))


def test_a_refused_cancel_is_read():
    server = Scripted({"/jobs/cancel": Failed("PermissionDeniedError", "no write access to workspace ml")})
    with pytest.raises(SkyAuthError, match="no write access"):
        run(cancel_and_confirm(ManagedBackend(server.client()), [job("RUNNING")], "as asked", 600))
    assert len(server.sent("/jobs/cancel")) == 1


def test_a_cancel_that_fails_on_its_way_is_logged_and_sent_again():
    def jobs(body):
        return table(row("CANCELLED" if len(server.sent("/jobs/cancel")) > 1 else "RUNNING"))

    server = Scripted({"/jobs/cancel": Failed("CommandError", "ssh: timed out"), "/jobs/queue/v2": jobs})
    run(cancel_and_confirm(ManagedBackend(server.client()), [job("RUNNING")], "as asked", 600))
    assert (len(server.sent("/jobs/cancel")), "ssh: timed out" in server.log.text) == (2, True)


def test_a_cancel_that_the_controller_drops_in_silence_is_sent_again():
    def jobs(body):
        return table(row("CANCELLED" if len(server.sent("/jobs/cancel")) > 1 else "RUNNING"))

    server = Scripted({"/jobs/cancel": None, "/jobs/queue/v2": jobs})
    run(cancel_and_confirm(ManagedBackend(server.client()), [job("RUNNING")], "as asked", 600))
    assert len(server.sent("/jobs/cancel")) == 2


def test_a_server_whose_database_fails_has_not_refused_the_token():
    server = Scripted({"/jobs/queue/v2": table(row("SUCCEEDED"))})
    detail = {"detail": "Service account authentication failed: connection to server failed"}
    server.direct["/jobs/queue/v2"] = lambda request: now() < 2000 and httpx.Response(401, json=detail)
    outcome = run(
        watch_to_completion(ManagedBackend(server.client()), JobHandle([7], "train", 0), WatchOptions(15, 3600), {})
    )
    assert outcome.status == "SUCCEEDED"


def test_a_full_disk_is_named_at_once():
    server = Scripted({})
    server.direct["/jobs/cancel"] = lambda request: httpx.Response(507, json={"detail": "No space left"})
    with pytest.raises(SkyRequestError, match=r"disk of http://sky\.invalid is full"):
        run(server.client().cancel([7]))
    assert server.log.lines == []


@pytest.mark.parametrize("bad", [row("RUNNING", job_id=8, details=[1]), {"job_id": 8}, {}, None])
def test_a_row_that_cannot_be_parsed_is_an_outage_for_its_own_task_alone(bad):
    def jobs(body):
        return {"jobs": [row("SUCCEEDED"), bad if now() < 100 else row("SUCCEEDED", job_id=8)]}

    async def watch(job_id):
        async with ManagedBackend(server.client()).shared() as backend:
            return (
                await watch_to_completion(backend, JobHandle([job_id], "train", 0), WatchOptions(15, 3600), {})
            ).status, now() > 100

    async def both():
        return await asyncio.gather(watch(7), watch(8))

    server = Scripted({"/jobs/queue/v2": jobs})
    assert run(both()) == [("SUCCEEDED", False), ("SUCCEEDED", True)]
    server.routes["/jobs/queue/v2"] = {"jobs": [bad]}
    with pytest.raises(SkyProtocolError, match="cannot be read"):
        run(JobHandle([8], "train", 0).states(ManagedBackend(server.client())))


@pytest.mark.parametrize("asked", ["research", "ws-1a2b"])
def test_a_workspace_is_known_by_its_name_or_its_id(asked):
    where = {"workspace": "ws-1a2b", "workspace_name": "research"}
    cluster = {"name": "gpus", "status": "UP", "last_use": str(Label("job")), **where}
    server = Scripted({"/jobs/queue/v2": table(row("RUNNING", pool="p", **where)), "/status": [cluster]})
    backend = ManagedBackend(server.client(workspace=asked))
    assert [it.workspace for it in run(JobSelection(pool="p").live(backend))] == [asked]
    assert len(run(backend._client.clusters_launched_by_us())) == 1


def test_a_controller_is_not_one_of_our_clusters():
    names = "sky-jobs-controller-0b12b3cb", "sky-serve-controller-0b12b3cb", "gpus"
    server = Scripted({"/status": [{"name": it, "status": "UP", "last_use": "airflow-sky job"} for it in names]})
    assert [it["name"] for it in run(server.client().clusters_launched_by_us())] == ["gpus"]


def test_the_token_that_skypilot_gives_a_job_is_masked():
    line = "SKYPILOT_SERVICE_ACCOUNT_TOKEN=sky_eyJhbGciOiJIUzI1NiJ9.eyJpIjoic2t5In0.c2ln-n_ature sky_logs"
    assert Scripted({}).client().mask(line) == "SKYPILOT_SERVICE_ACCOUNT_TOKEN=*** sky_logs"


def test_a_pool_that_needs_an_object_store_says_so():
    refusal = Failed("NotSupportedError", "Unable to use workdir - no cloud with object store support is enabled.")
    server = Scripted({"/jobs/pool_status": [{"name": "p", "status": "READY"}], "/jobs/pool_apply": refusal})
    with pytest.raises(SkyConfigError, match="take the pool down and apply it again"):
        run(apply_pool(server.client(), "p", None, Description(), 2, "rolling"))


def init_cluster(event, ever_up=True):
    not_up = Failed("ClusterNotUpError", "Getting the job queue: skipped for cluster 'gpus' (status: INIT).")
    record = {"name": "gpus", "status": "INIT", "cluster_ever_up": ever_up, "last_event": event}
    server = Scripted({"/queue": not_up, "/status": [record], "/start": None})
    return server, ClusterBackend(server.client(), "gpus")


@pytest.mark.parametrize(
    ("event", "error"),
    [
        ("Cluster is abnormal because one or more nodes terminated. Transitioned to INIT.", LostNode),
        ("Cluster is abnormal because 1 pod is not ready: OOMKilled (exit code 137).", LostNode),
        ("Cluster is abnormal because ray cluster is unhealthy (health probe failed: ssh).", SkyRequestError),
        ("Provisioning on AWS in us-east-1", SkyRequestError),
    ],
)
def test_only_the_clouds_word_makes_a_cluster_that_is_init_lost(event, error):
    server, backend = init_cluster(event)
    for question in (lambda: backend.states([1]), lambda: backend.search("key", mine=True)):
        with pytest.raises(error):
            run(question())
    assert (bool(run(backend.machines.wake("job"))), len(server.sent("/start"))) == (True, 1)


def test_a_cluster_that_has_never_been_up_has_no_jobs():
    _, backend = init_cluster("Provisioning on AWS in us-east-1", ever_up=False)
    assert (run(backend.search("key", mine=True)), run(backend.machines.wake("job"))) == ([], None)
