"""How soon the next task starts after a pool's job, and how fast mapped jobs pass through a pool of two workers.

The baselines are a task that defers to Airflow's own timer, the same launches sent straight to the server, and a client
that also reads each of their logs. Tasks that only defer show what Airflow itself needs.
"""

import argparse
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import datetime

import psutil
from _common import cpu_of, sandbox, scheduler, scratch, sized, spread

from tests.support.waiting import wait_for  # isort: skip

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


# As many tasks that defer and resume, and do nothing else.
EMPTY = """
from airflow.providers.standard.triggers.temporal import TimeDeltaTrigger
from airflow.sdk import BaseOperator

class Empty(BaseOperator):
    def __init__(self, shard, **kwargs):
        super().__init__(**kwargs)
    def execute(self, context, event=None):
        if not event:
            self.defer(trigger=TimeDeltaTrigger(datetime.timedelta(seconds=8)), method_name="execute")

Empty.partial(task_id="job").expand(shard=list(range({jobs})))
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


def launch(case, jobs):
    sent = [case.raw.send("/jobs/launch", task="run: sleep 1", name=None, pool=POOL) for _ in range(jobs)]
    return [case.raw.result(it)["job_id"][0] for it in sent]


def await_success(case, job_id):
    """An event costs the server far less than the queue."""
    wait_for(lambda: "SUCCEEDED" in str(case.raw.call("/jobs/events", job_id=job_id)), "a job", 900, 1)


def straight(case, jobs):
    ids = launch(case, jobs)
    for job_id in reversed(ids):
        await_success(case, job_id)
        if {row["status"] for row in case.raw.rows(*ids)} == {"SUCCEEDED"}:
            return max(marked_ended_at(case, it) for it in ids)
    raise AssertionError("not every job has succeeded")


def with_logs(case, jobs):
    def read_log(job_id):
        await_success(case, job_id)
        wait_for(lambda: "Job finished" in case.raw.log(job_id), "its saved log", 900, 1)

    with ThreadPoolExecutor(3) as threads:  # as many as a triggerer reads at once
        list(threads.map(read_log, launch(case, jobs)))
    return time.time()


def through_airflow(case, jobs):
    case.run_id = f"run{time.time_ns()}"
    case.trigger()
    assert case.wait_for_run(45 * jobs + 120) == "success"
    return time.time()


DAGS = {"deferred": MAPPED, "blocking": MAPPED, "empty": EMPTY}
SIDES = {"straight": straight, "with_logs": with_logs} | dict.fromkeys(DAGS, through_airflow)


def mapped(cases, runs, jobs):
    """`cases` has one for each side that is to run."""

    def cpu(case):
        parts = {part: cpu_of(case.airflow.family(part)) for part in case.airflow.parts}
        return {"the machine": psutil.cpu_times().user + psutil.cpu_times().nice + psutil.cpu_times().system, **parts}

    for name in DAGS.keys() & cases.keys():
        cases[name].start_dag(DAGS[name].format(pool=POOL, jobs=jobs, deferrable=name == "deferred"), trigger=False)
    times = {name: [] for name in cases}
    for run in range(runs):
        for name, case in list(cases.items())[:: -1 if run % 2 else 1]:
            began, before, seen = time.time(), cpu(case), len(case.proxy.seen)
            times[name].append(SIDES[name](case, jobs) - began)
            spent = ", ".join(f"{part} {now - before[part]:.0f} s" for part, now in cpu(case).items())
            routes = Counter(it.route for it in case.proxy.seen[seen:] if it.route != "/api/get")
            print(f"  {name}: {times[name][-1]:.0f} s. CPU: {spent}. {dict(routes) or ''}", flush=True)
    for name, each in times.items():
        ratio = statistics.median(each) / statistics.median(times["straight"])
        print(f"{jobs} jobs, {name}: {spread(each)}, {ratio:.2f} times", flush=True)


def main():
    from tests.support.case import Case
    from tests.support.raw import Raw

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["tested", "scheduled", "mapped"])
    parser.add_argument("--runs", type=int, default=sized(5, 1))
    parser.add_argument("--jobs", type=int, default=sized(40, 2))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES), help="of the mapped jobs")
    args = parser.parse_args()
    with scratch() as root, sandbox(root) as box, scheduler(root, box) as airflow, ExitStack() as cases:

        def case(name):
            return cases.enter_context(Case(name, airflow, box, root))

        (raw := Raw(box.status().url)).apply_pool(POOL, pool={"workers": 2})
        wait_for(lambda: [it["status"] for it in raw.pools(POOL)[0]["replica_info"]] == ["READY"] * 2, "two workers")
        raw.wait(raw.launch({"run": "true"}, pool=POOL))  # a server's first job is slower
        for part in args.parts:
            if part == "mapped":
                mapped({name: case(name) for name in dict.fromkeys(["straight", *args.sides])}, args.runs, args.jobs)
            else:
                next_task(case(part), args.runs, on_scheduler=part == "scheduled")


if __name__ == "__main__":
    main()
