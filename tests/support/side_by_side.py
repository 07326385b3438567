"""Runs a module's `side_by_side` tests in threads, all at once, since each spends its time waiting for servers.

Such a test takes its parameters, and `case`: what the module's `new_case` fixture makes from the test's name.
"""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

WIDTH = int(os.environ.get("AIRFLOW_SKY_TEST_WIDTH", "8"))


@pytest.fixture(scope="module")
def case(request, new_case):
    items = [
        item
        for item in request.session.items
        if item.module is request.module and item.get_closest_marker("side_by_side")
    ]

    def run(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        with new_case(re.sub(r"\W+", "_", item.name.removeprefix("test_")).strip("_")) as own:
            item.function(case=own, **parameters)

    pool = ThreadPoolExecutor(WIDTH)
    yield {item.nodeid: pool.submit(run, item) for item in items}
    pool.shutdown(cancel_futures=True)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if pyfuncitem.get_closest_marker("side_by_side"):
        pyfuncitem.funcargs["case"][pyfuncitem.nodeid].result()
        return True
    return None
