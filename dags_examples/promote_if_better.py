"""A job reports its accuracy on a line of its output, and the DAG promotes the model if that beats production's."""

from __future__ import annotations

from airflow.providers.common.compat.sdk import DAG, task

from airflow_sky.operators import SkyJobOperator

with DAG("sky_promote_if_better", schedule=None, params={"production": 0.9}, doc_md=__doc__, tags=["skypilot"]):
    evaluate = SkyJobOperator(
        task_id="evaluate",
        spec="""
            run: |
              echo "scoring 10000 examples"
              echo '::sky-result::{"accuracy": 0.93, "model": "s3://models/candidate"}'
        """,
        deferrable=True,
        poll_interval=5,
    )

    @task.branch
    def compare(result, params):
        return "promote" if result["accuracy"] > params["production"] else "keep"

    @task
    def promote(result):
        print(f"{result['model']} goes to production.")

    @task
    def keep():
        print("Production stays as it is.")

    compare(evaluate.output["result"]) >> [promote(evaluate.output["result"]), keep()]
