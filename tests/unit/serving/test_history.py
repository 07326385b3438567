"""A check, a version that fails, and a rollback, on the fake. tests/real/test_services.py sends real requests."""

import io
import json
import os
import shutil
import time
import zipfile

import pytest
import yaml
from airflow.sdk import DAG, task
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from airflow_sky.attempt.deploy import Deploy
from airflow_sky.errors import SkyError, SkyJobFailedError, SkyTimeoutError
from airflow_sky.operators import SkyJobOperator, SkyServiceApplyOperator, SkyServiceRollbackOperator
from airflow_sky.serving import common, history
from airflow_sky.testing._server import FakeClient
from airflow_sky.testing._service import FakeServices
from tests.support import services, tasks
from tests.support.virtual_time import Recorder


class Service:
    def __init__(self, fake, monkeypatch):
        self.fake, self.sent, self.log, self.runs = fake, [], Recorder(), 0
        apply, self.patch = FakeClient.service_apply, monkeypatch

        async def note(client, name, text, mode, blob_id, config):
            self.sent.append((name, yaml.load(text, yaml.CSafeLoader), blob_id))
            await apply(client, name, text, mode)

        monkeypatch.setattr(FakeClient, "service_apply", note)

    def run(self, kind, task_id, where, **options):
        self.runs += 1
        where = {"run_id": f"run{self.runs}", **dict(where)}
        return tasks.execute(self.log(kind(task_id=task_id, dag=DAG("dag"), **options)), **where)

    def apply(self, model, where=(), fails=False, **options):
        self.fake._endings.clear()
        self.fake.script("task", exit_code=3 * fails, log="the model cannot be loaded")
        options = {"spec": services.spec(), "envs": {"MODEL": model}, "poll_interval": 0.01, **options}
        return self.run(SkyServiceApplyOperator, "task", where, service="s", **options)

    def roll_back(self, where=(), **options):
        return self.run(SkyServiceRollbackOperator, "task", where, service="s", poll_interval=0.01, **options)

    def train(self, number):
        self.fake._endings.clear()
        self.fake.script("task", outputs={"model": f"model {number}"})
        done = self.run(SkyJobOperator, "task", (), spec="run: a", outputs={"model": "~/m"})
        return {"~/model": done["outputs"]["model"]}

    def shows(self, version, *replicas, **changes):
        """Have SkyPilot show these replicas, each a version and a status, while this version is the latest."""
        record = FakeServices._record
        info = [{"replica_id": at, "version": of, "status": it} for at, (of, it) in enumerate(replicas, 1)]

        def changed(*args):
            found = record(*args)
            return (
                found | {"replica_info": info, **changes}
                if (found["name"], found["version"]) == ("s", version)
                else found
            )

        self.patch.setattr(FakeServices, "_record", changed)

    def is_killed(self, start):
        with self.patch.context() as patch:
            patch.setattr(Deploy, "_await", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt()))
            with pytest.raises(KeyboardInterrupt):
                start()

    def forget(self):
        history.write_history(None, "s", "http://sky-fake.invalid", history.History())

    @property
    def kept(self):
        return sorted(it.read_text() for it in (self.fake.store / "served").rglob("model"))

    @property
    def models(self):
        """What production has been given."""
        return [sent["envs"]["MODEL"] for name, sent, _ in self.sent if name == "s"]

    @property
    def history(self):
        return history.read_history(None, "s", "http://sky-fake.invalid")

    @property
    def statuses(self):
        return [(it.version, it.status) for it in self.history.entries]


@pytest.fixture
def service(sky_fake, monkeypatch):
    tasks.keep_xcoms_here(monkeypatch.setattr, {})
    monkeypatch.setattr(common, "_POLL", 0.01)
    return Service(sky_fake, monkeypatch)


async def fails_later(endpoint):
    raise ValueError("wrong answer")


@pytest.mark.parametrize("deferrable", [False, True])
def test_a_checked_version_is_a_candidate_of_one_replica_first(service, deferrable):
    seen = []

    def check(endpoint):
        seen.append((endpoint, dict(service.fake.services), service.models))

    options = {"check": check, "spec": services.scaling_to_zero(), "deferrable": deferrable}
    first, again = (service.apply("one", **options) for _ in range(2))
    [(endpoint, up, models)], (name, candidate, _) = seen, service.sent[0]
    assert (name in endpoint, up, models, candidate["service"]["replicas"]) == (True, {name: 1}, [], 1)
    assert (first, first["version"], first["previous_version"], service.fake.services) == (again, 1, None, {"s": 0})
    assert [(it.status, it.check) for it in service.history.entries] == [("GOOD", "passed")]


