"""Metrics and `max_run_cost` on a real scheduler. test_examples.py has `stop_early`."""

import os
import signal

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium, log_in
from tests.support.case import both_modes
from tests.support.waiting import wait_for
from tests.support.web import HOSTILE, PASSWORD, web_server

SAYS = """echo '::sky-metric::{{"step": '{}', "loss": {}}}'"""


@pytest.mark.side_by_side
@both_modes
def test_without_a_store_a_followed_log_gives_the_history(case, deferrable):
    script = case.script(SAYS.format(1, 0.9), f"{SAYS.format(2, 'nan')}; echo done", hold=True)
    case.use("skylet-deferred" if deferrable else "skylet-blocking").run(script, logs="live")
    live = wait_for(lambda: case.xcom("_sky_metrics"), "the first report", 400, 1)
    assert (live["attempts"]["0/0"]["curves"], live["is_final"]) == ([["loss", 1, [[1, 0.9]]]], False)
    case.release()
    assert (case.wait_for_end(), case.xcom("summary")["metrics"]) == ("success", {"step": 2, "loss": None})
    assert "sky-metric" not in case.log()


@pytest.mark.full
@pytest.mark.timeout(1500)
def test_a_budget_holds_across_triggerers_for_managed_and_cluster_jobs(new_case, request):
    with new_case("budget") as case:
        case.with_store()
        case.airflow.start("second", "triggerer")
        request.addfinalizer(lambda: case.airflow.stop("second", signal.SIGKILL))
        saving = f"for i in $(seq 900); do echo $i > ~/ckpt/step; echo $i > {case.folder}/step; sleep 2; done"
        case.start_dag(f"""
            each = dict(max_run_cost=1.5, deferrable=True, logs="final", retries=1)
            each["sky_resources"] = {{"accelerators": "H100"}}
            done = SkyJobOperator(task_id="done", spec={{"run": "echo ::sky-result::1"}}, **each)
            saves = SkyJobOperator(task_id="saves", spec={{"run": {saving!r}}}, checkpoint="~/ckpt", **each)
            blocks = SkyJobOperator(task_id="blocks", spec={{"run": "sleep 900"}}, **each | {{"deferrable": False}})
            cluster = SkyClusterJobOperator(task_id="cluster", spec={{"run": "sleep 900"}}, **each)
            mapped = SkyJobOperator.partial(task_id="mapped", **each).expand(spec=[{{"run": "sleep 900"}}] * 2)
            [done, saves, blocks, cluster, mapped] >> SkyJobOperator(
                task_id="late", spec={{"run": "true"}}, trigger_rule="all_done", **each
            )
        """)
        wait_for(lambda: (case.folder / "step").exists() and case.state("saves") == "deferred", "the jobs", 600, 1)
        case.airflow.stop("triggerer", signal.SIGKILL)
        case.airflow.start("triggerer")
        assert case.wait_for_run(900) == "failed"
        stopped = [("saves", -1), ("blocks", -1), ("cluster", -1), ("mapped", 0), ("mapped", 1)]
        ends = {(case.state(*it), case.column("try_number", *it)) for it in (*stopped, ("late", -1))}
        assert (ends, case.state("done"), case.xcom("result", "done")) == ({("failed", 1)}, "success", 1)
        assert sorted(case.statuses()) == ["CANCELLED"] * 4 + ["SUCCEEDED"]
        assert "reaches max_run_cost ($1.50), so no job is launched" in case.log("late")
        assert "cancelled after its next save" in case.log("saves")
        assert not [it for it in case.sandbox.status().clusters if it.startswith(("budget-", "cluster-"))]
        spent = sum(case.xcom("summary", *it)["cost"] for it in (*stopped, ("done", -1)))
        assert 1.5 <= spent < 1.5 + 5 * 7.2 / 3600 * 90


@pytest.mark.full
@pytest.mark.timeout(1500)
def test_the_tabs_follow_trials_through_the_store_in_a_browser(new_case, tmp_path):
    def picture(page, name):
        page.screenshot(path=f"{os.environ.get('AIRFLOW_SKY_TEST_SHOTS', tmp_path)}/{name}.png")

    with new_case("trials") as case, web_server(case.airflow, case.name) as web, chromium() as browser:
        case.with_store()
        (case.folder / "fit.py").write_text(f"""if True:
            import json, math, os, pathlib, random, time
            rate, saved = float(os.environ["RATE"]), pathlib.Path.home() / "ckpt/step"
            for step in range(int(saved.read_text()) + 1 if saved.exists() else 1, 2000):
                loss = 0.2 + 2 * math.exp(-rate * step) + random.random() / 20
                loss = math.nan if step % 100 in (50, 51, 52) else loss
                print("::sky-metric::" + json.dumps({{"step": step, "loss": loss, {HOSTILE!r}: step % 7}}), flush=True)
                step % 20 or saved.write_text(str(step))
                time.sleep(0.2)
                if os.path.exists("{case.folder}/released"):
                    break
        """)
        case.start_dag(f"""
            SkyJobOperator.partial(
                task_id="job", spec={{"run": "python3 {case.folder}/fit.py"}}, checkpoint="~/ckpt", deferrable=True,
                max_run_cost=0.5,
            ).expand(envs=[{{"RATE": it}} for it in (0.002, 0.03, 0.008)])
        """)
        page = log_in(browser, web.url, "admin", PASSWORD)
        frame, run = page.frame_locator("iframe"), f"{web.url}/dags/{case.name}/runs/run"
        expect.set_options(timeout=300_000)
        page.goto(f"{run}/tasks/job/mapped/1/plugin/skypilot-job")
        expect(frame.locator("#metrics h2")).to_contain_text("at step 1")
        wait_for(lambda: list((case.airflow.home / "store/runs/trials").rglob("saves/*.json")), "a save")
        case.sandbox.preempt(
            next(it for it in case.sandbox.status().clusters if it.endswith(f"-{case.xcom('job_id', index=1)}"))
        )
        expect(frame.locator("path.recovery")).to_have_count(2)
        assert not [it for it in case.proxy.seen if it.route.endswith("/logs")]
        picture(page, "metrics-task")

        page.goto(f"{run}/plugin/skypilot-run")
        expect(frame.locator("path.trace")).to_have_count(6)
        expect(frame.locator("#budget")).to_contain_text("of $0.50")
        frame.get_by_role("link", name="RATE").click()
        expect(frame.locator(".trials .swatch")).to_have_text(["0", "2", "1"])
        frame.get_by_role("link", name="RATE").click()
        expect(frame.locator(".trials .swatch")).to_have_text(["1", "2", "0"])
        page.reload()
        expect(frame.locator(".trials .swatch")).to_have_text(["1", "2", "0"])
        picture(page, "metrics-run")
        for name, path in (("run", "run/trials/run"), ("task", "task/trials/job/1/run")):
            narrow = log_in(
                browser, web.url, "admin", PASSWORD, viewport={"width": 400, "height": 1300}, color_scheme="dark"
            )
            narrow.goto(f"{web.url}/skypilot/{path}")
            expect(narrow.locator("path.trace").first).to_be_attached()
            assert narrow.evaluate("document.documentElement.scrollWidth") <= 400
            picture(narrow, f"metrics-{name}-narrow")
        assert page.evaluate("window.hacked") is None

        case.release()
        assert case.wait_for_run() == "success"
        [history] = case.xcom("_sky_metrics", index=1)["attempts"].values()
        assert (len(history["recoveries"]), history["curves"][0][1]) == (1, 1)
        assert case.xcom("summary", index=1)["metrics"]["step"] > history["recoveries"][0]
