"""What each release has stored still works. A file in fixtures/stored/ comes from a real run, never edited."""

import importlib
import json
from dataclasses import replace
from pathlib import Path

import pytest
from airflow.sdk import DAG

from airflow_sky.airflow_api import identity
from airflow_sky.airflow_api.identity import Identity
from airflow_sky.airflow_api.record import TaskRecord
from airflow_sky.budget import ledger
from airflow_sky.cache.entries import Entry
from airflow_sky.compat import state
from airflow_sky.connections.connector import Connector
from airflow_sky.connections.gateway import OpenConnection
from airflow_sky.debug.replay import Replay
from airflow_sky.jobs.backends.managed import ManagedBackend
from airflow_sky.jobs.cost.meter import Meter
from airflow_sky.jobs.launch.launcher import Launcher
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.sensing.events import JobEventReader
from airflow_sky.metrics.reports import read_report
from airflow_sky.metrics.xcom import history_in
from airflow_sky.operators import SkyJobOperator, SkyServiceApplyOperator
from airflow_sky.remote.checkpoints import Checkpoints
from airflow_sky.remote.store_urls import StoreUrl, partial_folder
from airflow_sky.remote.stores import Disk
from airflow_sky.remote.transfer import Transfer
from airflow_sky.request.job_selection import selection_of
from airflow_sky.sandbox import folder
from airflow_sky.sandbox.plugin.layout import Layout
from airflow_sky.sensors import SkyJobExitCodeSensor
from airflow_sky.serving.history import History
from airflow_sky.serving.services import NewVersion, apply_service
from airflow_sky.spec.fingerprint import Description
from airflow_sky.spec.model import same_digest
from airflow_sky.store.outputs import folder_of
from airflow_sky.triggers._event_stream import SavedCursor
from tests.support import tasks
from tests.support.jobs import FINISHED, START, PlaybackBackend, job, printed
from tests.support.scripted import Scripted
from tests.support.stored import STORE, copied, files_in, with_variables
from tests.support.virtual_time import Recorder, run

RELEASES = sorted((Path(__file__).parents[1] / "fixtures/stored").glob("*.json"))
FROM_COST_REPORT = ("cost", "cluster", "resources")  # read from the server when the task ends


