"""Our side of one_job.py and scale.py, in a process of its own. Airflow is imported before anything is counted."""

import asyncio
import gc
import json
import os
import resource
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
from airflow.sdk import DAG, BaseHook
from airflow.triggers.base import BaseTrigger  # noqa: F401

sys.path.insert(0, str(Path(__file__).parents[1]))

VARIABLES = {}
LAUNCHED_AT = time.time() + 3600  # no scheduler has the made-up jobs, which a trigger would look into after 2 minutes


class Count:
    lines = 0

    def info(self, message, *arguments):
        self.lines += 1

    def warning(self, message, *arguments):
        print(message % arguments, file=sys.stderr)
        if "is working on the request" not in message % arguments:  # a slow server spoils no measure
            os._exit(1)


def cpu():
    return sum(resource.getrusage(resource.RUSAGE_SELF)[:2])


def one_job(script, arguments):
    """A worker has loaded these, and read a connection, before it calls any operator."""
    import airflow.sdk.execution_time.task_runner  # noqa: F401

    from tests.support.tasks import execute, keep_xcoms_here

    BaseHook.get_connection("skypilot_default")
    dag, spent, started = DAG("dag"), cpu(), time.monotonic()
    from airflow_sky.operators import SkyJobOperator

    keep_xcoms_here(setattr)
    task = SkyJobOperator(task_id="task", dag=dag, spec={"run": script}, **json.loads(arguments))
    assert execute(task)["exit_codes"] == [0]
    return {"wall": time.monotonic() - started, "cpu": cpu() - spent}


async def mixed(interval, waits):
    """Triggers of every kind, until told to stop. `waits` has each one's backend, and its job or selection."""
    from airflow_sky.triggers._job import JobTrigger
    from airflow_sky.triggers._sensor import SensorTrigger

    async def trigger(ref, what):
        ref, options = {"conn_id": "skypilot_default", **ref}, {"poll_interval": interval, "outage_timeout": 600}
        if isinstance(what, list):
            handle = {"job_ids": what[:1], "name": what[1], "launched_at": LAUNCHED_AT}
            it = JobTrigger(target=ref, ticket=handle, waiting=options, secrets=[])
        else:
            goal = {"min_workers": 9} if "pool" in what else {"statuses": ["SUCCEEDED"]}
            it = SensorTrigger(ref, what, goal, interval, time.time() + 3600)
        it._log = log = Count()
        logs.append(log)
        log.warning("A trigger has fired: %s", await anext(it.run()))

    logs = []
    tasks = [asyncio.create_task(trigger(*it)) for it in waits]
    while len(logs) < len(tasks) or not all(log.lines for log in logs):
        await asyncio.sleep(0.1)
    print("ready", flush=True)
    await asyncio.to_thread(sys.stdin.readline)
    return len(tasks)


def as_a_trial(arguments, owner, store):
    """Give a trigger `stop_early` and `max_run_cost`. There is no Airflow here, so its Variables are a dict."""
    from airflow_sky.budget import ledger

    setter = SimpleNamespace(set=lambda name, value, about: VARIABLES.update({name: value}))
    ledger.from_a_task = lambda: SimpleNamespace(variable=VARIABLES.get, variables=setter)
    arguments["ticket"]["fingerprint"] = {"launch_id": str(arguments["ticket"]["job_ids"][0])}
    arguments["waiting"]["limits"] = {"max_run_cost": 1000, "stop_early": ["loss", "min", 3, 3]}
    files = {"store": store, "folder": f"{store}/outputs", "stages": 1, "metrics": f"{store}/metrics"}
    arguments["place"] = {"owner": owner, "files": files}


async def watch(name, first, count, interval, sweep):
    """Real triggers. It says when they are all waiting, and is told when to measure and when jobs have been ended."""
    from airflow_sky.triggers._job import JobTrigger

    async def trigger(job_id):
        handle = {"job_ids": [job_id], "name": name, "launched_at": LAUNCHED_AT}
        arguments = {"ticket": handle, "waiting": {"poll_interval": interval, "outage_timeout": 600}}
        if sweep:
            as_a_trial(arguments, **sweep)
        it = JobTrigger(target={"conn_id": "skypilot_default"}, secrets=[], **json.loads(json.dumps(arguments)))
        del arguments, handle
        it._log = log
        assert "outcome" in (await anext(it.run())).payload
        fired[job_id] = time.time()

    async def tick():
        while True:
            before, collected = time.perf_counter(), collecting[0]
            await asyncio.sleep(0.005)
            stalls.append((time.perf_counter() - before - 0.005, collecting[0] - collected))
            stalls[:] = max(stalls), max(stalls, key=lambda it: it[0] - it[1])

    def time_collections(phase, info):
        collecting[0] += time.perf_counter() - collecting[1] if phase == "stop" else 0
        collecting[1] = time.perf_counter()

    def longest():
        return stalls[0][0], stalls[1][0] - stalls[1][1]

    def rss():
        gc.collect()
        return psutil.Process().memory_info().rss

    log, fired, stalls, collecting = Count(), {}, [], [0, 0]
    tasks = [asyncio.create_task(trigger(first))]
    while not log.lines:
        await asyncio.sleep(0.1)
    before = rss()
    gc.callbacks.append(time_collections)
    ticker = asyncio.create_task(tick())
    for job_id in range(first + 1, first + count):
        tasks.append(asyncio.create_task(trigger(job_id)))
        await asyncio.sleep(0)  # as Airflow does between the triggers that it starts
    while log.lines < count:
        await asyncio.sleep(0.1)
    at_start, stalls[:] = longest(), []
    print("ready", flush=True)
    ended = json.loads(await asyncio.to_thread(sys.stdin.readline))
    await asyncio.gather(*(tasks[int(job_id) - first] for job_id in ended))
    ticker.cancel()
    assert bool(VARIABLES) == bool(sweep)
    latency = max(fired[int(job_id)] - at for job_id, at in ended.items())
    return {"kB": (rss() - before) / count / 1e3, "latency": latency, "stalls": {"start": at_start, "wait": longest()}}


if __name__ == "__main__":
    action, *given = sys.argv[1:]
    result = one_job(*given) if action == "one_job" else asyncio.run(globals()[action](*map(json.loads, given)))
    print(json.dumps(result), flush=True)
    os._exit(0)
