"""Outputs and inputs through S3, on nodes that must first install its library."""

import contextlib
import os

import pytest
from airflow.sdk import ObjectStoragePath

from airflow_sky.errors import SkyTimeoutError, SkyTransferError
from airflow_sky.operators import SkyClusterJobOperator, SkyJobOperator
from tests.stock.case import Case
from tests.stock.rig.plugin import layout
from tests.support.stores import NO_METADATA, S3Store
from tests.support.tasks import FROM_CACHE
from tests.support.waiting import wait_for

pytestmark = pytest.mark.side_by_side
FILES = 1500


@pytest.fixture(scope="module")
def new_case(rig, warm):
    os.environ.update(NO_METADATA)
    rig.start_controller()

    @contextlib.contextmanager
    def with_a_store(title):
        with Case(title, rig) as case:
            case.bucket = S3Store(layout.S3_URL, case.name)
            case.access = {"credentials": {"aws": (aws := case.connect("aws", **case.bucket.connection))}}
            case.store = case.bucket.url.replace("://", f"://{aws}@")
            case.connect("api", conn_type="skypilot", host=case.proxy.url, extra={"store": case.store})
            yield case

    return with_a_store


def test_an_upload_that_is_preempted_is_never_read_and_the_recovered_job_replaces_it(case):
    run = case.script(f"mkdir ~/out; for i in $(seq {FILES}); do echo $i > ~/out/$(hostname).$i; done")
    options = {"spec": {"run": run}, "outputs": {"model": "~/out"}, "cache": "v1", **case.access}
    train = case.start(case.task(SkyJobOperator, deferrable=True, **options))
    case.wait_for(lambda: case.runs, "the job to run", train)
    partial = wait_for(lambda: [it for it in case.bucket.names(case.store) if "/model/" in it], "a file", 600, 0.2)
    case.rig.cloud.terminate(case.rig.cluster_of(case.runs[0]))
    url = f"{case.store}/{partial[0].rpartition('/')[0]}"
    assert 0 < len(case.bucket.names(url)) < FILES
    assert [it for it in case.bucket.names(case.store) if it.endswith("manifest.json")] == []

    returned = train.result()
    _, second = case.runs
    assert (returned["recoveries"], returned["outputs"]) == (1, {"model": url})
    assert case.bucket.names(url) == sorted(f"{second}.{number}" for number in range(1, FILES + 1))
    assert (ObjectStoragePath(url) / f"{second}.7").read_text() == "7\n"
    assert case.run(SkyJobOperator, **options) == returned | FROM_CACHE
    assert len(case.sent("/jobs/launch")) == 1


def test_both_nodes_of_a_shared_cluster_get_an_input_and_a_cancel_leaves_nothing(case):
    warm = "warm"

    def task(run, **options):
        return case.task(SkyClusterJobOperator, cluster=warm, spec={"run": run}, **case.access, **options)

    def homes():
        nodes = case.rig.cloud.nodes(case.rig.on_cloud(warm))
        return [name for node in nodes for name in os.listdir(f"{node['home']}/.airflow-sky/homes")]

    shard = "mkdir ~/out; echo $SKYPILOT_NODE_RANK > ~/out/$SKYPILOT_NODE_RANK"
    shards = case.start(task(shard, outputs={"shards": "~/out"}, num_nodes=2)).result()["outputs"]["shards"]
    assert [case.bucket.get(f"{shards}/{it}") for it in case.bucket.names(shards)] == [b"0\n", b"1\n"]

    make = task("head -c 40000000 /dev/urandom > ~/out; cksum < ~/out | sed 's/^/sum /'", outputs={"data": "~/out"})
    url = case.start(make).result()["outputs"]["data"]
    case.start(task("cksum < data | sed 's/^/sum /'", inputs={"data": url}, num_nodes=2)).result()
    sums = [line for line in case.output() if line.startswith("sum ")]
    assert (len(sums), len(set(sums)), case.log.text.count("once for this machine"), homes()) == (3, 1, 2, [])

    held = task(case.script(hold=True), inputs={"data": url}, num_nodes=2, wait_for_completion=False)
    job_id = case.start(held).result()["job_id"]
    case.wait_for(lambda: len(case.runs) == 2, "the job to run")
    assert len(homes()) == 2
    case.raw.call("/cancel", cluster_name=warm, job_ids=[job_id])
    wait_for(lambda: not homes(), "the cancelled job's files to go", 120)

    case.bucket.put(url, bytes(40_000_000))
    with pytest.raises(SkyTransferError, match=r"(?s)program was not started.*is damaged"):
        case.start(task(case.script(), inputs={"data": url})).result()
    assert len(case.runs) == 2


def test_a_checkpoint_that_is_written_at_a_limits_sigterm_is_there_for_the_retry(case):
    run = (
        "[ ! -e ~/ckpt/step ] || exec cat ~/ckpt/step; trap 'echo resumed > ~/ckpt/step; exit 1' TERM; sleep 600 & wait"
    )
    options = {"cluster": "warm", "spec": {"run": run}, "checkpoint": "~/ckpt", "run_timeout": 60, **case.access}
    with pytest.raises(SkyTimeoutError):
        case.start(case.task(SkyClusterJobOperator, **options), run_id="run", max_tries=1).result()
    wait_for(lambda: any("/saves/" in it for it in case.bucket.names(case.store)), "the save", 60)
    case.start(case.task(SkyClusterJobOperator, **options), run_id="run", max_tries=1, try_number=2).result()
    assert "resumed" in case.output()
