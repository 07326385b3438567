"""A Python function runs as a managed job for each learning rate, and a plain task picks the best."""

from __future__ import annotations

from airflow.providers.common.compat.sdk import DAG, task

with DAG("sky_python_functions", schedule=None, doc_md=__doc__, tags=["skypilot"]):

    @task
    def rates():
        return [0.1, 0.01]

    @task.sky(sky_resources={"accelerators": "L4"}, deferrable=True, poll_interval=5)
    def fit(rate: float, steps: int) -> dict:
        import math  # only the function's own source goes to the job

        loss = math.exp(-rate * steps)
        print(f"rate {rate}: loss {loss:.3f}")
        return {"rate": rate, "loss": loss}

    @task
    def best(fits):
        return min(fits, key=lambda it: it["loss"])["rate"]

    best(fit.partial(steps=20).expand(rate=rates()))
