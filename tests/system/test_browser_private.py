"""The pages in Chromium, for a SkyPilot that wants a token and whose workspace is private."""

import json

import pytest
from playwright.sync_api import expect

from airflow_sky.sandbox import Sandbox
from tests.support.airflow import Airflow
from tests.support.browser import chromium, log_in
from tests.support.case import Case
from tests.support.postgres import database
from tests.support.raw import Raw
from tests.support.web import PASSWORD, web_server

pytestmark = pytest.mark.full


def test_a_private_workspace_on_a_server_with_auth(tmp_path, request):
    box = Sandbox(tmp_path / "sky")
    request.addfinalizer(box.down)
    status = box.up(auth=True, port=0)
    admin = Raw(status.url, auth=("admin", box.admin_password))
    user = Raw(status.url, headers={"Authorization": f"Bearer {status.token}"}).http.get("/api/health").json()["user"]
    admin.call("/workspaces/create", workspace_name="closed", config={"private": True, "allowed_users": [user["id"]]})
    with database() as url:
        airflow = Airflow(tmp_path, url, status.url, "127.0.0.1:1")
        connection = {"conn_type": "skypilot", "host": status.url, "password": status.token}
        airflow.env["AIRFLOW_CONN_SKYPILOT_DEFAULT"] = json.dumps(connection | {"extra": {"workspace": "closed"}})
        try:
            airflow.up()
            with Case("kinds", airflow, box, tmp_path) as case:
                case.start(spec={"run": case.script(hold=True)}, sky_conn_id="skypilot_default", deferrable=True)
                with web_server(airflow, case.name) as web, chromium() as browser:
                    page = log_in(browser, web.url, "admin", PASSWORD)
                    frame = page.frame_locator("iframe")
                    page.goto(f"{web.url}/dags/kinds/runs/run/tasks/job/plugin/skypilot-job")
                    for text in ("RUNNING", "closed", "Read from SkyPilot", "$0."):
                        expect(frame.locator("main")).to_contain_text(text, timeout=120_000)
                    assert status.token not in frame.locator("html").inner_html()
                    page.goto(f"{web.url}/plugin/skypilot")
                    frame.get_by_role("button", name="Cancel job").click()
                    frame.get_by_role("button", name="Cancel the job").click()
                    assert case.wait_for_end() == "failed"
        finally:
            airflow.down()
