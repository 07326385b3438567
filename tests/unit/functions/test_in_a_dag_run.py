"""Airflow's own runner splits, and maps over, collections that are in their written form."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.environments import PROJECT
from tests.support.functions import write

DAG = """
    from collections import Counter
    from airflow.sdk import DAG, task
    with DAG("counts") as dag:
        @task.sky
        def count() -> dict[int, Counter]:
            raise NotImplementedError
        @task.sky
        def sizes():
            raise NotImplementedError
        @task
        def show(value):
            return repr(value)
        @task
        def report(*shown):
            return [it if isinstance(it, str) else list(it) for it in shown]
        counts = count()
        report(show(counts), show(counts["1"]), show.expand(value=counts), show.expand(value=sizes()))
"""
TEST = """
    from collections import Counter
    pytest_plugins = ["airflow_sky.testing"]
    def test_it(sky_fake):
        from counts import dag
        sky_fake.script("count", result={1: Counter("a"), 2: None})
        sky_fake.script("sizes", result=range(5, 7))
        assert dag.test().get_task_instance("report").xcom_pull("report") == [
            "{1: Counter({'a': 1}), 2: None}",
            "Counter({'a': 1})",
            ["(1, Counter({'a': 1}))", "(2, None)"],
            ["5", "6"],
        ]
"""


@pytest.mark.full
def test_multiple_outputs_and_mapping(tmp_path):
    write(tmp_path, {"dags/counts.py": DAG, "test_counts.py": TEST})
    env = os.environ | {"AIRFLOW_HOME": str(tmp_path), "AIRFLOW__CORE__LOAD_EXAMPLES": "0"}
    env["PYTHONPATH"] = os.pathsep.join([str(PROJECT), "dags"])
    for name, *arguments in (["airflow", "db", "migrate"], ["pytest", "-q", "test_counts.py"]):
        command = [Path(sys.executable).with_name(name), *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-9000:] + done.stderr[-3000:]
    assert "1 passed" in done.stdout