@pytest.mark.parametrize(
    ("check", "raised", "said"),
    [
        (
            lambda endpoint: {}["planted-key"],
            SkyJobFailedError,
            r"(?s)its check. KeyError: '\*\*\*'.*untouched.*log of",
        ),
        (lambda endpoint: False, SkyJobFailedError, "it returned False"),
        (fails_later, SkyJobFailedError, "wrong answer"),
        (lambda endpoint: (_ for _ in ()).throw(AirflowFailException("no")), AirflowFailException, "failed its check"),
        (lambda endpoint: (_ for _ in ()).throw(AirflowSkipException("no")), AirflowSkipException, "no"),
        (lambda endpoint: (_ for _ in ()).throw(KeyboardInterrupt("stop")), KeyboardInterrupt, "stop"),
    ],
)
def test_a_failed_check_leaves_production_untouched_and_no_candidate(service, check, raised, said):
    service.apply("one")
    with pytest.raises(raised, match=said):
        service.apply("two", check=check, secrets={"KEY": "planted-key"})
    assert (service.models, service.fake.services) == (["one"], {"s": 1})
    assert "planted-key" not in json.dumps(service.history.encode()) + service.log.text


def test_a_candidate_that_cannot_become_ready_is_not_checked(service):
    with pytest.raises(SkyJobFailedError, match=r"(?s)cannot become ready.*untouched.*cannot be loaded"):
        service.apply("one", fails=True, check=pytest.fail)
    assert (service.fake.services, service.statuses) == ({}, [(None, "REJECTED")])


def test_what_has_changed_since_its_check_is_not_deployed(service, tmp_path):
    options = {"inputs": services.model(tmp_path, "one"), "deferrable": True}
    with pytest.raises(SkyError, match="has changed during its check"):
        service.apply("one", check=lambda endpoint: services.model(tmp_path, "another"), **options)
    assert service.fake.services == {}


@pytest.mark.parametrize("check", ["smoke", lambda: None, task(lambda endpoint: None)])
def test_what_is_no_check_is_refused(service, check):
    with pytest.raises(AirflowFailException, match="check must be a"):
        service.apply("one", check=check)


@pytest.mark.parametrize("deferrable", [False, True])
@pytest.mark.parametrize("has_history", [True, False])
def test_after_a_failure_the_last_good_version_is_sent_just_as_it_was(service, deferrable, has_history):
    options = {"secrets": {"KEY": "planted-key"}, "deferrable": deferrable}
    service.apply("one", envs={"MODEL": "one", "HUB_TOKEN": "planted-token"}, **options)
    if not has_history:
        history.write_history(None, "s", "http://sky-fake.invalid", history.History())
    with pytest.raises(SkyJobFailedError, match=r"(?s)as it was: version 1 serves again, as version 3\.\n.*be loaded"):
        service.apply("two", fails=True, envs={"MODEL": "two", "HUB_TOKEN": "planted-token"}, **options)
    assert service.sent[2][1]["_metadata"].pop("airflow_sky_again") == "3"  # or SkyPilot would renumber the replicas
    assert (service.sent[2], service.statuses) == (service.sent[0], [(1, "GOOD"), (2, "FAILED"), (3, "GOOD")])
    assert "planted" not in str(service.history.definitions) + str(service.history.entries)


def test_rollbacks_go_back_one_good_version_each_and_a_retry_stays(service):
    assert [service.apply(it)["previous_version"] for it in ("one", "two", "three")] == [None, 1, 2]
    with pytest.raises(SkyJobFailedError):
        service.apply("four", fails=True)
    done = [service.roll_back({"run_id": "back", "try_number": it, "max_tries": 1}) for it in (1, 2)]
    assert (done[0], done[0]["version"], done[0]["previous_version"]) == (done[1], 6, 5)
    service.roll_back(deferrable=True)
    with pytest.raises(AirflowFailException, match="not known to have had a good version before 7"):
        service.roll_back()
    with pytest.raises(AirflowFailException, match="has got version 7 since this task rolled it back"):
        service.roll_back({"run_id": "back", "try_number": 2, "max_tries": 1})
    with pytest.raises(AirflowFailException, match=r"Version 4 is not known to have served.* 1, 2, 3, 5, 6, 7\."):
        service.roll_back(to_version=4)
    service.roll_back(to_version="3")
    assert service.models == ["one", "two", "three", "four", "three", "two", "one", "three"]


