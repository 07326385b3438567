"""A Python function runs as a managed job for each learning rate, and a plain task picks the best."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass

from airflow.providers.common.compat.sdk import DAG, task

STEPS = 20


@dataclass
class Fit:
    rate: float
    loss: float


def loss_after(rate: float, steps: int) -> float:
    return math.exp(-rate * steps)


with DAG("sky_python_functions", schedule=None, doc_md=__doc__, tags=["skypilot"]):

    @task
    def rates():
        return [0.1, 0.01]

    # The constant, the class and the helper go to the job with the function.
    @task.sky(sky_resources={"accelerators": "L4"}, deferrable=True, poll_interval=5)
    def fit(rate: float) -> Fit:
        found = Fit(rate, loss_after(rate, STEPS))
        logging.info("rate %s: loss %.3f", rate, found.loss)
        return found

    @task
    def best(fits):
        return min(fits, key=lambda it: it.loss).rate

    best(fit.expand(rate=rates()))
