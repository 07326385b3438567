"""A check, a version that fails, and a rollback, on the fake. tests/real/test_services.py sends real requests."""

import io
import json
import os
import shutil
import zipfile

import pytest
import yaml
from airflow.sdk import DAG, task
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from airflow_sky.errors import SkyError, SkyJobFailedError
from airflow_sky.operators import SkyJobOperator, SkyServiceApplyOperator, SkyServiceRollbackOperator
from airflow_sky.serving import history
from airflow_sky.testing._server import FakeClient
from tests.support import services, tasks
from tests.support.virtual_time import Recorder


class Service:
    def __init__(self, fake, monkeypatch):
        self.fake, self.sent, self.log, self.runs = fake, [], Recorder(), 0
        apply = FakeClient.service_apply

        async def note(client, name, text, mode, blob_id, config):
            self.sent.append((name, yaml.safe_load(text), blob_id))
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
    tasks.keep_xcoms_here(monkeypatch.setattr)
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
    def train(number):
        service.fake._endings.clear()
        service.fake.script("task", outputs={"model": f"model {number}"})
        return {
            "~/model": service.run(SkyJobOperator, "task", (), spec="run: a", outputs={"model": "~/m"})["outputs"][
                "model"
            ]
        }

    for number in range(1, 9):
        service.apply(str(number), inputs=train(number))
    with pytest.raises(SkyJobFailedError):
        service.apply("9", inputs=train(9), check=lambda endpoint: False)
    shutil.rmtree(service.fake.store / "runs/dag")
    kept = sorted(it.read_text() for it in (service.fake.store / "served").rglob("model"))
    assert kept == [f"model {it}" for it in range(3, 9)]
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
