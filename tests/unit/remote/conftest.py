"""A node that runs the real scripts in a real shell, against a disk, S3 or Google's storage."""

import contextlib
import json
import subprocess
import sys
import uuid
from pathlib import Path

import boto3
import pytest
from botocore.config import Config

from airflow_sky.remote import turns
from airflow_sky.remote.store_urls import StoreUrl, execution_folder, launch_folder
from airflow_sky.remote.stores import GCS, S3, Disk
from airflow_sky.spec.files import Files
from airflow_sky.store.arguments import read_inputs
from tests.support.stores import DiskStore, gcs_server, s3_server


@pytest.fixture(scope="module")
def s3():
    with s3_server() as store:
        yield store


@pytest.fixture(scope="module")
def gcs():
    with gcs_server() as store:
        yield store


@pytest.fixture
def disk(tmp_path):
    (tmp_path / "store").mkdir()
    return DiskStore(tmp_path / "store")


@pytest.fixture
def quick_turns(monkeypatch):
    monkeypatch.setattr(turns, "_BEAT", 0.02)
    monkeypatch.setattr(turns, "_SILENCE", 0.6)


@pytest.fixture
def kind():
    return "disk"


@pytest.fixture
def node(request, kind, tmp_path):
    return Node(request.getfixturevalue(kind), tmp_path)


@pytest.fixture
def opened(node, kind, monkeypatch):
    """The node's store, as our code opens it."""
    for name, value in node.store.env.items():
        monkeypatch.setenv(name, value)
    if kind == "s3":
        once = Config(retries={"max_attempts": 0})
        return S3(boto3.Session().client("s3", **node.store.connection["extra"], config=once), "store")
    return GCS(node.store.key, "store") if kind == "gcs" else Disk()


class Node:
    """Runs the jobs of one launch, until one has saved its outputs. Each gets a new home, unless it is given one."""

    def __init__(self, store, folder):
        self.store, self.folder, self.endpoint = store, folder, store.endpoint
        self.execution = execution_folder(self.place(store.url), "dag", "task", uuid.uuid4().hex[:16])
        self.python = Path(sys.executable)

    def place(self, url):
        return StoreUrl.parse(url)._replace(endpoint=self.endpoint)

    def url(self, name, rank=0):
        return str(self.execution / rank / name)

    def start(self, run, inputs=None, outputs=None, home=None, env=None, stage=(0, 1), again=False, **options):
        """With `again`, it is another start of a job that has saved its outputs."""
        record = f"{(env or {}).get('SKYPILOT_JOB_RANK', 0)}/saved.{stage[0]}.json"
        if outputs and not again and record in self.store.names(str(self.execution)):
            self.execution = launch_folder(self.execution, uuid.uuid4().hex[:16])
        self.home = home or self.folder / uuid.uuid4().hex
        for name in ("sky_workdir", "tmp"):
            (self.home / name).mkdir(parents=True, exist_ok=True)
        places = read_inputs(inputs or {}, False, lambda place: place._replace(endpoint=self.endpoint))
        options = {"try_number": 1, "patience": 0, "inputs": places, "outputs": outputs or {}} | options
        script = Files(self.place(self.store.url), self.execution, **options).around(run, *stage)
        (path := self.folder / uuid.uuid4().hex).write_text(script)
        own = {"HOME": str(self.home), "TMPDIR": str(self.home / "tmp"), "PATH": f"{self.python.parent}:/usr/bin:/bin"}
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
        env = own | self.store.env | (env or {})
        return subprocess.Popen(["bash", path], env=env, cwd=self.home / "sky_workdir", **streams)

    def run(self, *arguments, code=0, **options):
        job = self.start(*arguments, **options)
        said, _ = job.communicate(timeout=120)
        assert job.returncode == code, said
        assert [*self.home.glob("tmp/*"), *self.home.glob(".airflow-sky/jobs/*")] == []
        return said

    def source(self, name, files):
        """Put a folder that is no output in the store, and return its URL."""
        for inner, text in files.items():
            self.store.put(f"{self.store.url}/{name}/{inner}", text.encode())
        return f"{self.store.url}/{name}"

    def home_with(self, files):
        home = self.folder / "home"
        for name, text in files.items():
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).write_text(text)
        return home

    def printed(self, *arguments, **options):
        """Run a job, and return the lines of its own program."""
        return [it for it in self.run(*arguments, **options).splitlines() if not it.startswith("airflow-sky: ")]

    @contextlib.contextmanager
    def paused(self, first, then, *arguments, **options):
        """Run a job that waits between two commands while the block runs. It then has `returncode` and `said`."""
        gate = self.folder / uuid.uuid4().hex
        run = f"{first}\necho paused; until [ -e {gate} ]; do sleep 0.02; done\n{then}"
        job = self.start(run, *arguments, **options)
        try:
            assert "paused\n" in iter(job.stdout.readline, "")
            yield job
        finally:
            gate.touch()
            job.said = job.communicate(timeout=60)[0]

    def result(self):
        return json.loads(self.store.get(self.url("result.1.0.json")))["text"]
