"""A pytest fixture for testing DAGs on a real SkyPilot. Add ``pytest_plugins = ["airflow_sky.testing"]``."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator

import pytest

from airflow_sky.sandbox import Sandbox

__all__ = ["sky_sandbox"]


@pytest.fixture(scope="session")
def sky_sandbox(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Sandbox]:
    """A sandbox for the whole test run, with the connection ``skypilot_default`` pointing at it and its store.

    The variable ``AIRFLOW_SKY_SANDBOX_VERSION`` chooses its SkyPilot. All tests share it, so a test that calls
    ``set`` must undo that.
    """
    sandbox = Sandbox(tmp_path_factory.mktemp("sky"))
    version = os.environ.get("AIRFLOW_SKY_SANDBOX_VERSION") or None
    try:
        status = sandbox.up(port=0, sky_version=version)
        connection = {"conn_type": "skypilot", "host": status.url, "extra": {"store": status.store}}
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("AIRFLOW_CONN_SKYPILOT_DEFAULT", json.dumps(connection))
            yield sandbox
    finally:
        sandbox.down()
