"""`make soak`: runs of a DAG on a real scheduler under faults of every kind, judged by the jobs' own ledger."""

import itertools
import json
import os
import time
from collections import Counter
from contextlib import suppress

import pytest

from tests.soak.chaos import Chaos
from tests.soak.ledger import Ledger
from tests.soak.outputs import MAKE, Store
from tests.support.airflow import Airflow
from tests.support.case import Case
from tests.support.postgres import database
from tests.support.waiting import wait_for

SEED, SECONDS = int(os.environ.get("SEED", "1")), float(os.environ.get("MINUTES", "10")) * 60
AT_ONCE = 6  # tasks
# Each task's job's exit code, whether it defers, and its retries.
TASKS = {"blocking": (0, False, 30), "deferred": (0, True, 30), "no_retry": (0, True, 0), "failing": (3, True, 0)}
# These are not in the ledger. Each one's result is the name that its output holds.
WITH_FILES = """
options = {{"outputs": {{"out": "~/out"}}, "retries": 30}}
make = "name=1$RANDOM$RANDOM; " + {make!r} + "\\necho ::sky-result::$name"
cached = SkyJobOperator(task_id="cached", spec={{"run": make}}, cache="v1", deferrable=True, **options)
SkyClusterJobOperator(
    task_id="kept", cluster="kept", spec={{"run": make + "; mkdir -p ~/kept; touch ~/kept/$name"}}, **options
)

@task.sky(inputs={{"~/in": cached.output["outputs.out"]}}, deferrable=True, **options)
def function():
    import pathlib, shutil
    return int((shutil.copytree(pathlib.Path.home() / "in", pathlib.Path.home() / "out") / "1").read_text())

function()
"""
ENDED = "('success', 'failed', 'upstream_failed')"
UNDER_WAY = f"SELECT count(*) FROM task_instance WHERE coalesce(state, '') NOT IN {ENDED}"
KINDS = (
    *("second jobs", "healthy jobs cancelled", "orphans", "false results", "lost lines"),
    *("partial outputs", "changed outputs", "wrong outputs", "lost files"),
)


@pytest.fixture
def case(sky_sandbox, tmp_path):
    with database() as url:
        airflow = Airflow(tmp_path, url, sky_sandbox.status().url, "127.0.0.1:1")
        # So that Airflow notices a lost scheduler or worker within the soak's time.
        soon = {"SCHEDULER_HEALTH_CHECK_THRESHOLD": 45, "ORPHANED_TASKS_CHECK_INTERVAL": 15}
        soon |= {"TASK_INSTANCE_HEARTBEAT_TIMEOUT": 120}
        airflow.env |= {f"AIRFLOW__SCHEDULER__{name}": str(value) for name, value in soon.items()}
        try:
            airflow.up()
            (tmp_path / "case").mkdir()
            with Case("soak", airflow, sky_sandbox, tmp_path / "case") as case:
                yield case
        finally:
            airflow.down()


@pytest.mark.timeout(SECONDS + 1500)
def test_soak(case):
    ledger, store = Ledger(case.folder), Store(case.folder)
    case.listened_to = True
    chaos, runs = Chaos(case, ledger, store, SEED), itertools.count(1)
    case.airflow.api("PATCH", f"/connections/{case.name}?update_mask=extra", store_extra(case, store))
    tasks = [
        f"SkyJobOperator(task_id={name!r}, spec={{'run': {ledger.script(code)!r}}}, deferrable={defers}, retries={n}, "
        f"outputs={ {'out': '~/out'} if n else None })"
        for name, (code, defers, n) in TASKS.items()
    ]
    case.start_dag("\n".join([*tasks, WITH_FILES.format(make=MAKE)]), trigger=False)
    ends_at, strike_at = time.monotonic() + SECONDS, time.monotonic() + 20
    while time.monotonic() < ends_at:
        if case.airflow.sql(UNDER_WAY)[0][0] <= AT_ONCE - 2:
            with suppress(Exception):  # the API server is being restarted
                case.airflow.trigger(case.name, f"run{next(runs)}", {})
        if time.monotonic() >= strike_at:
            strike_at += chaos.strike()
        store.look()
        time.sleep(1)
    chaos.calm_down()
    wait_for(lambda: store.look() or not case.airflow.sql(UNDER_WAY)[0][0], "every task to end", 900, 2)
    with suppress(AssertionError):
        wait_for(lambda: not live(case), "every job to end", 360, 5)
    reaped = json.loads(case.airflow.command("reap", "--json", program="airflow-sky"))

    wrongs = judge(case, ledger, chaos)
    wrongs["orphans"] += reaped
    succeeded = judge_the_files(case, store, chaos, wrongs)
    print(f"\nSeed {SEED}: {len(states(case))} tasks, {len(case.jobs())} jobs.")
    print(f"{sum(chaos.done.values())} faults: {dict(chaos.done)}")
    print(f"{len(store.published)} outputs. These tasks have succeeded with one: {dict(succeeded)}")
    print(*(f"{kind}: {len(found)} {found or ''}" for kind, found in wrongs.items()), sep="\n")
    assert not any(wrongs.values())
    assert (chaos.errors, set(succeeded)) == ([], {"blocking", "deferred", "cached", "a hit", "kept", "function"})


