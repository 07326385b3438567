"""What the server draws, as Airflow's records and SkyPilot's answers change."""

import itertools
import re
import time
from dataclasses import replace
from unittest.mock import Mock

import pytest

from airflow_sky.airflow_api.record import JOB, JOB_SENSOR, POOL, SERVICE, Ending, FilesRecord, TaskRecord
from airflow_sky.errors import SkyUnavailableError
from airflow_sky.jobs.backends.base import BackendRef
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.owner import Owner, masks_digest
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.jobs.snapshot import JobSnapshot, latest
from airflow_sky.remote.checkpoints import Checkpoints, Kept, Origin, Part, Save
from airflow_sky.remote.store_urls import StoreUrl, checkpoint_folder
from airflow_sky.remote.stores import Disk
from airflow_sky.remote.transfer import Transfer
from airflow_sky.serving.definitions import Definition
from airflow_sky.serving.history import Entry, History
from airflow_sky.ui import gather, service_history, sky
from airflow_sky.ui.lines import Line, ended_unseen, recorded_lines
from airflow_sky.ui.versions import standing
from tests.support.jobs import job, row
from tests.support.pages import TASK, Pages, Viewer, ago, owned

OWNER = Owner("tests", *TASK, 0.0, 0, 1, send_id="abc", sent_at=80.0, masks=masks_digest([], {}))
HANDLE = JobHandle([7], OWNER.job_name(), 95.0, send_id="abc", try_number=1, sent_at=80.0)
MANAGED = TaskRecord(JOB, BackendRef("sky"), OWNER, handle=HANDLE, secret_references=[])
OWN_CLUSTER = replace(MANAGED, backend=BackendRef("sky", cluster="own", down=True))
DOWN = SkyUnavailableError("It is down.")
LIFE = [
    job(row("PENDING"), row("PENDING", 1)),
    job(row("STARTING"), row("PENDING", 1)),
    job(row("RUNNING"), row("PENDING", 1)),
    job(row("RECOVERING"), row("PENDING", 1)),
    job(row("RUNNING", recovery_count=1), row("PENDING", 1)),
    job(row("SUCCEEDED", recovery_count=1), row("STARTING", 1)),
    job(row("SUCCEEDED", recovery_count=1), row("RECOVERING", 1)),
    job(row("SUCCEEDED", recovery_count=1), row("CANCELLING", 1)),
    ended_unseen(job("RUNNING")),
    job(row("CANCELLED", schedule_state="ALIVE")),
    job(row("FAILED_CONTROLLER")),
]


@pytest.fixture
def pages(monkeypatch):
    return Pages(monkeypatch)


def seen(state, seconds_ago=300):
    return replace(JobSnapshot.of(owned(state, OWNER), HANDLE), seen_at=ago(seconds_ago))


def statuses(pages):
    """The job's status in its tab, in its run's and in the list."""
    badge = re.compile(r'-abc-7" data-progress.*?class="badge \w+">([^<]*)', re.DOTALL)
    return [show() and badge.search(pages.html)[1] for show in (pages.tab, pages.run, pages.list)]


@pytest.mark.parametrize("skew", [-100, 100])
def test_the_further_state_stands_whichever_source_has_it_and_whichever_is_newer(skew):
    for earlier, later in itertools.combinations(LIFE, 2):
        for said, recorded in ((earlier, later), (later, earlier)):
            [line] = recorded_lines(TASK, MANAGED, [seen(recorded)], "tests")
            live = Line.of_live(owned(said, OWNER), OWNER, ago(300 + skew), MANAGED.backend, None)
            assert live.over(line).job.stages == later.stages
        assert latest([seen(earlier), seen(later, 300 + skew)])[0].job.stages == later.stages


def test_a_job_whose_cluster_goes_stays_cancelled(pages):
    pages.add_task()
    pages.record(OWN_CLUSTER, seen(job("RUNNING")))
    for pages.jobs in ([owned(job("CANCELLED"), OWNER, on_cluster=True)], DOWN, [], []):
        assert statuses(pages) == ["CANCELLED"] * 3
    assert "Its cluster has been taken down, so this is what SkyPilot said last" in pages.tab()


