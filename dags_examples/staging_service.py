"""Bring a service up for one DAG run, send it a request, and take it down whatever happens."""

from __future__ import annotations

import httpx
from airflow.providers.common.compat.sdk import DAG, task

from airflow_sky.operators import SkyServiceApplyOperator, SkyServiceDownOperator
from airflow_sky.sensors import SkyServiceSensor

SPEC = """
service:
  readiness_probe: /
  replicas: 1
resources:
  ports: 8080
run: |
  echo -n hello > index.html
  python3 -m http.server 8080
"""

with DAG("sky_staging_service", schedule=None, max_active_runs=1, doc_md=__doc__, tags=["skypilot"]):
    up = SkyServiceApplyOperator(task_id="up", service="staging", spec=SPEC, deferrable=True, poll_interval=5)
    down = SkyServiceDownOperator(task_id="down", service="staging")
    # `up` has already waited. A sensor is how a task of another DAG finds the service.
    ready = SkyServiceSensor(task_id="ready", service="staging", deferrable=True, poke_interval=5)

    @task
    def ask(service):
        return httpx.get(service["endpoint"], timeout=60).raise_for_status().text

    up >> ready
    ask(ready.output) >> down.as_teardown(setups=up)