def store_extra(case, store):
    return {"connection_id": case.name, "conn_type": "skypilot", "extra": json.dumps({"store": store.url})}


def live(case):
    return [job for job in case.jobs() if not job["end_at"]]


def states(case):
    return {
        (run, task): state for run, task, state in case.airflow.sql("SELECT run_id, task_id, state FROM task_instance")
    }


def judge(case, ledger, chaos):
    wrongs = {kind: [] for kind in KINDS}
    wrongs["orphans"] += [*live(case), *ledger.running()]
    cancelled = {job["job_id"] for job in case.jobs() if job["status"] == "CANCELLED"}
    for task, state in ((task, state) for task, state in states(case).items() if task[1] in TASKS):
        attempts = [attempt for attempt in ledger.attempts() if attempt.task == task]
        job_ids = sorted({attempt.job_id for attempt in attempts})
        died = task in chaos.killed and not TASKS[task[1]][2] and state == "failed"  # for good, with no retry
        failed = {it.job_id for it in attempts if it.code and task in chaos.killed}  # Airflow reruns what it has reset
        wrongs["second jobs"] += job_ids[1 + chaos.cleared[task] + len(failed) :]
        unwanted = chaos.cleared[task] + (task in chaos.marked or died)
        wrongs["healthy jobs cancelled"] += [job_id for job_id in job_ids if job_id in cancelled][unwanted:]
        if task not in chaos.marked and not died:
            judge_the_end(case, task, state, [it for it in attempts if it.job_id in job_ids[-1:]], wrongs)
    return wrongs


def judge_the_files(case, store, chaos, wrongs):
    """Check the outputs, and return how often each task has succeeded with one."""
    store.look()
    store.check_all()
    wrongs["partial outputs"], wrongs["changed outputs"], succeeded = store.partial, sorted(store.changed), Counter()
    statement = "SELECT value FROM xcom WHERE run_id = %s AND task_id = %s AND key = 'summary'"
    for task, state in states(case).items():
        if task in chaos.marked or (task[1] == "function" and (task[0], "cached") in chaos.marked):
            continue
        if state != "success":
            wrongs["false results"] += [] if task[1] in TASKS else [(task, state)]
            continue
        [[summary]] = case.airflow.sql(statement, *task)
        if task[1] != "no_retry":
            succeeded.update([task[1], "a hit"] if summary["cached"] else [task[1]])
            if store.maker_of(summary["outputs"]["out"]) != str(summary["result"]):
                wrongs["wrong outputs"].append((task, summary))
        if task[1] == "kept" and not list(
            case.sandbox.directory.glob(f"run/nodes/kept*/home/kept/{summary['result']}")
        ):
            wrongs["lost files"].append(task)
    return succeeded


def judge_the_end(case, task, state, attempts, wrongs):
    """A preempted attempt's log goes with its node, so only the last one's lines count."""
    last, case.run_id = max(attempts, key=lambda attempt: attempt.touched_at, default=None), task[0]
    statement = "SELECT value FROM xcom WHERE run_id = %s AND task_id = %s AND key = 'result'"
    results = [value for (value,) in case.airflow.sql(statement, *task)]
    if not last and state == "failed" and "refused the connection's credentials" in case.error(task[1]):
        print(f"{task} had no retry, and was refused before its launch.")
    elif not last or last.code is None or (state, results) != ("failed" if last.code else "success", [last.name]):
        wrongs["false results"].append((task, state, results, last))
    else:
        wrongs["lost lines"] += sorted(last.lines - set(case.output(task[1])))
