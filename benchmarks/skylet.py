"""A trivial command, and one look at a managed job, over gRPC and through the API server."""

import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

RUNS = 5


def median(work):
    times = []
    for _ in range(RUNS):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def measure(sandbox):
    from airflow_sky.hooks import SkyHook, SkyletHook
    from airflow_sky.operators import SkyletJobOperator
    from tests.support.raw import Raw
    from tests.support.tasks import execute

    raw = Raw(sandbox.up(grpc=False, port=0).url)  # SkyPilot's own default
    raw.call("/launch", task="name: idle", cluster_name="warm")
    status = sandbox.status()
    hosts = {"skypilot_default": status.url, "skylet_default": status.clusters["warm"], "c": status.controller_skylet}
    for name, host in hosts.items():
        kind = "skypilot" if host == status.url else "skylet"
        os.environ[f"AIRFLOW_CONN_{name.upper()}"] = json.dumps({"conn_type": kind, "host": host})

    def over_rest():
        job = raw.call("/exec", task="run: echo hello", cluster_name="warm")["job_id"]
        assert raw.result(raw.send("/logs", cluster_name="warm", job_id=job, follow=True)) == 0

    ids = SkyletHook("c").set_job_info_without_job_id("idle")
    return {
        "command, SkyletJobOperator": median(lambda: execute(SkyletJobOperator(task_id="t", command="echo hello"))),
        "command, the API server's exec and logs": median(over_rest),
        "status, the controller's skylet": median(lambda: SkyletHook("c").get_job_table(ids, fields=["status"])),
        "status, the API server": median(lambda: SkyHook().queue(ids, fields=["status"])),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"AIRFLOW_HOME": folder, "AIRFLOW__LOGGING__LOGGING_LEVEL": "ERROR"}
        from airflow_sky.sandbox import Sandbox

        box = Sandbox(Path(folder, "sky"))
        try:
            for label, seconds in measure(box).items():
                print(f"{label}: {seconds:.3f} s (median of {RUNS})")
        finally:
            box.down()
