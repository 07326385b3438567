"""What `stop_early` saves in a real sweep, how far 40 jobs overshoot `max_run_cost`, and a million points in a tab.

All run on a real scheduler. The sweep's baseline is the same sweep without `stop_early`. Each trial trains a
scikit-learn network on the digits, and its epochs are padded to three seconds, since 24 at once would otherwise only
compete for this machine's cores.
"""

import argparse
import json
import os
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
from _common import sandbox, scheduler, scratch, sized, spread

POOL, HOURLY = "bench", 0.9
SWEEP = """
import time
from airflow_sky import log_metrics

@task.sky(task_id="job", sky_pool={pool!r}, sky_resources={{"accelerators": "L4:1"}}, deferrable=True,
          poll_interval=15, stop_early={rule!r}, max_run_cost=2, envs={{"OMP_NUM_THREADS": 1}})
def trial(rate, width, alpha):
    from sklearn import datasets, metrics, neural_network

    images, digits = datasets.load_digits(return_X_y=True)
    train, test = (images[::2] / 16, digits[::2]), (images[1::2] / 16, digits[1::2])
    model = neural_network.MLPClassifier([width], alpha=alpha, learning_rate_init=rate, batch_size=32, random_state=0)
    for epoch in range(1, {epochs} + 1):
        model.partial_fit(*train, classes=range(10))
        loss = metrics.log_loss(test[1], model.predict_proba(test[0]))
        log_metrics(step=epoch, loss=loss, accuracy=model.score(*test))
        time.sleep(3 - time.time() % 3)

trial.expand(rate={rates}, width=[16, 128], alpha={alphas})
"""
POINTS = r'{printf "::sky-metric::{\"step\": %d, \"loss\": %f}\n", $1, 1 / sqrt($1) + rand() / 10}'
BUDGET = """
SkyJobOperator.partial(
    task_id="job", spec={{"run": "sleep 1800"}}, sky_pool={pool!r}, sky_resources={{"accelerators": "L4:1"}},
    deferrable=True, poll_interval=15, max_run_cost={budget},
).expand(envs=[{{"SHARD": str(n)}} for n in range({jobs})])
"""


def summaries(case):
    rows = case.airflow.sql(
        "SELECT value FROM xcom WHERE dag_id = %s AND key = 'summary' ORDER BY map_index", case.name
    )
    return [case.airflow.xcom_value(value) for (value,) in rows]


def take_pictures(case, folder):
    """The manual's picture of the run's tab."""
    from tests.support.browser import chromium

    with chromium() as browser:
        for theme, width in (("light", 1100), ("dark", 1100), ("light", 400)):
            page = browser.new_page(
                viewport={"width": width, "height": 780}, color_scheme=theme, device_scale_factor=1.5
            )
            page.goto(case.airflow.url)
            page.get_by_role("link", name="Dags").first.wait_for()
            page.goto(f"{case.airflow.url}/skypilot/run/{case.name}/run")
            page.locator("path.trace").first.wait_for(state="attached")
            page.screenshot(path=f"{folder}/sweep-{theme}-{width}.png")


def sweep(new_case):
    sizes = {
        "rates": sized([0.00003, 0.0001, 0.0003, 0.001, 0.003, 0.01], [0.01]),
        "alphas": sized([0.0001, 1.0], [1.0]),
    }
    seconds = {}
    for name, rule in (("stopping", {"metric": "loss", "mode": "min", "after": 3}), ("whole", None)):
        with new_case(name) as case:
            case.start_dag(SWEEP.format(pool=POOL, rule=rule, epochs=sized(80, 2), **sizes), max_active_tasks=64)
            assert case.wait_for_run(1800) == "success"
            trials = summaries(case)
            if rule and (folder := os.environ.get("AIRFLOW_SKY_TEST_SHOTS")):
                take_pictures(case, folder)
        best = min((it for it in trials if it["status"] == "SUCCEEDED"), key=lambda it: it["metrics"]["loss"])
        seconds[name] = sum(it["cost"] for it in trials) / HOURLY * 3600
        steps = sorted(it["stopped"]["step"] for it in trials if it["stopped"])
        print(f"{name}: {len(trials)} trials, {seconds[name]:.0f} s of accelerators, stopped at steps {steps}")
        print(f"  the best is {best['arguments']}, with {best['metrics']}", flush=True)
    print(f"stop_early has used {seconds['stopping'] / seconds['whole']:.0%} of the time")


def budget(new_case):
    jobs, dollars = sized(40, 2), sized(2.0, 0.02)
    with new_case("budget") as case:
        began = time.time()
        case.start_dag(BUDGET.format(pool=POOL, jobs=jobs, budget=dollars), max_active_tasks=64)
        assert case.wait_for_run(1800) == "failed"
        over = (spent := sum(it["cost"] for it in summaries(case))) - dollars
        asked = [it for it in case.proxy.seen if it.route == "/cost_report"]
        print(f"{jobs} jobs have cost ${spent:.3f} of ${dollars:.2f}: {Counter(case.statuses())}")
        print(
            f"  that is {over / (jobs * HOURLY) * 3600:.0f} s of all of them too much, in {time.time() - began:.0f} s"
        )
        print(f"  {len(asked)} cost reports, of which each task reads one for its own summary", flush=True)


def points(new_case):
    from tests.support.waiting import wait_for

    def tab_time(case, step):
        def load():
            began, page = time.perf_counter(), case.airflow.page(f"/skypilot/task/{case.name}/job/-1/run")
            return f"at step {step:,}" in page and time.perf_counter() - began

        wait_for(load, "the chart", 600, 1)
        return spread([1000 * (time.sleep(1) or load()) for _ in range(5)], "ms")

    def reporter_memory():
        found = [
            it for it in psutil.process_iter(["cmdline"]) if " ".join(it.info["cmdline"] or ()).endswith(" metrics 0")
        ]
        return max(it.memory_info().rss for it in found) / 1e6

    for count in (10, sized(1_000_000, 1000)):
        with new_case(f"points{count}") as case:
            script = case.script(f"seq {count} | awk '{POINTS}'", hold=True)
            case.start(spec={"run": script}, sky_pool=POOL, deferrable=True, logs="off")
            print(f"{count:,} points: the tab takes {tab_time(case, count)}, and the node {reporter_memory():.0f} MB")
            case.release()
            assert case.wait_for_run() == "success"
            size = len(json.dumps(case.xcom("_sky_metrics"))) / 1000
            print(f"  after the job's end {tab_time(case, count)}, from an XCom of {size:.1f} kB", flush=True)


def main():
    from tests.support.case import Case
    from tests.support.raw import Raw
    from tests.support.waiting import wait_for

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["sweep", "budget", "points"])
    args, workers = parser.parse_args(), sized(5, 1)
    with scratch() as root, sandbox(root) as box, scheduler(root, box) as airflow:
        spec = {"resources": {"accelerators": "L4:8"}, "setup": "pip install --quiet --no-compile scikit-learn"}
        (raw := Raw(box.status().url)).apply_pool(POOL, pool={"workers": workers}, **spec)
        wait_for(
            lambda: [it["status"] for it in raw.pools(POOL)[0]["replica_info"]] == ["READY"] * workers,
            "workers",
            900,
            2,
        )
        for name in args.parts:
            {"sweep": sweep, "budget": budget, "points": points}[name](
                lambda name: Case(name, airflow, box, Path(tempfile.mkdtemp(dir=root))).with_store()
            )


if __name__ == "__main__":
    main()
