"""Wall time and client CPU for one job of 10 s with its log, beside SkyPilot's SDK.

Inside the stock tier's rig, it uses that server: `python -m tests.stock.rig run python benchmarks/one_job.py`.
"""

import argparse
import contextlib
import json
import statistics

from _common import connect, last_line, sandbox, scratch, sized, spread, start_ours, start_sdk

JOB = f"echo hello; sleep {sized(10, 1)}"


@contextlib.contextmanager
def server(root):
    from tests.stock.rig import control
    from tests.stock.rig.plugin import layout

    if control.is_here():
        control.Rig()
        yield layout.API_URL
    else:
        with sandbox(root) as box:
            yield box.status().url


def measure(root, url, runs):
    from airflow_sky.sandbox.environment import ensure_environment
    from tests.support.proxy import Proxy
    from tests.support.raw import Raw

    raw, proxy, python = Raw(url), Proxy(url), ensure_environment(print)
    raw.http.timeout = 600
    connect("skypilot_default", "skypilot", proxy.url)
    raw.wait(job_id := raw.launch({"run": "true"}))  # a server's first job is slower
    sides = {
        "the SDK": lambda: start_sdk(python, root, proxy.url, "job", JOB),
        "the provider": lambda: start_ours("one_job", JOB, "{}"),
        "with wait_for_cleanup=False": lambda: start_ours("one_job", JOB, '{"wait_for_cleanup": false}'),
    }
    found = {name: [] for name in sides}
    for run in range(runs):
        for name in list(sides)[:: -1 if run % 2 else 1]:
            found[name].append(json.loads(last_line(sides[name]())))
            raw.wait(job_id := job_id + 1)
    theirs = {key: statistics.median(it[key] for it in found["the SDK"]) for key in ("wall", "cpu")}
    for name, each in found.items():
        print(name)
        for key in each[0]:
            values = [it[key] for it in each]
            ratio = f", {statistics.median(values) / theirs[key]:.3f} of the SDK's" if key in theirs else ""
            print(f"  {key} {spread(values, 'MB' if key == 'memory' else 's')}{ratio}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=sized(5, 1))
    runs = parser.parse_args().runs
    with scratch() as root, server(root) as url:
        measure(root, url, runs)