@pytest.mark.parametrize("has_seen_it", [False, True])
def test_a_job_whose_end_nobody_saw_does_not_run_for_ever(pages, has_seen_it):
    pages.add_task(state="failed")
    pages.record(OWN_CLUSTER, seen(job("RUNNING")))
    if has_seen_it:
        pages.jobs = [owned(job("RUNNING"), OWNER, on_cluster=True)]
        assert statuses(pages) == ["RUNNING"] * 3
    pages.jobs = []
    assert statuses(pages) == ["ENDED"] * 3
    assert "before anyone saw how or when it ended" in pages.tab()
    pages.asked.clear()
    assert ("0 live" in pages.list(), "data-cancel" in pages.html, ("jobs", "own") in pages.asked) == (1, 0, 0)


def test_only_a_table_that_lacks_a_job_ends_it(pages):
    pages.add_task()
    renamed = replace(owned(job("RUNNING"), OWNER, on_cluster=True), name="by-a-policy")
    next_try = owned(job("RUNNING"), replace(OWNER, send_id="next", try_number=2, sent_at=85.0), on_cluster=True)
    for record, age, pages.jobs, status in (
        (OWN_CLUSTER, 300, DOWN, "RUNNING"),
        (OWN_CLUSTER, 5, [], "RUNNING"),  # by another clock, it may have come since
        (OWN_CLUSTER, 300, [renamed], "RUNNING"),
        (MANAGED, 300, [], "RUNNING"),  # its workspace may be hidden from us
        (OWN_CLUSTER, 300, [next_try], "ENDED"),
    ):
        pages.restart()
        pages.record(record, seen(job("RUNNING"), age))
        assert [it.removeprefix("was ") for it in statuses(pages)] == [status] * 3


def test_a_cluster_that_is_no_longer_asked_keeps_its_last_word(pages, monkeypatch):
    pages.add_task()
    pages.record(OWN_CLUSTER)
    pages.jobs = [owned(job("RUNNING"), OWNER, on_cluster=True)]
    pages.list()
    monkeypatch.setattr(gather, "_MOST_CLUSTERS", 0)
    assert "7 RUNNING" in pages.list()


def test_a_tab_keeps_skypilots_last_word_however_old(pages):
    pages.add_task(try_number=2)
    pages.record(replace(MANAGED, handle=None))
    second = replace(OWNER, send_id="next", try_number=2, sent_at=85.0)
    pages.jobs = [owned(job("FAILED"), OWNER), owned(job(row("FAILED_SETUP", job_id=8)), second)]
    assert "FAILED_SETUP Job 8" in pages.tab()
    pages.jobs = DOWN
    text = pages.tab()
    assert "SkyPilot cannot be reached, so this is what SkyPilot said last. It is down. FAILED_SETUP Job 8" in text
    assert "latest try" not in text


def test_an_old_status_that_can_change_is_not_passed_off_as_live(pages):
    pages.add_task()
    pages.record(MANAGED)
    pages.jobs = [owned(job(row("RUNNING", links={"W&B": "https://wandb.example/a"})), OWNER)]
    assert re.search(r"^SkyPilot RUNNING Job 7 .* now", pages.tab())
    running = re.search(r'<main[^>]* data-progress="(\d*)"', pages.html)[1]
    pages.jobs = DOWN
    assert ("was RUNNING Job 7" in (text := pages.tab()), " now " in text) == (True, False)
    pages.record(MANAGED, seen(job("SUCCEEDED")))
    assert re.search(r"last. It is down. SUCCEEDED Job 7 \S+ W&B", pages.tab())
    assert re.search(r'<main[^>]* data-progress="(\d*)"', pages.html)[1] > running


