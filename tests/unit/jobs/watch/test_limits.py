"""A job's limits, over hours of virtual time."""

import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from airflow_sky.jobs.backends.managed import ManagedBackend
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.limits import Limits
from airflow_sky.jobs.model import following_on
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.watch.limit_check import SlowStart
from airflow_sky.jobs.watch.loop import WatchOptions, watch_to_completion
from tests.support.jobs import START, job, printed, rental, row
from tests.support.scripted import Failed, Scripted, meter_of, table
from tests.support.virtual_time import now, run

HOUR, EPOCH = 3600, 1000


@pytest.fixture(autouse=True)
def _virtual_clock(monkeypatch):
    for module in ("silence", "limit_check"):
        monkeypatch.setattr(f"airflow_sky.jobs.watch.{module}.time", SimpleNamespace(time=lambda: EPOCH + now()))


def running(**values):
    return row("RUNNING", **{"job_duration": now(), "resources": "1x[H100:8]"} | values)


def watch(state=running, ends_at=10 * HOUR, marks=None, ignores_cancels=False, others=(), **given):
    """Watch a job whose row is `state()`. A key that starts with / is a route, and any other a limit."""

    def queue(body):
        if "name_match" in body:
            return table(*others)
        if server.sent("/jobs/cancel") and not ignores_cancels:
            return table(row("CANCELLED"))
        return table(row("SUCCEEDED") if now() > ends_at else state())

    routes = {key: value for key, value in given.items() if key.startswith("/")}
    server = Scripted({"/jobs/queue/v2": queue, "/jobs/cancel": None, "/jobs/logs": "", **routes})
    limits = Limits(began_at=EPOCH, **{key: value for key, value in given.items() if key not in routes})

    async def timed():
        handle, options = JobHandle([7], "train", time.time()), WatchOptions(300, HOUR, limits=limits)
        backend = ManagedBackend(server.client())
        outcome = await watch_to_completion(backend, handle, options, {}, None, marks, meter=meter_of(backend))
        return SimpleNamespace(limit=outcome.limit, status=outcome.status, took=now(), server=server)

    return run(timed())


def log_of(lines):
    def read(body):
        whole = [START, *map(printed, lines())]
        return "".join(whole[-(body["tail"] or 0) :])

    return {"/jobs/logs": read}


def test_run_timeout_does_not_wait_for_the_next_poll():
    ended = watch(run_timeout=1000)
    assert (ended.limit, 1000 < ended.took < 1010) == ("run_timeout", True)


def test_a_wait_for_new_machines_is_no_run_time_although_skypilot_counts_it():
    def state():
        if 600 < now() < 5 * HOUR:
            return row("PENDING", start_at=100.0, last_recovered_at=100.0, job_duration=600 + now())
        return running(job_duration=min(now(), 600) + max(0, now() - 5 * HOUR))

    assert 5 * HOUR + 400 < watch(state, run_timeout=1000).took < 5 * HOUR + 410


def test_a_pipelines_stages_add_up_and_a_groups_do_not():
    stages = [row("SUCCEEDED", job_duration=60), row("RUNNING", 1, job_duration=50)]
    assert (job(*stages).run_time, job(*(it | {"is_primary_in_job_group": True} for it in stages)).run_time) == (
        110,
        60,
    )


def test_a_job_cancelled_in_a_recovery_shows_that_and_its_true_run_time():
    times = {"start_at": 100.0, "last_recovered_at": 100.0, "end_at": 1100.0}
    lost, well = job(row("CANCELLED", job_duration=1300, **times)), job(row("CANCELLED", job_duration=1000, **times))
    assert (lost.interruptions, lost.run_time, well.interruptions, well.run_time) == (1, 300, 0, 1000)


def test_a_job_that_succeeds_before_our_cancel_takes_effect_keeps_its_success():
    ended = watch(ends_at=1010, ignores_cancels=True, run_timeout=1000)
    assert (ended.status, ended.limit, len(ended.server.sent("/jobs/cancel"))) == ("SUCCEEDED", None, 1)


@pytest.mark.parametrize("status", ["RECOVERING", "PENDING"])
def test_max_recoveries_does_not_wait_for_the_recovery_that_is_too_many(status):
    def state():
        return running(recovery_count=2) | ({"status": status} if now() > HOUR else {})

    ended = watch(state, max_recoveries=2)
    assert (ended.limit, HOUR < ended.took < HOUR + 310) == ("max_recoveries", True)


def test_max_cost_reads_the_price_once_and_adds_no_status_call():
    report = {"/cost_report": [rental("stage0-7", 90, 90 + 900, 80, is_up=True)]}
    ended = watch(max_cost=200, spent=20, **report)
    assert (ended.limit, 2 * HOUR < ended.took < 2 * HOUR + 10) == ("max_cost", True)
    assert len(ended.server.sent("/cost_report")) == 1
    within, without = (watch(ends_at=HOUR, **limit, **report).server for limit in ({"max_cost": 200}, {}))
    assert abs(len(within.sent("/jobs/queue/v2")) - len(without.sent("/jobs/queue/v2"))) <= 1  # polls are jittered


@pytest.mark.parametrize(("status", "ending"), [("UP", "CANCELLED"), ("INIT", "SUCCEEDED")])
def test_a_start_up_counts_against_max_cost_once_its_machines_have_come(status, ending):
    report = {"/cost_report": lambda body: [rental("stage0-7", 90, 90 + int(now()), 100, is_up=True, status=status)]}
    ended = watch(lambda: row("STARTING"), max_cost=200, **report)
    assert (ended.status, ended.took > 2 * HOUR) == (ending, True)


