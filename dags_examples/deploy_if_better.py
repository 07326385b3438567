"""Train a model and score it. If it beats the one that is being served, deploy it and send it a test request."""

from __future__ import annotations

from pathlib import Path

import httpx
from airflow.providers.common.compat.sdk import DAG, Variable, task

from airflow_sky.operators import SkyJobOperator, SkyServiceApplyOperator

BEST = "classifier_accuracy"  # the Variable with the accuracy of the model that is being served

with DAG(
    "sky_deploy_if_better",
    schedule=None,
    max_active_runs=1,
    default_args={"poll_interval": 3, "deferrable": True},
    doc_md=__doc__,
    tags=["skypilot"],
):
    preprocess = SkyJobOperator(
        task_id="preprocess",
        yaml_file="tasks/preprocess.yaml",
        envs={"RUN": "{{ run_id }}"},
        outputs={"data": "~/data"},
    )
    data = {"~/data": preprocess.output["outputs.data"]}
    train = SkyJobOperator(
        task_id="train", yaml_file="tasks/fit.yaml", inputs=data, outputs={"model": "~/model.joblib"}, cache="v1"
    )
    model = {"~/model.joblib": train.output["outputs.model"]}
    deploy = SkyServiceApplyOperator(task_id="deploy", service="classifier", yaml_file="tasks/serve.yaml", inputs=model)

    @task.sky(requirements=["scikit-learn==1.7.*"], inputs=data | model)
    def evaluate():
        import joblib
        import numpy

        rows = numpy.loadtxt(Path.home() / "data/test.csv", delimiter=",")
        return float(joblib.load(Path.home() / "model.joblib").score(rows[:, :2], rows[:, 2]))

    @task.short_circuit
    def is_better(accuracy):
        return accuracy > float(Variable.get(BEST, 0))

    @task
    def try_it(endpoint, accuracy):
        labels = httpx.post(endpoint, json=[[0.9, 0.9], [0, 0]], timeout=60).raise_for_status().json()
        Variable.set(BEST, str(accuracy))
        return labels

    accuracy = evaluate()
    is_better(accuracy) >> deploy
    try_it(deploy.output["endpoint"], accuracy)
