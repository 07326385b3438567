"""Sets a past try up on a new cluster, which takes itself down when it is idle."""

from __future__ import annotations

import copy
import re
import shlex
import time
import uuid
from dataclasses import replace

from airflow_sky.airflow_api import settings
from airflow_sky.client.masking import Masker
from airflow_sky.client.retry import Log
from airflow_sky.client.serve import POOL
from airflow_sky.connections.connector import Connector
from airflow_sky.content.description import variables_of
from airflow_sky.debug.secrets import read_secrets
from airflow_sky.debug.stage import PastStage
from airflow_sky.errors import SkyJobFailedError
from airflow_sky.jobs.backends.cluster_machines import shell_line
from airflow_sky.jobs.background import background
from airflow_sky.jobs.launch.launcher import Launcher
from airflow_sky.jobs.model import SUCCEEDED
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.jobs.watch.loop import WatchOptions, watch_to_completion
from airflow_sky.remote.store_urls import StoreUrl
from airflow_sky.spec.files import Checkpoint, Files, Inputs
from airflow_sky.spec.git import GitWorkdir
from airflow_sky.spec.model import Document, Spec, secrets_of
from airflow_sky.spec.resources import override
from airflow_sky.spec.shell import write_text
from airflow_sky.store.outputs import place_of

RUN = "~/airflow-sky-debug/run"
# A shell that is opened later lacks the job's variables, and its secrets must be in no file. So a process that sleeps
# holds them. It has a session of its own and no parent, or SkyPilot would end it with this job.
_PREPARE = """\
_sky_here=~/airflow-sky-debug; mkdir -p "$_sky_here" ~/sky_workdir
[ ! -d "${{_sky_job:-/absent}}/given" ] || mv "$_sky_job/given" "$_sky_here/"
{job}
{run}
( setsid bash -c 'echo $$ > "$0/holder"; exec sleep infinity' "$_sky_here" < /dev/null > /dev/null 2>&1 & )
{folders}
for _ in $(seq 100); do [ -s "$_sky_here/holder" ] && break; sleep 0.1; done; [ -s "$_sky_here/holder" ]
"""
_ENTER = """\
while IFS= read -r -d '' _sky; do
  [[ ! $_sky =~ ^[A-Za-z_][A-Za-z0-9_]*= || $_sky = TERM=* ]] || export "$_sky"
done < "/proc/$(cat "$_sky_here/holder")/environ" || exit"""
_POLL = 3.0


def set_up_on_a_cluster(stage: PastStage, idle_minutes: int, log: Log) -> str:
    """Launch the cluster, wait until the job can be run there, and return the cluster's name."""
    assert stage.past.record.backend is not None
    words = "-".join(re.findall("[a-z0-9]+", stage.past.key.task_id.lower()))[:20].strip("-")
    name = "-".join(filter(None, ["debug", words, uuid.uuid4().hex[:6]]))
    connector = Connector(stage.past.record.backend).to(cluster=name, down=False)
    spec = _spec(stage, _task(stage, connector, idle_minutes, log), log)
    owner = Owner(settings.deployment(), "", uuid.uuid4().hex, "", -1, time.time(), 0, 1, waited=False)
    opened, patience = connector.open(log, Masker(spec.secrets)), settings.retry_timeout()

    plan, options = LaunchPlan(spec, name_prefix="debug", cluster=name), WatchOptions(_POLL, patience, "live")
    log.info("Cluster %s takes itself down after %d minutes without a job or an SSH session.", name, idle_minutes)
    with background(opened.aclose) as loop:
        try:
            handle = loop.run(lambda: Launcher(opened.jobs, owner, patience).launch(plan))
        except BaseException:  # SkyPilot sets the autodown only late in a launch
            opened.jobs.machines.are_own = True
            loop.run(lambda: opened.jobs.machines.release(owner.key))
            raise
        outcome = loop.run(lambda: watch_to_completion(opened.jobs, handle, options, {}))
    if outcome.status != SUCCEEDED:
        raise SkyJobFailedError(f"{outcome.message}\nThe cluster is up all the same: {shell_line(name)}")
    return name


def _task(stage: PastStage, connector: Connector, idle_minutes: int, log: Log) -> Document:
    """Return the stage with its secrets, for a cluster. A pool's job gets what the pool's workers are made of."""
    task, replay = copy.deepcopy(stage.task), stage.replay
    held = secrets_of(task) or dict.fromkeys(task.get("secrets") or ())
    secrets = {**held, **read_secrets(replay.secrets, replay.credentials)}
    if pool := replay.pool:
        worker = connector.call(lambda client: client.serve_definition(POOL, pool), log)
        task |= {key: worker[key] for key in ("resources", "setup", "volumes") if worker.get(key)}
        task["envs"], secrets = {**(worker.get("envs") or {}), **task["envs"]}, {**secrets_of(worker), **secrets}
        lacking = "files are not there" if worker else "definition is gone or hidden, so its `setup` is not run"
        if not worker or worker.get("workdir") or worker.get("file_mounts"):
            log.warning("The job has run on pool %s, whose %s.", pool, lacking)
    if task.get("volumes") or any(isinstance(it, dict) for it in task.get("file_mounts", {}).values()):
        log.warning("The task's buckets and volumes are the real ones, so what its program writes there counts.")
    autostop = {"idle_minutes": idle_minutes, "down": True}
    override(task.setdefault("resources", {}), {"autostop": autostop, "job_recovery": None})
    outputs = (f'mkdir -p "$(dirname {_in_shell(it)})"' for it in replay.outputs.values())
    files = {
        it: write_text(f"$_sky_here/{it}", text)
        for it, text in (("job", stage.job_script), ("run", stage.run_script(_ENTER)))
    }
    task.pop("secrets", None)
    return (
        task | {"run": _PREPARE.format(folders="\n".join(outputs), **files)} | ({"secrets": secrets} if secrets else {})
    )


def _spec(stage: PastStage, task: Document, log: Log) -> Spec:
    spec = Spec({}, [task], stage.sources, files=_files(stage, log), config=stage.replay.config)
    known = stage.replay.repositories.get(str(stage.index))
    repository = GitWorkdir.of(*known, variables_of(spec)) if known else None
    return replace(spec, repositories={0: repository} if repository else {})


def _files(stage: PastStage, log: Log) -> Files | None:
    """Return what the job fetches. It has no outputs and keeps no result, so it writes nothing to the store."""
    replay, access, record = stage.replay, stage.past.access(log), stage.past.record.files
    if not (record and (replay.inputs or replay.arguments or record.checkpoint)):
        return None
    store = access.for_node(place_of(record.store)) if record.store else StoreUrl("file", "", "")
    inputs = Inputs({path: access.for_node(place_of(url)) if url else None for path, url in replay.inputs.items()})
    inputs.lists, checkpoint = replay.lists, None
    if record.checkpoint and replay.origin:
        folder = access.for_node(place_of(record.checkpoint[1]))
        checkpoint = Checkpoint(record.checkpoint[0], folder, replay.origin, copy_of=(stage.rank, stage.index))
    return Files(
        *(store, store, 1, settings.retry_timeout(), inputs),
        keeps_result=False,
        arguments={name: access.for_node(place_of(url)) for name, url in replay.arguments.items()},
        clients=access.clients,
        digests=replay.digests,
        checkpoint=checkpoint,
    )


def _in_shell(path: str) -> str:
    return f"~/{shlex.quote(path[2:])}" if path.startswith("~/") else shlex.quote(path)
