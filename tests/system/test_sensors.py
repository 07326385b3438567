"""The sensors' three modes and the skylet's operator, in a real Airflow."""

import pytest

from tests.support.case import both_modes
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.full, pytest.mark.side_by_side]


def test_each_mode_waits_and_judges(case):
    case.start_dag(f"""
        job = SkyJobOperator(task_id="job", spec={{"run": {case.script(after="exit 3", hold=True)!r}}},
                             wait_for_completion=False)
        common = dict(job_id=job.output, poke_interval=5, retries=2)
        SkyJobExitCodeSensor(task_id="poke", allowed_exit_codes=[3], **common)
        SkyJobExitCodeSensor(task_id="reschedule", mode="reschedule", soft_fail=True, **common)
        SkyJobStatusSensor(task_id="deferred", deferrable=True, **common)
    """)
    for task, state in (("poke", "running"), ("reschedule", "up_for_reschedule"), ("deferred", "deferred")):
        case.wait_for_state(state, task=task)
    case.release()
    assert [case.wait_for_end(task) for task in ("poke", "reschedule", "deferred")] == ["success", "skipped", "failed"]
    assert (case.xcom(task="poke"), case.column("try_number", "deferred")) == ([3], 1)
    assert "It will never be SUCCEEDED" in case.log("deferred")


@both_modes
def test_a_command_shows_its_output_live_and_ends_as_it_does(case, deferrable):
    command = case.script("echo $DAY", "echo done; exit 3", hold=True)
    options = {"envs": {"DAY": "{{ run_id }}"}, "sky_conn_id": "skylet_default", "deferrable": deferrable}
    case.start("SkyletJobOperator", command=command, **options)
    wait_for(lambda: case.output() == ["run"], "the command's output while it runs", interval=1)
    case.release()
    assert case.wait_for_end() == "failed"
    assert "ended FAILED with exit code 3" in case.error()
    assert (case.output(), case.xcom("exit_codes"), case.runs) == (["run", "done"], [3], 1)


def test_the_operator_takes_status_from_the_controller(case):
    case.connect("controller", conn_type="skylet", host=case.sandbox.status().controller_skylet)
    case.connect("assisted", conn_type="skypilot", host=case.proxy.url, extra='{"controller_conn_id": "controller"}')
    case.start(spec="run: exit 3", sky_conn_id="assisted", logs="off", deferrable=True, poll_interval=0.5)
    assert (case.wait_for_end(), case.xcom("exit_codes")) == ("failed", [3])
    assert case.proxy.count("/jobs/queue/v2") == 1
