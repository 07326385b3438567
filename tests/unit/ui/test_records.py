"""What the pages make of Airflow's records, and of SkyPilot's word laid over them."""

import json
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from airflow_sky.airflow_api.record import JOB, Ending, TaskRecord
from airflow_sky.compat import TaskKey
from airflow_sky.jobs.backends.base import BackendRef
from airflow_sky.jobs.cost.charges import Cost
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.limits import Limits
from airflow_sky.jobs.snapshot import JobSnapshot
from airflow_sky.jobs.watch.loop import WatchOptions
from airflow_sky.ui import overview
from airflow_sky.ui.gather import Gathered
from airflow_sky.ui.gauges import gauges
from airflow_sky.ui.lines import Line, decoded_lines, recorded_lines
from airflow_sky.ui.money import money
from tests.support.jobs import job, row

TASK, REF, DAY = TaskKey("dag", "run", "task", -1), BackendRef("sky"), 86_400
HANDLE = JobHandle([7], "train", 95.0, send_id="abc", try_number=1, sent_at=80.0)
EVERYONE = SimpleNamespace(sees_tasks=lambda dag_id: True)


def lines(record=None, *seen):
    return recorded_lines(TASK, record or TaskRecord(JOB, REF, handle=HANDLE), seen, "")


def test_the_releases_records_still_show():
    stored = json.loads((Path(__file__).parents[2] / "fixtures/stored/0.1.0.json").read_text())
    records = [it for it in _dicts(stored) if "ticket" in it and "site" in it]
    assert records
    for record in records:
        shown = decoded_lines(TASK, {"_sky_job": record}, "", "success")
        assert [line.job.job_id for line in shown] == record["ticket"]["job_ids"]


def _dicts(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [value] * isinstance(value, dict) + [it for each in inner for it in _dicts(each)]


def test_of_the_releases_ranks_only_a_success_speaks_for_all():
    def statuses(status):
        record = TaskRecord(handle=replace(HANDLE, job_ids=[7, 8]), ending=Ending(job(status)))
        return [line.job.status for line in lines(record)]

    assert (statuses("SUCCEEDED"), statuses("FAILED")) == (["SUCCEEDED"] * 2, ["FAILED", "LAUNCHED"])


@pytest.mark.parametrize("damage", [None, "text", [1], {"jobs": 3}, {"format": 99}, {"ticket": {"job_ids": "x"}}])
def test_a_damaged_record_shows_nothing_and_breaks_nothing(damage):
    assert decoded_lines(TASK, {"_sky_job": damage, "_sky_seen": damage}, "", None) == []


@pytest.mark.parametrize("number", [-1, 1e300, float("nan"), float("inf")])
@pytest.mark.parametrize("field", ["ended_at", "submitted_at", "ran", "dollars", "recovery_share", "seen_at"])
def test_a_job_with_an_impossible_number_is_left_out(field, number):
    seen = JobSnapshot.of(job("SUCCEEDED"), HANDLE, Cost(2.0)).encode()
    record = {"_sky_job": TaskRecord(JOB, REF).encode(), "_sky_seen": [seen]}
    assert len(decoded_lines(TASK, record, "", None)) == 1
    for part in (seen, seen["cost"], seen["job"]["stages"][0]):
        part[field] = number
    assert decoded_lines(TASK, record, "", None) == []


def test_a_snapshot_holds_none_of_the_jobs_own_text():
    noisy = job(row("FAILED", failure_reason="the key is hunter2", links={"run": "https://a.example/hunter2"}))
    assert "hunter2" not in json.dumps(JobSnapshot.of(noisy, HANDLE).encode())


def test_the_newer_of_the_record_and_skypilots_word_is_shown():
    [launched], [ended] = lines(), lines(None, JobSnapshot.of(job("SUCCEEDED"), HANDLE, Cost(2.0)))
    old = Line.of_live(job("RUNNING"), launched.owner, time.time() - 600, REF, None)
    assert (old.key, old.over(launched).job.status) == (launched.key, "RUNNING")
    assert (old.over(ended).job.status, old.over(ended).cost) == ("SUCCEEDED", Cost(2.0))


def test_the_filter_for_failed_takes_every_kind_of_failure():
    [line] = lines()
    each = [replace(line, job=job(status)) for status in ("FAILED", "FAILED_SETUP", "CANCELLED")]
    assert [overview._matches(it, {"status": "FAILED"}) for it in each] == [True, True, False]


def test_money_from_the_records_alone():
    midnight = time.time() // DAY * DAY - DAY

    def ended(job_id, status, start, hours, cost):
        times = {"submitted_at": start, "start_at": start + 60 * job_id, "end_at": start + hours * 3600}
        return JobSnapshot.of(job(row(status, job_id=job_id, **times)), replace(HANDLE, sent_at=start), cost)

    seen = [
        ended(1, "SUCCEEDED", midnight - 3600, 4, Cost(80, False, 8 * 3600, recovery_share=0.25)),
        ended(2, "FAILED", midnight + 3600, 1, Cost(20, False, 2 * 3600)),
        ended(3, "SUCCEEDED", midnight + 3600, 1, Cost(None, False, 3600)),
        ended(4, "SUCCEEDED", midnight - 30 * DAY, 1, Cost(999, False, 3600)),
    ]
    found = Gathered({line.key: line for line in lines(TaskRecord(JOB, REF, jobs=seen))})
    week = money(found, EVERYONE, 7 * DAY, "dag", {})
    assert (week.total["cost"], week.total["accelerator_hours"], week.total["has_unknown_prices"]) == (100, 11, True)
    assert (week.lost, week.wait, week.is_recorded) == (0.4, 120, True)
    assert [bar.amounts for bar in week.bars if bar.amounts] == [{"dag": pytest.approx(it)} for it in (20, 80)]
    assert money(found, EVERYONE, 7 * DAY, "dag", {"dag": "other"}).total["jobs"] == 0


def test_how_near_the_limits_are():
    limits = Limits(run_timeout=100, no_output_timeout=50, max_cost=10, max_recoveries=0, spent=3)
    options, running = WatchOptions(15, 3600, start_timeout=40, limits=limits), job(row("RUNNING", job_duration=80))
    shares = {it.name: it.share for it in gauges(options, running, 80, 2, {"7/0": [0, 1, -1, 170]}, 180)}
    assert shares == {
        "max_cost": 0.5,
        "run_timeout": 0.8,
        "no_output_timeout": 0.2,
        "max_recoveries": 0,
        "start_timeout": 0.5,
    }
