"""How soon the SkyPilot page opens with 10,000 live jobs, beside asking SkyPilot for them."""

import json
import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

TASKS, RANKS, SECONDS = 1000, 10, 45


def timed(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def main(root, stack):
    from airflow_sky.hooks import SkyletHook
    from airflow_sky.jobs.owner import Owner
    from airflow_sky.sandbox import Sandbox
    from airflow_sky.ui.table import DETAILED
    from tests.support.airflow import Airflow
    from tests.support.case import Case
    from tests.support.postgres import database
    from tests.support.web import web_server

    box = Sandbox(root / "sky")
    stack.callback(box.down)
    status = box.up(grpc=False, port=0)
    airflow = Airflow(root, stack.enter_context(database()), status.url, status.controller_skylet)
    stack.callback(airflow.down)
    airflow.up()
    case = stack.enter_context(Case("paged", airflow, box, root))
    case.start(spec="run: 'true'", wait_for_completion=False)
    case.wait_for_end()

    os.environ["AIRFLOW_CONN_SKYLET_DEFAULT"] = json.dumps({"conn_type": "skylet", "host": status.controller_skylet})
    for index in range(TASKS):
        owner = Owner("tests", "paged", f"run-{index // 10}", "score", index, 0.0, 0, 1, sent_at=time.time())
        SkyletHook().set_job_info_without_job_id(owner.job_name(), metadata=owner.to_metadata(), num_jobs=RANKS)
    direct = timed(lambda: case.raw.call("/jobs/queue/v2", all_users=True, fields=DETAILED))

    web = stack.enter_context(web_server(airflow))
    first, client = timed(lambda: web.page("/", f"{TASKS * RANKS + 1:,} jobs")), web.client("admin")
    paths = {"the page": "/", "a tab": "/task/paged/job/-1/run", "Airflow's own API": f"{web.url}/api/v2/version"}
    times, calls, end = {name: [] for name in paths}, case.proxy.count("/jobs/queue/v2"), time.monotonic() + SECONDS
    while time.monotonic() < end:
        for name, path in paths.items():
            times[name].append(timed(lambda path=path: client.get(path).raise_for_status()))
        time.sleep(0.2)
    print(f"one status call for them all: {direct:.1f} s; the first page, with an empty cache: {first:.1f} s")
    for name, each in times.items():
        print(f"{name}: median {statistics.median(each):.3f} s, slowest {max(each):.3f} s, of {len(each)}")
    print(f"status calls in those {SECONDS} s: {case.proxy.count('/jobs/queue/v2') - calls}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        os.environ |= {"AIRFLOW_HOME": folder}
        main(Path(folder), cleanup)
