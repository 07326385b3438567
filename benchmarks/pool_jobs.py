"""How soon the next task starts after a pool's job, and how fast mapped jobs pass through a pool of two workers.

The baselines are a task that defers to Airflow's own timer, and the same launches sent straight to the server.
"""

import argparse
import statistics
import time
from collections import Counter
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
    task_id="job", spec={{"run": "sleep 1"}}, sky_pool={pool!r}, deferrable=True, poll_interval=15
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


def mapped(case, runs, jobs):
    from tests.support.waiting import wait_for

    def straight():
        sent = [case.raw.send("/jobs/launch", task="run: sleep 1", name=None, pool=POOL) for _ in range(jobs)]
        ids = [case.raw.result(it)["job_id"][0] for it in sent]
        for job_id in reversed(ids):  # an event costs the server far less than the queue
            wait_for(lambda it=job_id: "SUCCEEDED" in str(case.raw.call("/jobs/events", job_id=it)), "a job", 900, 1)
            if {row["status"] for row in case.raw.rows(*ids)} == {"SUCCEEDED"}:
                return max(marked_ended_at(case, it) for it in ids)
        raise AssertionError("not every job has succeeded")

    def through_airflow():
        case.run_id = f"run{time.time_ns()}"
        case.trigger()
        assert case.wait_for_run(1800) == "success"
        return time.time()

    def cpu():
        airflow = [it for part in case.airflow.parts for it in case.airflow.family(part)]
        return cpu_of(airflow), psutil.cpu_times().user + psutil.cpu_times().nice + psutil.cpu_times().system

    case.start_dag(MAPPED.format(pool=POOL, jobs=jobs), trigger=False)
    times = {straight: [], through_airflow: []}
    for run in range(runs):
        for side in list(times)[:: -1 if run % 2 else 1]:
            began, before, seen = time.time(), cpu(), len(case.proxy.seen)
            times[side].append(side() - began)
            airflow, machine = (now - then for now, then in zip(cpu(), before, strict=True))
            routes = Counter(it.route for it in case.proxy.seen[seen:] if it.route != "/api/get")
            spent = f"{machine:.0f} s of CPU, {airflow:.0f} s of it Airflow's"
            print(f"  {side.__name__}: {times[side][-1]:.0f} s, with {spent}. {dict(routes) or ''}", flush=True)
    ratio = statistics.median(times[through_airflow]) / statistics.median(times[straight])
    print(f"{jobs} jobs: {spread(times[through_airflow])}; straight {spread(times[straight])}; {ratio:.2f} times")


def main():
    from tests.support.case import Case
    from tests.support.raw import Raw
    from tests.support.waiting import wait_for

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["tested", "scheduled", "mapped"])
    parser.add_argument("--runs", type=int, default=sized(5, 1))
    parser.add_argument("--jobs", type=int, default=sized(40, 2))
    args = parser.parse_args()
    parts = {
        "tested": lambda case: next_task(case, args.runs, on_scheduler=False),
        "scheduled": lambda case: next_task(case, args.runs, on_scheduler=True),
        "mapped": lambda case: mapped(case, args.runs, args.jobs),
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
