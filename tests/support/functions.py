"""Runs a `@task.sky` task with no server: its job's script in bash, in a Python that has no Airflow."""

import dataclasses
import datetime
import enum
import importlib.metadata
import importlib.util
import json
import re
import shutil
import subprocess
import sys
import textwrap
import uuid
from pathlib import Path

from tests.support import tasks
from tests.support.virtual_time import Recorder

BUNDLE = Path(__file__).parents[1] / "fixtures" / "bundle"
LIBRARIES = ("numpy", "pandas", "pendulum", "pyarrow", "pydantic")
# XCom cannot store what these return under `@task`, so the answer is what the function itself has returned.
BEYOND_XCOM = {
    *("numpy_arrays", "frame_argument", "times_that_xcom_lacks", "paths_and_bytes", "not_a_number", "enums"),
    *("dataclass_with_an_array", "awkward_text"),
}


def image(folder, libraries=LIBRARIES):
    """A Python that has only these of our own packages, and what they need."""
    from packaging.requirements import Requirement

    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    packages, left = next(folder.glob("lib/*/site-packages")), list(libraries)
    while left:
        found = importlib.metadata.distribution(left.pop())
        for name in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(found.locate_file(name))
        needs = map(Requirement, found.requires or ())
        left += [it.name for it in needs if not it.marker or it.marker.evaluate({"extra": ""})]
    return folder / "bin" / "python"


def copy_bundle(folder, **sky_options):
    """The bundle, with a second copy of its DAG file in which only the decorator differs."""
    shutil.copytree(BUNDLE, folder, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
    text = re.sub(r"@task\b", "@task.sky", (folder / "science.py").read_text()).replace('"science"', '"science_sky"')
    (folder / "science_sky.py").write_text(text.replace("default_args={", f"default_args={sky_options!r} | {{"))
    return folder


def load(path):
    """Import a DAG file, as Airflow does."""
    spec = importlib.util.spec_from_file_location(f"unusual_prefix_{uuid.uuid4().hex}_{path.stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())


def context(**where):
    import pendulum

    found, day = tasks.context("run", **where), pendulum.datetime(2026, 1, 2)
    found["dag_run"].conf = {"seed": 1}
    dates = {"logical_date": day, "data_interval_start": day.subtract(days=1), "ds": "2026-01-02"}
    others = {"ds_nodash": "20260102", "run_id": "run", "params": {"epochs": 3}, "try_number": found["ti"].try_number}
    from airflow_sky.compat import secret_sources

    return found | dates | others | secret_sources()


class Node:
    """A machine. `done` is its last job's process, and `log` what that job's task has logged."""

    def __init__(self, home, python):
        self.home, self.python, self.path = home, python, "/usr/bin:/bin"
        (home / "workdir").mkdir(parents=True, exist_ok=True)

    def plan(self, task, found=None):
        self.log = Recorder()
        return tasks.planned(self.log(task), found or context())

    def start(self, task):
        """Launch a task's job, and return a function that runs it."""
        from airflow_sky.airflow_api.kill import KillSwitch
        from airflow_sky.store.task_store import TaskStore

        plan = self.plan(task, context())
        TaskStore(KillSwitch(), self.log).upload(plan)
        [job], files = plan.spec.tasks, plan.spec.files
        env = {"HOME": str(self.home), "PATH": self.path, "AIRFLOW_SKY_PYTHON": str(self.python)}
        env |= plan.spec.completed().tasks[0].get("envs", {}) | job.get("secrets", {})
        text = files.around(job["run"], 0, 1) if files else job["run"]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
        return lambda: subprocess.run(["bash"], input=text, env=env, cwd=self.home / "workdir", **options)

    def run(self, task):
        """Return what the task returns."""
        self.done = self.start(task)()
        return conclude(task, self.done)

    @property
    def output(self):
        return "\n".join(it for it in self.done.stdout.split("\n") if not it.startswith("::sky-result::"))


def conclude(task, done):
    from airflow_sky.client.masking import Masker
    from airflow_sky.jobs.handle import JobHandle
    from airflow_sky.jobs.logs.result import Results, problem_of
    from airflow_sky.jobs.watch.outcome import LAST_LINES, Outcome

    texts = [line[14:] for line in done.stdout.split("\n") if line.startswith("::sky-result::")][-1:]
    results = Results(texts or [None], problem_of(texts[0], Masker()) if texts else None)
    status, codes = ("FAILED", [done.returncode]) if done.returncode else ("SUCCEEDED", None)
    outcome = Outcome(status, codes, 0, 1, f"Job 7 ended.\n{LAST_LINES}\n{done.stdout[-3000:]}", results=results)
    job, found = {"cached": False, "outputs": {}}, context()
    return task._conclude(JobHandle([7], "fit", 0), outcome, job, tasks.request_of(task, found), task._xcoms(found))


def stored(value):
    """A value as XCom's table holds it."""
    from airflow_sky.compat import serde

    text = json.dumps(serde().serialize(value), allow_nan=False)
    assert "\\u0000" not in re.sub(r"\\\\", "", text), "PostgreSQL refuses this"
    return json.loads(text)


def pulled(value):
    """A value as the next task gets it."""
    from airflow_sky.compat import serde

    return serde().deserialize(stored(value))


def described(value):
    """Text that is equal only for equal values of equal types, whichever copy of the DAG file has their classes."""
    name = type(value).__name__
    if isinstance(value, enum.Enum):
        return f"{name}.{value.name}"
    if name in ("DataFrame", "Series"):
        return f"{name}({value.to_dict()}, {value.dtypes}, {value.index.name}, {getattr(value, 'name', None)})"
    if dataclasses.is_dataclass(value) or hasattr(value, "model_dump"):
        return f"{name}({described(vars(value))})"
    if isinstance(value, dict):
        return f"{name}({[(key, described(item)) for key, item in value.items()]})"
    if isinstance(value, list | tuple | set | frozenset):
        items = list(map(described, value))
        return f"{name}({', '.join(sorted(items) if isinstance(value, set | frozenset) else items)})"
    if isinstance(value, datetime.datetime):
        return f"{name}({value.isoformat()}, {getattr(value.tzinfo, 'key', None)})"
    return repr(value)
