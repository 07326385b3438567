"""`sky_fake` under a real `dag.test()`, in a user's own test run. The first test is the manual's."""

import re

from tests.support.environments import PROJECT
from tests.support.users_tests import run_users_tests

DAG = """
    from datetime import timedelta
    from airflow.sdk import DAG, ObjectStoragePath, task
    from airflow_sky.operators import SkyJobOperator
    with DAG("nightly", default_args={"retry_delay": timedelta(0), "max_cost": 50}) as dag:
        train = SkyJobOperator(
            task_id="train", spec={"run": "fit", "workdir": "code"}, sky_resources={"accelerators": "H100:8"},
            outputs={"model": "~/m"}, retries=1, secrets={"KEY": "{{ var.value.key }}"}, envs={"RUN": "{{ run_id }}"},
        )
        score = SkyJobOperator(
            task_id="score", spec="run: x",
            sky_pool="gpus", inputs={"m": train.output["outputs.model"]}, deferrable=True
        )
        @task.sky
        def shard(number):
            return [number, "real"]
        @task
        def report(shards, model):
            return [list(shards), ObjectStoragePath(model).read_text()]
        report(shard.expand(number=[1, 2]), train.output["outputs.model"])
"""
MORE = """
def test_what_tasks_launch_and_get(sky_fake):
    import sys
    from nightly import dag

    sky_fake.script("train", outputs={"model": "weights"})
    sky_fake.script("shard", result="any")
    sky_fake.script("shard", result="second", map_index=1)
    sky_fake.script("score", exit_code=2)
    run = dag.test()
    assert {it.task_id for it in run.get_task_instances() if it.state != "success"} == {"score"}
    assert run.get_task_instance("report").xcom_pull("report") == [["any", "second"], "weights"]
    train = sky_fake.launch_of("train")
    assert (train.envs, train.stages[0]["secrets"]) == ({"RUN": run.run_id}, {"KEY": "***"})
    assert [it.rpartition("/")[2] for it in train.files] == ["fit.py"]
    assert list(sky_fake.launch_of("score").inputs.values())[0].startswith(f"file://{sky_fake.store}")
    assert (len(sky_fake.launches), "airflow_sky.sandbox" in sys.modules) == (4, False)


def test_a_function_is_seen_skipped_and_run(sky_fake):
    from nightly import dag

    sky_fake.script("shard", skip=True, map_index=0)
    sky_fake.script("shard", run=True, map_index=1)
    run = dag.test()
    assert [run.get_task_instance("shard", map_index=it).state for it in (0, 1)] == ["skipped", "success"]
    assert run.get_task_instance("shard", map_index=1).xcom_pull("shard", map_indexes=1) == [2, "real"]
    assert sky_fake.launch_of("shard", 1).arguments == {"number": 2}
"""


def test_a_users_own_tests(tmp_path):
    manual = re.search(r"(?s)```python\n(pytest_plugins.*?)```", (PROJECT / "docs/write/testing.md").read_text())[1]
    files = {"dags/nightly.py": DAG, "dags/code/fit.py": "", "test_nightly.py": manual + MORE}
    assert "3 passed" in run_users_tests(tmp_path, files, AIRFLOW_VAR_KEY="hidden")
