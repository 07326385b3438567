"""Writes fixtures/stored/<version>.json from a run in a sandbox: `python -m tests.support.stored`, at a release."""

import asyncio
import base64
import contextlib
import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path
from types import SimpleNamespace

FOLDER = Path(__file__).parents[1] / "fixtures/stored"
URL, STORE = "https://sky.example.com", "/STORE"  # in place of the sandbox's
SPEC = 'run: echo ::sky-result::7\nenvs: {A: b}\nresources: {accelerators: "L4:1"}\n'
LIMITS = {"run_timeout": 600, "max_cost": 5, "max_recoveries": 2, "no_output_timeout": 600}
OPERATOR = {"spec": SPEC, "secrets": {"KEY": "{{ var.value.key }}"}, "deferrable": True, "poll_interval": 1, **LIMITS}
CACHED = {"spec": "run: echo weights > ~/m; echo ::sky-result::8", "outputs": {"model": "~/m"}, "cache": "v1"}
METRIC = '::sky-metric::{"step": 5, "loss": 0.5}'
TRAINING = {
    "spec": {"run": f"mkdir -p ~/ckpt; echo 5 > ~/ckpt/step; echo half > ~/m; echo '{METRIC}'; exit $CODE"},
    "sky_resources": {"accelerators": "L4:1"},
    **{"checkpoint": "~/ckpt", "outputs": {"model": "~/m"}, "max_run_cost": 50, "poll_interval": 1},
}
WATCHER = {"name_pattern": "dag-*", "target_statuses": ["SUCCEEDED"]}


def copied(value):
    return json.loads(json.dumps(value))


def deferred(kind, arguments, run_id="run", **context):
    """Run a task that defers once, and return all that it stores."""
    from airflow.sdk import DAG
    from airflow.sdk.exceptions import TaskDeferred

    from tests.support import tasks

    xcoms = tasks._xcoms[run_id] = {}
    task, context = kind(task_id="task", dag=DAG("dag"), **arguments), tasks.context(run_id) | context
    try:
        task.execute(context)
    except TaskDeferred as deferral:
        found = {"trigger": deferral.trigger.serialize(), "method": deferral.method_name, "kwargs": deferral.kwargs}
    found = copied(found | {"arguments": arguments, "xcoms": {key: json.loads(it) for key, it in xcoms.items()}})
    module, _, name = found["trigger"][0].rpartition(".")
    trigger = getattr(importlib.import_module(module), name)(**found["trigger"][1])
    found["event"] = copied(asyncio.run(tasks._first(trigger.run())).payload)
    resumed = {**(found["kwargs"] or {}), "event": found["event"]}
    found["returned"] = task.resume_execution(found["method"], resumed, context)
    return found | {"xcoms_at_the_end": {key: json.loads(it) for key, it in xcoms.items()}}


def watcher():
    from airflow_sky.client.masking import Masker
    from airflow_sky.hooks import SkyHook
    from airflow_sky.jobs.backends.managed import ManagedBackend
    from airflow_sky.jobs.sensing.events import JobEventReader
    from airflow_sky.triggers import SkyJobEventTrigger
    from airflow_sky.triggers._event_stream import SavedCursor

    hook, trigger, saved = SkyHook(), SkyJobEventTrigger(**WATCHER), {}
    reader = JobEventReader(trigger.target_statuses, trigger.name_pattern)
    mark = asyncio.run(reader.read(ManagedBackend(hook.connector().api_client(hook.log, Masker())), None))[1]
    SavedCursor(trigger.serialize()[1], [type("Store", (), {"set": saved.__setitem__})]).save(mark)
    [(key, mark)] = saved.items()
    return {"trigger": trigger.serialize(), "key": key, "mark": mark}


def files_in(store):
    return {str(it.relative_to(store)): it.read_text() for it in sorted(store.rglob("*")) if it.is_file()}


def identity():
    """Have this process take the id of a new database for its own, and return the Variable that holds it."""
    from airflow_sky.airflow_api import identity
    from airflow_sky.compat import database

    subprocess.run([sys.executable, "-m", "airflow", "db", "migrate"], cwd=os.environ["AIRFLOW_HOME"], check=True)
    this = identity.of_database(publish=True)
    identity.read = lambda *_: this
    return {key: it.value for key, it in database.variables_from(identity.KEY).items()}


def training(store):
    """A job with metrics, a checkpoint and a run's budget, once deferred to its success and once failing."""
    from airflow.sdk import DAG

    from airflow_sky.budget import ledger
    from airflow_sky.errors import SkyJobFailedError
    from airflow_sky.operators import SkyJobOperator
    from tests.support import tasks

    variables, before = {}, files_in(store)
    ledger.from_a_task = lambda: with_variables(variables)
    found = deferred(SkyJobOperator, TRAINING | {"envs": {"CODE": 0}, "deferrable": True}, "trained")
    with contextlib.suppress(SkyJobFailedError):
        tasks.execute(SkyJobOperator(task_id="task", dag=DAG("dag"), envs={"CODE": 3}, **TRAINING), run_id="failed")
    failed = {key: json.loads(it) for key, it in tasks._xcoms["failed"].items()}
    files = {name: text for name, text in files_in(store).items() if name not in before}
    return found | {"failed": failed, "variables": variables, "files": files}


