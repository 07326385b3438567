"""What watching jobs costs the server and us, beside SkyPilot's SDK. Give parts by name to run only those."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))

INTERVAL, POLLS = 15, 3
BASELINE_TASKS = 5  # it keeps up with about this many on two cores
JOB = "echo hello; sleep 10"


class Bench:
    def __init__(self, folder, box):
        from airflow_sky.hooks import SkyletHook
        from airflow_sky.sandbox.environment import ensure_environment
        from tests.support.proxy import Proxy
        from tests.support.raw import Raw

        self.folder, self.box, self.python = folder, box, ensure_environment(print)
        status = box.up(grpc=False, port=0)  # SkyPilot's own default
        self.url, self.proxy, self.raw, self.table = status.url, Proxy(status.url), Raw(status.url), SkyletHook()
        os.environ["AIRFLOW_CONN_SKYPILOT_DEFAULT"] = json.dumps({"conn_type": "skypilot", "host": self.proxy.url})
        os.environ["AIRFLOW_CONN_SKYLET_DEFAULT"] = f"skylet://{status.controller_skylet}"

    def ours(self, *arguments):
        return start([sys.executable, HERE / "_ours.py", *arguments], os.environ)

    def sdk(self, *arguments):
        env = {"HOME": self.folder, "PATH": os.environ["PATH"], "SKYPILOT_API_SERVER_ENDPOINT": self.proxy.url}
        return start(
            [self.python, "-I", HERE / "_sdk.py", *arguments], env | {"SKYPILOT_DISABLE_USAGE_COLLECTION": "1"}
        )

    def server_cpu(self):
        """Of every process in the sandbox's folder, and of the children that they have waited for."""
        total = 0
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                total += sum(process.cpu_times()[:4]) if process.cwd().startswith(str(self.box.directory)) else 0
        return total

    def fill(self, count):
        from airflow_sky.jobs.owner import Owner

        metadata = Owner("production", "batch_inference", "scheduled__2026-01-01", "score", 7, 0.0, 0, 1).to_metadata()
        batches = (min(500, count - done) for done in range(0, count, 500))
        return [
            n
            for size in batches
            for n in self.table.set_job_info_without_job_id("bench", metadata=metadata, num_jobs=size)
        ]

    def per_interval(self, begin=lambda: None):
        spent, calls = self.server_cpu(), self.proxy.count("/jobs/queue/v2")
        begin()
        time.sleep(INTERVAL * POLLS)
        return (self.server_cpu() - spent) / POLLS, (self.proxy.count("/jobs/queue/v2") - calls) / POLLS

    def watching(self):
        ids = self.fill(1000)
        self.raw.rows(ids[0])
        idle, _ = self.per_interval()
        tasks = [self.sdk("watch", job_id, INTERVAL, POLLS) for job_id in ids[:BASELINE_TASKS]]
        for task in tasks:
            wait_until_ready(task)
        spent, calls = self.per_interval(lambda: [print(file=task.stdin, flush=True) for task in tasks])
        theirs, memory = (spent - idle) / BASELINE_TASKS, max(float(last_line(task).split()[2]) for task in tasks)
        print(f"the SDK, {BASELINE_TASKS} jobs: {calls:.1f} requests an interval")
        print(f"  for each job: {theirs:.2f} s of server CPU an interval, {memory:.0f} MB")
        for count in (1000, 10000):
            ids = ids if count == 1000 else self.fill(count)
            task = self.ours("watch", ids[0], count, INTERVAL)
            wait_until_ready(task)
            time.sleep(1)
            spent, calls = self.per_interval()
            ended = {}
            for job_id in random.sample(ids, 15):
                self.table.cancel_managed_jobs([job_id])
                ended[job_id] = time.time()
                time.sleep(1)
            print(json.dumps(ended), file=task.stdin, flush=True)
            seen, each = json.loads(last_line(task)), (spent - idle) / count
            print(f"ours, {count} jobs: {calls:.1f} requests an interval")
            print(f"  for each job: {each * 1000:.2f} ms of server CPU (1/{theirs / each:.0f}), {seen['kB']:.1f} kB")
            for phase, (stall, own) in seen["stalls"].items():
                print(f"  longest stall while they {phase} {stall:.3f} s, or {own:.3f} s less Python's collector")
            print(f"  slowest of 15 events {seen['latency']:.1f} s")

    def one_job(self):
        self.raw.wait(self.raw.launch({"run": "true"}))  # a server's first job is slower
        cpu, wall, _ = map(float, last_line(self.sdk("job", JOB)).split())
        self.raw.wait(max(row["job_id"] for row in self.raw.call("/jobs/queue/v2", all_users=True, limit=1)["jobs"]))
        before = len(self.proxy.seen)
        ours = json.loads(last_line(self.ours("one_job", JOB)))
        print(f"  imports {ours['imports']:.2f} s, requests {Counter(it.route for it in self.proxy.seen[before:])}")
        print(f"one job: ours {ours['cpu']:.2f} s of CPU in {ours['wall']:.1f} s, the SDK {cpu:.2f} s in {wall:.1f} s")


def start(command, env):
    return subprocess.Popen(list(map(str, command)), env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def wait_until_ready(process):
    assert "ready\n" in iter(process.stdout.readline, "")


def last_line(process):
    lines = process.stdout.read().splitlines()
    assert process.wait() == 0, lines
    return lines[-1]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        os.environ |= {"AIRFLOW_HOME": root, "AIRFLOW__LOGGING__LOGGING_LEVEL": "ERROR"}
        from airflow_sky.sandbox import Sandbox

        sandbox = Sandbox(Path(root, "sky"))
        try:
            bench = Bench(root, sandbox)
            for part in sys.argv[1:] or ("one_job", "watching"):
                getattr(bench, part)()
        finally:
            sandbox.down()
