"""A URL that a task has returned keeps its content, and whatever reads it is held to that content."""

import json
import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from airflow.sdk import DAG

from airflow_sky.airflow_api.record import FilesRecord
from airflow_sky.errors import SkyError, SkyTransferError, SkyUnavailableError
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.owner import Fingerprint
from airflow_sky.operators import SkyJobOperator, SkyServiceApplyOperator
from airflow_sky.remote.store_urls import StoreUrl
from airflow_sky.serving.services import NewVersion
from airflow_sky.store.access import landmark
from airflow_sky.store.outputs import output_urls
from airflow_sky.testing import _server
from tests.support import services, tasks
from tests.support.local_jobs import run_jobs_here


@pytest.fixture(autouse=True)
def _xcoms(sky_fake, monkeypatch):
    tasks.keep_xcoms_here(monkeypatch.setattr)


def job(run="a", **options):
    return SkyJobOperator(task_id="task", dag=DAG("dag"), spec={"run": run}, **options)


def path_of(url):
    return Path(url.removeprefix("file://"))


@pytest.fixture
def models(sky_fake):
    """The URL of a good model, and a call that puts another there with its manifest, as release 0.2.0 could."""
    for text in ("good", "junk"):
        sky_fake.script("task", outputs={"model": text})
    good, junk = (tasks.execute(job(outputs={"model": "~/m"}))["outputs"]["model"] for _ in range(2))
    return good, lambda at=good: [shutil.copy(path_of(junk + end), path_of(at + end)) for end in ("", ".manifest.json")]


def test_the_same_try_of_the_same_run_saves_to_another_place(monkeypatch, tmp_path):
    """That is what `airflow tasks test` is, or another Airflow with the same ids and the same store."""
    run_jobs_here(monkeypatch, tmp_path)
    edits = [job(f"echo {it} > ~/m; echo ::sky-result::{it}", outputs={"model": "~/m"}) for it in "12"]
    paths = [path_of(tasks.execute(it, run_id="monday")["outputs"]["model"]) for it in edits]
    assert [it.read_text() for it in paths] == ["1\n", "2\n"]
    assert [json.loads(it.with_name("result.1.0.json").read_text())["text"] for it in paths] == ["1", "2"]


@pytest.mark.parametrize("gone", ["runs", ""], ids=["the store is the disk", "the store is a folder on it"])
def test_a_store_that_is_unmounted_for_the_worker_too_is_not_taken_for_a_new_one(sky_fake, monkeypatch, tmp_path, gone):
    run_jobs_here(monkeypatch, tmp_path)
    monkeypatch.setenv("AIRFLOW__SKYPILOT__RETRY_TIMEOUT", "0.01")
    noted = {}
    airflow = SimpleNamespace(has_api=True, variables=SimpleNamespace(get=noted.get, set=noted.__setitem__))
    monkeypatch.setattr("airflow_sky.store.access.from_a_task", lambda: airflow)
    model = tasks.execute(job("touch ~/m", outputs={"model": "~/m"}))["outputs"]["model"]
    (missing := sky_fake.store / gone).rename(tmp_path / "away")
    for options in ({}, {"inputs": {"~/in": model}, "cache": "v1"}):  # an input that is not seen is not cached
        with pytest.raises(SkyError, match=f"this node has no folder {sky_fake.store}/runs. Mount"):
            tasks.execute(job("touch ~/m", outputs={"model": "~/m"}, **options))
    with pytest.raises(SkyUnavailableError, match=f"Airflow's worker has no folder {missing}. Mount"):
        tasks.execute(job("touch ~/m", outputs={"model": "~/m"}, cache="v1"))
    assert not missing.exists()
    (tmp_path / "away").rename(missing)
    assert path_of(tasks.execute(job("touch ~/m", outputs={"model": "~/m"}))["outputs"]["model"]).exists()


def test_a_retry_returns_the_outputs_of_the_job_that_it_attaches_to(sky_fake):
    def one_try(number):
        return tasks.execute(job(outputs={"model": "~/m"}, retries=1), run_id="run", try_number=number, max_tries=1)

    first, second = one_try(1), one_try(2)
    assert (second["outputs"], path_of(first["outputs"]["model"]).exists()) == (first["outputs"], True)
    assert len(sky_fake.launches) == 1


