import pytest

from tests.support.grpc_proxy import GrpcProxy
from tests.support.proxy import Proxy
from tests.support.raw import Raw
from tests.support.real_case import RealCase
from tests.support.tasks import keep_xcoms_here


@pytest.fixture(autouse=True)
def _xcoms(monkeypatch):
    keep_xcoms_here(monkeypatch.setattr)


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


@pytest.fixture
def skylet(warm_cluster, connect):
    """A fault proxy in front of a cluster's skylet, which the default skylet connection goes through."""
    proxy = GrpcProxy(warm_cluster)
    connect("skylet_default", conn_type="skylet", host=proxy.address)
    yield proxy
    proxy.close()


@pytest.fixture
def controller(sky_sandbox, connect):
    """Likewise for the jobs controller's skylet, and the connection `controller`."""
    proxy = GrpcProxy(sky_sandbox.status().controller_skylet)
    connect("controller", conn_type="skylet", host=proxy.address)
    yield proxy
    proxy.close()


@pytest.fixture(scope="module")
def new_case(sky_sandbox):
    """For tests that run side by side. The accelerator SCARCE is out of stock."""
    sky_sandbox.set(out_of_stock=["SCARCE"])
    with pytest.MonkeyPatch.context() as patch:
        keep_xcoms_here(patch.setattr)
        yield lambda title: RealCase(title, sky_sandbox)
    sky_sandbox.set(out_of_stock=[])
