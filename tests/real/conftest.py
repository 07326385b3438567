import pytest

from tests.support.proxy import Proxy
from tests.support.raw import Raw


@pytest.fixture
def raw(sky_sandbox):
    return Raw(sky_sandbox.status().url)


@pytest.fixture
def proxy(sky_sandbox, connect):
    """A fault proxy in front of the sandbox, which the default connection goes through."""
    proxy = Proxy(sky_sandbox.status().url)
    connect("skypilot_default", conn_type="skypilot", host=proxy.url)
    yield proxy
    proxy.close()
