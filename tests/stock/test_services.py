"""A service whose controller is a cluster of its own, and whose replicas have SSH and Ray."""

import pytest

from airflow_sky.errors import SkyError, SkyJobFailedError, SkyRequestError
from airflow_sky.operators import SkyServiceApplyOperator, SkyServiceDownOperator
from tests.stock.rig.control import SERVE_CONTROLLER
from tests.support import services

# The rig's nodes share a network, so a replica listens on its own address only.
RUN = services.RUN.replace("0.0.0.0", "$SKYPILOT_NODE_IPS")


@pytest.fixture(scope="module", autouse=True)
def _remove_the_controller(rig):
    yield
    rig.remove_controller(SERVE_CONTROLLER)


def test_a_services_life(alone, rig):
    def apply(text, **options):
        options |= {
            "spec": services.spec(run=RUN),
            "inputs": services.model(alone.folder / text, text),
            "poll_interval": 5,
        }
        return alone.run(SkyServiceApplyOperator, service=alone.name, secrets={"KEY": "planted-key"}, **options)

    alone.run(SkyServiceDownOperator, service=alone.name)
    assert (alone.sent("/serve/down"), "is gone" in alone.log.text) == ([], True)
    with pytest.raises(SkyRequestError, match=r"(?s)find resources for the task.*4096"):
        apply("one", sky_resources={"cpus": 4096})
    assert alone.sent("/serve/up") == []
    first = apply("one")
    assert (services.ask(first["endpoint"]), apply("one")) == ("one", first)
    assert "can be reached only" not in alone.log.text
    with services.traffic(first["endpoint"]) as answers:
        with pytest.raises(SkyJobFailedError, match=r"(?s)version 1 serves again.*key is \*\*\*.*cannot be loaded"):
            apply("broken", deferrable=True)
        assert (apply("two", deferrable=True)["version"], services.ask(first["endpoint"])) == (4, "two")
    assert (set(answers), rig.on_cloud(f"{alone.name}-2")) == ({"one", "two"}, None)
    alone.run(SkyServiceDownOperator, service=alone.name)
    assert [rig.on_cloud(f"{alone.name}-{replica}") for replica in (1, 3, 4)] == [None] * 3


def test_a_down_when_the_cloud_has_stopped_the_controller(alone, rig):
    options = {"spec": services.spec(run=RUN), "inputs": services.model(alone.folder, "one"), "poll_interval": 5}
    alone.run(SkyServiceApplyOperator, service=alone.name, **options)
    rig.stop_controller(SERVE_CONTROLLER)
    with pytest.raises(SkyError, match=r"CONTROLLER_FAILED\. Check the cloud for its replicas"):
        alone.run(SkyServiceDownOperator, service=alone.name)
    assert (rig.status(SERVE_CONTROLLER), "is gone" in alone.log.text) == ("UP", False)
    rig.cloud.terminate(rig.on_cloud(f"{alone.name}-1"))
    alone.run(SkyServiceDownOperator, service=alone.name, purge=True)
    assert rig.raw.call("/serve/status", service_names=[alone.name]) == []
