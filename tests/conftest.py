"""Keeps the tests away from the user's own Airflow. This runs before anything imports it."""

import atexit
import json
import os
import shutil
import tempfile

import pytest

from tests.support.raw import Raw
from tests.support.stores import NO_METADATA
from tests.support.virtual_time import Recorder

for name in [name for name in os.environ if name.startswith(("AIRFLOW__", "AIRFLOW_CONN_", "AIRFLOW_VAR_"))]:
    del os.environ[name]
os.environ.pop("AIRFLOW_CONFIG", None)
os.environ["AIRFLOW_HOME"] = tempfile.mkdtemp(prefix="airflow-sky-tests-")
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"  # its handlers can crash a child that is started as another user
os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1,localhost"
os.environ |= NO_METADATA
atexit.register(shutil.rmtree, os.environ["AIRFLOW_HOME"], ignore_errors=True)

pytest_plugins = ["airflow_sky.testing", "tests.support.side_by_side"]


@pytest.fixture
def connect(monkeypatch):
    """Define an Airflow connection for this test."""
    return lambda conn_id, **fields: monkeypatch.setenv(f"AIRFLOW_CONN_{conn_id.upper()}", json.dumps(fields))


@pytest.fixture(scope="session")
def warm_cluster(sky_sandbox):
    """The address of the skylet of a running cluster, which is called `warm`."""
    Raw(sky_sandbox.status().url).call("/launch", task="name: idle", cluster_name="warm")
    return sky_sandbox.status().clusters["warm"]


@pytest.fixture
def logged():
    """Call it with a hook or an operator, and it records what that logs."""
    return Recorder()
