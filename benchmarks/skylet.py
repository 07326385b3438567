"""A trivial command, and one look at a managed job, over gRPC and through the API server."""

import statistics
import time

from _common import connect, sandbox, scratch, sized

RUNS = sized(5, 1)


def median(work):
    times = []
    for _ in range(RUNS):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def measure(box):
    from airflow_sky.hooks import SkyHook, SkyletHook
    from airflow_sky.operators import SkyletJobOperator
    from tests.support.raw import Raw
    from tests.support.tasks import execute, keep_xcoms_here

    keep_xcoms_here(setattr)
    raw = Raw(box.status().url)
    raw.call("/launch", task="name: idle", cluster_name="warm")
    status = box.status()
    hosts = {"skypilot_default": status.url, "skylet_default": status.clusters["warm"], "c": status.controller_skylet}
    for name, host in hosts.items():
        connect(name, "skypilot" if host == status.url else "skylet", host)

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
    with scratch() as root, sandbox(root) as box:
        for label, seconds in measure(box).items():
            print(f"{label}: {seconds:.3f} s (median of {RUNS})")
