"""A sandbox that is slow or out of stock, seen through SkyPilot's own REST API."""

import json

import pytest
import yaml

from airflow_sky.cli import main
from tests.support.raw import RequestFailed
from tests.support.waiting import wait_for

FOREVER = 3600


@pytest.fixture
def box(sky_sandbox):
    yield sky_sandbox
    sky_sandbox.set(provision_delay=0, out_of_stock=[])


def asking_for(**resources):
    return yaml.safe_dump({"resources": resources})


def provision_logs(box):
    return [log.read_text() for log in box.directory.glob("run/home/sky_logs/*/provision.log")]


def wait_until_delayed(box, cluster):
    said = f"will provide {cluster} in {FOREVER} s"
    wait_for(lambda: any(said in log for log in provision_logs(box)), f"{cluster}'s delay", 90)


def test_out_of_stock_fails_a_cluster_and_holds_a_job_until_stock_returns(raw, box, capsys):
    assert main(["sandbox", "set", "--dir", str(box.directory), "--out-of-stock", "b200"]) == 0
    assert main(["sandbox", "status", "--dir", str(box.directory), "--json"]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["out_of_stock"] == ["b200"]

    job = raw.launch({"name": "patient", "resources": {"accelerators": "B200:8"}, "run": "true"})
    with pytest.raises(RequestFailed, match="ResourcesUnavailableError"):
        raw.call("/launch", task=asking_for(accelerators="B200"), cluster_name="scarce")
    wait_for(
        lambda: sum(f"B200, which patient-{job} needs" in log for log in provision_logs(box)) > 1,
        "the job's second attempt",
        90,
    )
    assert raw.rows(job)[0]["status"] in ("PENDING", "STARTING")
    assert not {"scarce", f"patient-{job}"} & box.status().clusters.keys()

    box.set(out_of_stock=[])
    assert raw.wait(job)[0]["status"] == "SUCCEEDED"


@pytest.mark.full
@pytest.mark.parametrize("key", ["ordered", "any_of"])
def test_a_launch_falls_over_to_what_is_in_stock(raw, box, key):
    box.set(out_of_stock=["H100", "a100", "B200"])
    choices = [{"accelerators": name} for name in ("H100:8", "A100:4", "B200:2", "L4:1")]
    job = raw.launch({"resources": {key: choices}, "run": "echo $SKYPILOT_NUM_GPUS_PER_NODE gpu"})
    assert raw.wait(job)[0]["status"] == "SUCCEEDED"
    assert " 1 gpu\n" in raw.log(job)


def test_a_delay_is_fixed_when_the_machine_is_asked_for_and_a_down_ends_it(raw, box):
    box.set(provision_delay=FOREVER)
    slow = raw.send("/launch", task="name: slow", cluster_name="slow")
    wait_until_delayed(box, "slow")
    box.set(provision_delay=0.5)
    raw.call("/launch", task="name: quick", cluster_name="quick")
    assert {"slow", "quick"} & box.status().clusters.keys() == {"quick"}

    box.set(provision_delay=FOREVER)
    raw.call("/launch", task="run: 'true'", cluster_name="quick")  # It is up already, so it does not wait.
    for cluster in ("slow", "quick"):
        raw.call("/down", cluster_name=cluster)
    [request] = raw.http.get("/api/status", params={"request_ids": slow.headers["X-Skypilot-Request-ID"]}).json()
    assert request["status"] == "CANCELLED"
    assert raw.call("/status", cluster_names=["slow"], include_credentials=False) == []
    assert list(box.directory.glob("run/nodes/slow-*")) == []


@pytest.mark.full
def test_a_job_that_is_cancelled_during_the_delay_leaves_nothing(raw, box):
    box.set(provision_delay=FOREVER)
    job = raw.launch({"name": "late", "num_nodes": 2, "run": "true"})
    wait_until_delayed(box, f"late-{job}")
    assert raw.rows(job)[0]["status"] == "STARTING"
    raw.call("/jobs/cancel", job_ids=[job])
    assert raw.wait(job)[0]["status"] == "CANCELLED"
    assert list(box.directory.glob(f"run/nodes/late-{job}-*")) == []


@pytest.mark.full
def test_a_stopped_cluster_needs_stock_and_waits_again(raw, box):
    raw.call("/launch", task=asking_for(accelerators="L4"), cluster_name="resting")
    raw.call("/stop", cluster_name="resting")
    box.set(out_of_stock="L4")
    with pytest.raises(RequestFailed, match="ResourcesUnavailableError"):
        raw.call("/start", cluster_name="resting")

    box.set(out_of_stock=[], provision_delay=FOREVER)
    raw.send("/start", cluster_name="resting")
    wait_until_delayed(box, "resting")
    assert "resting" not in box.status().clusters
    raw.call("/down", cluster_name="resting")
    assert list(box.directory.glob("run/nodes/resting-*")) == []
