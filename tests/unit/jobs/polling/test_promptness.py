"""How soon a watch ends after its job has, and what that costs the server."""

import asyncio
import contextlib
import math

import pytest

from airflow_sky.client.rest import RestClient
from airflow_sky.client.server import Identity, Server
from airflow_sky.errors import SkyUnavailableError
from airflow_sky.jobs.backends.managed import ManagedBackend
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.watch.loop import WatchOptions, watch_to_completion
from tests.support.jobs import FINISHED, START, job, printed, row
from tests.support.scripted import Scripted
from tests.support.virtual_time import Recorder, now, run

STATUS_CALL = 1.0
both_modes = pytest.mark.parametrize("shared", [False, True], ids=["blocking", "deferred"])


class Sky:
    """Job N is marked ended at `ends(N)`, 5 s after its log has. Its clean-up takes `cleaning` s, and saves the log."""

    def __init__(self, ends=lambda n: 600, cleaning=0, saving=0, has_events=True, **values):
        self.ends, self.cleaning, self.saving, self.has_events, self.values = ends, cleaning, saving, has_events, values
        self.polls, self.hints, self.final_status, self.events_fail_until = [], [], "SUCCEEDED", 0

    async def queue(self, job_ids, **options):
        self.polls.append(now())
        rows = [self._row(n) for n in job_ids]
        await asyncio.sleep(STATUS_CALL)
        return {"jobs": rows}

    def _row(self, n):
        if now() < self.ends(n):
            return row("RUNNING", job_id=n, **self.values)
        if now() < self.ends(n) + self.cleaning:
            return row("SUCCEEDED", job_id=n, schedule_state="ALIVE", **self.values)
        return row(self.final_status, job_id=n, **self.values)

    async def events(self, job_id, limit, of_clusters=False):
        self.hints.append(now())
        await asyncio.sleep(0.1)
        if now() < self.events_fail_until:
            raise SkyUnavailableError("HTTP 503")
        return [{"new_status": self._row(job_id)["status"]}] if self.has_events else []

    async def logs(self, job_id, follow, **options):
        if follow or now() >= self.ends(job_id) + self.saving:
            yield START + printed("hello", "::sky-result::42")
            await asyncio.sleep(max(0.1, self.ends(job_id) - 5 - now()))
            yield FINISHED

    async def watch(self, shared, job_id=1, logs="live", **options):
        calls = {"queue": self.queue, "logs": self.logs, "events": self.events}
        calls |= {"cluster_logs": getattr(self, "cluster_logs", None)}
        client = type("Client", (RestClient,), calls)(Server("http://sky.invalid"), Identity(), Recorder())
        backend = ManagedBackend(client)
        async with backend.shared() if shared else contextlib.nullcontext(backend) as backend:
            handle, waiting = JobHandle([job_id], "train", 0), WatchOptions(15, 3600, logs, **options)
            outcome = await watch_to_completion(backend, handle, waiting, {})
        self.log = client.log.text
        return now() - self.ends(job_id), outcome


@both_modes
@pytest.mark.parametrize("has_events", [True, False], ids=["events", "separate-controller"])
@pytest.mark.parametrize("end", [600, 604, 608, 612])
def test_the_end_of_a_followed_log_brings_the_status_check_forward(shared, has_events, end):
    late, outcome = run(Sky(lambda n: end, has_events=has_events).watch(shared))
    assert (outcome.status, outcome.results.last) == ("SUCCEEDED", 42)
    assert late < (2.5 if has_events else 4.5)


@both_modes
def test_a_short_job_is_noticed_soon_without_its_log(shared):
    assert run(Sky(lambda n: 17).watch(shared, logs="off"))[0] < 2.5


@pytest.mark.parametrize("has_events", [True, False], ids=["events", "separate-controller"])
def test_a_few_quiet_jobs_cost_one_status_call_for_each_interval(has_events):
    sky = Sky(lambda n: 3600, has_events=has_events)

    async def eight():
        await asyncio.gather(*(sky.watch(True, n) for n in range(1, 9)))

    run(eight())
    assert len([at for at in sky.polls if 60 <= at < 3060]) == pytest.approx(3000 / 15, abs=1)
    assert len([at for at in sky.hints if 600 <= at < 3600]) <= 8 * 3000 / 13


