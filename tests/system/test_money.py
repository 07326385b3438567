"""The pages and `usage` after a run whose clusters have gone, against sums worked from the sandbox's prices."""

import itertools
import json
import os
import re

import pytest

from airflow_sky.ui.render import dollars
from tests.support.browser import chromium, log_in
from tests.support.web import PASSWORD, text_of, web_server

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]
PER_SECOND = 8 * 7.2 / 3600  # of H100:8


def test_clusters_that_have_gone_and_a_pool_that_stays(airflow, new_case):
    name = f"money{os.getpid()}"
    with new_case(name) as case:
        case.start_dag(f"""
            gpus = dict(sky_resources={{"accelerators": "H100:8"}}, logs="off", user_id="{name}")
            (SkyClusterJobOperator(task_id="long", cluster="{name}", spec="run: sleep 12", **gpus)
             >> SkyClusterJobOperator(task_id="short", cluster="{name}", spec="run: echo", **gpus)
             >> SkyClusterDownOperator(task_id="down", cluster="{name}"))
            SkyClusterJobOperator(task_id="broken", spec="run: exit 1", **gpus)
            SkyPoolApplyOperator(task_id="pool", sky_pool="{name}", workers=1, user_id="{name}-pool",
                                 spec={{"resources": {{"accelerators": "H100:8"}}}})
        """)
        try:
            case.wait_for_run()
            check(case)
        finally:
            case.raw.call("/jobs/pool_down", pool_names=[name])


def check(case):
    name, report = case.name, case.raw.call("/cost_report", days=1)
    uptime = {it["name"] == name: it["duration"] * PER_SECOND for it in report if it["user_hash"] == name}
    long, short = (case.xcom("duration", task) * PER_SECOND for task in ("long", "short"))
    arguments = "usage", "--conn-id", name, "--by", "task", "--all-users", "--json"
    rows = {it["task"]: it for it in json.loads(case.airflow.command(*arguments, program="airflow-sky"))}
    found = [rows[f"{name}.{task}"][key] for task in ("long", "short", "broken") for key in ("cost", "failed_cost")]
    assert found == pytest.approx([long, 0, short, 0, uptime[False], uptime[False]], abs=1e-4)
    if case.airflow.version < (3, 1):
        return
    with web_server(case.airflow, name) as web, chromium() as browser:
        text = text_of(web.page(f"/?user={name}", "Costs were read"))
        idle, total = uptime[True] - long - short, sum(uptime.values())
        assert f"Cost {dollars(total, True)}" in text
        assert f"Lost {dollars(uptime[False])} {uptime[False] / total:.0%}" in text
        assert (f"Idle {dollars(idle, True)}" in text, "in 3 jobs" in text) == (True, True)
        text = text_of(web.page(f"/run/{name}/run", f"Pool {name}", f"Cluster {name}"))
        assert f"Cluster {name} {dollars(uptime[True], True)} {dollars(idle, True)} \N{EN DASH}" in text
        assert re.search(rf"Pool {name} \S+ \S+ \$", text_of(web.page(f"/task/{name}/pool/-1/run", "Idle in it")))

        page = log_in(browser, web.url, "admin", PASSWORD)
        page.set_viewport_size({"width": 400, "height": 900})
        for length in ("24h", "7d", "90d"):
            page.goto(f"{web.url}/skypilot/?range={length}")
            assert re.search(rf"{name} ~\$", page.locator(".chart + .legend").inner_text())
            boxes = [it.bounding_box() for it in page.locator(".days text:visible").all()]
            assert len(boxes) > 2
            assert all(left["x"] + left["width"] < right["x"] for left, right in itertools.pairwise(boxes))
