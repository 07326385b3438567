"""`make soak`: runs of a DAG on a real scheduler under faults of every kind, judged by the jobs' own ledger."""

import itertools
import json
import os
import time
from contextlib import suppress

import pytest

from tests.soak.chaos import Chaos
from tests.soak.ledger import Ledger
from tests.support.airflow import Airflow
from tests.support.case import Case
from tests.support.postgres import database
from tests.support.waiting import wait_for

SEED, SECONDS = int(os.environ.get("SEED", "1")), float(os.environ.get("MINUTES", "10")) * 60
AT_ONCE = 5  # tasks
# Each task's job's exit code, whether it defers, and its retries.
TASKS = {"blocking": (0, False, 30), "deferred": (0, True, 30), "no_retry": (0, True, 0), "failing": (3, True, 0)}
UNDER_WAY = "SELECT count(*) FROM task_instance WHERE coalesce(state, '') NOT IN ('success', 'failed')"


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
    ledger = Ledger(case.folder)
    chaos, runs = Chaos(case, ledger, SEED), itertools.count(1)
    tasks = [
        f"SkyJobOperator(task_id={name!r}, spec={{'run': {ledger.script(code)!r}}}, deferrable={defers}, retries={n})"
        for name, (code, defers, n) in TASKS.items()
    ]
    case.start_dag("\n".join(tasks), trigger=False)
    ends_at, strike_at = time.monotonic() + SECONDS, time.monotonic() + 20
    while time.monotonic() < ends_at:
        if case.airflow.sql(UNDER_WAY)[0][0] <= AT_ONCE - 2:
            with suppress(Exception):  # the API server is being restarted
                case.airflow.trigger(case.name, f"run{next(runs)}", {})
        if time.monotonic() >= strike_at:
            strike_at += chaos.strike()
        time.sleep(1)
    chaos.calm_down()
    wait_for(lambda: not case.airflow.sql(UNDER_WAY)[0][0], "every task to end", 900, 2)
    with suppress(AssertionError):
        wait_for(lambda: not live(case), "every job to end", 120, 5)
    reaped = json.loads(case.airflow.command("reap", "--cancel", "--json", program="airflow-sky"))

    wrongs = judge(case, ledger, chaos)
    print(f"\nSeed {SEED}: {len(states(case))} tasks, {len(case.jobs())} jobs, {len(reaped)} left to the reaper.")
    print(f"{sum(chaos.done.values())} faults: {dict(chaos.done)}")
    print(*(f"{kind}: {len(found)} {found or ''}" for kind, found in wrongs.items()), sep="\n")
    assert not any(wrongs.values())
    assert (chaos.errors, "success" in states(case).values()) == ([], True)


def live(case):
    return [job for job in case.jobs() if not job["end_at"]]


def states(case):
    return {
        (run, task): state for run, task, state in case.airflow.sql("SELECT run_id, task_id, state FROM task_instance")
    }


def judge(case, ledger, chaos):
    wrongs = {kind: [] for kind in ("second jobs", "healthy jobs cancelled", "orphans", "false results", "lost lines")}
    wrongs["orphans"] += [*live(case), *ledger.running()]
    cancelled = {job["job_id"] for job in case.jobs() if job["status"] == "CANCELLED"}
    for task, state in states(case).items():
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
