"""Checkpoints and kept clusters, on the real server."""

import functools
import json
import time
from datetime import timedelta

import pytest

from airflow_sky.errors import SkyJobFailedError, SkyTimeoutError
from airflow_sky.operators import SkyClusterJobOperator
from tests.support.training import Training, torch_packages

pytestmark = [pytest.mark.side_by_side, pytest.mark.full]
COUNT = "n=$(( $(cat ~/ckpt/n 2>/dev/null || echo 0) + 1 )); echo $n > ~/ckpt/n; echo ::sky-result::$n"


def store_of(case):
    (store := case.sandbox.directory / f"{case.name}-store").mkdir()
    case.connect(store=f"file://{store}")
    return store


def saves_in(store):
    return sorted(store.glob("runs/*/*/checkpoints-*/*/kept/*/saves/*.json"))


@pytest.mark.parametrize("seed", [1, 2])
def test_pytorch_ends_with_the_same_weights_through_preemptions(case, seed):
    store = store_of(case)
    training = Training(store.parent / f"{case.name}-store", torch_packages())
    task = case.start(logs="final", poll_interval=10, **training.options)

    def preempt():
        [cluster] = [row["name"] for row in case.report() if row["status"] == "UP"]
        return functools.partial(case.sandbox.preempt, cluster)

    training.disturb(seed, preempt, lambda: saves_in(store)[-1:])
    returned, starts = task.result(), training.starts()
    assert (returned["result"], returned["recoveries"]) == (training.undisturbed(), 3)
    assert (starts[0], starts == sorted(set(starts)), saves_in(store)) == (0, True, [])


def test_two_nodes_go_on_after_a_limit_and_a_retry_with_a_fallback(case):
    store_of(case)
    run = (
        f'[ "$SKYPILOT_NODE_RANK" = 1 ] && touch ~/ckpt/shard || {{ {COUNT}; }}; ls ~/ckpt; [ -n "$END" ] || sleep 600'
    )
    options = {"checkpoint": "~/ckpt", "num_nodes": 2, "max_tries": 2, "fallbacks": [{"on": 3, "envs": {"END": 1}}]}
    with pytest.raises(SkyTimeoutError, match="Its last checkpoint is from"):
        case.run(run, run_timeout=30, **options)
    with pytest.raises(SkyJobFailedError):
        case.run(f"{run.partition(' || sleep')[0]} || {{ sleep 12; exit 3; }}", try_number=2, **options)
    assert case.run(run, try_number=3, **options)["result"] == 3


def test_a_pools_job_resumes_on_a_worker_that_keeps_nothing_of_it(case):
    store = store_of(case)
    case.raw.call("/jobs/pool_apply", pool_name=case.name, mode="rolling", task="pool: {workers: 1}")
    options = {"checkpoint": "~/ckpt", "sky_pool": case.name, "max_tries": 1}
    try:
        with pytest.raises(SkyJobFailedError):
            case.run(f"{COUNT}; [ $n = 2 ]", **options)
        assert case.run(COUNT, run_id="another", **options)["result"] == 1
        assert (case.run(f"{COUNT}; [ $n = 2 ]", try_number=2, **options)["result"], saves_in(store)) == (2, [])
    finally:
        case.raw.call("/jobs/pool_down", pool_names=[case.name])


def test_a_cluster_that_is_kept_after_a_failure_goes_although_a_job_runs_on_it(case):
    options = {"cluster": case.name, "down": True, "keep_on_failure": timedelta(minutes=1)}
    with pytest.raises(SkyJobFailedError, match=f"Cluster {case.name} is kept until .* && ssh {case.name}"):
        case.run("echo evidence > ~/left; exit 3", SkyClusterJobOperator, **options)
    case.raw.call("/exec", task=json.dumps({"run": "sleep 600"}), cluster_name=case.name)
    began = time.time()
    while case.name in case.sandbox.status().clusters:
        assert time.time() < began + 300
        time.sleep(2)
    assert time.time() > began + 30