def test_a_sensors_tab_does_not_go_back_either(pages):
    pages.add_task(operator="SkyJobStatusSensor", job_id=7)
    pages.jobs = [job("RUNNING")]
    pages.record(TaskRecord(JOB_SENSOR))
    assert "RUNNING Job 7" in pages.tab()
    for recorded, pages.jobs in (("FAILED", DOWN), ("RUNNING", [job("FAILED")]), ("RUNNING", DOWN)):
        pages.record(TaskRecord(JOB_SENSOR, ending=Ending(job(recorded))))
        assert "FAILED Job 7" in pages.tab()


@pytest.mark.parametrize(
    ("status", "shown"), [("RUNNING", "not saved yet"), ("SUCCEEDED", "s3://b/f/0/model"), ("FAILED", "not passed on")]
)
def test_an_output_before_its_task_has_resumed(pages, status, shown):
    pages.add_task(state="deferred")
    pages.record(replace(MANAGED, files=FilesRecord("s3://b", "s3://b/f", 1, outputs=["model"])))
    pages.jobs = [owned(job(status), OWNER)]
    assert f"Output model {shown}" in pages.tab()


def test_the_tab_says_how_old_the_checkpoint_is_and_reads_only_the_connections_store(pages, connect, tmp_path):
    def saved(store, seconds):
        folder = checkpoint_folder(StoreUrl("file", "", str(tmp_path / store)), "dag", "train", OWNER.key)
        save = Save(time.time() - seconds, 1, "line", Origin("", "", {}), [Part({"a": Kept(10**6, content="0/a")}, [])])
        Checkpoints(Transfer(Disk(), 0, print), folder, 0, 0).add(1, save, lambda: None)
        return str(folder)

    connect("sky", conn_type="skypilot", host="sky.invalid", extra={"store": f"file://{tmp_path}/store"})
    pages.add_task(state="deferred")
    pages.record(replace(MANAGED, files=FilesRecord("s3://b", "s3://b/f", 1, checkpoint=("~/ckpt", saved("other", 5)))))
    pages.jobs = [owned(job("RUNNING"), OWNER)]
    assert "Checkpoint ~/ckpt Airflow's API server cannot read the store" in pages.tab()
    saved("store", 7200)
    assert re.search(r"Checkpoint ~/ckpt Saved 2 ?h.* ago by try 1 \(1 file, 1.0 MB\)", pages.tab())


def test_an_earlier_tries_reason_is_hidden_only_if_it_had_secrets(pages):
    pages.add_task(try_number=2)
    pages.record(replace(MANAGED, handle=replace(HANDLE, job_ids=[8], send_id="next", try_number=2)))
    failed = job(row("FAILED_NO_RESOURCE", failure_reason="No H100 is left."))
    for masks, viewer, is_shown in (
        (OWNER.masks, Viewer(), True),
        (OWNER.masks, Viewer(logs=False), False),
        (masks_digest(["{{ var.value.key }}"], {}), Viewer(), False),
        (None, Viewer(), False),
    ):
        pages.restart()
        pages.jobs = [owned(failed, replace(OWNER, masks=masks))]
        text = pages.tab(job="7.1", viewer=viewer)
        assert ("job of try 1" in text, "No H100 is left." in text) == (True, is_shown)


@pytest.mark.parametrize(
    ("state", "said"),
    [
        ("scheduled", "has not started yet"),
        ("upstream_failed", "has not run, as a task before it has failed"),
        ("skipped", "is skipped, and has not run"),
        ("success", "was marked success, and has not run"),
    ],
)
def test_a_task_that_has_not_run(pages, state, said):
    pages.add_task(state=state, try_number=0)
    assert pages.tab() == f"SkyPilot This task {said}."


def test_no_user_shows_as_a_hash(pages):
    pages.add_task(sky_conn_id="skylet")
    for user, shown in (("2528f15a", "User airflow"), ("0a1b2c3d", "")):
        state = replace(job("RUNNING"), user=user, user_name=user)
        pages.record(replace(MANAGED, backend=BackendRef("skylet", conn_type="skylet")), seen(state))
        for pages.jobs in ([owned(state, OWNER, on_cluster=True)], DOWN):
            pages.restart()
            assert (user in pages.tab() + pages.list(), "".join(re.findall(r"User \w+", pages.tab()))) == (False, shown)
    earlier = seen(job(row("FAILED", user_hash="0a1b2c3d"))).by("ml@example.com")
    pages.record(replace(MANAGED, handle=None, jobs=[earlier]))
    assert "User ml@example.com" in pages.tab()


