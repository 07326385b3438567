"""What passes a sensor, and which jobs its arguments mean."""

import pytest

from airflow_sky.errors import SkyConfigError
from airflow_sky.jobs.sensing.check import JobCheck
from airflow_sky.jobs.sensing.condition import MISSED, PASSED, SKIPPED
from airflow_sky.jobs.sensing.selection import JobSelection
from airflow_sky.request.job_selection import selection_of
from airflow_sky.waiting.goal import SensorCondition
from tests.support import virtual_time
from tests.support.jobs import FINISHED, START, PlaybackBackend, job, printed, row


def result(condition, *jobs):
    verdict = condition.decide(jobs, [each for each in jobs if each.ended and not each.cleaning_up])
    return verdict and verdict.result


def exited(codes, status="FAILED"):
    return job(row(status, failure_reason=f"Job exited with exit codes {codes}"))


@pytest.mark.parametrize(
    ("target", "state", "expected"),
    [
        ("RUNNING", job("STARTING"), None),
        ("RUNNING", job("SUCCEEDED"), PASSED),
        ("RUNNING", job("RECOVERING"), PASSED),
        ("RUNNING", job(row("FAILED_NO_RESOURCE", start_at=None)), MISSED),
        ("STARTING", job(row("CANCELLED", submitted_at=None, start_at=None)), MISSED),
        ("PENDING", job("RUNNING"), PASSED),
        ("RECOVERING", job(row("RUNNING", recovery_count=1)), PASSED),
        ("RECOVERING", job("SUCCEEDED"), MISSED),
        ("SUCCEEDED", job("SUCCEEDED", "RUNNING"), None),
        ("SUCCEEDED", job(row("SUCCEEDED", schedule_state="ALIVE")), None),
        ("SUCCEEDED", job(row("UNKNOWN_15", schedule_state="DONE")), MISSED),
        ("CANCELLED", job("FAILED", "CANCELLED"), MISSED),
        ("FAILED", job("FAILED_SETUP"), MISSED),
    ],
)
def test_a_status_counts_if_the_record_proves_it(target, state, expected):
    assert result(SensorCondition(statuses=[target]), state) == expected


@pytest.mark.parametrize(
    ("jobs", "expected"),
    [
        ([job("SUCCEEDED")], PASSED),
        ([exited([0, 3])], PASSED),
        ([exited([3, 137])], MISSED),
        ([exited([99, 137])], SKIPPED),
        ([exited([99, 1])], MISSED),
        ([exited([3], "FAILED_SETUP")], MISSED),
        ([job("FAILED")], MISSED),
        ([job("CANCELLED")], MISSED),
        ([exited([3]), job("RUNNING")], None),
        ([exited([1]), job("RUNNING")], MISSED),
        ([exited([99]), exited([1])], MISSED),
    ],
)
def test_every_nodes_code_is_judged_and_an_unknown_one_never_passes(jobs, expected):
    assert result(SensorCondition(allowed_codes=[0, 3, 100, 103], skip_codes=[99]), *jobs) == expected


def test_a_job_cannot_print_its_own_exit_code():
    line = "ERROR: Job 7 failed with return code list: [%s]"
    backend = PlaybackBackend([job("FAILED")], [[START, line % 4 + "\n", printed(line % 0), FINISHED]])
    backend.managed = True
    verdict = virtual_time.run(JobCheck(backend, JobSelection([7]), SensorCondition(allowed_codes=[0])).wait(1, 10))
    assert (verdict.result, verdict.value, backend.shown) == (MISSED, [4], [])


@pytest.mark.parametrize(
    ("job_id", "expected"),
    [
        (" 7 ", JobSelection([7])),
        ("[8, 7, '7']", JobSelection([7, 8])),
        ({"job_id": 7, "job_ids": [7, 8], "name": "a"}, JobSelection([7, 8], names={"7": "a", "8": "a"})),
        (str({"job_id": 7, "name": "a", "status": None}), JobSelection([7], names={"7": "a"})),
        (
            iter([{"job_id": 7, "name": "a"}, {"job_id": 8, "name": "b"}]),
            JobSelection([7, 8], names={"7": "a", "8": "b"}),
        ),
    ],
)
def test_job_id_is_read_as_tasks_and_templates_deliver_it(job_id, expected):
    assert selection_of(job_id, None) == expected


@pytest.mark.parametrize("job_id", [None, "", "None", True, -1, 1.5, [None], {}, "[1,", 2**63])
def test_anything_else_is_refused(job_id):
    with pytest.raises(SkyConfigError):
        selection_of(job_id, None)
