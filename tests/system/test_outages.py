"""The fault matrix: faults that hit every task at once. Each test has the servers to itself."""

import datetime
import itertools
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import yaml

from airflow_sky.hooks import SkyletHook
from tests.support.airflow import Airflow
from tests.support.case import VARIANTS
from tests.support.postgres import database
from tests.support.waiting import wait_for

pytestmark = pytest.mark.full


@pytest.fixture
def cases(new_case, request):
    """Makes a case for each variant."""
    numbers = itertools.count()
    with ExitStack() as stack:
        name = "".join(filter(str.isalnum, request.node.name.title()))[4:]
        yield lambda *variants: [stack.enter_context(new_case(f"o{next(numbers)}_{name}")).use(v) for v in variants]


def each(cases, step):
    with ThreadPoolExecutor(len(cases)) as pool:
        list(pool.map(step, cases))


def counting(case):
    """A command that prints 1, 2, 3 and so on until it is released."""
    loop = f"n=0; until [ -e {case.folder}/released ]; do echo $((n += 1)); sleep 0.5; done"
    return case.script(loop, f"echo $n > {case.folder}/last")


def expected_lines(case):
    return [str(number) for number in range(1, int((case.folder / "last").read_text()) + 1)]


def wait_for_more_output(case):
    seen = max(map(int, case.output()), default=0)
    wait_for(lambda: max(map(int, case.output()), default=0) > seen + 4, "more output", interval=1)


@pytest.mark.parametrize("kill", [True, False], ids=["killed", "stopped"])
def test_skypilot_restarts(cases, sky_sandbox, connect, kill):
    running, launching = cases(*VARIANTS[:2]), cases(*VARIANTS[:2])
    gates = [case.proxy.hold("/jobs/launch") for case in launching]
    each(running, lambda case: (case.run(counting(case), logs="live"), wait_for_more_output(case)))
    each(launching, lambda case: case.run(case.script()))
    assert all(gate.arrived.wait(120) for gate in gates)

    # One launch is under way. The other has got as far as its row, where a crash leaves it PENDING for ever.
    connect("controller", conn_type="skylet", host=sky_sandbox.status().controller_skylet)
    header, task = yaml.safe_load_all(gates[1].exchange.json()["task"])
    user = gates[1].exchange.json()["env_vars"]["SKYPILOT_USER_ID"]
    SkyletHook("controller").set_job_info_without_job_id(header["name"], user_id=user, metadata=task["_metadata"])
    gates[0].exchange.deliver()
    sky_sandbox.stop_server(kill=kill)
    for gate in gates:
        gate.release.set()
    sky_sandbox.up()

    each(running, lambda case: (wait_for_more_output(case), case.release(), case.expect("success", 1, "SUCCEEDED")))
    for case in running:
        assert (case.output(), case.column("try_number")) == (expected_lines(case), 1)
    launching[1].expect("success", 1, "CANCELLED", "SUCCEEDED")
    assert (launching[0].wait_for_end(), launching[0].runs) == ("success", 1)
    assert launching[0].statuses() in (["SUCCEEDED"], ["CANCELLED", "SUCCEEDED"])


@pytest.mark.parametrize("fault", ["SIGTERM", "SIGKILL", "frozen"])
def test_triggerer(cases, airflow, fault):
    watched, [timed] = cases("managed-deferred", "skylet-deferred"), cases("skylet-deferred")
    each(watched, lambda case: (case.run(counting(case), logs="live"), wait_for_more_output(case)))
    timed.run(timed.script(hold=True), execution_timeout=datetime.timedelta(seconds=80))
    timed.wait_until_watching()
    if fault == "frozen":
        frozen = airflow.family("triggerer")
        for process in frozen:
            process.suspend()
        try:
            airflow.start("second", "triggerer")
            each(watched, wait_for_more_output)
        finally:
            for process in frozen:
                process.resume()
        time.sleep(15)  # it finds that it has lost its triggers, and takes that for a user's kill
        airflow.stop("second", signal.SIGTERM)
    else:
        airflow.stop("triggerer", signal.Signals[fault])
        airflow.start("triggerer")
    each(watched, lambda case: (wait_for_more_output(case), case.release(), case.expect("success", 1, "SUCCEEDED")))
    for case in watched:
        lines = case.output()
        assert set(lines) == set(expected_lines(case))
        if fault != "frozen":  # a triggerer that wakes up shows what it missed, and later starts over
            assert list(dict.fromkeys(lines)) == expected_lines(case)
            assert len(lines) - len(set(lines)) <= 10
    timed.expect("failed", 1, "CANCELLED")
    assert "execution_timeout (80 s)" in timed.error()
    [job] = timed.jobs()
    assert job["end_at"] - job["owner"]["sent_at"] < 80 + 15


def test_airflows_api_server(cases, airflow):
    tasks = cases(*VARIANTS)
    # Each try that starts before the server is back is lost, which is one in about 12 s.
    each(tasks, lambda case: (case.run(case.script(hold=True), retries=30), case.wait_until_watching()))
    workers = [case.worker() for case in tasks if not case.deferrable]
    airflow.stop("api", signal.SIGKILL)
    try:
        wait_for(lambda: not any(worker.is_running() for worker in workers), "Airflow to kill its workers", 400)
    finally:
        airflow.start("api")
        airflow.wait_for_api()
    for case in tasks:
        assert case.statuses() == ["RUNNING"]
        case.release()
    each(tasks, lambda case: case.expect("success", 1, "SUCCEEDED"))


def test_two_airflows_with_the_same_name(new_case, sky_sandbox, warm_cluster, tmp_path):
    with database() as url, ExitStack() as stack:
        staging = Airflow(tmp_path, url, sky_sandbox.status().url, warm_cluster)
        stack.callback(staging.down)
        staging.up()
        for variant in ("managed-deferred", "skylet-blocking"):
            name = f"twins_{variant[:6]}"
            ours, theirs = (
                stack.enter_context(case).use(variant) for case in (new_case(name), new_case(name, staging))
            )
            for case in (ours, theirs):
                case.run(case.script(hold=True))
                case.wait_until_watching()
            theirs.clear()
            theirs.wait_until_watching(runs=2)
            theirs.mark("failed")
            ours.wait_for_statuses("RUNNING", "CANCELLED", "CANCELLED")
            conn_id = "skylet_default" if ours.skylet else "skypilot_default"
            reaped = staging.command("reap", "--cancel", "--json", "--conn-id", conn_id, program="airflow-sky")
            assert json.loads(reaped) == []
            ours.release()
            ours.expect("success", 1, "SUCCEEDED", "CANCELLED", "CANCELLED")
