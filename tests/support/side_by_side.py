"""Runs `side_by_side` tests in threads, all at once, since each spends its time waiting for servers.

Such a test takes its parameters, and `case`: what the `new_case` fixture makes from the test's name. It starts with the
others of its module. Those of `make test` all start together, in the first module of their tier that has one.
"""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

WIDTH = int(os.environ.get("AIRFLOW_SKY_TEST_WIDTH", "8"))


@pytest.fixture(scope="session")
def _started():
    return {}


@pytest.fixture(scope="module")
def case(request, new_case, _started):
    def starts_now(item):
        is_in_make_test = item.path.parent.name in ("real", "system") and not item.get_closest_marker("full")
        goes_along = is_in_make_test and item.path.parent == request.path.parent
        return item.module is request.module or (goes_along and not hasattr(request.module, "new_case"))

    def run(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        with new_case(re.sub(r"\W+", "_", item.name.removeprefix("test_")).strip("_")) as own:
            item.function(case=own, **parameters)

    items = [it for it in request.session.items if it.get_closest_marker("side_by_side") and starts_now(it)]
    pool = ThreadPoolExecutor(WIDTH)
    _started |= {item.nodeid: pool.submit(run, item) for item in items if item.nodeid not in _started}
    yield _started
    pool.shutdown(cancel_futures=bool(request.session.shouldfail or request.session.shouldstop))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if pyfuncitem.get_closest_marker("side_by_side"):
        pyfuncitem.funcargs["case"][pyfuncitem.nodeid].result()
        return True
    return None
