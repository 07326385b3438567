"""The parts of the web UI that need no server."""

import asyncio
import datetime
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from airflow_sky.errors import SkyUnavailableError
from airflow_sky.ui.cache import Cache
from airflow_sky.ui.render import span, web_url
from airflow_sky.ui.table import Table
from airflow_sky.ui.timeline import timeline
from tests.support.jobs import job, row
from tests.support.waiting import wait_for


def test_loading_the_plugin_imports_no_server_and_no_client():
    script = (
        "import sys; from airflow.sdk.plugins_manager import AirflowPlugin; before = set(sys.modules); "
        "import airflow_sky.ui.plugin; print(*sorted(set(sys.modules) - before))"
    )
    added = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout.split()
    assert [name for name in added if not name.startswith("airflow_sky.") and "listeners" not in name] == []
    assert [name for name in added if name.startswith(("airflow_sky.client", "airflow_sky.jobs"))] == []


@pytest.mark.parametrize(
    "url", ["javascript:alert(1)", " javascript://a/%0aalert(1)", "java\nscript://a", "data:text/html,a", "//a.example",
            "https:a", "https://me:password@a.example", "http://[", None, 3],
)  # fmt: skip
def test_what_is_no_link(url):
    assert (web_url(url), web_url("HTTPS://a.example/?b=c")) == (None, "HTTPS://a.example/?b=c")


def test_spans_of_time():
    assert [span(it) for it in (-3, 59.4, 60, 3599, 3660, 90000)] == [
        *("<1 s", "59 s", "1 min", "59 min 59 s", "1 h 1 min", "1 d 1 h")
    ]


def spans(state, events=(), now=200):
    return [(it.phase, it.start, it.end) for it in timeline(state, 80, events, now).lanes[0].spans]


@pytest.mark.parametrize("zone", ["", "Z", "+09:00"])
def test_recoveries_are_placed_whatever_the_servers_zone(zone):
    def event(second, status, task=0):
        moment = datetime.datetime(2026, 1, 1) + datetime.timedelta(seconds=second)
        return {"timestamp": moment.isoformat() + zone, "new_status": status, "task_id": task}

    events = [event(35, "RUNNING"), event(30, "RUNNING", 1), event(25, "RECOVERING"), event(20, "RECOVERING")]
    assert spans(job(row("SUCCEEDED", recovery_count=1)), [*events, event(0, "RUNNING")]) == [
        *(("pending", 80, 90), ("starting", 90, 100)),
        *(("running", 100, 120), ("recovering", 120, 135), ("running", 135, 160)),
    ]


def test_timelines_without_events():
    assert spans(job("PENDING")) == [("pending", 80, 200)]
    assert spans(job(row("FAILED_NO_RESOURCE", start_at=None))) == [("pending", 80, 90), ("starting", 90, 160)]
    assert spans(job(row("RECOVERING", job_duration=30)))[2:] == [("running", 100, 130), ("recovering", 130, 200)]
    recovered = job(row("RUNNING", job_duration=80, recovery_count=1, last_recovered_at=150))
    assert spans(recovered)[2:] == [("running", 100, 130), ("recovering", 130, 150), ("running", 150, 200)]
    assert timeline(job("PENDING"), None, (), 200) is None


def test_the_table_follows_the_server_in_one_call():
    rows, calls, table = {n: row("SUCCEEDED", job_id=n) for n in range(1, 3000)}, [], Table()
    rows[5] = row("RUNNING", job_id=5)

    async def peek(fields, job_ids=None, **_):
        calls.append("some" if job_ids else "all")
        return [job(rows[n]) for n in job_ids or rows if n in rows]

    def calls_to_catch_up():
        calls.clear()
        assert asyncio.run(table.refresh(SimpleNamespace(peek=peek))) == {n: job(it) for n, it in rows.items()}
        return calls

    assert calls_to_catch_up() == ["all"]
    rows |= {5: row("FAILED", job_id=5), 3001: row("SUCCEEDED", job_id=3001)}
    assert calls_to_catch_up() == ["some"]
    rows[3000] = row("RUNNING", job_id=3000)
    assert calls_to_catch_up() == ["some"]
    rows |= {n: row("SUCCEEDED", job_id=n) for n in range(3002, 3500)}
    assert calls_to_catch_up() == ["some", "all"]
    rows = {1: row("RUNNING", job_id=1, job_name="after a rebuild")}
    assert calls_to_catch_up() == ["some", "all"]


def test_the_cache_keeps_its_value_through_a_failure():
    now, go = [0.0], threading.Event()
    cache, answers = Cache(lambda: now[0]), ["first", SkyUnavailableError("down"), KeyError("a secret"), "second"]

    async def read():
        await asyncio.to_thread(go.wait, 30)
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    def settled(at):
        now[0] = at
        reading = wait_for(lambda: not (it := cache.get("key", read, 60)).pending and it, "a read", 30, 0.01)
        return reading.value, reading.error

    assert [cache.get("key", read, 60).value for _ in range(3)] == [None] * 3
    go.set()
    assert [settled(at) for at in (0, 59, 60, 70, 80)] == [
        *(("first", None), ("first", None), ("first", "down")),
        *(("first", "KeyError. The API server's log has more."), ("second", None)),
    ]


def test_a_slow_read_is_reported_soon_and_still_awaited():
    now, go = [0.0], threading.Event()
    cache = Cache(lambda: now[0])

    def at(moment):
        now[0] = moment
        return cache.get("key", lambda: asyncio.to_thread(go.wait, 30), 60)

    assert [at(moment).error for moment in (0, 15, 16)] == [None, None, "There has been no answer for 16 s."]
    go.set()
    assert wait_for(lambda: at(17).value and at(17), "the answer", 30, 0.01).error is None
