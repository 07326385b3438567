import os

import pytest

from tests.kubernetes.case import Case
from tests.kubernetes.rig import layout
from tests.kubernetes.rig.control import Rig
from tests.stock.rig.control import PATIENCE
from tests.support.tasks import keep_xcoms_here


def pytest_collection_modifyitems(items):
    for item in (it for it in items if it.path.parent.name == "kubernetes"):
        item.add_marker(pytest.mark.timeout(3 * PATIENCE))


@pytest.fixture(scope="session")
def rig():
    if not os.path.ismount(layout.BIN.parent):
        pytest.exit("These tests need their rig. Run `make test-kubernetes`.", returncode=2)
    with pytest.MonkeyPatch.context() as patch:
        keep_xcoms_here(patch.setattr)
        patch.setenv("AIRFLOW__SKYPILOT__DEPLOYMENT", "kubernetes")
        yield Rig()


@pytest.fixture(scope="module")
def new_case(rig):
    return lambda title: Case(title, rig)
