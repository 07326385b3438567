"""From the queue's rows to the task's result."""

import time

import pytest

from airflow_sky.client.retry import Refused
from airflow_sky.errors import SkyNotFoundError, SkyUnavailableError
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.sensing.check import JobCheck
from airflow_sky.jobs.sensing.selection import JobSelection
from airflow_sky.jobs.watch.loop import WatchOptions, watch_to_completion
from airflow_sky.jobs.watch.outcome import asks_to_skip
from airflow_sky.waiting.goal import SensorCondition
from tests.support.jobs import FINISHED, START, PlaybackBackend, job, printed, row
from tests.support.virtual_time import now, run

FINAL = ["SUCCEEDED", "CANCELLED", "FAILED"] + [
    f"FAILED_{k}" for k in ("SETUP", "PRECHECKS", "NO_RESOURCE", "CONTROLLER")
]
EXITED = "Job exited with exit code 3. To see the details, run: sky jobs logs --controller 7"


def watch(backend, logs="off", launched_at=None, **waiting):
    async def timed():
        handle = JobHandle([7], "train", launched_at or time.time())
        return await watch_to_completion(backend, handle, WatchOptions(10, 3600, logs, **waiting), {}), now()

    return run(timed())


@pytest.mark.parametrize("status", FINAL)
def test_every_final_status_ends_the_watch_within_one_poll(status):
    live = ["PENDING", "STARTING", "RUNNING", "RECOVERING", "WINDING_DOWN", "CANCELLING", "FROM_A_NEWER_SERVER"]
    backend = PlaybackBackend([*map(job, live), job(status)])
    outcome, _ = watch(backend)
    assert (outcome.status, backend.looks) == (status, len(live) + 1)
    assert outcome.exit_codes == ([0] if status == "SUCCEEDED" else None)


def test_an_unknown_status_that_the_scheduler_is_done_with_is_no_success():
    outcome, _ = watch(PlaybackBackend([job(row("EVICTED", schedule_state="DONE"))]))
    assert (outcome.status, outcome.exit_codes) == ("EVICTED", None)


def test_a_failed_clean_up_overturns_a_success():
    backend = PlaybackBackend([job(row("SUCCEEDED", schedule_state="ALIVE")), job("FAILED_CONTROLLER")])
    assert watch(backend)[0].status == "FAILED_CONTROLLER"


def test_a_clean_up_that_never_ends_is_not_waited_for_without_limit():
    outcome, took = watch(PlaybackBackend([job(row("SUCCEEDED", schedule_state="ALIVE"))]))
    assert outcome.status == "SUCCEEDED"
    assert took < 200


def test_a_pipelines_failure_names_the_stage_the_reason_the_code_and_the_last_lines():
    pipeline = job("SUCCEEDED", row("FAILED", 1, failure_reason=EXITED), row("CANCELLED", 2, start_at=None))
    streams = [[START, printed("first"), FINISHED], [START, printed(*range(100)), FINISHED]]
    outcome, _ = watch(PlaybackBackend([pipeline], streams), "final")
    assert (outcome.status, outcome.exit_codes) == ("FAILED", [3])
    assert outcome.message.startswith("Job 7 (train) ended FAILED in stage stage1 (2 of 3) with exit code 3.")
    assert "Reason: Job exited with exit code 3.\n" in outcome.message
    assert outcome.message.endswith("pid=42) 99")
    assert "pid=42) 5\n" not in outcome.message


def test_a_group_is_judged_by_its_primary_members():
    assert job(row("SUCCEEDED", is_primary_in_job_group=True), row("CANCELLED", 1)).status == "SUCCEEDED"
    assert job(row("SUCCEEDED", is_primary_in_job_group=False), row("CANCELLED", 1)).status == "CANCELLED"


def test_a_cancelled_job_with_no_start_time_is_not_said_never_to_have_run():
    message = watch(PlaybackBackend([job(row("CANCELLED", start_at=None))]), "off")[0].message
    assert "ended CANCELLED before SkyPilot saw it start." in message


def test_a_job_that_never_started_gives_the_controllers_reason():
    failed = job(row("FAILED_NO_RESOURCE", start_at=None, failure_reason="Failed to launch"))
    backend = PlaybackBackend([failed])
    message = watch(backend, "live")[0].message
    assert "before it started" in message
    assert "Reason: Failed to launch\nSkyPilot's own log:\n    no quota in any region" in message
    assert backend.reads == []


