"""The routes of the web UI, over plain HTTP. The tests share one DAG run, and those that change it come last."""

import html
import json
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from airflow_sky.hooks import SkyletHook
from airflow_sky.jobs.owner import Owner
from airflow_sky.ui.render import dollars
from tests.support.waiting import wait_for
from tests.support.web import HOSTILE, SECRET, TOKEN, WANDB, launch_as, tamper, text_of, web_server

OURS = {"X-Airflow-Sky": "1"}


def tab(task, index="{MAP_INDEX}"):
    return f"/task/routes/{task}/{index}/run"


def job_ids(scene, task):
    return [job["job_id"] for job in scene.jobs() if job["owner"]["task_id"] == task]


def listed(page):
    return re.findall(r'target="_top">routes\.(\w+)', page)


def cancel_body(scene, task):
    page = scene.web.page("/?dag=routes&status=live", f"routes.{task}", "Read from SkyPilot")
    bodies = [json.loads(html.unescape(it)) for it in re.findall(r'data-cancel="([^"]*)"', page)]
    return next(body for body in bodies if body["job_id"] in job_ids(scene, task))


@pytest.fixture(autouse=True)
def _afterwards(scene):
    yield
    scene.proxy.heal()
    assert not [page for page in scene.web.seen if "planted" in page or "<img" in page]


def test_a_running_pipeline(scene):
    facts = "Infra Sandbox (local)", "Resources 1x(gpus=H100:8", "User ml-team", "Workspace default", "Recoveries 0"
    limits = "Cost so far $", f"Cluster fit-{job_ids(scene, 'train')[0]}", "max_cost $", "of $500.00", "of 2 h"
    page = scene.web.page(tab("train"), "RUNNING Job", "prepare SUCCEEDED", "fit RUNNING", *facts, *limits)
    assert re.findall(r'<rect class="(\w+)"', page) == ["pending", "starting", "running"] * 2
    assert f'href="{scene.proxy.url}/dashboard/jobs/{job_ids(scene, "train")[0]}"' in page


def test_a_failure_and_its_earlier_try(scene):
    first, second = job_ids(scene, "broken")
    scene.web.page(tab("broken"), f"FAILED Job {second}", "Exit code 3", HOSTILE, "key *** ***", f"{first} 1 FAILED")
    scene.web.page(tab("broken"), "Fallback in force accelerators L4:1")
    scene.web.page(f"{tab('broken')}?job={first}", f"FAILED Job {first}", "the job of try 1", "cannot be masked here")


def test_other_kinds_of_task(scene):
    scene.web.page(tab("sensor"), f"FAILED Job {job_ids(scene, 'detached')[0]}", "exit code 3")
    scene.web.page(tab("both"), "Jobs of this try", "routes-mapped-0", "routes-mapped-1")
    for index in (0, 1):
        scene.web.page(tab("mapped", index), "SUCCEEDED", f"Result {7001 + index}", "cluster routes", "Read from Sky")
    scene.web.page(tab("pool"), "1 of 1 ready, 1 busy", "routes-1 READY", f"job {job_ids(scene, 'pooled')[0]}")
    assert text_of(scene.web.page(tab("plain"))) == "SkyPilot This task does not run or watch a SkyPilot job."
    assert scene.web.client("admin").get(tab("absent")).status_code == 404


def test_the_list(scene):
    page = scene.web.page("/?dag=routes", "8 jobs", "1 of 1 ready, 1 busy", "Its task is success", "cluster routes")
    by_age = sorted(scene.jobs(), key=lambda job: -job["owner"]["sent_at"])
    assert [it for it in listed(page) if it != "mapped"] == [job["owner"]["task_id"] for job in by_age]
    first = job_ids(scene, "broken")[0]
    assert f'href="/team/airflow/dags/routes/runs/run/tasks/broken/plugin/skypilot-job?job={first}.1"' in page
    for query, tasks in {
        "status=orphaned": ["plain"],
        "status=FAILED": ["broken", "broken", "detached"],
        "pool=routes": ["pooled"],
        "user=ml-team&status=live&page=9": ["train"],
        "q=MAPPED&page=x&range=x": ["mapped", "mapped"],
        f"q={first}&status=FAILED": ["broken"],
        f"user={HOSTILE}&q={HOSTILE}": [],
    }.items():
        assert sorted(listed(scene.web.page(f"/?dag=routes&{query}"))) == tasks


def test_the_costs_are_those_of_the_usage_command(scene):
    printed = scene.airflow.command("usage", "--by", "task", "--all-users", "--json", program="airflow-sky")
    [broken] = [row for row in json.loads(printed) if row["task"] == "routes.broken"]
    assert broken["cost"] == broken["failed_cost"] > 0
    page = scene.web.page("/?dag=routes&user=airflow&range=24h", "Costs were read")
    assert re.search(r"routes\.broken \S+ h (\S+)", text_of(page))[1] == dollars(broken["cost"])
    assert ("Cost by hour" in text_of(page), "routes.train" in text_of(page)) == (True, False)


