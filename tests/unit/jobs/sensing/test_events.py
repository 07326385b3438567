"""Each status of each job is told once, whenever the looks fall."""

import json
from dataclasses import asdict

from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_sky.client.masking import Masker
from airflow_sky.jobs.backends.managed import ManagedBackend
from airflow_sky.jobs.backends.rows import parse_managed_jobs
from airflow_sky.jobs.model import is_final
from airflow_sky.jobs.sensing.events import EventCursor, JobEventReader
from tests.support.jobs import row
from tests.support.virtual_time import run


class Table(ManagedBackend):
    """The queue's filters, over rows in memory. The mark goes through JSON at each look, as at a restart."""

    workspace = None

    def __init__(self, *statuses, **options):
        self.rows, self.mark, self.feed, self.clock, self.calls = (
            {},
            None,
            JobEventReader(list(statuses), **options),
            0,
            0,
        )

    def set(self, job_id, status, **values):
        self.clock += 1
        ended = {"end_at": 1000 + self.clock} if is_final(status) else {}
        self.rows[job_id] = row(status, job_id=job_id, **ended, **values)

    async def _queue(self, job_ids=None, skip_finished=False, limit=None, page=1, **others):
        self.calls += 1
        rows = [self.rows[key] for key in sorted(self.rows, reverse=True) if job_ids is None or key in job_ids]
        rows = [it for it in rows if not (skip_finished and is_final(it["status"]))]
        return parse_managed_jobs(rows[(page - 1) * limit : page * limit] if limit else rows, Masker())

    def news(self):
        news, mark = run(self.feed.read(self, self.mark))
        self.mark = EventCursor(**json.loads(json.dumps(asdict(mark))))
        return [(job.job_id, status) for job, status in news]


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.just("look") | st.sampled_from([1, 70, 450]).map(str) | st.integers(0, 10_000), max_size=25))
def test_once_each(steps):
    table, told = Table("RUNNING", "SUCCEEDED"), []
    for job_id in range(1, 301):
        table.set(job_id, "RUNNING" if job_id == 5 else "SUCCEEDED")
    assert table.news() == []
    for step in steps:
        live = [key for key, it in table.rows.items() if it["status"] != "SUCCEEDED"]
        if step == "look":
            told += table.news()
        elif isinstance(step, str):
            for _ in range(int(step)):
                table.set(len(table.rows) + 1, "PENDING")
        elif live:
            job_id = live[step % len(live)]
            table.set(job_id, "RUNNING" if table.rows[job_id]["status"] == "PENDING" else "SUCCEEDED")
    for job_id in [5, *range(301, len(table.rows) + 1)]:
        table.set(job_id, "SUCCEEDED")
    new = [(job_id, status) for job_id in range(301, len(table.rows) + 1) for status in ("RUNNING", "SUCCEEDED")]
    assert sorted(told + table.news()) == [(5, "SUCCEEDED"), *new]
    table.calls = 0
    assert (table.news(), table.calls, len(table.mark.told)) == ([], 1, 50)


def test_filters_and_a_job_that_shows_late():
    table = Table("SUCCEEDED", name_pattern="tune-*", pool="gpu")
    table.news()
    for job_id, name, pool in ((2, "tune-a", "gpu"), (3, "retune-a", "gpu"), (4, "tune-b", "gpu2")):
        table.set(job_id, "SUCCEEDED", job_name=name, pool=pool)
    assert table.news() == [(2, "SUCCEEDED")]
    table.set(1, "SUCCEEDED", job_name="tune-c", pool="gpu")
    assert table.news() == [(1, "SUCCEEDED")]


def test_a_rebuilt_table_is_new_and_a_hidden_job_repeats_nothing():
    table = Table("SUCCEEDED")
    for job_id in range(1, 100):
        table.set(job_id, "SUCCEEDED")
    table.news()
    del table.rows[99]
    assert table.news() == []
    rows, table.rows = table.rows, {}
    assert table.news() == []
    table.rows = rows
    assert table.news() == []
    table.rows = {}
    table.set(1, "SUCCEEDED")
    assert (table.news(), table.news()) == ([(1, "SUCCEEDED")], [])
