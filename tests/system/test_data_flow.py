"""Results and @task.sky, in a real Airflow."""

import pytest

pytestmark = [pytest.mark.full, pytest.mark.side_by_side]


def test_a_deferred_result_stays_out_of_the_log(case):
    case.start(spec={"run": """set -x; echo '::sky-result::{"z": 1e22, "a": "found-it"}'"""}, deferrable=True)
    assert case.wait_for_end() == "success"
    assert case.xcom("result") == case.xcom()["result"] == {"z": 1e22, "a": "found-it"}
    assert "found-it" not in str(case.records())


def test_functions(case):
    case.start_dag("""
        LIMIT = 3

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
            return LIMIT

        @task.sky(retries=2)
        def unfit():
            return {1, 2}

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
    for name, cause in (("outsider", "uses LIMIT from outside"), ("unfit", "return value is of type set")):
        assert (case.state(name), case.column("try_number", name), cause in case.error(name)) == ("failed", 1, True)
    assert sorted(job["owner"]["task_id"] for job in case.jobs()) == ["job", "total", "unfit"]
