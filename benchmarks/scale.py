"""What watching jobs costs the server and us, beside SkyPilot's SDK. Give parts by name to run only those."""

import itertools
import json
import random
import statistics
import sys
import time
from collections import Counter

import psutil
from _common import connect, cpu_of, last_line, sandbox, scratch, sized, start_ours, start_sdk, wait_until_ready

INTERVAL, POLLS = sized(15, 5), sized(5, 1)
FEWER, MORE, ENDINGS, CLUSTERS = sized((1000, 10_000, 15, 10), (18, 30, 2, 1))
BASELINE_TASKS = sized(5, 1)  # it keeps up with about this many on two cores
LONG = "{name: long, run: sleep 3600}"
PLUMBING = ("/api/get", "/api/health")  # every request's result is fetched with the first


class Bench:
    def __init__(self, folder, box):
        from airflow_sky.hooks import SkyletHook
        from airflow_sky.sandbox.environment import ensure_environment
        from tests.support.proxy import Proxy
        from tests.support.raw import Raw

        self.steps = 0
        self.folder, self.box, self.python, status = folder, box, ensure_environment(print), box.status()
        self.proxy, self.raw, self.table = Proxy(status.url), Raw(status.url), SkyletHook()
        connect("skypilot_default", "skypilot", self.proxy.url)
        connect("skylet_default", "skylet", status.controller_skylet)

    def fill(self, count):
        from airflow_sky.jobs.owner import Owner

        self.owner = Owner("production", "batch_inference", "scheduled__2026-01-01", "score", 7, time.time(), 0, 1)
        self.name, metadata = self.owner.job_name(), self.owner.to_metadata()
        batches = (min(500, count - done) for done in range(0, count, 500))
        return [
            n
            for size in batches
            for n in self.table.set_job_info_without_job_id(self.name, metadata=metadata, num_jobs=size)
        ]

    def report(self, ids, loss=1, more_steps=20):
        """Write a curve for each of these trials, as its node does."""
        from airflow_sky.remote.curves import History
        from airflow_sky.remote.reporting import Report, Start

        history, self.steps = History(), self.steps + more_steps
        for step in range(self.steps):
            history.take(json.dumps({"step": step, "loss": loss / (step + 1)}), lambda text: False)
        for job_id in ids:
            (folder := self.folder / "store" / "metrics" / str(job_id)).mkdir(parents=True, exist_ok=True)
            start = Start(self.owner.run_started, 1, 0, self.owner.run_started, 0, str(job_id))
            (folder / "new").write_bytes(Report(start, history, False, time.time()).encode())
            (folder / "new").replace(folder / "report.json")

    def per_interval(self, begin=lambda: None, each_time=lambda: None):
        """The server's median CPU time in an interval, and the mean number of requests by route."""
        spent, before = [cpu_of(psutil.process_iter(), self.box.directory)], len(self.proxy.seen)
        begin()
        for _ in range(POLLS):
            due = time.monotonic() + INTERVAL
            each_time()
            time.sleep(max(0, due - time.monotonic()))
            spent.append(cpu_of(psutil.process_iter(), self.box.directory))
        routes = Counter(it.route for it in self.proxy.seen[before:] if it.route not in PLUMBING)
        each = statistics.median(after - before for before, after in itertools.pairwise(spent))
        return each, {route: count / POLLS for route, count in routes.items()}

    def watching(self):
        ids = self.fill(FEWER)
        self.raw.rows(ids[0])
        idle, _ = self.per_interval()
        sdk = self.python, self.folder, self.proxy.url
        tasks = [start_sdk(*sdk, "watch", job_id, INTERVAL, POLLS) for job_id in ids[:BASELINE_TASKS]]
        for task in tasks:
            wait_until_ready(task)
        spent, calls = self.per_interval(lambda: [print(file=task.stdin, flush=True) for task in tasks])
        theirs = (spent - idle) / BASELINE_TASKS
        memory = statistics.median(json.loads(last_line(task))["memory"] for task in tasks)
        print(f"the SDK, {BASELINE_TASKS} jobs: {calls} in an interval")
        print(f"  for each job: {theirs:.2f} s of server CPU an interval, {memory:.0f} MB")
        self.ours(ids, idle, theirs)
        self.ours(self.fill(FEWER), idle, theirs, is_a_sweep=True)
        self.ours(self.fill(MORE), idle, theirs)

    def ours(self, ids, idle, theirs, is_a_sweep=False):
        """A sweep's trials have `stop_early` and `max_run_cost`, and a folder is their store. A bad curve ends one."""
        count, report = len(ids), lambda: is_a_sweep and self.report(ids)
        sweep = {"owner": self.owner.encode(), "store": (self.folder / "store").as_uri()} if is_a_sweep else None
        report()
        task = start_ours("watch", json.dumps(self.name), ids[0], count, INTERVAL, json.dumps(sweep))
        wait_until_ready(task)
        time.sleep(1)
        own = cpu_of([psutil.Process(task.pid)])
        spent, calls = self.per_interval(each_time=report)
        own, ended = (cpu_of([psutil.Process(task.pid)]) - own) / POLLS, {}
        for job_id in random.sample(ids, ENDINGS):
            if is_a_sweep:
                self.report([job_id], loss=1000, more_steps=0)  # further on, it would meet only other bad ones
            else:
                self.table.cancel_managed_jobs([job_id])
            ended[job_id] = time.time()
            time.sleep(1)
        print(json.dumps(ended), file=task.stdin, flush=True)
        seen, each = json.loads(last_line(task)), (spent - idle) / count
        print(f"ours, {count} jobs{' with metrics and a budget' if is_a_sweep else ''}: {calls} in an interval")
        print(f"  for each job: {each * 1000:.2f} ms of server CPU (1/{theirs / each:.0f}), {seen['kB']:.1f} kB")
        print(f"  the triggers' own CPU: {own:.2f} s an interval")
        for phase, (stall, less) in seen["stalls"].items():
            print(f"  longest stall while they {phase} {stall:.3f} s, or {less:.3f} s less Python's collector")
        print(f"  slowest of {ENDINGS} events {seen['latency']:.1f} s", flush=True)

    def mixed(self):
        """A ninth each are sensors by name, sensors of pools, and cluster jobs."""
        ninth, clusters = FEWER // 9, [f"box{n}" for n in range(CLUSTERS)]
        for sent in [self.raw.send("/launch", task="name: idle", cluster_name=name) for name in clusters]:
            self.raw.result(sent)
        jobs = {name: self.raw.call("/exec", task=LONG, cluster_name=name)["job_id"] for name in clusters}
        self.raw.apply_pool("pool0")
        for n in range(0, ninth, 2):  # the others have yet to be launched
            self.table.set_job_info_without_job_id(f"nightly-{n}")
        waits = [({}, [job_id, self.name]) for job_id in self.fill(FEWER - 3 * ninth)]
        for n in range(ninth):
            cluster = clusters[n % CLUSTERS]
            waits += [({}, {"name": f"nightly-{n}"}), ({}, {"pool": f"pool{n % 10}"})]
            waits += [({"cluster": cluster}, [jobs[cluster], "long"])]
        wait_until_ready(task := start_ours("mixed", INTERVAL, json.dumps(waits)))
        time.sleep(INTERVAL)
        _, calls = self.per_interval()
        print(file=task.stdin, flush=True)
        print(f"{last_line(task)} tasks of all kinds: {sum(calls.values()):.1f} requests in an interval, {calls}")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("watching", "mixed"):
        with scratch() as root, sandbox(root) as box:
            getattr(Bench(root, box), part)()
