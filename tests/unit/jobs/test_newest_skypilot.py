"""Rows, logs and records as SkyPilot 0.14.3 sends them."""

import pytest

from airflow_sky.errors import SkyConfigError
from airflow_sky.jobs.cost.charges import Cost, Rentals
from airflow_sky.jobs.cost.meter import Prices
from airflow_sky.jobs.logs import framing
from airflow_sky.jobs.sensing.condition import statuses_reached
from airflow_sky.spec.config import check_not_dropped, read_config
from airflow_sky.ui.timeline import timeline
from tests.support.jobs import job, row

CREATED = {"submitted_at": 90.0, "start_at": None}


@pytest.mark.parametrize(
    "sign",
    [{"run_timestamp": None, "schedule_state": "LAUNCHING"}, {"schedule_state": "WAITING"}],
    ids=["REST", "gRPC"],
)
def test_a_job_that_no_controller_has_taken_is_not_starting_and_costs_nothing(sign):
    assert "STARTING" not in statuses_reached(job(row("PENDING", **CREATED, **sign)), False)
    cancelled = job(row("CANCELLED", **CREATED, **sign))
    assert Cost.of(cancelled, [Rentals([], Prices()).of_stage(cancelled, cancelled.deciding)]).dollars == 0
    in_backoff = job(row("PENDING", **CREATED, run_timestamp="sky-1970-01-01-00-01-35-000000"))
    assert "STARTING" in statuses_reached(in_backoff, False)


@pytest.mark.parametrize(("hour", "starting_at"), [("00", 95), ("09", 90)], ids=["UTC", "another zone"])
def test_the_wait_for_a_controller_is_drawn_as_a_wait(hour, starting_at):
    drawn = timeline(job(row("SUCCEEDED", run_timestamp=f"sky-1970-01-01-{hour}-01-35-000000")), 89.0, [], 200.0)
    assert [span.start for span in drawn.lanes[0].spans] == [89, starting_at, 100]


def test_a_stages_missing_log_is_known_to_be_gone():
    assert framing.GONE.match("Task b(1) of job 7 is already in terminal state SUCCEEDED. For more details, run:")


def test_a_reason_has_no_advice_to_run_the_cli():
    reason = "Job exited with exit code 3 (user program failure). To see the details, run: sky jobs logs 7"
    assert job(row("FAILED", failure_reason=reason)).deciding.reason.endswith("(user program failure).")


def test_a_pod_that_is_oom_killed_in_skypilots_set_up_has_the_code_137():
    reason = "[sky.exceptions.ClusterSetUpError] Pod x-head terminated: OOMKilled (exit code 137)."
    assert job(row("FAILED_SETUP", failure_reason=reason)).exit_codes == (137,)


@pytest.mark.parametrize("key", ["kubernetes.allowed_contexts", "aws.ssh_proxy_command", "logs", "admin_policy"])
def test_a_setting_is_refused_where_the_server_would_drop_it(key):
    config = read_config({key: "x", "kubernetes.provision_timeout": 5}, "sky_config")
    check_not_dropped(config, 62)
    with pytest.raises(SkyConfigError, match=f"would ignore {key} in sky_config"):
        check_not_dropped(config, 69)
