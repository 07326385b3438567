"""The pages inside Airflow's own UI, in Chromium. Screenshots go to the folder that AIRFLOW_SKY_TEST_SHOTS names."""

import os
import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium, log_in
from tests.support.web import HOSTILE, PASSWORD, WANDB

pytestmark = pytest.mark.full
expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(request, scene, browser, tmp_path):
    """Returns Airflow's page and our frame in it."""
    pages, requests = [], []

    def visit(path, user="admin", **options):
        pages.append(page := log_in(browser, scene.web.url, user, PASSWORD, **options))
        page.on("request", lambda it: it.frame.parent_frame and requests.append(it.url))
        page.goto(scene.web.url + path)
        return page, page.frame_locator("iframe")

    yield visit
    for page in pages:
        page.screenshot(path=f"{os.environ.get('AIRFLOW_SKY_TEST_SHOTS', tmp_path)}/{request.node.name}.png")
        assert page.evaluate("window.hacked") is None
        page.context.close()
    assert [url for url in requests if not url.startswith(scene.web.url)] == []


def tab(task):
    return f"/dags/browser/runs/run/tasks/{task}/plugin/skypilot-job"


def test_a_preemption_shows_without_a_reload(scene, visit):
    page, frame = visit(tab("train"), viewport={"width": 1440, "height": 760})
    expect(frame.locator("h1")).to_contain_text("RUNNING")
    job_id = scene.xcom("job_id", "train")
    [cluster] = [name for name in scene.sandbox.status().clusters if name == f"fit-{job_id}"]
    scene.sandbox.preempt(cluster)
    expect(frame.locator("rect.recovering")).to_be_visible()
    expect(frame.locator("rect.running")).to_have_count(3)

    page.context.route(WANDB, lambda route: route.fulfill(body="a run"))
    with page.context.expect_page() as opened:
        frame.get_by_role("link", name="W&B Run").click()
    opened.value.wait_for_url(WANDB)
    assert opened.value.evaluate("window.opener") is None


def test_a_failure_in_the_dark(visit):
    page, frame = visit(tab("broken"), color_scheme="dark")
    expect(frame.locator("pre.failure")).to_contain_text(HOSTILE)
    expect(frame.locator("html")).to_have_css("color-scheme", "dark")
    frame.locator("#earlier a").press("Enter")
    expect(frame.get_by_text("This is the job of try 1")).to_be_visible()
    page.emulate_media(color_scheme="light")
    expect(frame.locator("html")).to_have_css("color-scheme", "light")
    page.emulate_media(color_scheme="dark")
    frame.get_by_role("link", name="Show the latest").press("Enter")
    expect(frame.get_by_text("Last log lines")).to_be_visible()


def test_a_mapped_task_and_a_plain_one(scene, visit):
    page, frame = visit(tab("mapped/mapped/1"))
    expect(frame.locator("#result pre")).to_have_text("7002")
    page.goto(scene.web.url + tab("plain"))
    expect(frame.locator("main")).to_have_text("This task does not run or watch a SkyPilot job.")


def test_from_the_navigation_to_a_task(visit):
    page, frame = visit("/", user="viewer")
    page.get_by_role("link", name="SkyPilot").click()
    expect(frame.get_by_role("link", name="browser.broken").first).to_be_visible()
    frame.get_by_label("Pool").select_option("browser")
    expect(frame.locator("#jobs tbody tr")).to_have_count(1)
    expect(frame.get_by_role("button")).to_have_count(0)
    frame.get_by_role("link", name="browser.pooled").click()
    page.wait_for_url(re.compile(re.escape(tab("pooled"))))
    expect(frame.locator("dl")).to_contain_text("browser")


@pytest.mark.parametrize("path", ["/plugin/skypilot", tab("train")], ids=["list", "tab"])
def test_a_narrow_window(visit, path):
    _, frame = visit(path, viewport={"width": 420 if path == "/plugin/skypilot" else 700, "height": 900})
    expect(frame.locator(".badge").first).to_be_visible()
    assert frame.locator("html").evaluate("page => page.scrollWidth <= page.clientWidth")


def test_cancel_with_the_keyboard(scene, visit):
    page, frame = visit("/plugin/skypilot?dag=browser")
    [orphan] = [job["job_id"] for job in scene.jobs() if job["owner"]["task_id"] == "plain"]
    button = frame.locator("tr.orphan").get_by_role("button", name=f"Cancel job {orphan}")
    button.press("Enter")
    expect(frame.get_by_role("button", name="Keep it")).to_be_focused()
    page.keyboard.press("Enter")
    expect(button).to_be_focused()
    assert scene.proxy.count("/jobs/cancel") == 0
    for key in ("Enter", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(frame.get_by_role("status")).to_contain_text(f"asked to cancel job {orphan}")
    expect(button).to_have_count(0)
    scene.raw.wait(orphan, status="CANCELLED")


@pytest.mark.parametrize(
    ("kind", "labels"),
    [("skypilot", ["Server URL", "Password or token", "Workspace", "User id"]), ("skylet", ["Head node", "SSH conn"])],
)
def test_the_connection_forms(scene, visit, kind, labels):
    scene.connect(f"form_{kind}", conn_type=kind)
    page, _ = visit(f"/connections?name_pattern=form_{kind}")
    page.get_by_role("row", name=f"form_{kind}").get_by_role("button", name="Edit").click()
    dialog = page.get_by_role("dialog")
    expect(dialog.get_by_text(labels[0], exact=True)).to_be_visible()
    expect(dialog.get_by_placeholder(re.compile(r"skypilot\.example|10\.0\.0\.7"))).to_be_visible()
    dialog.get_by_role("button", name="Extra Fields", exact=True).click()
    for label in labels:
        expect(dialog).to_contain_text(label)
    expect(dialog).to_contain_text("such as")
