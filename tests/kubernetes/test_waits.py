"""Why a job does not run, in Kubernetes's words, and what becomes of it."""

import time
from datetime import datetime

import pytest

from airflow_sky.errors import SkyJobFailedError, SkyRequestError, SkyTimeoutError
from airflow_sky.operators import SkyClusterJobOperator, SkyJobOperator
from tests.kubernetes.rig import layout

pytestmark = pytest.mark.side_by_side

FREE = "Free GPUs: 10 of 16 H100 in context rig"
LIMITED = {"kubernetes.pod_config": {"spec": {"containers": [{"resources": {"limits": {"memory": "2Gi"}}}]}}}
# SkyPilot has to see it run first, or it takes the kill for a failed launch.
HUNGRY = """sleep 15; python3 -c "b'x' * ($MEGABYTES << 20)"; sleep 5"""
UNFIT = """
from airflow.sdk import DAG
from airflow_sky.operators import SkyJobOperator

def job(task_id, fallbacks=None, **resources):
    options = {"sky_resources": {"cpus": 0.2, "memory": 1} | resources, "fallbacks": fallbacks, "retries": 1}
    SkyJobOperator(task_id=task_id, spec={"run": "true"}, **options)

with DAG("unfit"):
    job("busy", accelerators="H100:16")
    job("later", accelerators="{{ ti.xcom_pull('choose') }}")
    job("many", accelerators="H100:32")
    job("other", accelerators="L4:1")
    job("large", [{"on": 137, "sky_resources": {"memory": "4096+"}}])
"""


def image(repository):
    return {"image_id": f"docker:{layout.REGISTRY}/{repository}:1"}


def test_a_wait_for_gpus_says_how_many_are_free_and_costs_nothing(case):
    """It is one test, since the GPUs are the whole node's."""
    case.set_extra(prices={"H100": 300})  # a dollar a second for twelve
    job = {"spec": {"run": "sleep 5"}, "sky_resources": {"accelerators": "H100:12"}}
    with case.rig.gpus_held(6):
        assert "10 of 16 H100 free in context rig, with at most 16 on a node" in case.command("check").stdout
        (case.folder / "unfit.py").write_text(UNFIT)
        findings = case.command("lint", case.folder / "unfit.py").stdout.splitlines()
        errors = [line for line in findings if ": error: " in line]
        assert sorted(line.rpartition(".")[2] for line in errors) == ["large]", "many]", "other]"], errors
        assert all("No node can hold" in line for line in errors)

        alerts = []
        alert = {"slow_start_after": 45, "on_slow_start_callback": lambda context, reason: alerts.append(reason)}
        with pytest.raises(SkyTimeoutError, match=rf"start_timeout.*1 Insufficient nvidia.com/gpu.*{FREE}"):
            case.run(SkyJobOperator, start_timeout=55, deferrable=True, **job, **alert)
        with pytest.raises(SkyRequestError, match=rf"(?s)Insufficient nvidia.com/gpu.*{FREE}"):
            case.run(SkyClusterJobOperator, **job)
        assert ("Insufficient nvidia.com/gpu" in alerts[0], FREE in alerts[0]) == (True, True)

    for kind in (SkyJobOperator, SkyClusterJobOperator):
        with case.rig.gpus_held(6):
            alerts.clear()
            task = case.start(case.task(kind, sky_config={"kubernetes.provision_timeout": 900}, **job, **alert))
            case.wait_for(lambda: alerts, "the alert", task)
            assert FREE in alerts[0]
        held_since = case.wait_for(lambda: scheduled_at(case), "the pod to get its node", task)
        while case.pods():
            time.sleep(1)
        held, result = time.time() - held_since, task.result()
        assert (result["cost"], result["cost_is_estimate"]) == (pytest.approx(held, abs=10), False)


def scheduled_at(case):
    conditions = (it for pod in case.pods().values() for it in pod["status"].get("conditions", ()))
    times = (it["lastTransitionTime"] for it in conditions if (it["type"], it["status"]) == ("PodScheduled", "True"))
    return next((datetime.strptime(it, "%Y-%m-%dT%H:%M:%S%z").timestamp() for it in times), None)


def test_a_container_that_is_oom_killed_again_ends_its_job(case):
    options = {"spec": {"run": case.script(HUNGRY)}, "envs": {"MEGABYTES": 3000}, "sky_config": LIMITED}
    with pytest.raises(SkyJobFailedError, match=r"has run out of memory: .* OOMKilled 2 times"):
        case.run(SkyJobOperator, deferrable=True, **options)
    assert (len(case.runs), [row["status"] for row in case.rows()]) == (2, ["CANCELLED"])
    assert "preempt" not in case.log.text.lower()


def test_an_oom_kill_brings_the_fallback_on_137_and_not_that_on_a_preemption(case):
    fallbacks = [{"on": "preempted", "envs": {"MEGABYTES": 4000}}, {"on": 137, "envs": {"MEGABYTES": 1}}]
    options = {"spec": {"run": case.script(HUNGRY)}, "envs": {"MEGABYTES": 3000}, "sky_config": LIMITED}
    options |= {"max_recoveries": 0, "fallbacks": fallbacks, "retries": 1}
    where = {"run_id": case.name, "max_tries": 1}
    with pytest.raises(SkyJobFailedError, match=r"has run out of memory: .* OOMKilled once, and max_recoveries is 0"):
        case.start(case.task(SkyJobOperator, **options), **where).result()
    assert case.start(case.task(SkyJobOperator, **options), try_number=2, **where).result()["status"] == "SUCCEEDED"
    assert "Fallback 2 of 2 sets env MEGABYTES, as an earlier job ended with exit code 137" in case.log.text


def test_an_image_that_does_not_exist_ends_a_job(case):
    options = {"spec": {"run": "true"}, "sky_resources": image("absent")}
    with pytest.raises(SkyJobFailedError, match=r"its image does not exist.*ErrImagePull.*absent:1: not found"):
        case.run(SkyJobOperator, deferrable=True, **options)
    assert [row["status"] for row in case.rows()] == ["CANCELLED"]
    with pytest.raises(SkyRequestError, match=r"ErrImagePull.*absent:1: not found"):
        case.run(SkyClusterJobOperator, **options)


def test_a_registry_that_is_down_is_waited_out(case):
    with case.rig.registry_down(repository := f"node-{case.name}"):
        task = case.start(case.task(SkyJobOperator, spec={"run": "true"}, sky_resources=image(repository)))
        case.wait_for_log("503 Service Unavailable", task)
    assert (task.result()["status"], len(case.rows())) == ("SUCCEEDED", 1)


def test_a_start_that_is_slow_after_the_pull_is_not_blamed_on_the_pull(case):
    slow = {"kubernetes.post_provision_runcmd": ["sleep 600"]}
    with pytest.raises(SkyTimeoutError, match=r"It was STARTING \(Setting up SkyPilot runtime on cluster\)"):
        case.run(SkyJobOperator, spec={"run": "true"}, sky_config=slow, start_timeout=60)
