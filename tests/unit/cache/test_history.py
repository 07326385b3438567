"""Whatever is edited, in whichever order, a task gives the same answer with the cache as without it."""

import random
import sys

import pytest

from tests.support import functions, tasks
from tests.support.history import History
from tests.support.local_jobs import run_jobs_here
from tests.support.registry import registry
from tests.support.stores import s3_server
from tests.support.virtual_time import Recorder

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 8))]


@pytest.fixture(autouse=True)
def _jobs(sky_fake, monkeypatch, tmp_path):
    tasks.keep_xcoms_here(monkeypatch.setattr)
    run_jobs_here(monkeypatch, tmp_path, tmp_path / "buckets")


@pytest.mark.full
@pytest.mark.parametrize("seed", SEEDS)
def test_a_job(seed, tmp_path, monkeypatch):
    with s3_server() as bucket, registry(tmp_path / "images") as host:
        mirror = tmp_path / "buckets" / bucket.url.removeprefix("s3://")
        History(tmp_path, monkeypatch, host, bucket, mirror).check(seed, more=20 if seed else 0)


DAG_FILE = """\
import os
from airflow.sdk import DAG, task
from parts import scale
LIMIT = {constant}
def helper(x): return [x, {helper}]
@task.sky(cache=CACHE, include=["notes.txt"], envs={{"MODE": {env}}})
def job(rate, default={default}):
    notes = open(os.path.join(os.path.dirname(__file__), "notes.txt")).read()
    return [{body}, helper(rate), default, LIMIT, scale.answer(), notes, os.environ["MODE"]]
with DAG("dag") as dag:
    job({argument})
"""
MODULE = """\
import os, pathlib
def answer():
    data = pathlib.Path(__file__).with_name("weights.json")
    return [{module}, data.exists() and data.read_text(), os.environ.get({variable!r})]
"""
OF_A_FUNCTION = ("constant", "helper", "env", "default", "body", "argument", "module", "included", "data", "variable")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_function(seed, tmp_path, monkeypatch):
    chance, values, dags = random.Random(seed), dict.fromkeys(OF_A_FUNCTION, 0), tmp_path / "dags"
    monkeypatch.syspath_prepend(dags)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def answer(cache, run_id):
        variable = ("NONE", "AIRFLOW_CTX_DAG_RUN_ID", "AIRFLOW_CTX_TASK_ID")[values["variable"]]
        files = {"dag.py": f"CACHE = {cache!r}\n" + "\n" * chance.randrange(3) + DAG_FILE.format(**values)}
        files |= {"parts/__init__.py": "", "parts/scale.py": MODULE.format(**values | {"variable": variable})}
        files |= {"notes.txt": str(values["included"]), "parts/weights.json": str(values["data"])}
        functions.write(dags, files | {f"parts/__pycache__/{run_id}.pyc": ""})
        try:
            task = Recorder()(functions.load(dags / "dag.py").dag.get_task("job"))
            return tasks.execute(task, run_id=run_id), tasks.pushed[run_id]["summary"]["cached"]
        finally:
            for name in ("parts", "parts.scale"):
                sys.modules.pop(name, None)

    answer("v1", "first")
    edits = chance.sample(OF_A_FUNCTION, len(values)) + chance.choices(OF_A_FUNCTION, k=20 if seed else 0)
    for step, edit in enumerate(edits):
        values[edit] = chance.choice([it for it in range(3) if it != values[edit]])
        expected = answer(None, f"run{step}")[0]
        assert (answer("v1", f"run{step}")[0], expected[4][1]) == (expected, str(values["data"])), edit
        assert answer("v1", f"later{step}")[1] == (values["variable"] != 1), edit
