"""A sweep over learning rates that stops bad trials, within one budget. A rerun launches only the changed trials."""

from __future__ import annotations

import time

from airflow.providers.common.compat.sdk import DAG, task

from airflow_sky import log_metrics

EPOCHS = 60

with DAG(
    "sky_sweep",
    schedule=None,
    params={"rates": [0.01, 0.003, 0.001, 0.0001, 0.00001]},
    default_args={"max_run_cost": 20},
    doc_md=__doc__,
    tags=["skypilot"],
):

    @task
    def grid(params):
        return params["rates"]

    @task.sky(
        sky_resources={"accelerators": "L4"},
        requirements=["scikit-learn"],
        stop_early={"metric": "loss", "mode": "min", "after": 3},
        cache="v1",
        deferrable=True,
        poll_interval=5,
    )
    def trial(rate):
        from sklearn import datasets, metrics, neural_network

        images, digits = datasets.load_digits(return_X_y=True)
        train, test = (images[::2] / 16, digits[::2]), (images[1::2] / 16, digits[1::2])
        model = neural_network.MLPClassifier(learning_rate_init=rate, random_state=0)
        for epoch in range(1, EPOCHS + 1):
            model.partial_fit(*train, classes=range(10))
            loss = metrics.log_loss(test[1], model.predict_proba(test[0]))
            log_metrics(step=epoch, loss=loss, accuracy=model.score(*test))
            time.sleep(1.5)  # a real epoch takes longer

    # A stopped trial is skipped, which by default would skip this task too.
    @task(trigger_rule="all_done")
    def best(summaries):
        finished = [it for it in summaries if it["status"] == "SUCCEEDED"]
        return min(finished, key=lambda it: it["metrics"]["loss"])["arguments"]["rate"]

    best(trial.expand(rate=grid())["summary"])