def test_jobs_that_keep_ending_stay_within_the_budget():
    sky = Sky(lambda n: n)

    async def lane(first):
        for n in range(first, 600, 8):
            await sky.watch(True, n)

    async def eight():
        await asyncio.gather(*map(lane, range(1, 9)))

    run(eight())
    assert len(sky.polls) <= 5 + 600 / 3 + 600 / 15
    assert len(sky.hints) <= 620 / 0.4 + 600  # each followed log also asks once


@pytest.mark.parametrize(
    ("events", "answer"),
    [
        ("RUNNING STARTING PENDING", True),
        ("SUCCEEDED RUNNING STARTING PENDING", False),
        ("RUNNING RECOVERING RUNNING STARTING PENDING", None),
        ("RUNNING STARTING PENDING RUNNING STARTING PENDING", None),
        ("RUNNING" + " STARTING" * 19, None),
        ("", None),
    ],
)
def test_events_vouch_for_a_stream_only_in_a_plain_first_attempt(events, answer):
    sky = Scripted({"/jobs/events": [{"new_status": status} for status in events.split()]})
    assert run(ManagedBackend(sky.client()).diagnosis.is_in_first_attempt(job("RUNNING"))) is answer


@both_modes
def test_a_status_that_trails_its_event_is_not_waited_for_a_whole_interval(shared):
    class Trailing(Sky):
        async def events(self, job_id, limit):
            return [{"new_status": "SUCCEEDED" if now() >= 15.2 else "RUNNING"}]

    assert run(Trailing(lambda n: 17).watch(shared, logs="off"))[0] < 3


def test_hints_come_back_after_an_outage():
    sky = Sky(lambda n: 107)
    sky.events_fail_until = 50
    assert run(sky.watch(True, logs="off"))[0] < 7


@both_modes
def test_a_failed_clean_up_fails_the_task_unless_it_does_not_wait(shared):
    sky = Sky(cleaning=100)
    sky.final_status = "FAILED_CONTROLLER"
    late, outcome = run(sky.watch(shared))
    assert (outcome.status, late >= 100) == ("FAILED_CONTROLLER", True)
    late, outcome = run(sky.watch(shared, waits_for_cleanup=False))
    assert (outcome.status, outcome.results.last, late < 3) == ("SUCCEEDED", 42, True)


@both_modes
@pytest.mark.parametrize("logs", ["live", "end"])
def test_a_pools_job_waits_only_until_its_log_is_saved(shared, logs):
    sky = Sky(cleaning=100, saving=20, pool="gpus")
    late, outcome = run(sky.watch(shared, logs=logs))
    assert (outcome.results.last, 20 <= late < 25, sky.log.count("hello")) == (42, True, 1)
    assert "could not be read" not in sky.log


def test_after_a_recovery_the_log_is_read_only_when_the_clean_up_has_saved_the_last_one():
    assert run(Sky(cleaning=100, pool="gpus", recovery_count=1).watch(False, logs="end"))[0] >= 100


def test_a_log_store_that_lags_loses_no_result():
    class Lagging(Sky):
        async def logs(self, job_id, follow, **options):
            async for chunk in super().logs(job_id, follow):
                yield chunk if follow or now() > 630 else chunk.replace(printed("::sky-result::42"), "")

    assert run(Lagging(cleaning=60, pool="gpus").watch(False))[1].results.last == 42


@both_modes
def test_the_log_is_followed_while_the_events_fail(shared):
    sky = Sky()
    sky.events_fail_until = 1000
    run(sky.watch(shared))
    assert ("broke off" in sky.log, sky.log.index("hello") < sky.log.index("SUCCEEDED")) == (False, True)


def test_the_time_for_the_clean_up_does_not_count_against_the_execution_timeout(monkeypatch):
    monkeypatch.setattr("time.time", lambda: 0.0)
    late, outcome = run(Sky(cleaning=100).watch(False, deadline=610, execution_timeout=610))
    assert (outcome.status, outcome.timed_out, late >= 100) == ("SUCCEEDED", False, True)


def mark(rank=0, nodes=1, launch="ours", job="1-0"):
    return printed(f"airflow-sky: end of output (launch {launch}, job {job}, rank {rank} of {nodes})")


OURS = Owner("airflow", "dag", "run", "task", -1, 0, 0, 1, send_id="ours").to_metadata()