def test_a_rollback_reads_secrets_again_and_sends_the_files_that_the_version_had(service, monkeypatch, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "key").write_text("planted TLS key")
    spec = services.spec(workdir="code")
    spec["service"]["tls"] = {"keyfile": "key", "certfile": "key"}
    for text in ("one", "two"):
        monkeypatch.setenv("AIRFLOW_VAR_KEY", f"key of {text}")
        (tmp_path / "code/main.py").write_text(text)
        service.apply(text, spec=spec, base_dir=tmp_path, secrets={"KEY": "{{ var.value.key }}"})
    uploaded = []

    async def has_blob(*_):
        return False

    async def upload_chunk(client, blob_id, index, count, file, span):
        with zipfile.ZipFile(io.BytesIO(os.pread(file, len(span), 0))) as archive:
            uploaded.extend((blob_id, archive.read(it)) for it in archive.namelist() if not it.endswith("/"))
        return True

    monkeypatch.setattr(FakeClient, "has_blob", has_blob)
    monkeypatch.setattr(FakeClient, "upload_chunk", upload_chunk)
    service.roll_back()
    _, sent, blob_id = service.sent[-1]
    assert (uploaded, sent["secrets"], service.models[-1]) == ([(blob_id, b"one")], {"KEY": "key of two"}, "one")


def test_an_input_that_has_been_overwritten_cannot_be_rolled_back_to(service, tmp_path):
    for text in ("one", "two"):
        service.apply(text, inputs=services.model(tmp_path, text))
    with pytest.raises(AirflowFailException, match=r"Version 1 cannot be brought back.*~/model has changed since"):
        service.roll_back()
    assert service.roll_back(ignore_changes=["~/model"])["version"] == 3


def test_the_outputs_of_the_last_five_good_versions_outlive_their_runs_and_no_others_do(service):
    for number in range(1, 9):
        service.apply(str(number), inputs=service.train(number))
    with pytest.raises(SkyJobFailedError):
        service.apply("9", inputs=service.train(9), check=lambda endpoint: False)
    shutil.rmtree(service.fake.store / "runs/dag")
    assert service.kept == [f"model {it}" for it in range(4, 9)]
    assert service.roll_back(to_version=4)["version"] == 9
    with pytest.raises(AirflowFailException, match="only the last 5 good versions are kept"):
        service.roll_back(to_version=1)


def test_a_service_that_is_made_anew_has_no_earlier_versions(service):
    for model in ("one", "two"):
        service.apply(model)
    service.fake.services.clear()
    with pytest.raises(AirflowFailException, match="does not exist"):
        service.roll_back()
    assert (service.apply("three")["previous_version"], service.statuses) == (None, [(1, "GOOD")])


def is_a_replica_short(service, version):
    service.shows(version, (version, "READY"), (version, "STARTING"), target_num_replicas=2)


def test_an_apply_that_changes_nothing_never_brings_an_older_version_back(service):
    service.apply("one"), service.apply("two")
    is_a_replica_short(service, 2)
    with pytest.raises(SkyTimeoutError):
        service.apply("two", start_timeout=0.3)
    assert (service.models, service.statuses) == (["one", "two"], [(1, "GOOD"), (2, "GOOD")])


@pytest.mark.parametrize("then", ["rollback", "failure"])
def test_an_unfinished_rollback_is_never_undone(service, then):
    for model in ("zero", "one", "bad"):
        service.apply(model)
    service.shows(4, (3, "READY"), (4, "STARTING"), active_versions=[3])
    service.is_killed(service.roll_back)
    if then == "rollback":
        service.is_killed(service.roll_back)
    else:
        with pytest.raises(SkyJobFailedError):
            service.apply("worse", fails=True)
    assert service.models[3:] == (["one"] if then == "rollback" else ["one", "worse", "one"])


