"""The page's controls in Chromium, and what it shows as jobs end. The tests share one DAG run, and go in order."""

import json
import os
import re
import signal

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium, log_in
from tests.support.waiting import wait_for
from tests.support.web import PASSWORD, web_server

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]
expect.set_options(timeout=90_000)

LIST = "/plugin/skypilot"


@pytest.fixture(scope="module")
def scene(airflow, new_case):
    if airflow.version < (3, 1):
        pytest.skip("the pages need Airflow 3.1")
    with new_case("controls") as case, chromium() as browser:
        store = json.dumps({"store": f"file://{airflow.home}/store"})
        fields = {"connection_id": "controls", "conn_type": "skypilot", "host": case.proxy.url, "extra": store}
        airflow.api("PATCH", "/connections/controls", fields)
        airflow.set_variable("controls", "planted-key")
        fails = case.script(hold=True, after="exit 3").replace("released", "fail")
        case.start_dag(f"""
            SkyClusterJobOperator(task_id="own", spec={{"run": {case.script(hold=True)!r}}}, deferrable=True)
            SkyJobOperator(task_id="saves", spec={{"run": {case.script("echo 1 > ~/m", hold=True)!r}}},
                           outputs={{"model": "~/m"}}, deferrable=True, logs="off")
            SkyletJobOperator(task_id="fails", command={fails!r}, sky_conn_id="skylet_default", deferrable=True) >> (
                SkyJobOperator(task_id="after", spec={{"run": "true"}})
            )
            SkyPoolApplyOperator(task_id="pool", sky_pool="controls", spec={{"setup": "echo no driver: $KEY; exit 1"}},
                                 workers=1, secrets={{"KEY": "{{{{ var.value.controls }}}}"}})
        """)
        with web_server(airflow, "controls") as case.web:
            case.page = log_in(browser, case.web.url, "admin", PASSWORD)
            case.wait_for_runs(3)
            yield case
        (case.folder / "fail").touch()
        case.raw.call("/jobs/pool_down", pool_names=["controls"])


@pytest.fixture
def visit(request, scene, tmp_path):
    """Returns Airflow's page and our frame in it."""
    page, login = scene.page, scene.page.context.cookies()

    def visit(path):
        page.goto(scene.web.url + path)
        return page, page.frame_locator("iframe")

    yield visit
    page.screenshot(path=f"{os.environ.get('AIRFLOW_SKY_TEST_SHOTS', tmp_path)}/{request.node.name}.png")
    page.context.add_cookies(login)


def tab(task):
    return f"/dags/controls/runs/run/tasks/{task}/plugin/skypilot-job"


def refreshed(page):
    """Wait until a reply has been shown, which is when the next request goes out."""
    for _ in range(2):
        page.wait_for_event("request", lambda it: it.resource_type == "fetch" and "/skypilot/" in it.url)


def test_back_undoes_each_filter_and_clearing_keeps_the_range(visit):
    page, frame = visit(LIST)
    rows, search = frame.locator("#jobs tbody tr"), frame.get_by_label("Search")
    expect(rows).to_have_count(3)
    frame.get_by_label("Status").select_option("orphaned")
    expect(rows).to_have_count(0)
    page.go_back()
    expect(rows).to_have_count(3)
    expect(frame.get_by_label("Status")).to_have_value("")

    frame.get_by_role("link", name="30 days").click()
    search.fill("no such job")
    frame.get_by_role("link", name="Clear the filters").click()
    expect(rows).to_have_count(3)
    expect(search).to_have_value("")
    expect(frame.locator("#range-30d")).to_have_attribute("aria-current", "true")
    page.go_back()
    expect(search).to_have_value("no such job")
    assert page.url.endswith("?range=30d&q=no+such+job")


def test_a_live_job_is_found_by_its_cluster(scene, visit):
    _, frame = visit(LIST)
    job_id = scene.xcom("job_id", "saves")
    [cluster] = [it for it in scene.sandbox.status().clusters if re.fullmatch(rf"controls-saves.*-{job_id}", it)]
    frame.get_by_label("Search").fill(cluster)
    expect(frame.locator("#jobs [data-title=Task] a")).to_have_text(["controls.saves"])