class Marked(Sky):
    """The live log has `marks`. The saved one has a later result, and takes 2 s to start."""

    def __init__(self, marks, **options):
        super().__init__(metadata=OURS, **options)
        self.marks, self.reads, self.last = marks, [], ""

    async def logs(self, job_id, follow, **options):
        if follow:
            async for chunk in super().logs(job_id, follow):
                yield chunk.replace(FINISHED, self.marks + FINISHED)
            return
        self.reads.append(now())
        await asyncio.sleep(2)
        yield START + printed("hello", "::sky-result::42") + self.marks + printed("::sky-result::43")
        yield self.last + FINISHED


@both_modes
@pytest.mark.parametrize("marks", [mark(), mark(1, 2) + mark(0, 2)])
def test_a_live_log_with_each_nodes_end_mark_is_not_read_again(shared, marks):
    sky = Marked(marks)
    late, outcome = run(sky.watch(shared))
    assert (outcome.results.last, sky.log.count("hello"), late < 2.5, sky.reads) == (42, 1, True, [])
    assert "end of output" not in sky.log


@both_modes
@pytest.mark.parametrize("marks", ["", mark(0, 2), mark(0, 2) * 2, mark(launch="another"), mark(job="2-0")])
def test_a_line_that_the_live_log_lacked_is_not_lost(shared, marks):
    assert run(Marked(marks).watch(shared))[1].results.last == 43


def test_an_end_mark_says_nothing_of_a_job_that_has_recovered_since():
    class Recovering(Marked):
        def _row(self, n):
            return super()._row(n) | {"recovery_count": int(now() >= 600)}

    assert run(Recovering(mark()).watch(False))[1].results.last == 43


def test_exit_codes_that_come_after_the_live_logs_end_are_not_lost():
    sky = Marked(mark())
    sky.final_status, sky.last = "FAILED", "ERROR: Job 1 failed with return code list: [3]\n"
    assert list(run(sky.watch(False))[1].exit_codes) == [3]


class OnAPool(Sky):
    """Its worker answers with `on_worker`. SkyPilot saves the log, whose result is 42, after 20 s."""

    def __init__(self, on_worker):
        where = {"pool": "gpus", "current_cluster_name": "gpus-1", "job_id_on_pool_cluster": 5}
        super().__init__(cleaning=100, saving=20, metadata=OURS, **where)
        self.on_worker, self.asked = on_worker, 0

    async def cluster_logs(self, cluster, job_id, follow):
        assert (cluster, job_id, follow) == ("gpus-1", 5, False)
        self.asked += 1
        yield START + printed("the worker's", "::sky-result::7")
        if isinstance(self.on_worker, Exception):
            raise self.on_worker
        await asyncio.sleep(math.inf if self.on_worker is None else 0)
        yield self.on_worker


@both_modes
def test_a_pools_job_has_its_log_read_from_its_worker(shared):
    sky = OnAPool(mark() + FINISHED)
    late, outcome = run(sky.watch(shared, logs="end"))
    assert (outcome.results.last, late < 20, sky.log.count("the worker's")) == (7, True, 1)


@pytest.mark.parametrize(
    "on_worker",
    [
        pytest.param(FINISHED, id="no mark"),
        pytest.param(mark(launch="another") + FINISHED, id="another launch"),
        pytest.param(mark(job="2-0") + FINISHED, id="another rank of this launch"),
        pytest.param(mark(0, 2) + FINISHED, id="a node is missing"),
        pytest.param(mark(), id="cut off"),
        pytest.param(printed("x" * 1000) * 1000 + mark() + FINISHED, id="too long to hold"),
        pytest.param(SkyUnavailableError("It has gone."), id="an error"),
        pytest.param(None, id="no answer"),
    ],
)
def test_nothing_is_taken_from_a_worker_that_does_not_prove_it_to_be_the_jobs_whole_log(on_worker):
    sky = OnAPool(on_worker)
    assert run(sky.watch(False, logs="end"))[1].results.last == 42
    assert ("the worker's" in sky.log, "could not" in sky.log) == (False, False)


def test_a_worker_that_does_not_answer_holds_up_only_the_first_of_its_jobs():
    sky = OnAPool(None)

    async def many():
        return await asyncio.gather(*(sky.watch(True, n, logs="end") for n in range(1, 11)))

    sky.ends = lambda n: 600 + 25 * n
    assert [outcome.results.last for _, outcome in run(many())] == [42] * 10
    assert sky.asked == 1
