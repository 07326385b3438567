"""Outputs of several nodes, of a job that is preempted after its save, and behind a service, on the real server."""

import contextlib
import shutil
from pathlib import Path

import pytest
from airflow.sdk import DAG

from airflow_sky.errors import SkyJobFailedError
from airflow_sky.operators import SkyServiceApplyOperator, SkyServiceDownOperator
from tests.support.services import ask, record, spec
from tests.support.tasks import execute
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.side_by_side, pytest.mark.full]
MODEL = {"outputs": {"model": "~/model"}}


def store_of(case):
    (store := case.sandbox.directory / f"{case.name}-store").mkdir()
    case.connect(store=f"file://{store}")
    return store


def path_of(returned):
    return Path(returned["outputs"]["model"].removeprefix("file://"))


def test_the_shards_of_two_nodes_are_one_output_and_none_if_a_node_fails(case):
    store, rank = store_of(case), "$SKYPILOT_NODE_RANK"
    shard = f"mkdir ~/model; echo {rank} > ~/model/{rank}; ln -s /gone ~/model/link"
    saved = path_of(case.run({"num_nodes": 2, "run": shard}, **MODEL))
    assert {it.name: it.read_text() for it in saved.iterdir()} == {"0": "0\n", "1": "1\n"}
    with pytest.raises(SkyJobFailedError):
        case.run({"num_nodes": 2, "run": f"{shard}; [ {rank} = 0 ] || {{ sleep 5; exit 3; }}"}, run_id="bad", **MODEL)
    assert list(store.rglob("*.manifest.json")) == [saved.with_name("model.manifest.json")]


def test_a_job_that_is_preempted_after_its_save_is_not_run_again(case):
    store = store_of(case)
    run = f"echo $RANDOM$RANDOM | tee -a {store}/runs.txt > ~/model; echo ::sky-result::$(cat ~/model)"
    saved = f"[ -e {store}/runs/*/*/*/0/model.manifest.json ]"
    hold = f"(for _ in $(seq 999); do {saved} && break; sleep 0.2; done; kill -STOP $$) >/dev/null 2>&1 &"
    running = case.start(f"{run}\n{hold}", **MODEL)  # the job's own shell stops after the save, before it has ended
    wait_for(lambda: list(store.rglob("*.manifest.json")) or running.done(), "the save")
    case.preempt()
    returned = running.result()
    assert (returned["recoveries"], (store / "runs.txt").read_text()) == (1, f"{returned['result']}\n")
    assert path_of(returned).read_text() == f"{returned['result']}\n"


def test_a_replacement_replica_serves_the_published_model_or_none(case):
    def service(kind, **options):
        task = kind(task_id="task", dag=DAG("dag"), sky_conn_id=case.name, service=case.name, **options)
        return execute(case.log(task))

    def lose_the_replica():
        [replica] = [it for it in record(case.raw, case.name)["replica_info"] if it["status"] == "READY"]
        case.raw.call("/serve/terminate-replica", service_name=case.name, replica_id=replica["replica_id"], purge=False)
        return replica["replica_id"]

    def after(lost):
        later = [it["status"] for it in record(case.raw, case.name)["replica_info"] if it["replica_id"] > lost]
        return next((it for it in later if it == "READY" or it.startswith("FAILED")), None)

    store_of(case)
    good = path_of(case.run("printf good > ~/model", **MODEL))
    with contextlib.ExitStack() as stack:
        stack.callback(service, SkyServiceDownOperator)
        deployed = service(SkyServiceApplyOperator, spec=spec(), inputs={"~/model": f"file://{good}"}, poll_interval=2)
        junk = path_of(case.run("printf junk > ~/model", **MODEL))  # the same try again, as in `airflow tasks test`
        assert (good.read_text(), junk.read_text(), ask(deployed["endpoint"])) == ("good", "junk", "good")
        [served] = good.parents[5].glob(f"served/{case.name}-*/*/runs/*/*/*/0/model")
        for end in ("", ".manifest.json"):
            shutil.copy(f"{junk}{end}", f"{served}{end}")
        lost = lose_the_replica()
        assert wait_for(lambda: after(lost), "its replacement", 400, 3).startswith("FAILED")
