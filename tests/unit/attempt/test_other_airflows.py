"""Whose a job is: after an upgrade, beside another Airflow, and after a copy, a move or a restore of the database."""

import itertools
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowSkipException

from airflow_sky.airflow_api import identity
from airflow_sky.airflow_api.identity import Identity
from airflow_sky.attempt.earlier_ids import earlier_owner
from airflow_sky.attempt.states import WindingUp
from airflow_sky.client.label import Label
from airflow_sky.compat import state
from airflow_sky.connections.connector import Connector
from airflow_sky.errors import SkyError
from airflow_sky.jobs.backends.base import BackendRef
from airflow_sky.jobs.backends.cluster import ClusterBackend
from airflow_sky.jobs.backends.managed import ManagedBackend
from airflow_sky.jobs.cost.meter import Meter
from airflow_sky.jobs.owner import Owner
from airflow_sky.operators import (
    SkyCancelOperator,
    SkyClusterJobOperator,
    SkyJobOperator,
    SkyPoolApplyOperator,
    SkyPoolDownOperator,
)
from airflow_sky.reaper.reap import Reaper, reap
from tests.support import tasks
from tests.support.jobs import job, row
from tests.support.scripted import IDLE, Scripted, after
from tests.support.virtual_time import Recorder, run

BEFORE_IDS, OURS, TWIN = Identity(), Identity("aaaaaa", "aaaaaa"), Identity("bbbbbb", "bbbbbb")
COPY = Identity("cccccc", "aaaaaa", former={"aaaaaa": time.time() + 86_400})
MOVED = replace(COPY, adopted=["aaaaaa"])
FIRST = Owner("", "dag", "run", "task", -1, 50.0, 1, 1, sent_at=60.0)
RETRY = {"try_number": 2, "max_tries": 1}


@pytest.fixture
def act(sky_fake, monkeypatch):
    """Runs an operator as the task `task` of the run `run`, in the Airflow with that identity."""
    tasks.keep_xcoms_here(monkeypatch.setattr)
    clock = SimpleNamespace(monotonic=itertools.count(step=1000).__next__, sleep=lambda seconds: None)
    monkeypatch.setattr("airflow_sky.airflow_api.outage.time", clock)

    def act(this, kind=SkyJobOperator, where=None, **arguments):
        monkeypatch.setattr(identity, "read", this if callable(this) else lambda *_: this)
        if kind in (SkyJobOperator, SkyClusterJobOperator):
            arguments = {"spec": "run: fit", "outputs": {"model": "~/m"}, "retries": 1, **arguments}
        task = kind(task_id="task", dag=DAG("dag"), **arguments)
        return tasks.execute(task, **{"run_id": "run", "max_tries": 1, **(where or {})})

    return act


@pytest.mark.parametrize(("first", "then"), [(BEFORE_IDS, OURS), (OURS, OURS), (OURS, MOVED), (BEFORE_IDS, MOVED)])
def test_a_retry_takes_the_job_and_the_outputs_of_an_earlier_id(act, sky_fake, first, then):
    launched, found = act(first), act(then, where=RETRY, deferrable=True)
    assert (len(sky_fake.launches), found["name"], found["outputs"]) == (1, launched["name"], launched["outputs"])


def test_two_airflows_share_no_job_no_output_and_no_cache_entry(act, sky_fake):
    ours, theirs = act(OURS, cache="v1"), act(TWIN, where=RETRY, cache="v1")
    assert (len(sky_fake.launches), theirs["cached"]) == (2, False)
    assert (ours["name"] != theirs["name"], ours["outputs"] != theirs["outputs"]) == (True, True)
    assert act(OURS, where={"run_id": "next"}, cache="v1")["outputs"] == ours["outputs"]


def test_two_airflows_have_their_own_clusters(act, sky_fake):
    act(OURS, SkyClusterJobOperator), act(TWIN, SkyClusterJobOperator)
    assert len({it.cluster for it in sky_fake.launches}) == 2