def test_a_job_from_before_the_upgrade_has_its_outputs_in_its_executions_folder():
    folder = "s3://bucket/runs/dag/task/execution-0123456789abcdef"
    files, old = FilesRecord("s3://bucket", folder, 1, outputs=["model"]), JobHandle([1], "name", 0)
    new = replace(old, fingerprint=Fingerprint(launch_id="f" * 16))
    assert output_urls(files, old) == {"model": f"{folder}/0/model"}
    assert output_urls(files, new) == {"model": f"s3://bucket/runs/dag/task/execution-{'f' * 16}/0/model"}


def test_a_job_refuses_an_input_that_has_been_replaced_since_its_launch(models, monkeypatch, tmp_path):
    url, swap = models
    run_jobs_here(monkeypatch, tmp_path)
    play = _server.play
    monkeypatch.setattr(_server, "play", lambda *arguments, **more: swap() and play(*arguments, **more))
    with pytest.raises(SkyTransferError, match="no longer has the content that it had when this task was launched"):
        tasks.execute(job("cat ~/m", inputs={"~/m": url}))


def test_a_replica_that_starts_later_refuses_a_model_that_has_been_replaced(models, monkeypatch, tmp_path):
    (url, swap), sent, prepare = models, [], NewVersion.prepare
    monkeypatch.setattr(NewVersion, "prepare", lambda *given: sent.append(given[2]) or prepare(*given))
    options = {"service": "s", "spec": services.spec(run="cat ~/m"), "inputs": {"~/m": url}}
    tasks.execute(SkyServiceApplyOperator(task_id="task", dag=DAG("dag"), **options))

    def replica(name):
        (home := tmp_path / name).mkdir()
        script, env = sent[0].completed().tasks[0]["run"], {"HOME": str(home), "PATH": "/usr/bin:/bin"}
        ended = subprocess.run(["bash"], input=script, env=env, cwd=home, capture_output=True, text=True)
        return ended.returncode, ended.stdout.splitlines()[-1]

    assert replica("first") == (0, "good")
    swap()
    assert replica("second") == (0, "good")  # from the service's own copy
    swap(str(sent[0].files.inputs["~/m"]))
    code, said = replica("replacement")
    assert (code, "no longer has the content" in said) == (240, True)


def test_the_cache_misses_if_a_file_was_changed_behind_its_manifest(sky_fake):
    def train():
        return tasks.execute(job(outputs={"model": "~/m"}, cache="v1"))

    sky_fake.script("task", outputs={"model": {"weights": "good"}})
    folder = path_of(train()["outputs"]["model"])
    (folder / ".DS_Store").touch()
    (folder / "weights").chmod(0o400)
    assert train()["cached"] is True
    (folder / "weights").unlink()
    (folder / "weights").write_text("junk")
    os.utime(folder / "weights", (1, 1))
    assert train()["cached"] is False


def test_a_store_is_not_taken_for_a_new_one_while_its_variable_cannot_be_read(monkeypatch, tmp_path):
    airflow = SimpleNamespace(has_api=True, variables=SimpleNamespace(get=lambda *key: 1 / 0))
    monkeypatch.setattr("airflow_sky.store.access.from_a_task", lambda: airflow)
    assert (landmark(StoreUrl.parse(f"file://{tmp_path}")), list(tmp_path.iterdir())) == (f"{tmp_path}/runs", [])


def test_whoever_may_write_to_a_new_store_may_write_to_its_runs(tmp_path):
    (store := tmp_path / "store").mkdir()
    store.chmod(0o1777)
    if os.geteuid() == 0:
        os.chown(store, 1234, 1234)
    made, above = os.stat(landmark(StoreUrl.parse(f"file://{store}"))), store.stat()
    assert (made.st_mode, made.st_uid, made.st_gid) == (above.st_mode, above.st_uid, above.st_gid)
