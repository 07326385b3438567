import json
from dataclasses import replace

import pytest

from airflow_sky.airflow_api.record import Ending, TaskRecord
from airflow_sky.jobs.backends.base import BackendRef
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.stored import UnreadableValue
from airflow_sky.jobs.watch.loop import WatchOptions
from tests.support.jobs import job, row

FAILED = job(row("FAILED", failure_reason="Job exited with exit code 3")).for_record()
RECORD = TaskRecord(
    backend=BackendRef("sky", conn_type=None),
    handle=JobHandle([7], "train", 1.5),
    options=WatchOptions(15, 3600, waits_for_log_slot=True),
    secret_references=[],
    ending=Ending(FAILED, "caf\u00e9 \ud800"),
)


def test_a_value_comes_back_from_json_as_it_was():
    stored = json.loads(json.dumps(RECORD.encode()))
    assert (stored, TaskRecord.decode(stored)) == (RECORD.encode(), RECORD)


def test_fields_are_stored_under_their_released_names():
    stored = RECORD.encode()
    assert {"format", "target", "ticket", "waiting", "secrets", "ending"} <= set(stored)
    assert (stored["waiting"]["rationed"], "launch" in stored) == (True, False)


def test_unknown_fields_are_ignored_and_missing_ones_get_their_defaults():
    stored = {"cost": 3, "ticket": {"job_ids": [7], "name": "train", "launched_at": 1.5, "region": "x"}}
    assert TaskRecord.decode(stored) == TaskRecord(handle=RECORD.handle)


def test_a_user_id_that_native_rendering_made_a_number_is_text():
    assert BackendRef.decode({"conn_id": "sky", "user_id": 123}) == replace(BackendRef("sky"), user_id="123")


@pytest.mark.parametrize(
    ("stored", "problem"),
    [
        ({"format": 2}, "from a later release"),
        ({"ticket": {"job_ids": ["hunter2"], "name": "a", "launched_at": 0}}, r"ticket\.job_ids\.0"),
        ({"ticket": {"job_ids": [1], "launched_at": 0}}, r"ticket\.name: Field required"),
        ("hunter2", "cannot be read"),
    ],
)
def test_what_cannot_be_read_is_named_and_not_quoted(stored, problem):
    with pytest.raises(UnreadableValue, match=problem) as raised:
        TaskRecord.decode(stored)
    assert "hunter2" not in str(raised.value)
