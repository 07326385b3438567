"""Has `sky_fake` really run each job in bash, with what a node would be given, and really look up its references."""

import io
import os
import shutil
import subprocess
import tempfile
import zipfile
from dataclasses import replace
from pathlib import Path

from airflow_sky.testing import _server
from airflow_sky.testing._fake import Ending


def run_jobs_here(monkeypatch, folder, buckets=None):
    """`buckets` is the folder that has each bucket's content."""
    play = _server.play

    def run(plan, ending, rank, table, **columns):
        spec, rows = plan.spec.completed(), []
        for stage in spec.tasks:
            done = _run_stage(spec, stage, rank, Path(tempfile.mkdtemp(dir=folder)), buckets)
            bare = replace(plan, spec=replace(spec, tasks=[stage], files=None, function=None))
            rows.append(play(bare, Ending(exit_code=done.returncode, log=done.stdout), rank, table, **columns))
            if done.returncode:
                break
        job = replace(rows[-1], rows=[it.rows[0] | {"task_id": at} for at, it in enumerate(rows)])
        job.log = lambda stage: rows[stage].log(0)
        return job

    monkeypatch.setattr(_server, "play", run)
    for name in ("resolved", "image_digest", "reaches"):
        monkeypatch.delattr(_server.FakeGateway, name)


def _run_stage(spec, stage, rank, home, buckets):
    env = {"HOME": str(home), "PATH": "/usr/bin:/bin", "SKYPILOT_JOB_RANK": str(rank)}
    env |= stage.get("envs", {}) | stage.get("secrets", {})
    if spec.sources:
        spec.bundle.write(file := io.BytesIO())
        zipfile.ZipFile(file).extractall(home / "upload")
    uploads, workdir = stage.get("file_mounts_mapping", {}), stage.get("workdir")
    for target, source in {**stage.get("file_mounts", {}), **({"~/work": workdir} if workdir else {})}.items():
        if not isinstance(source, dict):
            path = home / "upload" / uploads[source] if source in uploads else buckets / source.removeprefix("s3://")
            (shutil.copytree if path.is_dir() else shutil.copy)(path, home / target.removeprefix("~/"))
    os.makedirs(home / "work", exist_ok=True)
    clone = 'git clone -q "$GIT_URL" . && git checkout -q "$GIT_COMMIT_HASH"' if isinstance(workdir, dict) else ""
    script = "\n".join(["sleep() { :; }", clone, stage.get("setup", ""), stage["run"]])
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(["bash"], input=script, env=env, cwd=home / "work", **streams)
