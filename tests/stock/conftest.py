import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.stock.case import Case
from tests.stock.rig import control
from tests.support.tasks import keep_xcoms_here

# In this order the jobs controller is started once, and stopped once. Services come before it, as the API servers of
# two controllers would want the same port.
ORDER = (
    *("services", "no_controller", "managed_jobs", "store", "functions", "limits", "clusters", "airflow"),
    *("busy_controller", "stopped_controller", "slow_cloud"),
)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: ORDER.index(item.path.stem.removeprefix("test_")) if _is_ours(item) else -1)
    for item in filter(_is_ours, items):
        item.add_marker(pytest.mark.timeout(3 * control.PATIENCE))


def _is_ours(item):
    return item.path.parent.name == "stock"


@pytest.fixture(scope="session")
def rig():
    if not control.is_here():
        pytest.exit("These tests need their rig. Run `make test-stock`.", returncode=2)
    with pytest.MonkeyPatch.context() as patch:
        keep_xcoms_here(patch.setattr)
        patch.setenv("AIRFLOW__SKYPILOT__DEPLOYMENT", "stock")
        yield control.Rig()


@pytest.fixture(scope="session", autouse=True)
def _start_the_long_launch_first(request):
    if any("long_launch" in item.fixturenames for item in request.session.items):
        request.getfixturevalue("long_launch")


@pytest.fixture(scope="session")
def long_launch(rig, tmp_path_factory):
    """Two tasks whose machines take 25 minutes. They are another deployment's, so that no reaper here lists them."""
    output = tmp_path_factory.mktemp("long_launch") / "output"
    with Case("the long launch", rig) as case, output.open("w") as file:
        rig.cloud.delay(case.name, 25 * 60)
        connection = os.environ[f"AIRFLOW_CONN_{case.conn_id.upper()}"]
        env = os.environ | {"AIRFLOW_CONN_SKYPILOT_DEFAULT": connection, "AIRFLOW__SKYPILOT__DEPLOYMENT": "slow"}
        process = subprocess.Popen([sys.executable, "-m", "tests.stock.long_launch", case.name], env=env, stdout=file)
        yield SimpleNamespace(name=case.name, proxy=case.proxy, process=process, output=output)
        process.kill()


@pytest.fixture(scope="session")
def warm(rig):
    """The name of a running cluster of two nodes."""
    if rig.status("warm") != "UP":
        rig.raw.call("/launch", task="num_nodes: 2\nrun: 'true'", cluster_name="warm")
    return "warm"


@pytest.fixture
def alone(request, rig):
    """The case of a test that changes what all share, and so cannot run beside others."""
    with Case(request.node.name, rig) as case:
        yield case
        print("\n".join(line[:400] for line in case.log.lines[-60:]))  # pytest shows it if the test has failed
