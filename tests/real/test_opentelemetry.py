"""The metrics reach a collector through Airflow's own OpenTelemetry exporter."""

import os
import subprocess
import sys

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from tests.support.proxy import Proxy

SEND = """
from airflow_sky.compat import TaskKey
from airflow_sky.jobs.account import Account
from airflow_sky.jobs.cost.charges import Cost
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.snapshot import JobSnapshot
from airflow_sky.airflow_api import metrics
from tests.support.jobs import job

seen = JobSnapshot.of(job("SUCCEEDED"), JobHandle([7], "train", 95.0, sent_at=80.0))
metrics.count_endings(Account([seen], Cost(0.25, False, 480.0)), TaskKey("nightly", "run", "train", -1))
"""


@pytest.mark.full
def test_an_ending_arrives_with_its_tags_and_its_cents(request):
    collector, bodies = Proxy(), []
    request.addfinalizer(collector.close)
    collector.on("/v1/metrics", lambda exchange: (bodies.append(exchange.body), exchange.reply(200, b"")))
    env = {"AIRFLOW__METRICS__OTEL_ON": "True", "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
    env |= {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf"}
    subprocess.run([sys.executable, "-c", SEND], env=os.environ | env, check=True, cwd=request.config.rootpath)
    [resource] = ExportMetricsServiceRequest.FromString(bodies[-1]).resource_metrics
    sent = {
        it.name.removeprefix("airflow.skypilot.jobs."): it for scope in resource.scope_metrics for it in scope.metrics
    }
    assert {"ended.succeeded", "queue_time", "run_time", "accelerator_seconds", "cost"} <= set(sent)
    [point] = sent["cost"].sum.data_points
    assert point.as_double == 0.25
    assert {it.key: it.value.string_value for it in point.attributes} == {"dag_id": "nightly", "task_id": "train"}
