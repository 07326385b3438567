"""A job on a shared machine does not start on another's files. The script runs in a real shell."""

import io
import shutil
import subprocess
import zipfile
from dataclasses import replace

import pytest

from airflow_sky.jobs.backends.upload import pinned
from airflow_sky.spec.git import GitWorkdir
from airflow_sky.spec.load import load_spec
from airflow_sky.spec.own_uploads import guarded
from tests.support.functions import write


class Machine:
    """Takes uploads as SkyPilot does."""

    def __init__(self, folder):
        self.folder, self.home, self.count = folder, folder / "a home", 0
        (self.home / "sky_workdir").mkdir(parents=True)

    def submit(self, files, link_to=None, **task):
        self.count += 1
        write(local := self.folder / f"local{self.count}", files)
        if link_to:
            (local / "link").symlink_to(link_to)
        spec = guarded(pinned(load_spec({"run": "echo ran", **task}, base_dir=local)))
        spec.bundle.write(file := io.BytesIO())
        zipfile.ZipFile(file).extractall(blob := self.folder / spec.bundle.blob_id)
        for link in blob.rglob("link"):  # zipfile makes a plain file of it
            shutil.copy(link.with_name(link.read_text()), link)
        [task] = spec.tasks
        for target, source in {"": task.get("workdir"), **task.get("file_mounts", {})}.items():
            if source:
                path = blob / task["file_mounts_mapping"][source]
                there = self.home / (target[2:] if target.startswith("~/") else f"sky_workdir/{target}")
                (there if target.endswith("/") else there.parent).mkdir(parents=True, exist_ok=True)
                shutil.copytree(path, there, dirs_exist_ok=True) if path.is_dir() else shutil.copy(path, there)
        return spec

    def start(self, spec):
        script, env = "sleep() { :; }\n" + spec.tasks[0]["run"], {"HOME": str(self.home), "PATH": "/usr/bin:/bin"}
        done = subprocess.run(["bash", "-ec", script], env=env, cwd=self.home / "sky_workdir", capture_output=True)
        assert (done.stderr, done.returncode) == (b"", 0 if done.stdout == b"ran\n" else 1)
        return done.stdout.decode().strip()


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.mark.parametrize(
    ("task", "path"),
    [
        ({"workdir": "."}, "sky_workdir/src/it's $(a).py"),
        ({"file_mounts": {"~/code": "src"}}, "code/it's $(a).py"),
        ({"file_mounts": {"conf.py": "src/it's $(a).py"}}, "sky_workdir/conf.py"),
        ({"file_mounts": {"~/into/": "src/it's $(a).py"}}, "into/it's $(a).py"),
    ],
)
def test_the_job_whose_file_was_replaced_is_refused_until_it_is_sent_again(machine, task, path):
    first, second = (machine.submit({"src/it's $(a).py": it, "src/same": ""}, **task) for it in "12")
    assert f"has replaced this job's {path}, so" in machine.start(first)
    assert machine.start(second) == "ran"
    again = machine.submit({"src/it's $(a).py": "1", "src/same": ""}, **task)
    assert (machine.start(again), again.bundle.blob_id) == ("ran", first.bundle.blob_id)


def test_other_names_and_a_machines_own_changes_are_no_obstacle(machine):
    machine.submit({"conf": "old"}, workdir=".")
    job = machine.submit({"conf": "new", "a/train.py": "a", ".git/index": "a", "README.md": "a"}, workdir=".")
    machine.submit({"b/train.py": "b", ".git/index": "b", "README.md": "b"}, workdir=".")
    (machine.home / "sky_workdir/conf").write_text("as setup has edited it")
    assert machine.start(job) == "ran"


def test_a_mount_may_lie_over_the_jobs_own_workdir(machine):
    files = {"conf": "default", "prod": "prod"}
    job = machine.submit(files, workdir=".", file_mounts={"conf": "prod"})
    assert machine.start(job) == "ran"
    machine.submit(files, workdir=".")
    assert "this job's sky_workdir/conf," in machine.start(job)


def test_a_link_that_leads_to_another_file_is_refused(machine):
    first, second = (machine.submit({"a": "1", "b": "2"}, link_to=it, workdir=".") for it in "ab")
    assert ("this job's sky_workdir/link," in machine.start(first), machine.start(second)) == (True, "ran")


def test_the_list_changes_the_upload_and_not_what_the_job_is_made_of(tmp_path):
    write(tmp_path, {"a": "1"})
    plain = pinned(load_spec({"run": "x", "workdir": "."}, base_dir=tmp_path))
    bundle = guarded(plain).bundle
    assert (bundle.contents, bundle.blob_id == plain.bundle.blob_id) == (plain.bundle.contents, False)


@pytest.mark.parametrize(("setup", "refused"), [("apt install git curl", True), ("git checkout tuned", False)])
def test_another_commit_is_refused_unless_setup_checks_one_out(machine, setup, refused):
    git, commits = ["git", "-C", machine.home / "sky_workdir", "-c", "user.name=a", "-c", "user.email=a@b"], []
    subprocess.run([*git, "init", "-q"], check=True)
    for message in "12":
        subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", message], check=True)
        commits.append(subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip())
    spec = load_spec({"setup": setup, "run": "echo ran"}, base_dir=machine.folder)
    old, new = (guarded(replace(spec, repositories={0: GitWorkdir("", "", None, None, it[:9])})) for it in commits)
    assert ("this job's commit" in machine.start(old), machine.start(new)) == (refused, "ran")
