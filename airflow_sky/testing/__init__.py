"""Fixtures for testing DAGs, on a fake SkyPilot or a real one. Add ``pytest_plugins = ["airflow_sky.testing"]``."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

from airflow_sky.testing._fake import FakeLaunch, SkyFake

if TYPE_CHECKING:
    from airflow_sky.sandbox import Sandbox

__all__ = ["FakeLaunch", "SkyFake", "sky_fake", "sky_sandbox"]


@pytest.fixture
def sky_fake(tmp_path_factory: pytest.TempPathFactory) -> Iterator[SkyFake]:
    """A `SkyFake` that answers for every SkyPilot connection during the test. It runs no job unless a script asks."""
    from airflow_sky.connections.gateway import using_gateway
    from airflow_sky.testing._server import FakeGateway

    fake = SkyFake(tmp_path_factory.mktemp("store"))
    with using_gateway(FakeGateway(fake)):
        yield fake
    if unused := fake.unused_scripts():
        warnings.warn(f"sky_fake has a script for {', '.join(unused)}, which launched no job.", stacklevel=1)


@pytest.fixture(scope="session")
def sky_sandbox(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Sandbox]:
    """A sandbox for the whole test run, with the connection ``skypilot_default`` pointing at it and its store.

    The variable ``AIRFLOW_SKY_SANDBOX_VERSION`` chooses its SkyPilot. All tests share it, so a test that calls
    ``set`` must undo that.
    """
    from airflow_sky.sandbox import Sandbox  # it needs the extra `sandbox`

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
