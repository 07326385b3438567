"""With no reaper DAG, the scheduler stops what tasks have left."""

import signal
import time

import pytest

from airflow_sky.reaper.listener import INTERVAL
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.full, pytest.mark.side_by_side]


def test_a_launch_that_arrives_after_the_first_sweep(case):
    case.listened_to = True
    gate = case.use("managed-blocking").proxy.hold("/jobs/launch", deliver=False)
    case.run(case.script(hold=True))
    assert gate.arrived.wait(400)
    case.signal_worker("SIGKILL")
    assert (case.wait_for_end(), case.proxy.count("/jobs/queue/v2")) == ("failed", 0)
    wait_for(lambda: case.proxy.count("/jobs/queue/v2"), "the first sweep", 300, 2)
    time.sleep(10)
    gate.exchange.deliver()
    case.wait_for_statuses("CANCELLED", timeout=300)


def test_a_cancel_that_meets_an_outage(case):
    case.listened_to = True
    case.use("managed-blocking").run(case.script(hold=True))
    case.wait_until_watching()
    case.proxy.on(None, lambda exchange: exchange.reply(503, "down"))
    case.mark("failed")
    failure = f"Connection {case.name!r} could not be swept"
    wait_for(lambda: failure in (case.airflow.home / "scheduler.log").read_text(), "a sweep to fail", 300, 2)
    assert case.statuses() == ["RUNNING"]
    case.proxy.heal()
    case.wait_for_statuses("CANCELLED", timeout=300)


def test_a_run_that_is_deleted_between_two_tries(case):
    if case.airflow.version == (3, 0):
        pytest.skip("Airflow 3.0 does not retry a task whose process is killed")
    case.listened_to = True
    case.use("managed-blocking").run(case.script(hold=True), retries=1, retry_delay=3600)
    case.wait_until_watching()
    case.worker().send_signal(signal.SIGKILL)
    case.wait_for_state("up_for_retry")
    calls = len(case.proxy.seen)
    time.sleep(3 * INTERVAL)
    assert (case.statuses(), len(case.proxy.seen)) == (["RUNNING"], calls)
    case.airflow.sql("DELETE FROM dag_run WHERE dag_id = %s", case.name)
    case.wait_for_statuses("CANCELLED", timeout=300)
