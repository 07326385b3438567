import pytest

from airflow_sky.sandbox import Sandbox


@pytest.fixture(scope="session")
def sky_sandbox(tmp_path_factory):
    box = Sandbox(tmp_path_factory.mktemp("sandbox"))
    try:
        box.up(port=0)
        yield box
    finally:
        box.down()
