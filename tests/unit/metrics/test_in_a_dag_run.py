"""Metrics, `stop_early` and `max_run_cost` under a real `dag.test()`, as a user would test a sweep."""

from tests.support.users_tests import run_users_tests

DAGS = """
    from airflow.sdk import DAG, task
    from airflow_sky import log_metrics
    from airflow_sky.operators import SkyJobOperator
    import trainer

    GRID = []
    with DAG("sweep") as sweep:
        @task
        def grid():
            return [{"envs": {"RATE": it}} for it in GRID]
        rule = {"metric": "loss", "mode": "min", "after": 2}
        SkyJobOperator.partial(
            task_id="trial", spec="run: fit", stop_early=rule, cache="v1", outputs={"model": "~/m"}, retries=1,
            deferrable=True, poll_interval=0.1,
        ).expand_kwargs(grid())

    defaults = {"max_run_cost": "{{ params.budget }}", "retries": 1}
    with DAG("budget", default_args=defaults, params={"budget": 10}) as budget:
        a, b, c = (SkyJobOperator(task_id=it, spec="run: x", sky_pool="gpus" if it == "b" else None) for it in "abc")
        a >> b >> c

    with DAG("functions") as functions:
        def fit():
            log_metrics(step=1, loss=0.5)
            trainer.fit()
        task.sky(fit, task_id="remote")() >> task(fit, task_id="plain")()
"""
TRAINER = """
    from airflow_sky import log_metrics
    def fit():
        log_metrics({"val/loss": 0.25}, step=2)
        print("::sky-metric::{oops}")
        print("::sky-metric::{again}")
"""
TESTS = """
import dags

pytest_plugins = ["airflow_sky.testing"]


def run_sweep(sky_fake, *rates):
    dags.GRID[:], before = rates, len(sky_fake.launches)
    run = dags.sweep.test()
    trials = [run.get_task_instance("trial", map_index=it) for it in range(len(rates))]
    summaries = [it.xcom_pull("trial", key="summary", map_indexes=it.map_index) for it in trials]
    return [it.state for it in trials], summaries, sorted(int(it.envs["RATE"]) for it in sky_fake.launches[before:])


def test_a_sweep_and_its_reruns(sky_fake):
    for index, floor in enumerate((1, 2, 2, 4)):
        sky_fake.script("trial", map_index=index, metrics=[{"step": it, "loss": floor + 1 / it} for it in (1, 2, 4)])
    states, summaries, launched = run_sweep(sky_fake, 1, 2, 3, 4)
    assert (states, launched) == (["success"] * 3 + ["skipped"], [1, 2, 3, 4])
    assert (summaries[0]["metrics"], summaries[0]["stopped"]) == ({"step": 4, "loss": 1.25}, None)
    stopped = summaries[3]["stopped"]
    assert (summaries[3]["status"], summaries[3]["metrics"]) == ("SKIPPED", {"step": 2, "loss": 4.5})
    assert (stopped["step"], stopped["median"], "worse than 2.5" in stopped["reason"]) == (2, 2.5, True)

    states, again, launched = run_sweep(sky_fake, 1, 2, 3, 4, 5)
    assert (states, launched) == (["success"] * 3 + ["skipped", "success"], [5])
    assert [(it["metrics"], it["stopped"], it["cached"]) for it in again[:4]] == [
        (it["metrics"], it["stopped"], True) for it in summaries
    ]
    states, _, launched = run_sweep(sky_fake, 4)  # the trials that were better have gone
    assert (states, launched) == (["success"], [4])


def test_a_budget(sky_fake):
    sky_fake.script("a", cost=4)
    sky_fake.script("b", cost=7)
    run = dags.budget.test()
    assert [run.get_task_instance(it).state for it in "abc"] == ["success", "success", "failed"]
    assert ([it.task_id for it in sky_fake.launches], run.get_task_instance("c").try_number) == (["a", "b"], 1)
    assert dags.budget.test(run_conf={"budget": 12}).state == "success"  # a run of its own


def test_log_metrics(sky_fake):
    sky_fake.script("remote", run=True)
    run = dags.functions.test()
    assert run.state == "success"
    assert run.get_task_instance("remote").xcom_pull("remote", key="summary")["metrics"] == {
        "step": 2, "loss": 0.5, "val/loss": 0.25
    }
"""


def test_a_users_own_tests(tmp_path):
    files = {"dags/dags.py": DAGS, "dags/trainer.py": TRAINER, "test_dags.py": TESTS}
    assert "3 passed" in run_users_tests(tmp_path, files)
