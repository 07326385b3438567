"""How soon the SkyPilot page opens with 10,000 jobs, beside asking SkyPilot for them."""

import json
import statistics
import time
from contextlib import ExitStack

from _common import connect, sandbox, scheduler, scratch, sized, spread

JOBS, LIVE, COLD_STARTS, SECONDS = sized((10_000, 1000, 5, 45), (30, 3, 1, 1))

# Copies of one real task instance and its record, as the map indexes of a task. The first few have not ended.
COPY_TASK = """
INSERT INTO task_instance SELECT (jsonb_populate_record(ti, jsonb_build_object(
    'id', gen_random_uuid(), 'task_id', 'score', 'map_index', n))).* FROM task_instance ti, generate_series(0, %s) n
"""
ADD_RECORDS = """
INSERT INTO xcom (dag_run_id, task_id, map_index, key, dag_id, run_id, value, timestamp)
SELECT dag_run_id, 'score', n - 1, key, dag_id, run_id, record, now() - n * interval '1 s'
FROM xcom, jsonb_array_elements(%s::jsonb) WITH ORDINALITY AS records(record, n) WHERE key = '_sky_job'
"""


def copy_of(record, owner, job_id, has_ended):
    text = json.dumps(record).replace(record["ticket"]["name"], owner.job_name())
    copy = json.loads(text.replace('"job_id": 1,', f'"job_id": {job_id},'))
    copy["ticket"]["job_ids"] = [job_id]
    return copy if has_ended else {key: value for key, value in copy.items() if key not in ("ending", "jobs")}


def timed(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def main(root, stack):
    from airflow_sky.hooks import SkyletHook
    from airflow_sky.jobs.owner import Owner
    from airflow_sky.ui.table import DETAILED
    from tests.support.case import Case
    from tests.support.web import web_server

    box = stack.enter_context(sandbox(root))
    airflow = stack.enter_context(scheduler(root, box))
    case = stack.enter_context(Case("paged", airflow, box, root))
    case.start(spec="run: 'true'")
    case.wait_for_run()
    record, records = case.xcom("_sky_job"), []

    connect("skylet_default", "skylet", box.status().controller_skylet)
    for index in range(JOBS):
        sent = {"send_id": record["ticket"]["send_id"], "sent_at": time.time()}
        sent["airflow_id"] = record["owner"]["airflow_id"]
        owner = Owner("tests", "paged", "run", "score", index, 0.0, 0, 1, waited=False, **sent)
        [job_id] = SkyletHook().set_job_info_without_job_id(owner.job_name(), metadata=owner.to_metadata())
        records.append(copy_of(record, owner, job_id, index >= LIVE))
    for start in range(LIVE, JOBS, 500):
        SkyletHook().cancel_managed_jobs([it["ticket"]["job_ids"][0] for it in records[start : start + 500]])
    airflow.sql(COPY_TASK, JOBS - 1)
    airflow.sql(ADD_RECORDS, json.dumps(records))
    direct = timed(lambda: case.raw.call("/jobs/queue/v2", all_users=True, fields=DETAILED))

    cold = []
    for _ in range(COLD_STARTS):
        with web_server(airflow, case.name) as web:
            client, pages = web.client("admin"), []
            first = timed(lambda client=client, pages=pages: pages.append(client.get("/").text))
            assert pages[0].count("paged.score") == 25
            whole = timed(lambda web=web: web.page("/", f"{JOBS + 1:,} jobs"))
            live = timed(lambda web=web: web.page("/", "Costs were read from SkyPilot"))
            cold.append((first, first + whole, first + whole + live))
    print(f"one status call for them all: {direct:.1f} s")
    for name, each in zip(
        ("its first jobs", "all records", "live status and costs"), zip(*cold, strict=True), strict=True
    ):
        print(f"a cold API server shows {name} after {spread(each)}")

    web = stack.enter_context(web_server(airflow, case.name))
    web.page("/", "Costs were read from SkyPilot")
    client = web.client("admin")
    paths = {"the page": "/", "a tab": "/task/paged/job/-1/run", "Airflow's own API": f"{web.url}/api/v2/version"}
    times, calls, end = {name: [] for name in paths}, case.proxy.count("/jobs/queue/v2"), time.monotonic() + SECONDS
    while time.monotonic() < end:
        for name, path in paths.items():
            times[name].append(timed(lambda path=path: client.get(path).raise_for_status()))
        time.sleep(0.2)
    for name, each in times.items():
        print(f"{name}: median {statistics.median(each):.3f} s, slowest {max(each):.3f} s, of {len(each)}")
    print(f"status calls in those {SECONDS} s: {case.proxy.count('/jobs/queue/v2') - calls}")


if __name__ == "__main__":
    with scratch() as folder, ExitStack() as cleanup:
        main(folder, cleanup)
