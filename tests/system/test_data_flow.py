"""Results and @task.sky, in a real Airflow."""

import json
from pathlib import Path

import pytest

from tests.support.waiting import wait_for

pytestmark = [pytest.mark.full, pytest.mark.side_by_side]


def test_a_deferred_result_stays_out_of_the_log(case):
    case.start(spec={"run": """set -x; echo '::sky-result::{"z": 1e22, "a": "found-it"}'"""}, deferrable=True)
    assert case.wait_for_end() == "success"
    assert case.xcom("result") == case.xcom()["result"] == {"z": 1e22, "a": "found-it"}
    assert "found-it" not in str(case.records())


def test_functions(case):
    case.start_dag("""
        @task.sky(deferrable=True)
        def total(numbers, run_id, params) -> dict:
            return {"sum": sum(numbers), "job_id": run_id, "params": params}

        @task.sky
        def job():
            def down(n):
                return eval("down(n - 1)", {"down": down, "n": n}) if n else 1 / 0
            return down(20)

        @task.sky(retries=2)
        def outsider():
            return Variable.get("limit")

        @task.sky(retries=2)
        def unfit():
            return [0.25, object()]

        found = total(task(lambda n: n * 2, task_id="double").expand(n=[1, 2]))
        task(lambda n: n + 1, task_id="after")(found["sum"])
        job(), outsider(), unfit()
    """, params={"p": 1})  # fmt: skip
    case.wait_for_run()
    assert case.xcom(task="total") == {"sum": 6, "job_id": "run", "params": {"p": 1}}
    assert (case.xcom(task="after"), case.xcom("job_id", "total")) == (7, "run")

    source = (case.airflow.dags / f"{case.name}.py").read_text().splitlines()
    line = source.index("        return down(20)") + 1
    assert f'{case.name}.py", line {line}, in job\n    return down(20)' in case.error()
    assert case.error().endswith("ZeroDivisionError: division by zero")
    for name, cause in (("outsider", "a job has no Airflow"), ("unfit", "return value[1] is of type object")):
        assert (case.state(name), case.column("try_number", name), cause in case.error(name)) == ("failed", 1, True)
    assert sorted(job["owner"]["task_id"] for job in case.jobs()) == ["job", "total", "unfit"]


def test_files_go_from_mapped_tasks_to_a_function_an_ordinary_task_and_an_asset(case):
    (store := case.airflow.home / "store").mkdir(exist_ok=True)
    extra = json.dumps({"store": f"file://{store}"})
    case.connect(f"{case.name}_store", conn_type="skypilot", host=case.proxy.url, extra=extra)
    case.start_dag(f"""
        from airflow.providers.common.compat.sdk import Asset, ObjectStoragePath

        shards = SkyClusterJobOperator.partial(
            task_id="shard", cluster="warm", spec={{"run": "echo $N > ~/n"}}, outputs={{"n": "~/n"}},
            sky_conn_id="{case.name}_store",
        ).expand(envs=[{{"N": 2}}, {{"N": 3}}])

        @task.sky(
            inputs={{"parts": shards.output["outputs.n"]}}, outputs={{"sum": "sum.txt"}}, cache="v1", deferrable=True,
            outlets=[Asset("{case.name}")], sky_conn_id="{case.name}_store",
        )
        def job():
            from pathlib import Path
            numbers = [int(path.read_text()) for path in sorted(Path("parts").iterdir())]
            Path("sum.txt").write_text(str(sum(numbers)))
            return numbers

        task(lambda url: ObjectStoragePath(url).read_text(), task_id="read")(job()["outputs.sum"])
    """)
    assert case.wait_for_run() == "success"
    assert (case.xcom(), case.xcom(task="read")) == ([2, 3], "5")
    first = case.xcom("outputs.sum")
    table = "asset_event" if case.airflow.version >= (3, 0) else "dataset_event"
    [(extra,)] = case.airflow.sql(f"SELECT extra FROM {table} WHERE source_dag_id = %s", case.name)
    assert extra == {"outputs": {"sum": first}}
    case.clear()
    wait_for(lambda: case.column("try_number") == 2 and case.state() == "success", "the second try", 400, 1)
    assert ("the task was cleared" in case.log(), case.xcom("outputs.sum") != first) == (True, True)


def test_airflow_tasks_test_leaves_a_published_output_as_it_is(case):
    case.start(spec={"run": "printf good > ~/model"}, outputs={"model": "~/model"}, sky_conn_id="skypilot_default")
    assert case.wait_for_run() == "success"
    published = Path(case.xcom("outputs.model").removeprefix("file://"))
    dag = case.airflow.dags / f"{case.name}.py"
    dag.write_text(dag.read_text().replace("printf good", "printf junk"))

    case.airflow.command("tasks", "test", case.name, "job", case.run_id)

    models = {path: path.read_text() for path in published.parents[2].rglob("model")}
    assert (models.pop(published), list(models.values())) == ("good", ["junk"])
