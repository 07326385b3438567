import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.airflow import Airflow, version_in
from tests.support.airflow2 import Airflow2
from tests.support.case import Case
from tests.support.environments import environment
from tests.support.postgres import database
from tests.support.web import set_the_scene, web_server


@pytest.fixture(scope="session")
def run_airflow(tmp_path_factory, sky_sandbox, warm_cluster):
    """Runs an Airflow for a block: that of a recipe, or with None the tests' own."""

    @contextmanager
    def run_airflow(recipe):
        programs = environment(recipe, tmp_path_factory.mktemp("env"))
        kind = Airflow if version_in(programs) >= (3, 0) else Airflow2
        with database() as url:
            home = tmp_path_factory.mktemp("airflow")
            airflow = kind(home, url, sky_sandbox.status().url, warm_cluster, programs=programs)
            try:
                airflow.up()
                yield airflow
            finally:
                airflow.down()

    return run_airflow


@pytest.fixture(scope="session")
def airflow(run_airflow):
    with run_airflow(os.environ.get("AIRFLOW_SKY_TEST_AIRFLOW")) as airflow:
        yield airflow


@pytest.fixture(scope="session")
def new_case(airflow, sky_sandbox, tmp_path_factory):
    root = tmp_path_factory.mktemp("cases")

    def new_case(name, airflow=airflow):
        return Case(name, airflow, sky_sandbox, Path(tempfile.mkdtemp(dir=root)))

    return new_case


@pytest.fixture(scope="module")
def scene(request, airflow, new_case):
    if airflow.version < (3, 1):
        pytest.skip("the pages need Airflow 3.1")
    with new_case(request.module.__name__.rpartition("test_")[2]) as case:
        with web_server(case.airflow, case.name) as case.web:
            set_the_scene(case)
            yield case
        case.release()
        case.wait_for_run()
        case.raw.call("/jobs/pool_down", pool_names=[case.name])
        case.raw.call("/down", cluster_name=case.name)
