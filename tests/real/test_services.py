"""Services on the real server, with requests through its load balancer."""

import contextlib
import ipaddress
import shutil

import psutil
import pytest
from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowFailException

from airflow_sky.errors import SkyJobFailedError, SkyRequestError, SkyTimeoutError
from airflow_sky.operators import (
    SkyClusterJobOperator,
    SkyServiceApplyOperator,
    SkyServiceDownOperator,
    SkyServiceRollbackOperator,
)
from airflow_sky.sandbox.plugin import processes
from airflow_sky.sandbox.plugin.layout import Layout
from airflow_sky.sensors import SkyServiceSensor
from tests.support.environments import sky_release
from tests.support.services import ask, check_deploys, model, record, replicas, scaling_to_zero, spec, traffic
from tests.support.tasks import execute
from tests.support.waiting import wait_for

pytestmark = pytest.mark.side_by_side


def run(case, kind, service=None, **options):
    return execute(
        case.log(kind(task_id="task", dag=DAG("dag"), sky_conn_id=case.name, service=service or case.name, **options))
    )


def apply(case, text, **options):
    (folder := case.sandbox.directory / case.name).mkdir(exist_ok=True)
    options = {"spec": spec(), "inputs": model(folder, text), "secrets": {"KEY": "planted-key"}, **options}
    return run(case, SkyServiceApplyOperator, poll_interval=2, **options)


def machines(case):
    return [name for name in case.sandbox.status().clusters if name.startswith(case.name)]


def lose_the_reply(exchange):
    exchange.deliver()
    exchange.hang_up()


def listening(case):
    found = []
    for process in processes.find(Layout(case.sandbox.directory)):
        with contextlib.suppress(psutil.Error):
            found += [it.laddr for it in process.net_connections("tcp") if it.status == psutil.CONN_LISTEN]
    return found


def test_no_request_is_lost_in_an_update_or_in_one_that_fails(case):
    case.proxy.on("/serve/up", lose_the_reply, times=1)
    case.proxy.on("/serve/update", lose_the_reply, times=1)
    first = apply(case, "one")
    endpoint = first["endpoint"]
    assert (first, ask(endpoint)) == (
        {"service": case.name, "endpoint": endpoint, "version": 1, "replicas": 1, "previous_version": None},
        "one",
    )
    assert "can be reached only on the machine of the API server" in case.log.text
    assert 8080 in [it.port for it in listening(case)]
    assert all(ipaddress.ip_address(it.ip.removeprefix("::ffff:")).is_loopback for it in listening(case))
    assert (apply(case, "one", deferrable=True), case.proxy.count("/serve/update")) == (first, 0)

    with traffic(endpoint) as answers:
        second = model(case.sandbox.directory / case.name / "two", "two")
        assert (apply(case, "two", inputs=second, deferrable=True)["version"], ask(endpoint)) == (2, "two")
        with pytest.raises(
            SkyJobFailedError, match=r"(?s)version 2 serves again, as version 4.*key is \*\*\*.*cannot be loaded"
        ):
            apply(case, "broken", deferrable=True)
    assert (set(answers), answers.total() > 100) == ({"one", "two"}, True)
    wait_for(lambda: machines(case) == [f"{case.name}-4"], "the older replica to go")
    assert replicas(case.raw, case.name)[-2:] == [(3, "FAILED"), (4, "READY")]
    assert (case.proxy.count("/serve/up"), case.proxy.count("/serve/update")) == (1, 3)
    assert run(case, SkyServiceSensor)["version"] == 4
    for _ in range(2):
        run(case, SkyServiceDownOperator)
        assert (record(case.raw, case.name), machines(case)) == (None, [])
    assert "planted-key" not in case.log.text


@pytest.mark.full
def test_uploads_more_replicas_and_blue_green(case):
    (code := case.sandbox.directory / f"{case.name}-code").mkdir()
    (code / "code").write_text(" a")
    endpoint = apply(case, "one", workdir=str(code))["endpoint"]
    assert (ask(endpoint), apply(case, "one", workdir=str(code))["version"]) == ("one a", 1)
    (code / "code").write_text(" b")
    with traffic(endpoint) as answers:
        done = apply(case, "one", workdir=str(code), spec=spec(2), update_mode="blue_green")
    assert (done["version"], done["replicas"], set(answers), ask(endpoint)) == (2, 2, {"one a", "one b"}, "one b")
    assert run(case, SkyServiceSensor, min_replicas=2, deferrable=True) | {"previous_version": 1} == done
    run(case, SkyServiceDownOperator)


@pytest.mark.full
def test_a_replica_starts_after_the_output_that_it_serves_has_expired(case):
    (store := case.sandbox.directory / f"{case.name}-store").mkdir()
    case.connect(store=f"file://{store}")
    trained = case.run("printf one > ~/model", SkyClusterJobOperator, outputs={"model": "~/model"})
    endpoint = apply(case, "", inputs={"~/model": trained["outputs"]["model"]})["endpoint"]
    shutil.rmtree(store / "runs")
    case.sandbox.preempt(*machines(case))

    def is_replaced():
        return [it["status"] for it in record(case.raw, case.name)["replica_info"] if it["replica_id"] > 1] == ["READY"]

    wait_for(lambda: is_replaced() and ask(endpoint) == "one", "another replica to answer", 300, interval=5)
    run(case, SkyServiceDownOperator)