def test_a_runs_tab_has_a_row_for_a_cached_task(pages):
    files = FilesRecord("s3://b", "s3://b/f", 1, inputs={"cached_from": "s3://b/cached_from"})
    for name, origin in (("fresh", None), ("reused", replace(OWNER, run_id="old"))):
        pages.add_task(key := TASK._replace(task_id=name))
        pages.record(TaskRecord(JOB, files=replace(files, cached_from=origin)), key=key)
    assert re.findall(r"(\w+) no job CACHED", pages.run()) == ["reused"]
    assert ("run old of dag, which has been deleted" in pages.tab(key), "<a " in pages.html) == (True, False)


def test_the_search_and_the_links_of_the_list(pages):
    tasks = TASK, TASK._replace(task_id="score", map_index=1), TASK._replace(run_id="manual__20260107", task_id="old")
    pages.add_task(tasks[0])
    pages.add_task(tasks[1])
    pages.jobs = [
        owned(job(row("RUNNING", job_id=number, task_name="Fit_it")), Owner("tests", *task, 0.0, 0, 1, sent_at=number))
        for number, task in enumerate(tasks, 7)
    ]

    def found(text):
        return re.findall(r"RUNNING .*?dag\.(\w+)", pages.list(q=text).partition("Actions")[2])

    assert [found(it) for it in ("20260107", "fit-it-8", "dag.score[1]", "8", "7")] == [
        *(["old"], ["score"], ["score"], ["score"], ["train", "old"])
    ]
    assert ("dag.old (deleted)" in pages.list(), re.findall(r"/tasks/(\w+)", pages.html)) == (True, ["score", "train"])
    pages.list(q="nothing", range="30d", stack="user")
    assert 'id="clear" href="?range=30d&amp;stack=user"' in pages.html


def served(*replicas, status="READY", spec_hash="hash"):
    rows = [
        {"replica_id": number, "name": f"it-{number}", "version": version, "status": state, "launched_at": time.time()}
        | dict.fromkeys(("resources_str", "infra", "used_by"))
        for number, (version, state) in enumerate(replicas, 1)
    ]
    record = {"name": "it", "status": status, "version": 2, "spec_hash": spec_hash, "target_num_replicas": 1}
    return {"it": record | {"replica_info": rows} | dict.fromkeys(("endpoint", "active_versions", "workers"))}


def applied(pages, kind, references=(), **rendered):
    operator = "SkyPoolApplyOperator" if kind == POOL else "SkyServiceApplyOperator"
    pages.add_task(operator=operator, sky_pool="it", service="it", **rendered)
    plan = LaunchPlan(None, secret_references=references and list(references))
    pages.record(record := TaskRecord.of_version(kind, "hash", plan))
    pages.served = served((1, "READY"), (2, "FAILED_CLEANUP"), (2, "FAILED_PROVISION"), (2, "FAILED_PROVISION"))
    pages.served["it"]["requested_resources_str"] = "1x[L4:1]"
    pages.log = "ERROR: stored-secret and variable-secret are no good\n"
    return record


@pytest.mark.parametrize("kind", [POOL, SERVICE])
def test_a_failed_version_shows_why_and_its_masked_log(pages, kind, monkeypatch):
    monkeypatch.setattr(sky, "masker_for", lambda references, _: sky.Masker(["variable-secret"] * len(references)))
    record = applied(pages, kind, ["{{ var.value.key }}"])
    text = pages.tab()
    assert re.search(r'class="badge (\w+)">(\w+)', pages.html).groups() == ("bad", "UPDATE_FAILED")
    assert "2 FAILED_PROVISION: SkyPilot could not launch its machine. Version 1 is still in use, with 1 READY" in text
    assert "1 of an older version" in text
    assert re.search(r"The log of \w+ 4: ERROR: \*\*\* and \*\*\* are no good", text)
    assert "no good" not in pages.tab(viewer=Viewer(logs=False))
    pages.record(replace(record, secret_references=[]))
    assert "no good" not in pages.tab()


