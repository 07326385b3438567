"""How soon the next task starts after a pool's job, and how fast mapped jobs pass through a pool of two workers.

The baselines are a task that defers to Airflow's own timer, the same launches sent straight to the server, and a client
that also reads each of their logs.
"""

import argparse
import contextlib
import functools
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import psutil
from _common import cpu_of, sandbox, scheduler, scratch, sized, spread

POOL = "bench"
# Each kind of task in turn, and after each a task that does nothing. A job outlasts a trigger's hold of 8 s.
CHAIN = """
import time
from airflow.providers.standard.triggers.temporal import DateTimeTrigger
from airflow.sdk import BaseOperator, chain

class Timer(BaseOperator):
    def execute(self, context, event=None):
        if event:
            return event.timestamp()
        moment = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(seconds=3)
        self.defer(trigger=DateTimeTrigger(moment), method_name="execute")

class Clock(BaseOperator):
    def execute(self, context):
        return time.time()

job = dict(spec={{"run": "echo hello; sleep 8"}}, sky_pool={pool!r}, poll_interval=15)
tasks = []
for run in range({runs}):
    for name in (f"blocking{{run}}", f"deferred{{run}}"):
        tasks += [SkyJobOperator(task_id=name, deferrable="deferred" in name, **job), Clock(task_id=f"after_{{name}}")]
    tasks += [Timer(task_id=f"timer{{run}}"), Clock(task_id=f"after_timer{{run}}")]
chain(*tasks)
"""
MAPPED = """
SkyJobOperator.partial(
    task_id="job", spec={{"run": "sleep 1"}}, sky_pool={pool!r}, deferrable={deferrable}, poll_interval=15
).expand(envs=[{{"SHARD": str(n)}} for n in range({jobs})])
"""


def marked_ended_at(case, job_id):
    """When the controller wrote the job's status. Its `end_at` is the worker's time, which is earlier."""
    events = case.raw.call("/jobs/events", job_id=job_id)
    return min(datetime.fromisoformat(it["timestamp"]).timestamp() for it in events if it["new_status"] == "SUCCEEDED")


def next_task(case, runs, on_scheduler):
    case.start_dag(CHAIN.format(pool=POOL, runs=runs), trigger=on_scheduler)
    if on_scheduler:
        assert case.wait_for_run(120 * runs) == "success"
    else:
        case.airflow.sql("UPDATE dag SET is_paused = true WHERE dag_id = %s", case.name)
        case.airflow.command("dags", "test", case.name)
    print("on a scheduler" if on_scheduler else "under dag.test()")
    for kind in ("timer", "blocking", "deferred"):
        tasks = [f"{kind}{run}" for run in range(runs)]
        ends = [
            case.xcom(task=it) if kind == "timer" else marked_ended_at(case, case.xcom("job_id", it)) for it in tasks
        ]
        gaps = [case.column("start_date", f"after_{it}").timestamp() - end for it, end in zip(tasks, ends, strict=True)]
        print(f"  the next task's start after {kind}: {spread(gaps)}", flush=True)


def mapped(case, runs, jobs, sides):
    from tests.support.waiting import wait_for

    def launch():
        sent = [case.raw.send("/jobs/launch", task="run: sleep 1", name=None, pool=POOL) for _ in range(jobs)]
        return [case.raw.result(it)["job_id"][0] for it in sent]

    def await_success(job_id):  # an event costs the server far less than the queue
        wait_for(lambda: "SUCCEEDED" in str(case.raw.call("/jobs/events", job_id=job_id)), "a job", 900, 1)

    def read_log(job_id):
        await_success(job_id)
        wait_for(lambda: "Job finished" in case.raw.log(job_id, follow=False), "its saved log", 900, 1)

    def with_logs():
        with ThreadPoolExecutor(3) as threads:  # as many as a triggerer reads at once
            list(threads.map(read_log, launch()))
        return time.time()

    def straight():
        ids = launch()
        for job_id in reversed(ids):
            await_success(job_id)
            if {row["status"] for row in case.raw.rows(*ids)} == {"SUCCEEDED"}:
                return max(marked_ended_at(case, it) for it in ids)
        raise AssertionError("not every job has succeeded")

    def through_airflow(dag):
        dag.run_id = f"run{time.time_ns()}"
        dag.trigger()
        assert dag.wait_for_run(1800) == "success"
        return time.time()

    def cpu():
        airflow = [it for part in case.airflow.parts for it in case.airflow.family(part)]
        return cpu_of(airflow), psutil.cpu_times().user + psutil.cpu_times().nice + psutil.cpu_times().system

    calls, proxies = {"straight": straight, "with_logs": with_logs}, {}
    with contextlib.ExitStack() as stack:
        for name in {"deferred", "blocking"}.intersection(sides):
            dag = stack.enter_context(type(case)(name, case.airflow, case.box, case.folder))
            dag.start_dag(MAPPED.format(pool=POOL, jobs=jobs, deferrable=name == "deferred"), trigger=False)
            calls[name], proxies[name] = functools.partial(through_airflow, dag), dag.proxy
        times = {name: [] for name in ("straight", *sides)}
        for run in range(runs):
            for name in list(times)[:: -1 if run % 2 else 1]:
                proxy = proxies.get(name, case.proxy)
                began, before, seen = time.time(), cpu(), len(proxy.seen)
                times[name].append(calls[name]() - began)
                airflow, machine = (now - then for now, then in zip(cpu(), before, strict=True))
                routes = Counter(it.route for it in proxy.seen[seen:] if it.route != "/api/get")
                spent = f"{machine:.0f} s of CPU, {airflow:.0f} s of it Airflow's"
                print(f"  {name}: {times[name][-1]:.0f} s, with {spent}. {dict(routes) or ''}", flush=True)
    for name, each in times.items():
        ratio = statistics.median(each) / statistics.median(times["straight"])
        print(f"{jobs} jobs, {name}: {spread(each)}, {ratio:.2f} times")


def main():
    from tests.support.case import Case
    from tests.support.raw import Raw
    from tests.support.waiting import wait_for

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["tested", "scheduled", "mapped"])
    parser.add_argument("--runs", type=int, default=sized(5, 1))
    parser.add_argument("--jobs", type=int, default=sized(40, 2))
    parser.add_argument("--sides", nargs="+", default=["deferred", "blocking", "with_logs"])
    args = parser.parse_args()
    parts = {
        "tested": lambda case: next_task(case, args.runs, on_scheduler=False),
        "scheduled": lambda case: next_task(case, args.runs, on_scheduler=True),
        "mapped": lambda case: mapped(case, args.runs, args.jobs, args.sides),
    }
    with scratch() as root, sandbox(root) as box, scheduler(root, box) as airflow:
        (raw := Raw(box.status().url)).apply_pool(POOL, pool={"workers": 2})
        wait_for(lambda: [it["status"] for it in raw.pools(POOL)[0]["replica_info"]] == ["READY"] * 2, "two workers")
        raw.wait(raw.launch({"run": "true"}, pool=POOL))  # a server's first job is slower
        for name in args.parts:
            with Case(name, airflow, box, root) as case:
                parts[name](case)


if __name__ == "__main__":
    main()