def test_a_wait_in_slurms_queue_is_not_charged():
    report = {"/cost_report": [rental("stage0-7", 90, 90 + 3 * HOUR, 20, is_up=True, cloud="Slurm")]}
    assert 2.5 * HOUR < watch(max_cost=50, **report).took < 2.5 * HOUR + 10


def test_the_watch_remembers_that_a_job_was_cancelled_while_it_waited_to_recover():
    times = {"recovery_count": 1, "start_at": 100.0, "last_recovered_at": 2500.0}
    waiting = job(row("RECOVERING", job_duration=1200, **times))
    cancelled = job(row("CANCELLED", job_duration=30_600, end_at=31_900.0, **times))
    assert [it.run_time for it in (cancelled, *following_on([waiting], [cancelled]))] == [30_600, 1200]


@pytest.mark.parametrize("report", [[], Failed("RuntimeError", "no catalog"), [{"name": "stage0-7"}]])
def test_a_cost_that_is_unknown_cancels_nothing(report):
    ended = watch(max_cost=0.01, ends_at=1000, **{"/cost_report": report})
    assert (ended.status, "max_cost cannot be enforced" in ended.server.log.text) == ("SUCCEEDED", True)


def test_max_cost_takes_the_catalogue_once_that_can_be_read():
    offers = {"H100": [["AWS", "p5.48xlarge", "H100", 8, 192, 80, 2048, 100.0, 40.0, "us-east-1"]]}
    routes = {"/cost_report": [], "/enabled_clouds": ["aws"]}
    routes["/list_accelerators"] = lambda body: offers if now() > HOUR else Failed("ConnectionError", "no catalog")
    ended = watch(max_cost=200, **routes)
    assert (ended.limit, 2 * HOUR < ended.took < 2 * HOUR + 10) == ("max_cost", True)


def test_what_earlier_tries_have_spent_is_asked_for_again():
    first = Owner("prod", "dag", "run", "task", -1, 1.0, 3, 1, send_id="first")
    failed = row("FAILED", job_id=6, job_name=first.job_name(), metadata=first.to_metadata())
    second = replace(first, try_number=2, send_id="second").to_metadata()

    def report(body):
        if body["cluster_names"] == ["stage0-7"]:
            return [rental("stage0-7", 90, 91 + now(), 100, is_up=True)]
        return [rental("stage0-6", 90, 90 + HOUR, 100)] if now() > 1000 else Failed("RuntimeError", "busy")

    ended = watch(lambda: running(metadata=second), others=[failed], max_cost=200, **{"/cost_report": report})
    assert (ended.limit, HOUR - 10 < ended.took < HOUR + 10) == ("max_cost", True)


@pytest.mark.parametrize("length", [3, 2000])
def test_silence_is_seen_soon_after_the_timeout_and_never_before(length):
    ended = watch(no_output_timeout=HOUR, **log_of(lambda: range(length + min(int(now()), 2 * HOUR) // 60)))
    assert (ended.limit, 3 * HOUR < ended.took < 3 * HOUR + 320) == ("no_output_timeout", True)
    assert sum(body["tail"] is None for body in ended.server.sent("/jobs/logs")) == (length > 500)


def test_a_long_log_that_grows_slowly_is_never_read_whole():
    ended = watch(no_output_timeout=1800, **log_of(lambda: range(2000 + int(now()) // 900)))
    assert (ended.status, {body["tail"] for body in ended.server.sent("/jobs/logs")}) == ("SUCCEEDED", {500})


def test_a_log_that_ends_in_repeated_lines_takes_a_second_timeout():
    assert 2 * HOUR < watch(no_output_timeout=HOUR, **log_of(lambda: ["same"] * 600)).took < 2 * HOUR + 20


@pytest.mark.parametrize("block", [["same"], list(range(700))], ids=["a line", "more than is read"])
def test_output_that_repeats_is_not_silence(block):
    log = log_of(lambda: ["same"] * 600 + block * int(1 + now() // 3000))
    assert watch(no_output_timeout=HOUR, ends_at=4 * HOUR, **log).status == "SUCCEEDED"


@pytest.mark.parametrize("reply", ["", "ssh: connect to host timed out\n", Failed("CommandError", "ssh has failed")])
def test_a_log_that_cannot_be_read_is_not_silence(reply):
    ended = watch(no_output_timeout=HOUR, **{"/jobs/logs": lambda body: START if now() < 600 else reply})
    assert (ended.status, ended.server.log.text.count("no_output_timeout waits")) == ("SUCCEEDED", 1)


def test_a_recovery_starts_the_count_of_silence_again():
    ended = watch(lambda: running(recovery_count=int(now() > 3000)), no_output_timeout=HOUR, **log_of(list))
    assert 3000 + HOUR < ended.took < 3000 + HOUR + 620


def test_a_watch_that_takes_over_goes_on_counting_silence():
    watch(no_output_timeout=HOUR, ends_at=0.5, marks=(marks := {}), **log_of(list))
    assert marks == {}  # the job has ended
    seen = {}
    watch(lambda: seen.update(marks) or running(), ends_at=900, no_output_timeout=HOUR, marks=marks, **log_of(list))
    seen["7/0"][-1] -= 3000
    assert 600 < watch(no_output_timeout=HOUR, marks=seen, **log_of(list)).took < 620


def test_a_slow_start_ends_the_watch_and_a_recovery_does_not():
    with pytest.raises(SlowStart):
        watch(lambda: row("PENDING"), slow_start_after=1000)
    assert watch(lambda: row("RECOVERING"), slow_start_after=1000).status == "SUCCEEDED"