def test_a_log_is_not_read_of_anothers_version_or_with_unknown_secrets(pages):
    for references, rendered in ((None, {}), ([], {"envs": {"KEY": "***"}})):
        applied(pages, POOL, references, **rendered)
        assert "secrets cannot be masked here" in pages.tab()
    applied(pages, POOL, [])
    pages.served["it"]["spec_hash"] = "another"
    assert "not the one that this task has applied" in pages.tab()
    assert ("log", None) not in pages.asked


def test_what_the_task_said_of_its_version_outlasts_the_service(pages):
    record = applied(pages, SERVICE, [])
    pages.record(replace(record, ending=Ending(None, "Version 2 cannot become ready.")))
    for answer in (pages.served, {}, DOWN):
        pages.served = answer
        assert pages.tab().count("Version 2 cannot become ready.") == 1
    assert "cannot become ready" not in pages.tab(viewer=Viewer(logs=False))


@pytest.mark.parametrize(
    ("replicas", "badges"),
    [
        ([(1, "READY"), (2, "STARTING")], "starting:UPDATING starting:STARTING good:READY"),
        ([(1, "READY"), (2, "FAILED"), (2, "STARTING")], "bad:UPDATE_FAILING starting:STARTING bad:FAILED good:READY"),
        (
            [(1, "FAILED"), (1, "FAILED_CLEANUP"), (2, "READY")],
            "good:READY good:READY bad:FAILED_CLEANUP pending:FAILED",
        ),
    ],
)
def test_a_services_badges(pages, replicas, badges):
    applied(pages, SERVICE, [])
    pages.served = served(*replicas)
    pages.tab()
    assert " ".join(map(":".join, re.findall(r'class="badge (\w+)">(\w+)', pages.html))) == badges


def test_a_pool_whose_only_worker_has_failed_is_failed():
    pools = (served((2, it), status="NO_REPLICA")["it"] for it in ("FAILED", "PROVISIONING"))
    assert [standing(it).status for it in pools] == ["FAILED", "NO_REPLICA"]


def test_a_services_history_shows_only_the_status_of_another_dags_versions(pages, monkeypatch):
    inputs = {"~/model.joblib": "s3://models/sky/runs/dag/train/execution-5d1c0e7b9a3f4c62/0/model"}
    known = History()
    for version, status, dag_id, more in (
        (1, "GOOD", "dag", {"check": "passed", "inputs": inputs}),
        (None, "REJECTED", "dag", {"check": "failed", "reason": "AssertionError: <b>it says wrong</b>"}),
        (2, "FAILED", "hidden", {"reason": "a hidden reason", "inputs": {"hidden": "s3://hidden"}}),
        (3, "GOOD", "dag", {"restores": 1, "inputs": inputs}),
    ):
        entry = Entry(version, "hash", status, time.time(), (dag_id, "run", "train", -1), **more)
        known = known.with_entry(entry, Definition())
    monkeypatch.setattr(service_history, "read_history", lambda *_: known)
    monkeypatch.setattr(service_history.Connector, "api_client", lambda *_: Mock())
    applied(pages, SERVICE, [])
    viewer = Viewer()
    viewer.sees_tasks = lambda dag_id: dag_id != "hidden"
    text = pages.tab(viewer=viewer)
    assert re.findall(r"\b(?:GOOD|REJECTED|2 FAILED)\b", text)[-4:] == ["GOOD", "2 FAILED", "REJECTED", "GOOD"]
    assert ("hidden" in text, "<b>it says wrong</b>" in text, "<b>it says" in pages.html) == (False, True, False)
