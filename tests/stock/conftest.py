import pytest

from tests.stock.case import Case
from tests.stock.rig import control
from tests.support.tasks import keep_xcoms_here

# Any order works. In this one the jobs controller is started once, and stopped once.
ORDER = ("no_controller", "managed_jobs", "clusters", "airflow", "busy_controller", "stopped_controller")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: ORDER.index(item.path.stem.removeprefix("test_")) if _is_ours(item) else -1)
    for item in filter(_is_ours, items):
        item.add_marker(pytest.mark.timeout(2 * control.PATIENCE))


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
