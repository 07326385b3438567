"""The pages in Chromium for each kind of task, through outages, with FAB's rights and with several API workers."""

import copy
import json
import os
import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium, log_in
from tests.support.environments import environment
from tests.support.waiting import wait_for
from tests.support.web import PASSWORD, web_server

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]
expect.set_options(timeout=90_000)

READ = [("can_read", it) for it in ("Website", "Task Instances", "DAG Runs", "DAG Versions")]
ROLES = {
    "team": [*READ, ("can_read", "Plugins"), ("can_read", "DAG:kinds"), ("can_edit", "DAG:kinds")],
    "others": [*READ, ("can_read", "Plugins"), ("can_read", "DAG:slip")],
    "no_plugins": [*READ, ("can_read", "DAG:kinds")],
}


@pytest.fixture(scope="module")
def scene(airflow, new_case):
    if airflow.version < (3, 1):
        pytest.skip("the pages need Airflow 3.1")
    with new_case("kinds") as case, chromium() as case.browser:
        store = json.dumps({"store": f"file://{airflow.home}/store"})
        fields = {"connection_id": "kinds", "conn_type": "skypilot", "host": case.proxy.url, "extra": store}
        airflow.api("PATCH", "/connections/kinds", fields)
        case.connect("kinds_direct", conn_type="skypilot", host=case.sky_url)
        case.start_dag(f"""
            SkyJobOperator(task_id="ranks", spec={{"run": "echo ::sky-result::$SKYPILOT_JOB_RANK"}}, num_jobs=30,
                           sky_resources={{"accelerators": "L4:1"}}, sky_pool="kinds", deferrable=True, logs="off",
            ) << SkyPoolApplyOperator(
                task_id="pool", sky_pool="kinds", spec={{"resources": {{"accelerators": "L4:32"}}}}, workers=1)
            make = dict(spec={{"run": "echo 1 > ~/m"}}, outputs={{"model": "~/m"}}, cache="v1", logs="off")
            made = SkyJobOperator(task_id="made", **make)
            made >> SkyJobOperator(task_id="cached", **make)

            @task.sky(sky_resources={{"accelerators": "A100:1"}}, inputs={{"~/m": made.output["outputs.model"]}})
            def function():
                return 6 * 7

            function()
            SkyClusterJobOperator(task_id="cluster", spec={{"run": "exit 4"}}, retries=1, logs="off",
                                  sky_resources={{"accelerators": "OURS:1"}})
            SkyletJobOperator(task_id="skylet", command={case.script(hold=True)!r}, sky_conn_id="skylet_default")
            SkyJobOperator(task_id="direct", spec={{"run": "true"}}, sky_conn_id="kinds_direct", logs="off")
            SkyJobOperator(task_id="mistyped", spec={{"run": "true"}}, sky_conn_id="knids")
        """)
        for task in ("cached", "function", "cluster", "direct", "mistyped", "ranks"):
            case.wait_for_end(task)
        with web_server(airflow, "kinds", AIRFLOW__API__WORKERS="2") as case.web:
            yield case
        case.release()
        case.wait_for_run()
        case.raw.call("/jobs/pool_down", pool_names=["kinds"])


@pytest.fixture
def visit(request, scene, tmp_path):
    """Returns Airflow's page and our frame in it."""
    pages = []

    def visit(path, user="admin", web=scene.web, **options):
        pages.append(page := log_in(scene.browser, web.url, user, PASSWORD, **options))
        page.goto(web.url + path)
        return page, page.frame_locator("iframe")

    yield visit
    scene.proxy.heal()
    for page in pages:
        page.screenshot(path=f"{os.environ.get('AIRFLOW_SKY_TEST_SHOTS', tmp_path)}/{request.node.name}.png")
        page.context.close()


def tab(task):
    return f"/dags/kinds/runs/run/tasks/{task}/plugin/skypilot-job"