def test_an_older_servers_exit_codes_come_from_the_log():
    line = "ERROR: \x1b[31mJob 1 failed with return code list:\x1b[0m [3, 137] \n"
    assert watch(PlaybackBackend([job("FAILED")], [[START, line]]), "final")[0].exit_codes == [3, 137]


@pytest.mark.parametrize("codes", ["[0, 137, 7]", "[7, 0, 137]"])
def test_exit_codes_have_one_order_however_they_come(codes):
    in_log = PlaybackBackend([job("FAILED")], [[START, f"ERROR: Job 1 failed with return code list: {codes}\n"]])
    in_table = PlaybackBackend([job(row("FAILED", failure_reason=f"Job exited with exit codes {codes}"))])
    assert watch(in_log)[0].exit_codes == watch(in_table)[0].exit_codes == [7, 137, 0]


@pytest.mark.parametrize("carets", ["", "              ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n"])
def test_a_job_that_is_killed_on_every_node_has_its_codes_and_no_traceback(carets):
    crash = (
        'Traceback (most recent call last):\n  File "/home/node/.sky/sky_app/sky_job_1", line 632, in <module>\n'
        f"    non_137 = next(r for r in returncodes if r != 137)\n{carets}"
    )
    stream = [START.replace("1 node", "2 nodes"), crash, printed("late"), "StopIteration\n", FINISHED]
    backend = PlaybackBackend([job("FAILED")], [stream])
    outcome, _ = watch(backend, "final")
    assert (outcome.exit_codes, backend.shown) == ([137, 137], ["late"])
    assert "StopIteration" not in outcome.message + backend.log.text
    assert "as when memory runs out" in outcome.message


def test_any_other_crash_of_the_driver_is_shown():
    crash = 'Traceback (most recent call last):\n  File "sky_job_1", line 6, in <module>\nOSError: full\n'
    backend = PlaybackBackend([job("FAILED")], [[START, crash, FINISHED]])
    assert watch(backend, "final")[0].exit_codes is None
    assert crash.strip() in backend.log.text


def test_a_sensor_does_not_take_a_broken_log_for_one_without_a_code():
    line = "ERROR: Job 1 failed with return code list: [3]\n"
    backend = PlaybackBackend([job("FAILED")], [[], [START], [START, line, FINISHED]])
    verdict = run(JobCheck(backend, JobSelection([7]), SensorCondition(allowed_codes=[3])).wait(10, 600))
    assert (verdict.result, verdict.value) == ("passed", [3])


def test_a_job_cannot_print_its_own_exit_code():
    line = printed("ERROR: Job 1 failed with return code list: [99]")
    assert watch(PlaybackBackend([job("FAILED")], [[START, line]]), "final")[0].exit_codes is None


@pytest.mark.parametrize(
    ("status", "codes", "skips"),
    [
        ("FAILED", [99], True),
        ("FAILED", [99, 137, 0], True),
        ("FAILED", [99, 1], False),
        ("FAILED", None, False),
        ("FAILED_SETUP", [99], False),
        ("SUCCEEDED", [0], False),
    ],
)
def test_only_the_commands_own_code_skips(status, codes, skips):
    assert asks_to_skip(status, codes, {99}) is skips


def test_an_outage_is_a_warning_until_it_has_lasted_the_time_allowed():
    backend = PlaybackBackend([job("RUNNING"), *[Refused("down")] * 300, job("SUCCEEDED")])
    assert watch(backend)[0].status == "SUCCEEDED"
    backend = PlaybackBackend([job("RUNNING"), Refused("down")])
    with pytest.raises(SkyUnavailableError, match=r"unavailable for 3600 s .*: down"):
        watch(backend)
    assert backend.cancelled == []


def test_another_job_under_our_id_is_not_believed():
    with pytest.raises(SkyNotFoundError, match="no longer has job 7"):
        watch(PlaybackBackend([job(row("SUCCEEDED", job_name="someone-elses"))]))


def test_each_timeout_cancels_and_has_its_own_message():
    waiting, running = PlaybackBackend([job(row("PENDING", details="No GPUs"))]), PlaybackBackend([job("RUNNING")])
    late_start, _ = watch(waiting, launched_at=time.time() - 61, start_timeout=60)
    late_end, took = watch(running, start_timeout=1, execution_timeout=500, deadline=time.time() + 30)
    assert "did not start within start_timeout (60 s). It was PENDING (No GPUs)" in late_start.message
    assert "did not end within the task's execution_timeout (500 s)" in late_end.message
    assert 29 < took < 35
    assert (late_start.timed_out, late_end.timed_out, waiting.cancelled, running.cancelled) == (True, True, [7], [7])
