import tempfile
from pathlib import Path

import pytest

from tests.support.airflow import Airflow
from tests.support.case import Case
from tests.support.postgres import database
from tests.support.web import set_the_scene, web_server


@pytest.fixture(scope="session")
def airflow(tmp_path_factory, sky_sandbox, warm_cluster):
    with database() as url:
        airflow = Airflow(tmp_path_factory.mktemp("airflow"), url, sky_sandbox.status().url, warm_cluster)
        try:
            airflow.up()
            yield airflow
        finally:
            airflow.down()


@pytest.fixture(scope="session")
def new_case(airflow, sky_sandbox, tmp_path_factory):
    root = tmp_path_factory.mktemp("cases")

    def new_case(name, airflow=airflow):
        return Case(name, airflow, sky_sandbox, Path(tempfile.mkdtemp(dir=root)))

    return new_case


@pytest.fixture(scope="module")
def scene(request, new_case):
    with new_case(request.module.__name__.rpartition("test_")[2]) as case:
        with web_server(case.airflow) as case.web:
            set_the_scene(case)
            yield case
        case.release()
        case.wait_for_run()
        case.raw.call("/jobs/pool_down", pool_names=[case.name])