@pytest.fixture(params=RELEASES, ids=lambda path: path.stem)
def stored(request, monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_KEY", "planted")
    found = json.loads(request.param.read_text())
    if variables := found.get("identity"):
        monkeypatch.setattr(identity, "read", lambda *_: Identity.decode(json.loads(variables[identity.KEY])))
    return found


def revive(serialized):
    module, _, name = serialized[0].rpartition(".")
    return Recorder()(getattr(importlib.import_module(module), name)(**serialized[1]))


class OldJobs(PlaybackBackend):
    def __init__(self, rows):
        super().__init__([job(*rows)], [[START, printed("::sky-result::7"), FINISHED]] * 3)

    async def newer_than(self, job_id):
        return self.timeline


@pytest.mark.parametrize("fired", ["before the upgrade", "after it"])
@pytest.mark.parametrize(("name", "kind"), [("operator", SkyJobOperator), ("sensor", SkyJobExitCodeSensor)])
def test_a_deferred_task_finishes(stored, monkeypatch, name, kind, fired):
    old = stored[name]
    client = Scripted({"/cost_report": [], "/jobs/queue/v2": {"jobs": []}}).client
    monkeypatch.setattr(
        Connector, "open", lambda *_, **__: OpenConnection(jobs := OldJobs(old["rows"]), Meter(client(), jobs))
    )
    monkeypatch.setattr(state, "xcom_get", lambda task, key, in_backend=False: old["xcoms"][key])
    monkeypatch.setattr(state, "xcom_set", lambda *_: None)
    event = old["event"] if fired == "before the upgrade" else run(tasks._first(revive(old["trigger"]).run())).payload
    task = kind(task_id="task", dag=DAG("dag"), **old["arguments"])
    returned = task.resume_execution(old["method"], {"event": event}, tasks.context("run"))
    if name == "sensor":
        assert returned == old["returned"]
    else:
        kept = {key: value for key, value in old["returned"].items() if key not in FROM_COST_REPORT}
        assert {key: returned[key] for key in kept} == kept


def test_a_retry_knows_its_job_and_takes_its_result(stored):
    old = stored["operator"]
    backend = OldJobs(old["rows"])
    owner = backend.timeline[0].owner
    assert {"job": owner.job_name(), "cluster": owner.cluster_name(), "execution_id": owner.execution_id} == stored[
        "names"
    ]
    task = SkyJobOperator(task_id="task", dag=DAG("dag"), **old["arguments"])
    plan = tasks.planned(task, tasks.context("run") | {"var": {"value": {"key": "rotated"}}}, with_files=False)
    retry = Owner("production", "dag", "run", "task", -1, tasks.STARTED.timestamp(), max_tries=0, try_number=2)
    retry = replace(retry, airflow_id=identity.read().id)
    handle = run(Launcher(backend, retry, 60).launch(plan))
    assert (handle.job_ids, handle.adopted) == (old["returned"]["job_ids"], True)


def test_xcoms_are_read_by_sensors_and_by_the_tab(stored):
    returned = stored["operator"]["returned"]
    assert selection_of(returned, None).names == {str(returned["job_id"]): returned["name"]}
    for name in ("operator", "sensor"):
        recorded = TaskRecord.decode(stored[name]["xcoms_at_the_end"]["_sky_job"]).ending.job
        assert (recorded.status, recorded.duration) == ("SUCCEEDED", job(*stored[name]["rows"]).duration)


def test_a_watcher_finds_its_mark_and_repeats_nothing(stored):
    old = stored["watcher"]
    trigger = revive(old["trigger"])
    assert list(trigger.serialize()) == old["trigger"]  # Airflow would take any other for a new trigger
    backend, feed = (
        OldJobs(stored["operator"]["rows"]),
        JobEventReader(trigger.target_statuses, trigger.name_pattern),
    )
    backend.timeline.append(job(*stored["sensor"]["rows"]))
    mark = SavedCursor(trigger.serialize()[1], [{old["key"]: old["mark"]}]).load()
    assert (mark.told, run(feed.read(backend, mark))[0]) == (old["mark"]["told"], [])


def test_a_sandbox_folder_opens(stored, tmp_path):
    Layout(tmp_path).state.write_text(json.dumps(stored["sandbox"]))
    assert vars(folder.load(Layout(tmp_path))).items() | {("format", 1)} >= stored["sandbox"].items()


def part_of(stored, part):
    return stored[part] if part in stored else pytest.skip(f"that release had no {part}")


@pytest.mark.parametrize("fired", ["before the upgrade", "after it"])
def test_a_service_is_waited_for_and_gets_no_new_version(stored, monkeypatch, fired):
    old = part_of(stored, "service")
    server = Scripted({"/serve/status": [old["record"]]})
    tasks.keep_xcoms_here(monkeypatch.setattr, {})
    monkeypatch.setattr(
        Connector, "open", lambda *_, **__: OpenConnection(ManagedBackend(client := server.client()), api=client)
    )
    event = old["event"] if fired == "before the upgrade" else run(tasks._first(revive(old["trigger"]).run())).payload
    task = SkyServiceApplyOperator(task_id="task", dag=DAG("dag"), **old["arguments"])
    returned = task.resume_execution(old["method"], old["kwargs"] | {"event": event}, tasks.context())
    assert returned == {"previous_version": None} | old["returned"]
    spec = task.check_arguments(tasks.context()).spec
    client = server.client(url="http://localhost")  # as the sandbox's was. Any other URL is passed on to the replicas
    new = run(NewVersion.prepare(client, task.service, spec, Description()))
    assert not run(apply_service(client, task.service, new, "rolling")).is_new


def in_a_store(part, folder):
    """Write a part's files to a store, and return the part with its URLs in that store."""
    old = json.loads(json.dumps(part).replace(STORE, str(folder)))
    for name, text in old["files"].items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return old


def test_a_cache_entry_is_a_miss_and_its_outputs_still_open(stored, sky_fake, monkeypatch, tmp_path):
    old = in_a_store(part_of(stored, "store"), sky_fake.store)
    tasks.keep_xcoms_here(monkeypatch.setattr, {})
    returned = tasks.execute(SkyJobOperator(task_id="task", dag=DAG("dag"), **old["arguments"]))
    assert returned["cached"] is False  # 0.2.0's key has not said what the job was made of. A later one has its server
    [output] = map(StoreUrl.parse, old["returned"]["outputs"].values())
    Transfer(Disk(), 0, print).fetch(output, tmp_path / "model")
    assert (tmp_path / "model").read_text() == Path(output.key).read_text()


def test_a_retry_takes_the_result_of_a_cached_job_that_had_its_key_in_its_digest():
    assert same_digest("0123456789ab.o01234567.k0123456789ab", "0123456789ab.o01234567")
    assert not same_digest("0123456789ab.o01234567.k0123456789ab", "0123456789ab.o76543210")


def test_a_job_is_made_of_the_same_parts_as_in_its_cache_entry(stored, sky_fake, monkeypatch):
    def parts(files):
        [found] = {
            json.dumps(Entry.decode(json.loads(text)).parts) for name, text in files if name.startswith("cache/")
        }
        return {name: it for name, it in json.loads(found).items() if name != "the connection"}

    part_of(stored, "training")
    monkeypatch.setenv("AIRFLOW__SKYPILOT__DEPLOYMENT", "production")
    tasks.keep_xcoms_here(monkeypatch.setattr, {})
    tasks.execute(SkyJobOperator(task_id="task", dag=DAG("dag"), **stored["store"]["arguments"]))
    assert parts(files_in(sky_fake.store).items()) == parts(stored["store"]["files"].items()) != {}


def test_the_triggers_of_a_budget_and_of_a_candidate_come_back_whole(stored):
    for old in (part_of(stored, "training")["trigger"], stored["candidate"]):
        assert copied(revive(old).serialize()) == old
    assert ("place" in stored["training"]["trigger"][1], "Candidate" in stored["candidate"][0]) == (True, True)


def test_a_runs_cost_and_a_services_history_are_read(stored, monkeypatch):
    old = part_of(stored, "training")
    monkeypatch.setattr(ledger, "from_a_task", lambda: with_variables(dict(old["variables"])))
    costs = ledger.exchange(TaskRecord.decode(old["xcoms"]["_sky_job"]).owner, ledger.RunCosts())
    assert (bool(costs.sources), len(costs.priced)) == (True, 1)
    assert History.decode(json.loads(stored["history"])).restorable() == [1]


def test_a_failed_job_still_has_its_metrics_checkpoint_partial_output_and_replay(stored, tmp_path):
    old = in_a_store(part_of(stored, "training"), tmp_path / "store")
    files, transfer = TaskRecord.decode(old["failed"]["_sky_job"]).files, Transfer(Disk(), 0, print)
    reported = read_report(transfer, StoreUrl.parse(files.metrics), -1).history
    assert reported.last_values == history_in(old["failed"]["_sky_metrics"])[0].last_values == {"step": 5, "loss": 0.5}
    saves = Checkpoints(transfer, StoreUrl.parse(files.checkpoint[1]), 0, 0)
    [save] = saves.choose(Replay.unpack(old["failed"]["_sky_replay"]["packed"]).origin)[0].values()
    saves.fetch(save, 0, tmp_path / "ckpt")
    transfer.fetch(
        partial_folder(folder_of(files, TaskRecord.decode(old["failed"]["_sky_job"]).handle), 0) / "model",
        tmp_path / "model",
    )
    assert ((tmp_path / "ckpt/step").read_text(), (tmp_path / "model").read_text()) == ("5\n", "half\n")