@pytest.mark.parametrize("is_known", [False, True])
def test_a_version_that_lacks_a_replica_is_what_a_failed_deploy_goes_back_to(service, is_known):
    service.apply("one")
    second = service.train(2)
    service.is_killed(lambda: service.apply("two", inputs=second))
    is_known or service.forget()
    is_a_replica_short(service, 2)
    with pytest.raises(SkyJobFailedError, match="version 2 serves again"):
        service.apply("three", fails=True, inputs=service.train(3))
    assert (service.models, "model 2" in service.kept) == (["one", "two", "three", "two"], True)


@pytest.mark.parametrize("how", ["forgotten", "adopted", "crowded out"])
def test_a_failed_check_never_removes_the_model_that_is_served(service, how):
    service.apply("one", inputs=(model := service.train(1)))
    known = service.history
    if how == "crowded out":
        for at in range(120):
            known = known.with_entry(history.new_entry(None, str(at), "REJECTED"))
    history.write_history(None, "s", "http://sky-fake.invalid", known if how == "crowded out" else history.History())
    if how == "adopted":
        with pytest.raises(SkyJobFailedError, match="version 1 serves again"):
            service.apply("broken", fails=True, inputs=model)
    with pytest.raises(SkyJobFailedError, match="failed its check"):
        service.apply("two", inputs=model, check=lambda endpoint: False)
    assert service.kept == ["model 1"]


def test_copies_go_whichever_step_has_outdated_them(service, monkeypatch):
    killed = service.train("killed")
    service.is_killed(lambda: service.apply("killed", inputs=killed, check=lambda endpoint: True))
    for number in range(1, 9):
        service.apply(str(number), inputs=service.train(number))
        with pytest.raises(SkyJobFailedError):
            service.apply("rejected", inputs=service.train("rejected"), check=lambda endpoint: False)
    assert service.kept == [f"model {it}" for it in (4, 5, 6, 7, 8, "killed")]
    monkeypatch.setattr(history, "time", type("Later", (), {"time": lambda: time.time() + 8 * 86400}))
    service.apply("9")
    assert (service.kept, len(service.history.made)) == ([f"model {it}" for it in (4, 5, 6, 7, 8)], 5)


def test_applying_the_earlier_spec_mends_a_value_that_a_rollback_could_not_bring_back(service):
    for value in ("first-token", "second-token"):
        service.apply("", envs={"MODEL": "", "HF_TOKEN": value})
    service.roll_back()
    assert "HF_TOKEN keeps the latest version's value" in service.log.text
    for _ in range(2):
        service.apply("", envs={"MODEL": "", "HF_TOKEN": "first-token"})
    assert [sent["envs"]["HF_TOKEN"][:6] for _, sent, _ in service.sent] == ["first-", "second", "second", "first-"]


def test_local_files_that_hold_a_secret_are_not_kept(service, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/settings.txt").write_text("KEY=planted-key")
    service.apply("one", spec=services.spec(workdir="code"), base_dir=tmp_path, secrets={"KEY": "planted-key"})
    assert (list(service.fake.store.rglob("*.zip")), service.history.restorable()) == ([], [])
    assert "settings.txt holds a secret" in service.log.text


@pytest.mark.parametrize("mount", [{"source": "models"}, {"persistent": False}])
def test_a_check_is_refused_if_its_candidate_would_change_a_bucket_of_production(service, tmp_path, mount):
    (tmp_path / "models").mkdir()
    spec = services.spec(file_mounts={"/models": {"name": "shared", **mount}})
    with pytest.raises(AirflowFailException, match="would change or delete the bucket shared"):
        service.apply("one", spec=spec, base_dir=tmp_path, check=lambda endpoint: True)
    assert service.sent == []


def test_a_check_that_uses_up_the_time_leaves_production_untouched(service):
    with pytest.raises(SkyTimeoutError, match="untouched"):
        service.apply("one", check=lambda endpoint: time.sleep(3), start_timeout=3)
    assert (service.models, service.fake.services) == ([], {})


def test_a_good_version_whose_input_has_been_overwritten_keeps_its_replicas(service, tmp_path):
    service.apply("one", inputs=services.model(tmp_path, "good"))
    for text in ("good", "broken", "broken"):
        with pytest.raises(SkyJobFailedError, match="serves again"):
            service.apply("two", inputs=services.model(tmp_path, text), fails=True)
    assert [sent["_metadata"].get("airflow_sky_again") for _, sent, _ in service.sent[::2]] == [None, "3", "3", "3"]
