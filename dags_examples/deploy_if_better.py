"""Train a model and score it. If it beats the last one, check it and deploy it. A second DAG rolls back."""

from __future__ import annotations

from pathlib import Path

import httpx
from airflow.providers.common.compat.sdk import DAG, Param, Variable, task

from airflow_sky.operators import SkyJobOperator, SkyServiceApplyOperator, SkyServiceRollbackOperator

BEST = "classifier_accuracy"  # the Variable with the accuracy of the last model that was deployed


def smoke(endpoint):
    """Ask the candidate about a point outside the circle, and one inside."""
    assert httpx.post(endpoint, json=[[0.9, 0.9], [0, 0]], timeout=60).raise_for_status().json() == [0, 1]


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
    deploy = SkyServiceApplyOperator(
        task_id="deploy", service="classifier", yaml_file="tasks/serve.yaml", inputs=model, check=smoke
    )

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
    def remember(accuracy):
        Variable.set(BEST, str(accuracy))

    accuracy = evaluate()
    # On Airflow 3.1 and later, an ApprovalOperator goes before the deploy.
    is_better(accuracy) >> deploy >> remember(accuracy)

with DAG("sky_roll_back", schedule=None, params={"version": Param(None, type=["null", "integer"])}, tags=["skypilot"]):
    SkyServiceRollbackOperator(task_id="roll_back", service="classifier", to_version="{{ params.version }}")
