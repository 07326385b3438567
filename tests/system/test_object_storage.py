"""An Airflow that keeps its logs in S3, and every XCom in an object store."""

import json
import shutil
import signal
from contextlib import ExitStack

import boto3
import pytest
from moto.server import ThreadedMotoServer

from tests.support.airflow import Airflow
from tests.support.case import Case
from tests.support.postgres import database
from tests.support.waiting import free_port, wait_for

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]
KEYS = {"aws_access_key_id": "a-key", "aws_secret_access_key": "a-secret-key", "region_name": "us-east-1"}


@pytest.fixture
def case(sky_sandbox, warm_cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    s3 = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    with database() as url, ExitStack() as stack:
        s3.start()
        stack.callback(s3.stop)
        extra = {"endpoint_url": f"http://127.0.0.1:{port}", **KEYS}
        airflow = Airflow(tmp_path, url, sky_sandbox.status().url, warm_cluster)
        airflow.env |= {
            "AIRFLOW_CONN_LOGS": json.dumps({"conn_type": "aws", "extra": extra}),
            "AIRFLOW__LOGGING__REMOTE_LOGGING": "True",
            "AIRFLOW__LOGGING__REMOTE_LOG_CONN_ID": "logs",
            "AIRFLOW__LOGGING__REMOTE_BASE_LOG_FOLDER": "s3://logs/airflow",
            "AIRFLOW__CORE__XCOM_BACKEND": "airflow.providers.common.io.xcom.backend.XComObjectStorageBackend",
            "AIRFLOW__COMMON_IO__XCOM_OBJECTSTORAGE_PATH": f"file://{tmp_path}/xcoms",
            "AIRFLOW__COMMON_IO__XCOM_OBJECTSTORAGE_THRESHOLD": "0",
        }
        bucket = boto3.resource("s3", **extra).create_bucket(Bucket="logs")
        stack.callback(airflow.down)
        airflow.up()
        (tmp_path / "case").mkdir()
        with Case("stored", airflow, sky_sandbox, tmp_path / "case") as case:
            case.bucket = bucket
            yield case


def uploaded(case):
    texts = (it.get()["Body"].read().decode() for it in case.bucket.objects.all())
    events = [json.loads(line)["event"] for text in texts for line in text.splitlines() if line.startswith("{")]
    return {line.partition(") ")[2] for event in events for line in event.splitlines() if "pid=" in line}


def test_no_line_is_lost_with_a_triggerer_and_no_object_is_left_for_a_cursor(case):
    def wait_for_line(line):
        wait_for(lambda: line in case.output(), f"line {line}", 400, 1)

    count = f"n=$(wc -l < {case.folder}/runs); for i in $(seq 20); do echo $n.$i; sleep 0.3; done"
    case.start(spec={"run": case.script(count, "echo ::sky-result::7", hold=True)}, deferrable=True)
    wait_for_line("1.20")
    [cluster] = [name for name in case.sandbox.status().clusters if name.startswith("stored-")]
    case.sandbox.preempt(cluster)
    wait_for(lambda: "1.20" in uploaded(case), "the first trigger's log in the bucket", 400, 2)
    wait_for(lambda: "2.20" in {*case.output(), *uploaded(case)}, "the recovered job's lines", 400, 2)
    # Airflow empties a local log that it has uploaded, so what is there now is the second trigger's.
    wait_for(lambda: "is RUNNING" in case.log() and case.state() == "deferred", "the second trigger", 400, 1)
    case.airflow.stop("triggerer", signal.SIGKILL)
    shutil.rmtree(case.airflow.home / "logs" / "dag_id=stored")  # its disk goes with it
    case.airflow.start("triggerer")
    wait_for(lambda: "is RUNNING" in case.log(), "the next triggerer", 400, 1)
    case.release()
    assert case.wait_for_end() == "success"
    expected = {f"{attempt}.{number}" for attempt in (1, 2) for number in range(1, 21)}
    wait_for(lambda: uploaded(case) >= expected, "every line in the bucket", 60, 2)

    stored = [json.loads(path.read_text()) for path in (case.airflow.home / "xcoms").rglob("*") if path.is_file()]
    [returned] = [value for value in stored if isinstance(value, dict) and "job_id" in value]
    # Besides each of its keys, there are the dict itself, the early job_id, the results, and two summaries.
    assert (returned["result"], len(stored)) == (7, len(returned) + 5)
    assert case.xcom("_sky_link") == returned["url"]
    assert case.xcom("_sky_job")["ending"]["job"]["job_id"] == returned["job_id"]