@pytest.mark.parametrize(
    ("task", "texts"),
    [
        ("ranks", ["Jobs of this try", "Pool kinds", "$0.0"]),
        ("function", ["Result 42", "gpus=A100:1", "Input ~/m file://"]),
        ("made", ["Output model file://"]),
        ("cached", ["cost nothing", "run run of kinds", "Output model file://"]),
        ("cluster", ["Its cluster has been taken down", "Cost unknown", "Exit code 4", "Earlier tries"]),
        ("skylet", ["RUNNING Job", "the skylet at"]),
        ("pool", ["kinds-1 READY"]),
        ("mistyped", ["Airflow has no connection knids"]),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_the_tab_of_each_kind(visit, task, texts):
    _, frame = visit(tab(task))
    for text in texts:
        expect(frame.locator("main")).to_contain_text(re.compile(r"\s*".join(map(re.escape, text.split()))))


def test_filters_and_the_page_survive_a_reload_and_going_back(visit):
    page, frame = visit("/plugin/skypilot?dag=kinds")
    expect(frame.locator(".pager").first).to_contain_text("36 jobs, page 1 of 2")  # each once, through two connections
    expect(frame.locator("#notice .notice")).to_have_count(0)
    frame.get_by_role("link", name="Older").click()
    page.wait_for_url(re.compile(r"\?dag=kinds&page=2$"))
    page.reload()
    expect(frame.locator(".pager").first).to_contain_text("page 2 of 2")
    frame.get_by_label("Search").fill("kinds.cluster")
    expect(frame.locator("#jobs tbody tr")).to_have_count(2)
    frame.get_by_role("link", name="kinds.cluster").last.click()
    expect(frame.get_by_text("This is the job of try 1")).to_be_visible()
    page.go_back()
    expect(frame.get_by_label("Search")).to_have_value("kinds.cluster")
    page.go_back()
    expect(frame.locator(".pager").first).to_contain_text("page 2 of 2")
    expect(frame.get_by_label("Search")).to_have_value("")


def test_the_runs_tab(visit):
    page, frame = visit("/dags/kinds/runs/run", color_scheme="dark")
    page.locator("a[href*=skypilot-run]").click()
    expect(frame.locator("td.lane")).to_have_count(36)
    expect(frame.get_by_role("row", name="CACHED").get_by_role("link")).to_have_text("cached")
    expect(frame.locator(".tiles")).to_contain_text("3 of 36 with no known cost")


def test_a_skypilot_that_hangs(scene, visit):
    page, frame = visit(tab("pool"))
    expect(frame.locator("h3 .badge")).to_have_text("READY")
    done = []
    scene.proxy.on(None, lambda exchange: wait_for(lambda: done, "the end of the test", 400))
    try:
        expect(frame.locator("h3 .badge")).to_have_text("was READY")
        page.goto(scene.web.url + tab("function"))
        expect(frame.locator("#notice")).to_contain_text("There has been no answer for")
        expect(frame.locator("#facts")).to_contain_text("gpus=A100:1")
    finally:
        done.append(True)


def test_rights_by_dag_under_fab(scene, visit, tmp_path):
    airflow = copy.copy(scene.airflow)
    airflow.programs = environment("fab", tmp_path / "env")
    fab = {"AIRFLOW__CORE__AUTH_MANAGER": "airflow.providers.fab.auth_manager.fab_auth_manager.FabAuthManager"}
    scene.start_dag("SkyJobOperator(task_id='job', spec='run: echo')", trigger=False, dag_id="slip")
    (tmp_path / "roles.json").write_text(json.dumps(ROLES))
    airflow.command("fab-db", "migrate", **fab)
    airflow.command("sync-perm", "--include-dags", **fab)
    airflow.command("-c", MAKE_USERS, str(tmp_path / "roles.json"), PASSWORD, program="python", **fab)
    with web_server(airflow, "kinds", **fab) as web:
        page, frame = visit("/plugin/skypilot", "team", web)
        expect(frame.locator(".pager").first).to_contain_text("36 jobs")
        expect(frame.locator(".costliest")).to_contain_text("kinds.function")
        expect(frame.get_by_role("button", name="Cancel")).to_have_count(0)  # may pause the DAG, and no more
        page.goto(web.url + tab("function"))
        expect(frame.locator("#facts")).to_contain_text("gpus=A100:1")
        expect(frame.locator("#result, #files")).to_have_text(["", ""])

        page, frame = visit("/plugin/skypilot", "others", web)
        expect(frame.locator("main")).to_contain_text("No task of the DAGs that you may see")
        expect(frame.locator("main")).not_to_contain_text("kinds")
        paths = "run/kinds/run", "task/kinds/function/-1/run"
        assert [page.request.get(f"{web.url}/skypilot/{path}").status for path in paths] == [403, 403]

        page, _ = visit("/dags/kinds", "no_plugins", web)
        expect(page.get_by_role("link", name="SkyPilot")).to_have_count(0)
        assert page.request.get(f"{web.url}/skypilot/run/kinds/run").status == 200


MAKE_USERS = """
import json, sys
from airflow.providers.fab.auth_manager.cli_commands.utils import get_application_builder

with get_application_builder() as builder:
    for name, rights in json.load(open(sys.argv[1])).items():
        role = builder.sm.add_role(name)
        for action, resource in rights:
            builder.sm.add_permission_to_role(role, builder.sm.create_permission(action, resource))
        builder.sm.add_user(name, name, name, f"{name}@example.com", role, sys.argv[2])
"""


def test_a_cancel_in_a_window_of_900_pixels_is_credited_to_who_asked(scene, visit):
    page, frame = visit("/plugin/skypilot?status=live", viewport={"width": 900, "height": 1400})
    button = frame.get_by_role("button", name="Cancel job")
    expect(button).to_be_in_viewport(ratio=1)
    button.click()
    frame.get_by_role("button", name="Cancel the job").click()
    expect(frame.get_by_role("status")).to_contain_text("asked to cancel")
    expect(frame.get_by_role("status")).to_be_empty()
    page.goto(scene.web.url + tab("skylet"))
    expect(frame.get_by_text("Cancelled by admin, on Airflow's SkyPilot page")).to_be_visible()