@pytest.mark.parametrize("first", [OURS, BEFORE_IDS])
def test_a_copy_neither_takes_nor_repeats_a_job_until_the_task_is_cleared(act, sky_fake, first):
    act(first)
    with pytest.raises(SkyError, match="set the Variable airflow_sky_id_cccccc_was to aaaaaa"):
        act(COPY, where=RETRY)
    assert len(sky_fake.launches) == 1
    assert "-cccccc-" in act(COPY, where={"try_number": 3, "max_tries": 3})["name"]


def test_the_original_takes_no_notice_of_its_copy(act, sky_fake):
    launched = act(OURS)
    act(replace(COPY, former={"aaaaaa": 0.0}), where=RETRY)
    assert (act(OURS, where=RETRY)["job_id"], len(sky_fake.launches)) == (launched["job_id"], 2)


def test_a_first_try_looks_only_if_the_database_may_have_been_restored(act, sky_fake, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("airflow_sky.jobs.backends.base.Launches.of_any_airflow", None)
        launched = act(OURS)
    assert (act(replace(OURS, started=time.time() + 1e9))["job_id"], len(sky_fake.launches)) == (launched["job_id"], 1)
    monkeypatch.setattr("airflow_sky.attempt.earlier_ids.is_a_test", lambda ti: True)
    assert act(replace(OURS, started=time.time() + 1e9))["job_id"] != launched["job_id"]


def test_nothing_is_launched_while_the_id_cannot_be_read(act, sky_fake, monkeypatch):
    monkeypatch.setattr(state.ExecutionApi, "has_api", True)
    with pytest.raises(SkyError, match="airflow_sky_id cannot be read"):
        act(identity.read)
    assert sky_fake.launches == []


def test_a_copied_job_id_cancels_nothing(act, sky_fake):
    sky_fake.script("task", status="RUNNING")
    launched = act(OURS, wait_for_completion=False, outputs=None)
    with pytest.raises(SkyError, match="is left alone"):
        act(COPY, SkyCancelOperator, job_id=launched)
    assert act(TWIN, SkyCancelOperator, job_name=launched["name"]) == []


def test_a_pool_is_taken_down_only_by_the_airflow_that_made_it(act, sky_fake):
    for this in (OURS, TWIN):
        act(this, SkyPoolApplyOperator, sky_pool="gpus", spec="setup: a", workers=1)
    with pytest.raises(AirflowSkipException, match="the Airflow that has applied it"):
        act(TWIN, SkyPoolDownOperator, sky_pool="gpus")
    with pytest.raises(SkyError, match="Pool gpus is left alone"):
        act(COPY, SkyPoolDownOperator, sky_pool="gpus")
    assert sky_fake.pools == {"gpus": 1}
    act(OURS, SkyPoolDownOperator, sky_pool="gpus")
    assert sky_fake.pools == {}


def test_a_named_cluster_stays_for_another_airflows_job(act, sky_fake):
    sky_fake.script("task", status="RUNNING"), sky_fake.script("task")
    act(OURS, SkyClusterJobOperator, cluster="shared", wait_for_completion=False, outputs=None)
    act(TWIN, SkyClusterJobOperator, cluster="shared", down=True)
    live = Connector(BackendRef("skypilot_default", cluster="shared")).run(lambda it: it.jobs.live(), Recorder())
    assert [it.owner.airflow_id for it in live] == ["aaaaaa"]


@pytest.mark.parametrize(
    ("launcher", "this", "recorded_start", "cancelled"),
    [
        (OURS, OURS, None, [True]),
        (OURS, MOVED, None, [True]),
        (OURS, COPY, None, []),
        (OURS, TWIN, None, []),
        (BEFORE_IDS, OURS, tasks.STARTED.timestamp(), [True]),
        (BEFORE_IDS, TWIN, 1.0, [False]),
        (BEFORE_IDS, COPY, tasks.STARTED.timestamp(), []),
    ],
)
def test_what_the_reaper_cancels_with_no_name(act, sky_fake, monkeypatch, launcher, this, recorded_start, cancelled):
    monkeypatch.setattr("airflow_sky.attempt.machine.Attempt._watch", lambda self, state: WindingUp(state.handle, None))
    monkeypatch.setattr("airflow_sky.jobs.cancel._CONFIRM_POLL", 0.001)
    sky_fake.script("task", status="RUNNING")
    act(launcher)
    monkeypatch.setattr(identity, "read", lambda *_: this)
    airflow = SimpleNamespace(**vars(tasks.where_every_task_is("failed")))
    airflow.xcom = lambda task, key: {"owner": {"run_started": recorded_start}}
    found = reap(Connector(BackendRef("skypilot_default")), True, airflow, Recorder())
    assert [it["cancelled"] for it in found] == cancelled


@pytest.mark.parametrize(("shared_with", "downs"), [(None, 1), (TWIN.id, 0)])
def test_a_cluster_whose_job_will_not_stop_goes_unless_another_airflow_is_on_it(monkeypatch, shared_with, downs):
    owner = replace(FIRST, airflow_id=OURS.id)
    owners = [owner, *([replace(owner, airflow_id=shared_with)] if shared_with else [])]
    label = str(Label(owner.job_name(), owner.to_metadata() | {"down": "1"}))
    rows = [
        {
            "job_id": at + 1,
            "job_name": it.job_name(),
            "status": "RUNNING",
            "submitted_at": 1.0,
            "metadata": it.to_metadata(),
        }
        for at, it in enumerate(owners)
    ]
    cluster = {"name": "stuck", "status": "UP", "to_down": False, "last_use": label}
    server = Scripted({"/status": [cluster], "/queue": rows, "/cancel": None, "/down": None})
    monkeypatch.setattr(identity, "read", lambda *_: OURS)
    reaper = Reaper(True, tasks.where_every_task_is("failed"), Recorder())
    run(reaper._sweep_cluster(Meter(client := server.client(), ManagedBackend(client)), cluster))
    assert ({tuple(it["job_ids"]) for it in server.sent("/cancel")}, len(server.sent("/down"))) == ({(1,)}, downs)


@pytest.mark.parametrize(("deployment", "is_ours"), [("", False), ("production", True)])
def test_a_job_with_no_id_from_another_start_of_the_run_goes_by_the_name(deployment, is_ours, monkeypatch):
    monkeypatch.setenv("AIRFLOW__SKYPILOT__DEPLOYMENT", deployment)
    its = replace(FIRST, deployment=deployment)
    owner = replace(its, run_started=70.0, try_number=2, airflow_id=OURS.id)
    assert earlier_owner(OURS, owner, [job(row("RUNNING", metadata=its.to_metadata()))]) == (its if is_ours else None)


def test_an_earlier_id_is_found_on_a_launch_in_flight_and_on_the_tasks_own_cluster():
    label, owner = str(Label(FIRST.job_name(), FIRST.to_metadata())), replace(FIRST, airflow_id=OURS.id)
    launching = Scripted({"/jobs/launch": after(1800, None), "/jobs/queue/v2": IDLE})
    running = Scripted(
        {"/status": [{"name": FIRST.cluster_name(), "status": "UP", "to_down": False, "last_use": label}]}
    )

    async def look():
        launching.store("/jobs/launch", {"entrypoint_command": label})
        backends = ManagedBackend(launching.client()), ClusterBackend(running.client(), owner.cluster_name())
        return [[it.owner for it in await backend.launches.of_any_airflow(owner)] for backend in backends]

    assert run(look()) == [[FIRST], [FIRST]]
    assert not any(it.get("refresh") for it in launching.sent("/jobs/queue/v2"))