def with_variables(values):
    """Stands in for Airflow's state."""
    write = SimpleNamespace(set=lambda key, value, description: values.update({key: value}))
    return SimpleNamespace(variable=values.get, variables=write)


def candidate(spec):
    from airflow.sdk import DAG
    from airflow.sdk.exceptions import TaskDeferred

    from airflow_sky.operators import SkyServiceApplyOperator
    from tests.support import tasks

    task = SkyServiceApplyOperator(
        task_id="task", dag=DAG("dag"), service="new", spec=spec, check=lambda endpoint: True, deferrable=True
    )
    try:
        task.execute(tasks.context("checked"))
    except TaskDeferred as deferral:
        return deferral.trigger.serialize()


def record(box):
    from airflow.sdk import DAG

    from airflow_sky.hooks import SkyHook
    from airflow_sky.jobs.backends.rows import FIELDS, parse_managed_jobs
    from airflow_sky.operators import SkyJobOperator, SkyServiceApplyOperator
    from airflow_sky.sensors import SkyJobExitCodeSensor
    from tests.support import services, tasks
    from tests.support.raw import Raw

    def rows(job_id):
        return raw.call("/jobs/queue/v2", all_users=True, job_ids=[job_id], fields=list(FIELDS))["jobs"]

    raw, store = Raw(box.status().url), Path(box.status().store.removeprefix("file://"))
    tasks.keep_xcoms_here(setattr)
    connect(box)
    found = {"identity": identity(), "operator": deferred(SkyJobOperator, OPERATOR, var={"value": {"key": "planted"}})}
    found["operator"]["rows"] = rows(1)
    SkyHook().launch(spec="run: sleep 10", name="sensed")
    found["sensor"] = deferred(SkyJobExitCodeSensor, {"job_id": 2, "deferrable": True, "poke_interval": 1})
    found["sensor"]["rows"] = rows(2)
    owner = parse_managed_jobs(found["operator"]["rows"], str)[0].owner
    found["names"] = {"job": owner.job_name(), "cluster": owner.cluster_name(), "execution_id": owner.execution_id}
    found["watcher"], found["sandbox"] = watcher(), json.loads((box.directory / "sandbox.json").read_text())

    plain = services.spec(run="python3 -m http.server 8080")
    found["service"] = deferred(SkyServiceApplyOperator, {"service": "served", "spec": plain, "deferrable": True})
    whole = services.record(raw, "served")
    keys = ("name", "status", "version", "active_versions", "target_num_replicas", "endpoint", "yaml_content")
    replicas = [{key: it[key] for key in ("replica_id", "status", "version")} for it in whole["replica_info"]]
    found["service"]["record"] = {key: whole[key] for key in keys} | {"replica_info": replicas}
    [found["history"]] = tasks._histories.values()

    connect(box, store=box.status().store)
    returned = tasks.execute(SkyJobOperator(task_id="task", dag=DAG("dag"), poll_interval=1, **CACHED), run_id="cached")
    found["store"] = {"arguments": CACHED, "returned": returned, "files": files_in(store)}
    found["training"], found["candidate"] = training(store), candidate(plain)
    return json.dumps(found, indent=1).replace(str(store), STORE).replace(box.status().url, URL)


def without_our_folder(text):
    """A packed replay has the path of its DAG's file, which is this one."""

    def repacked(found):
        replay = zlib.decompress(base64.b64decode(found[1])).replace(bytes(Path(__file__).parent), b"/DAGS")
        return f'"packed": "{base64.b64encode(zlib.compress(replay)).decode()}"'

    return re.sub(r'"packed": "([^"]+)"', repacked, text)


def connect(box, **extra):
    fields = {"conn_type": "skypilot", "host": box.status().url, "extra": extra}
    os.environ["AIRFLOW_CONN_SKYPILOT_DEFAULT"] = json.dumps(fields)


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {
            "AIRFLOW_HOME": folder,
            "AIRFLOW__SKYPILOT__DEPLOYMENT": "production",
            "AIRFLOW_VAR_KEY": "planted",
        }
        from airflow_sky import __version__
        from airflow_sky.sandbox import Sandbox

        box = Sandbox(Path(folder, "sky"))
        try:
            box.up(port=0)
            text = without_our_folder(record(box))
        finally:
            box.down()
    assert folder not in text
    (FOLDER / f"{__version__}.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
