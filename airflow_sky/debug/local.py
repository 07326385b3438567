"""Sets a past try up in a folder on this machine, which stands for the node's home."""

from __future__ import annotations

import json
import shlex
import subprocess
import sys
from pathlib import Path

from airflow_sky.client.retry import Log
from airflow_sky.debug.downloads import Download
from airflow_sky.debug.secrets import ARE_SET
from airflow_sky.debug.stage import PastStage, exports
from airflow_sky.errors import SkyConfigError, SkyError
from airflow_sky.remote.checkpoints import Checkpoints
from airflow_sky.spec.files import WORKDIR
from airflow_sky.spec.local import ROOT, lay_out, local_path
from airflow_sky.store.outputs import place_of

_ONE_NODE = {"SKYPILOT_NODE_RANK": 0, "SKYPILOT_NUM_NODES": 1, "SKYPILOT_NODE_IPS": "127.0.0.1"}


def set_up_here(stage: PastStage, home: Path, log: Log) -> Path:
    """Fill a new folder, and return the script that runs the job there."""
    if home.exists() and not (home.is_dir() and not any(home.iterdir())):
        raise SkyConfigError(f"There is already something at {home}. Name a new folder.")
    task, replay = stage.task, stage.replay
    lay_out(task, stage.bundle, home)
    if repository := replay.repositories.get(str(stage.index)):
        _clone(*repository, local_path(home, WORKDIR))
    _fetch(stage, home, log)
    for path in replay.outputs.values():
        local_path(home, path).parent.mkdir(parents=True, exist_ok=True)
    (home / "job").write_text(stage.job_script, "utf-8")
    (run := home / "run").write_text(stage.run_script(_way_in(stage)), "utf-8")
    if task.get("setup"):
        (home / "setup").write_text(task["setup"], "utf-8")
        log.warning("The task's `setup` is not run, as it could change this machine. It is in %s.", home / "setup")
    if replay.pool:
        log.warning("The job has run on pool %s, whose packages and files are not set up here.", replay.pool)
    if (home / ROOT).exists():
        log.warning("The job's absolute paths are under %s here, where its program does not look.", home / ROOT)
    local = task.get("file_mounts_mapping", {})
    mounts = [path for path, it in task.get("file_mounts", {}).items() if not (isinstance(it, str) and it in local)]
    if mounts := [*mounts, *task.get("volumes", {})]:
        log.warning("These buckets and volumes are not mounted here: %s.", ", ".join(mounts))
    return run


def _fetch(stage: PastStage, home: Path, log: Log) -> None:
    replay, access, files = stage.replay, stage.past.access(log), stage.past.record.files
    for path, url in replay.inputs.items():
        if url:
            Download.of(path, place_of(url), access, replay.digests.get(url)).to(local_path(home, path))
        else:
            local_path(home, path).mkdir(parents=True, exist_ok=True)
    for name, url in replay.arguments.items():
        Download.of("an argument", place_of(url), access).to(home / "given" / name)
    if files and files.checkpoint and replay.origin:
        target, folder = local_path(home, files.checkpoint[0]), place_of(files.checkpoint[1])
        store = Checkpoints(access.transfer(folder), folder, stage.rank, stage.index)
        if saves := store.choose(replay.origin)[0]:
            Download.of_saves(store, list(saves.values()), log).to(target)
        else:
            log.info("The store has no checkpoint of this try.")
            target.mkdir(parents=True, exist_ok=True)


def _way_in(stage: PastStage) -> str:
    """Return the lines that give the job its variables. Its secrets are read from Airflow each time."""
    lines = [exports(stage.task["envs"] | _ONE_NODE), 'export HOME="$_sky_here"']
    if stage.replay.secrets:
        asked = json.dumps([stage.replay.secrets, stage.replay.credentials, stage.past.airflow.scope])
        reading = shlex.join([sys.executable, "-m", "airflow_sky.debug.secrets", asked])
        lines.insert(0, f'[ -n "${{{ARE_SET}-}}" ] || exec {reading} "$0" "$@"')
    return "\n".join(lines)


def _clone(url: str, commit: str | None, workdir: Path) -> None:
    """Clone with the user's own git settings, as a token in the command would be written into the clone."""
    for command in (["clone", "--quiet", "--", url, "."], ["checkout", "--quiet", commit or "HEAD", "--"]):
        if (commit or "").startswith("-") or subprocess.run(["git", *command], cwd=workdir, check=False).returncode:
            raise SkyError(f"The workdir could not be cloned from {url} at {commit or 'HEAD'}.")