def test_a_runs_tab(scene):
    page = scene.web.page("/run/routes/run", "Jobs 8 3 live", "on failed tries", "Read from SkyPilot")
    assert (page.count('<td class="lane">'), "Cost so far" in page) == (8, True)
    scene.web.page("/run/routes/other", "No task of this run has launched")


def test_every_route_needs_a_login(scene):
    from airflow_sky.ui.app import app

    assert len(app.routes) == 5
    for route in app.routes:
        path = re.sub(r"{[^}]*}", "sky.js", route.path)
        for cookies, refusal in (({}, 401), ({"_token": "made.up.token"}, (401, 403))):
            reply = httpx.request(*route.methods, f"{scene.web.url}/skypilot{path}", headers=OURS, cookies=cookies)
            assert reply.status_code in (refusal if cookies else [refusal]), route.path


def test_rights_to_the_dag_its_logs_and_its_xcoms(scene):
    assert scene.web.client("outsider").get(tab("train")).status_code == 403
    assert scene.web.client("outsider").get("/run/routes/run").status_code == 403
    assert "routes" not in scene.web.page("/", "No task of the DAGs that you may see", "Cost $0.00", user="outsider")
    assert "key" not in text_of(scene.web.page(tab("broken"), "Exit code 3", user="restricted"))
    assert "7001" not in text_of(scene.web.page(tab("mapped", 0), "SUCCEEDED", user="restricted"))
    assert "data-cancel" not in scene.web.page("/?dag=routes", "8 jobs", user="viewer")


def test_a_caller_cannot_choose_the_job_or_the_server(scene, new_case):
    train = job_ids(scene, "train")[0]
    assert f"Job {train} " not in text_of(scene.web.page(f"{tab('broken')}?job={train}", "FAILED Job"))
    with new_case("elsewhere") as elsewhere:
        record = scene.xcom("_sky_job", "train")
        record["target"]["conn_id"] = "elsewhere"
        scene.task_api("POST", "/xcomEntries", {"key": "_sky_job", "value": record}, task="plain")
        page = scene.web.page(tab("plain"), "Airflow no longer knows its server")
        assert ("RUNNING" in page, elsewhere.proxy.seen) == (False, [])
    scene.task_api("DELETE", "/xcomEntries/_sky_job", task="plain")


def test_a_reason_is_withheld_once_the_list_of_secrets_has_been_edited(scene):
    record = scene.xcom("_sky_job", "detached")
    scene.task_api("PATCH", "/xcomEntries/_sky_job", {"value": record | {"secrets": []}}, task="detached")
    try:
        scene.web.page(tab("detached"), "FAILED Job", "cannot be masked here")
    finally:
        scene.task_api("PATCH", "/xcomEntries/_sky_job", {"value": record}, task="detached")


def test_text_stays_text_and_only_web_links_are_links(scene):
    links = {HOSTILE: WANDB, "script": "javascript:alert(1)", "keyed": f"https://example.com/?key={SECRET}"}
    hostile = dict.fromkeys(("infra", "resources", "user_name", "task_name", "workspace"), HOSTILE)
    tamper(scene, lambda row: row | hostile | {"failure_reason": f"{HOSTILE} {SECRET} {TOKEN}", "links": links})
    # The tamper shows in a job that has ended only at the next whole read, which a server that has just started makes.
    with web_server(scene.airflow, scene.name) as web:
        web.seen = scene.web.seen
        page = web.page(tab("detached"), f"{HOSTILE} *** ***", f"Infra {HOSTILE}")
        assert [url for url in re.findall(r'<a [^>]*href="([^"]*)"', page) if "/dashboard/" not in url] == [WANDB]
        web.page("/?dag=routes", HOSTILE, "8 jobs")
        assert "script-src 'self';" in web.client("admin").get("/").headers["Content-Security-Policy"]


def test_many_tabs_share_one_call_and_a_slow_server_holds_up_nobody(scene):
    def is_ours(exchange):
        return exchange.route == "/jobs/queue/v2" and "infra" in exchange.json()["fields"]

    held = []
    scene.proxy.on(
        "/jobs/queue/v2", lambda it: (is_ours(it) and (held.append(it), wait_for(lambda: done, "")), it.forward())
    )
    done, client = False, scene.web.client("admin")
    try:
        wait_for(lambda: client.get(tab("train")) and held, "a status call")
        with ThreadPoolExecutor(50) as pool:
            replies = list(pool.map(client.get, [tab("train"), tab("broken"), tab("sensor"), "/?dag=routes"] * 25))
        assert ({reply.status_code for reply in replies}, len(held)) == ({200}, 1)
    finally:
        done = True