@pytest.mark.full
def test_a_change_of_size_keeps_the_replicas(case):
    apply(case, "one")
    [machine] = machines(case)
    assert (apply(case, "one", spec=spec(2))["replicas"], machine in machines(case)) == (2, True)
    assert replicas(case.raw, case.name) == [(2, "READY")] * 2
    run(case, SkyServiceDownOperator)


@pytest.mark.full
def test_a_retry_gives_a_failed_version_new_replicas_where_there_is_no_good_one(case):
    gate = case.sandbox.directory / f"{case.name}-gate"
    gated = spec(setup=f"test -e {gate} || {{ echo the hub is down; exit 1; }}")
    (folder := case.sandbox.directory / case.name).mkdir()
    (folder / "large").write_bytes(bytes(300_000))
    apply(case, "zero", spec=spec(0, workdir=str(folder)))
    with pytest.raises(
        SkyJobFailedError, match=r"(?s)no store for its local files.*No older one serves.*the hub is down"
    ):
        apply(case, "one", spec=gated)
    assert machines(case) == []
    with pytest.raises(AirflowFailException, match=r"(?s)cannot reach 1.*the hub is down"):
        run(case, SkyServiceSensor, poke_interval=1)
    gate.touch()
    done = apply(case, "one", spec=gated)
    assert (done["version"], ask(done["endpoint"]), case.proxy.count("/serve/update")) == (2, "one", 1)
    run(case, SkyServiceDownOperator)


@pytest.mark.full
def test_a_new_service_that_never_answers_its_probe_is_taken_down(case):
    with pytest.raises(SkyJobFailedError, match=r"(?s)1 FAILED_INITIAL_DELAY.*has been taken down.*my key is \*\*\*"):
        apply(case, "mute", spec=spec(initial_delay_seconds=10))
    assert (record(case.raw, case.name), machines(case)) == (None, [])


@pytest.mark.full
def test_a_version_that_scales_to_zero_is_tried_first(case):
    done = apply(case, "one", spec=scaling_to_zero(), deferrable=True)
    assert (done["version"], bool(record(case.raw, case.name)["uptime"])) == (2, True)
    wait_for(lambda: record(case.raw, case.name)["target_num_replicas"] == 0, "the replica to go", interval=5)
    assert apply(case, "one", spec=scaling_to_zero())["version"] == 2
    with pytest.raises(SkyJobFailedError, match=r"(?s)Version 3 .*cannot be loaded"):
        apply(case, "broken", spec=scaling_to_zero())
    run(case, SkyServiceDownOperator)


@pytest.mark.full
def test_at_the_timeout_the_rest_of_a_failed_version_is_taken_down(case):
    half = spec(
        2, run="echo replica $SKYPILOT_SERVE_REPLICA_ID; [ $SKYPILOT_SERVE_REPLICA_ID = 1 ] && exit 1; sleep 999"
    )
    apply(case, "zero", spec=spec(0))
    with pytest.raises(SkyTimeoutError, match=r"(?s)not ready in the time allowed.*version 1 serves again.*replica 1"):
        apply(case, "one", spec=half, start_timeout=200, deferrable=True)
    wait_for(lambda: not machines(case), "the replicas to go")
    run(case, SkyServiceDownOperator)


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_no_request_meets_a_version_that_fails_its_check_or_is_lost_in_a_rollback(case):
    check_deploys(case, lambda kind, **options: run(case, kind, **options), case.sandbox.directory / case.name, 2)
    assert machines(case) == []


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_a_rollback_brings_local_files_back_and_a_failure_leaves_scaling_at_work(case):
    (folder := case.sandbox.directory / f"{case.name}-code").mkdir()
    for text in ("+a", "+b"):
        (folder / "code").write_text(text)
        endpoint = apply(case, "one", spec=spec(workdir=str(folder)))["endpoint"]
    case.proxy.on("/upload_v2/blob", lambda it: it.reply(200, {"exists": False}), times=1)
    assert (run(case, SkyServiceRollbackOperator, poll_interval=2)["version"], ask(endpoint)) == (3, "one+a")
    with pytest.raises(SkyJobFailedError, match="version 3 serves again"):
        apply(case, "one", spec=spec(run="exit 3"))
    wait_for(lambda: len(machines(case)) == 1, "the older replica to go")
    case.sandbox.preempt(lost := machines(case)[0])
    wait_for(lambda: lost not in machines(case) and ask(endpoint) == "one+a", "a replacement", 400, 2)
    run(case, SkyServiceDownOperator)


@pytest.mark.full
def test_a_name_is_never_a_pattern(case):
    plain, wild = f"{case.name}-a", f"{case.name}_a"
    assert apply(case, "one", service=plain, spec=spec(0))["replicas"] == 0
    with pytest.raises(AirflowFailException, match="must start with"):
        run(case, SkyServiceDownOperator, f"{case.name}*")
    if sky_release() >= "0.14.3":
        with pytest.raises(SkyRequestError, match=f"is taken by service '{plain}'"):
            apply(case, "one", service=wild, spec=spec(0))
        run(case, SkyServiceDownOperator, wild)
    else:
        apply(case, "one", service=wild, spec=spec(0))
        with pytest.raises(AirflowFailException, match=f"would take service {plain} down together"):
            run(case, SkyServiceDownOperator, wild)
    assert case.proxy.count("/serve/down") == 0
    run(case, SkyServiceDownOperator, plain)
    run(case, SkyServiceDownOperator, wild)
    assert (record(case.raw, plain), record(case.raw, wild)) == (None, None)
