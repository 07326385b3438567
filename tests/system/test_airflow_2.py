"""One DAG on Airflow 2.11, which has no Task SDK. `make test-versions` runs more on each release."""


def test_a_deferred_job_a_function_and_a_sensor(run_airflow, new_case):
    with run_airflow("2.11") as airflow, new_case("on_airflow_2", airflow) as case:
        case.start_dag("""
            job = SkyJobOperator(task_id="job", spec="run: echo hello; echo ::sky-result::20", deferrable=True)

            @task.sky
            def double(number):
                return 2 * number

            double(job.output["result"])
            SkyJobStatusSensor(task_id="sensor", job_id=job.output["job_id"], poke_interval=1)
            SkyClusterJobOperator(task_id="fails", cluster="warm", spec="run: exit 3")
        """)
        assert case.wait_for_run() == "failed"
        assert [case.state(it) for it in ("job", "double", "sensor", "fails")] == [*["success"] * 3, "failed"]
        assert (case.output(), case.xcom(task="double"), case.xcom("exit_codes", "fails")) == (["hello"], 40, [3])
        assert "HTTP Request:" not in case.log(None)  # httpx's own line has the URL's query, which may be a signature
