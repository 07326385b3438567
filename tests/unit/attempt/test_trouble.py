"""Trouble of ours or of Airflow's, against a scripted server."""

import dataclasses
from types import SimpleNamespace

import httpx
import pytest
from airflow.sdk import DAG

from airflow_sky.client.masking import Masker
from airflow_sky.client.rest import RestClient
from airflow_sky.client.server import Identity, Server
from airflow_sky.client.transport import Link
from airflow_sky.compat import TaskKey, state
from airflow_sky.connections.connector import Connector
from airflow_sky.connections.gateway import OpenConnection
from airflow_sky.errors import SkyAuthError, SkyUnavailableError
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.watch.loop import WatchOptions
from airflow_sky.jobs.watch.outcome import Outcome
from airflow_sky.operators import SkyJobOperator
from airflow_sky.serving import pool_users
from airflow_sky.serving.common import digest_of
from airflow_sky.spec.fingerprint import Description
from airflow_sky.spec.model import Spec
from tests.support import tasks
from tests.support.jobs import PlaybackBackend
from tests.support.scripted import Scripted
from tests.support.virtual_time import Recorder, now, run


@pytest.fixture
def guarded(monkeypatch):
    """A client of a server that takes only the token `valid()`, whose connection holds `stored()`."""

    def make(valid, stored):
        server, reads = Scripted({"/jobs/events": ["an event"]}), []

        def connect(to):
            async def serve(request):
                if request.url.path == "/api/health":
                    return httpx.Response(200, json={"api_version": 62})
                return await server._serve(request) if to.password == valid() else httpx.Response(401, json={})

            return httpx.AsyncClient(base_url=to.url, transport=httpx.MockTransport(serve))

        async def reread():
            reads.append(now())
            return Server("http://sky.invalid", password=stored())

        monkeypatch.setattr(Link, "_connect", staticmethod(connect))
        first = Server("http://sky.invalid", password="old")
        return RestClient(first, Identity(), Recorder(), Masker(), reread=reread), reads

    return make


def test_a_token_that_is_revoked_before_its_successor_is_stored_is_an_outage(guarded):
    def stored():
        if now() < 100:
            raise OSError("the vault says hunter2")
        return "old" if now() < 200 else "new"

    client, reads = guarded(lambda: "old" if now() < 0.25 else "new", stored)

    async def two_calls():
        return [await client.events(1), await client.events(1)], now()

    answers, ended = run(two_calls())
    # At worst: 10 s until the connection may be read again, and two pauses of 30 s.
    assert (answers, 200 < ended < 275, len(reads) <= 21) == ([["an event"]] * 2, True, True)
    assert ("could not be read again. OSError" in client.log.text, "hunter2" in client.log.text) == (True, False)


def test_a_token_that_has_never_worked_fails_at_once(guarded):
    with pytest.raises(SkyAuthError, match="refused the connection's credentials"):
        run(guarded(lambda: "another", lambda: "old")[0].events(1))


def test_a_list_of_kubernetes_secrets_in_default_args_is_not_ours():
    with DAG("dag", default_args={"secrets": [SimpleNamespace(deploy_type="env")]}):
        assert SkyJobOperator(task_id="task", spec="run: ls").secrets is None


def test_another_secret_is_a_reason_for_new_workers():
    def digest(**secrets):
        return digest_of({"pool": {}, "secrets": secrets}, Spec({}, []), None, Description({}))

    assert digest(HF_TOKEN="a") == digest(HF_TOKEN="a") != digest(HF_TOKEN="b")


def test_a_job_that_has_gone_before_its_task_reads_the_log_has_still_succeeded(monkeypatch):
    tasks.keep_xcoms_here(monkeypatch.setattr)
    backend, outcome = PlaybackBackend([None]), Outcome("SUCCEEDED", [0], 0, 60.0, "Job 7 succeeded.", log_is_left=True)
    monkeypatch.setattr(Connector, "open", lambda *_, **__: OpenConnection(backend))
    context, handle = tasks.context(), dataclasses.asdict(JobHandle([7], "train", 0))
    record = {"ticket": handle, "waiting": dataclasses.asdict(WatchOptions(1, 60, "live")), "secrets": []}
    state.xcom_set(context["ti"], "_sky_job", record | {"credentials": {}, "buckets": []})
    event = {"outcome": dataclasses.asdict(outcome), "unread": True, "cursor": {}}
    returned = SkyJobOperator(task_id="task", spec="run: ls").resume_execution(
        "resume_execution", {"event": event}, context
    )
    assert (returned["status"], "result" in returned) == ("SUCCEEDED", False)


class Airflow(dict):
    """Its Variables. Every run is live, and no task is running."""

    variables = property(lambda self: self)
    variable = dict.get
    task_state, run_is_live = lambda self, task: "failed", lambda self, *run: True

    def set(self, key, value, description):
        self[key] = value

    def delete(self, key):
        del self[key]


@pytest.fixture
def users(monkeypatch):
    monkeypatch.setattr(pool_users, "_SETTLE", 0)
    return pool_users.PoolUsers(Airflow(), "http://sky.invalid", "airflow_sky_pool_gpus", Recorder())


def test_a_run_whose_down_has_failed_needs_the_pool_again_once_it_applies(users):
    users.take_turn(TaskKey("dag", "a", "down", -1), pool_users.LEAVING, True)
    users.applied(users.take_turn(TaskKey("dag", "a", "up", -1), pool_users.APPLYING, True, target={}), "hash")
    users.take_turn(TaskKey("dag", "b", "down", -1), pool_users.LEAVING, True)
    assert [use.run_id for use in users.needing()] == ["a"]


def test_a_variable_that_cannot_be_written_holds_no_task_for_ever(users, monkeypatch):
    monkeypatch.setattr(Airflow, "set", lambda *_: None)
    with pytest.raises(SkyUnavailableError, match="does not stay"):
        users.take_turn(TaskKey("dag", "a", "up", -1), pool_users.APPLYING, True)