def test_a_pools_failed_worker_shows_its_masked_log(visit):
    _, frame = visit(tab("pool"))
    expect(frame.locator("pre.failure")).to_contain_text("no driver: ***", timeout=300_000)
    expect(frame.locator(".reason")).to_contain_text("its setup or run command failed")
    assert "planted" not in frame.locator("html").inner_html()


def test_a_cancel_after_the_login_has_ended(scene, visit):
    page, frame = visit(f"{LIST}?q=controls.own")
    frame.get_by_role("button", name="Cancel job").click()
    page.context.clear_cookies()
    frame.get_by_role("button", name="Cancel the job").click()
    expect(frame.get_by_role("status")).to_contain_text(re.compile("was not cancelled.*reload the page to log in"))
    assert scene.proxy.count("/cancel") == 0


def test_the_menus_follow_while_one_types_and_a_reply_that_knows_less_is_not_shown(scene, visit):
    paths = {LIST: "/", tab("fails"): "/task/controls/fails/-1/run"}
    earlier = {outer: scene.web.page(inner, "RUNNING", "Read from SkyPilot") for outer, inner in paths.items()}
    page, frame = visit(LIST)
    frame.get_by_label("Search").press_sequentially("fails")
    (scene.folder / "fail").touch()
    expect(frame.locator("#filter-status option[value=FAILED]")).to_be_attached()
    expect(frame.get_by_label("Search")).to_be_focused()
    expect(frame.get_by_label("Search")).to_have_value("fails")

    for outer, badge in ((LIST, "tr:has-text('controls.fails') .badge"), (tab("fails"), "h1 .badge")):
        visit(outer)
        expect(frame.locator(badge)).to_have_text("FAILED")
        reply = {"body": earlier[outer], "content_type": "text/html"}
        page.route(f"{scene.web.url}/skypilot/**", lambda route, _, reply=reply: route.fulfill(**reply))
        refreshed(page)
        assert frame.locator(badge).inner_text() == "FAILED"
        page.unroute_all()
    scene.wait_for_end("after")
    visit(tab("after"))
    expect(frame.locator("main")).to_contain_text("a task before it has failed")


def test_a_cancelled_job_stays_cancelled_while_its_cluster_goes(scene, visit):
    _, frame = visit(f"{LIST}?q=controls.own")
    frame.get_by_role("button", name="Cancel job").click()
    frame.get_by_role("button", name="Cancel the job").click()
    shown, badge = [], re.compile(r'(?:<h1>|"Status">)\s*<span class="badge \w+">(?:was )?(\w+)')

    def has_ended():  # from the server, since the script would hide a step back
        ended = scene.state("own") == "failed"
        pages = (scene.web.page(path) for path in ("/?q=controls.own", "/task/controls/own/-1/run"))
        shown.extend(badge.search(it)[1] for it in pages)
        return ended

    wait_for(has_ended, "the task to end", 300, 1)
    assert set(shown[shown.index("CANCELLED") :]) == {"CANCELLED"}
    assert [it["job"]["stages"][0]["status"] for it in scene.xcom("_sky_seen", "own")] == ["CANCELLED"]
    expect(frame.locator("#jobs .badge")).to_have_text("CANCELLED")


def test_an_output_shows_before_its_task_resumes(scene, visit):
    _, frame = visit(tab("saves"))
    expect(frame.locator("#files")).to_contain_text("not saved yet")
    scene.wait_for_state("deferred", task="saves")
    scene.airflow.stop("triggerer", signal.SIGKILL)
    try:
        scene.release()
        expect(frame.locator("h1")).to_contain_text("SUCCEEDED")
        shown = frame.locator("#files code").inner_text()
    finally:
        scene.airflow.start("triggerer")
    scene.wait_for_end("saves")
    assert shown == scene.xcom("outputs.model", "saves")