def test_an_outage_and_a_job_that_skypilot_forgets(scene):
    scene.proxy.on("/api/health", lambda exchange: exchange.reply(503, "Busy"))
    said = "SkyPilot cannot be reached, so this is what SkyPilot said last."
    scene.web.page(tab("broken"), said, "FAILED Job", "Exit code 3", "key ***", "Timeline", "$0.0", "Earlier tries")
    scene.web.page(tab("sensor"), said, "FAILED Job", "Exit code 3")
    scene.web.page(tab("train"), said, f"was RUNNING Job {job_ids(scene, 'train')[0]}", "User ml-team")
    scene.web.page(tab("pool"), "SkyPilot cannot be reached, so this is what it said last", "was READY", "as of")
    scene.web.page("/?dag=routes", "may be out of date", "8 jobs", "was READY")
    scene.proxy.heal()
    forgotten = max(job["job_id"] for job in scene.jobs()), *job_ids(scene, "broken")
    tamper_ui_only(scene, forgotten)
    scene.web.page(tab("broken"), "SkyPilot no longer has this job, so this is what Airflow recorded.", "key ***")


def tamper_ui_only(scene, forgotten):
    """The tasks that still wait must go on seeing their jobs."""
    tamper(scene, lambda row: None if "infra" in row and row["job_id"] in forgotten else row)


@pytest.mark.full
def test_a_server_that_starts_in_an_outage_lists_what_airflow_recorded(scene):
    scene.proxy.on("/api/health", lambda exchange: exchange.reply(503, "Busy"))
    with web_server(scene.airflow, scene.name) as web:
        assert "broken" in listed(web.client("admin").get("/?dag=routes").text)
        page = web.page("/?dag=routes", "may be out of date", "7 jobs", "Airflow's records of the jobs that have ended")
        assert (text_of(page).count("RUNNING as of"), "Costliest tasks" in page) == (2, True)
        web.page("/run/routes/run", "Jobs 7", "As Airflow has recorded them")
        said = "SkyPilot cannot be reached, so this is what Airflow recorded."
        recorded = "User airflow", "Resources 1x(gpus=L4:1", "Infra Sandbox (local)", "Earlier tries", "$0.0"
        web.page(tab("broken"), said, "FAILED Job", "Exit code 3", "key ***", "Timeline", *recorded)
        web.page(tab("sensor"), said, "FAILED Job", "Exit code 3")
        web.page(tab("train"), said, f"was RUNNING Job {job_ids(scene, 'train')[0]}", "User ml-team", "1x[H100:8]")


def test_who_may_cancel_what(scene):
    body, admin = cancel_body(scene, "plain"), scene.web.client("admin")
    staging = launch_as(scene, "plain", "true", deployment="staging")
    [staging_row] = scene.raw.rows(staging)
    before = scene.proxy.count("/jobs/cancel")
    for user, changes, headers, refusal in [
        ("viewer", {}, OURS, 403),
        ("outsider", {}, OURS, 403),
        ("pauser", {}, OURS, 403),
        ("admin", {}, {}, 403),
        ("admin", {}, {**OURS, "Origin": "https://elsewhere.example"}, 403),
        ("admin", {}, {**OURS, "Sec-Fetch-Site": "same-site"}, 403),
        ("admin", {"server": "skypilot_default"}, OURS, 404),
        ("admin", {"name": "another"}, OURS, 404),
        ("admin", {"job_id": staging, "name": staging_row["job_name"]}, OURS, 404),
    ]:
        reply = scene.web.client(user).post("/cancel", json=body | changes, headers=headers)
        assert reply.status_code == refusal, (user, changes, headers)
    assert (admin.get("/cancel", params=body).status_code, scene.proxy.count("/jobs/cancel")) == (405, before)

    assert admin.post("/cancel", json=body, headers=OURS).status_code == 200
    scene.raw.wait(body["job_id"], status="CANCELLED")
    audit = scene.airflow.sql("SELECT owner, task_id FROM log WHERE event = 'skypilot_cancel' AND dag_id = 'routes'")
    assert audit == [("admin", "plain")]


def test_paging(scene, connect):
    connect("skylet_default", conn_type="skylet", host=scene.sandbox.status().controller_skylet)
    owner = Owner("tests", "routes", "many", "ranks", -1, 0.0, 0, 1, sent_at=2e9)
    ids = SkyletHook().set_job_info_without_job_id(owner.job_name(), metadata=owner.to_metadata(), num_jobs=30)
    SkyletHook().cancel_managed_jobs(ids)
    pages = [scene.web.page(f"/?dag=routes&page={number}", f"page {number} of 2") for number in (1, 2)]
    assert [int(it) for page in pages for it in re.findall(r'/dashboard/jobs/(\d+)"', page)][:30] == ids[::-1]
    assert 'href="?dag=routes&amp;page=2"' in pages[0]
