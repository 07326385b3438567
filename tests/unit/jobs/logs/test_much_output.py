"""Progress bars, long lines and long logs, and what a triggerer may write of them."""

import asyncio
import itertools
import time

import pytest

from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.logs.budget import BYTES_PER_SECOND, LogBudget, LogLimits
from airflow_sky.jobs.watch.loop import WatchOptions, watch_to_completion
from tests.support.jobs import FINISHED, START, PlaybackBackend, job, printed
from tests.support.virtual_time import now, run

RUNNING, DONE = job("RUNNING"), job("SUCCEEDED")
PREFIX = printed("")[:-1]


def watching(backend, cursor=None, limits=None, logs="live", **options):
    waiting = WatchOptions(10, 60, logs, **options)
    return watch_to_completion(
        backend, JobHandle([7], "train", time.time()), waiting, {} if cursor is None else cursor, limits
    )


def saved(text, **options):
    backend = PlaybackBackend([DONE], [[START, text, FINISHED]])
    run(watching(backend, logs="final", **options))
    return backend


def tqdm(done, total=1000):
    return f"{round(100 * done / total):3}%|██| {done}/{total} [00:29<00:00,  1.99it/s]"


def test_a_live_bar_takes_a_line_every_few_seconds_and_its_last_state():
    redraws = [f"{PREFIX}step {number}\r" for number in range(600)]
    live = [START, *itertools.chain.from_iterable((redraw, 0.1) for redraw in redraws), printed("done"), 1000]
    final = [START, "".join(redraws).replace("\r", "\n"), printed("done"), FINISHED]
    run(watching(backend := PlaybackBackend([RUNNING] * 9 + [DONE], [live, final])))
    assert (10 <= len(backend.shown) <= 16, backend.shown[0], backend.shown[-2:]) == (
        True,
        "step 0",
        ["step 599", "done"],
    )


def test_redraws_that_ray_has_read_together_are_known_in_a_saved_log():
    reads = (printed(first) + "".join(f"{n}\n" for n in range(first + 1, first + 50)) for first in range(0, 5000, 50))
    assert saved("".join(reads) + printed("done")).shown == ["0", "4999", "done"]


def test_the_last_state_has_its_nodes_prefix_although_ray_gave_it_none():
    log = f"{START}{PREFIX}\r0\r1\r{PREFIX}2\r3\r4\n"
    run(watching(backend := PlaybackBackend([RUNNING] * 3 + [DONE], [[log, 1000], [log, FINISHED]])))
    assert backend.shown == ["0", "3", "4"]


def test_each_bar_keeps_its_last_state_also_with_a_bare_prefix_before_each_redraw():
    bar = "".join(f"{PREFIX}\n{tqdm(done)}\n" for done in range(1001))
    assert saved(bar * 2).shown == [tqdm(0), tqdm(999), tqdm(1000), tqdm(999), tqdm(1000)]


def test_one_nodes_bar_hides_no_line_of_another():
    log = "".join(f"(a, pid=1) {n}\r(b, pid=2) line {n}\r\n" for n in range(50))
    assert [line for line in saved(log).shown if "line" in line] == [f"line {n}" for n in range(50)]


def test_lines_that_differ_only_in_their_numbers_are_no_bar():
    lines = [f"step {number} loss 0.{number}" for number in range(500)]
    assert saved(printed(*lines)).shown == lines


@pytest.mark.parametrize("start", [PREFIX, PREFIX + "\n"], ids=["on the bar's line", "after a bare prefix"])
def test_what_is_printed_while_a_bar_is_drawn_is_kept(start):
    log = "".join(f"{start}{tqdm(n)}WARNING: shard {n}\n{PREFIX}{tqdm(n)}\n" for n in range(8))
    backend = saved(log + printed(*["|resnet|90.1%|"] * 5))
    assert (backend.log.text.count("WARNING"), backend.log.text.count("resnet")) == (8, 5)


def test_a_cut_line_says_so():
    [cut, following] = saved(printed("x" * 3_000_000, "next")).shown
    assert (len(cut) < 32_100, cut[-33:], following) == (True, "x [line cut at 32,000 characters]", "next")


def test_lines_in_bulk_share_records():
    backend = saved(printed(*range(10_000)))
    assert (backend.shown, len(backend.log.lines) < 100) == (list(map(str, range(10_000))), True)


@pytest.mark.parametrize("logs", ["live", "final"])
def test_past_the_limit_the_head_and_the_tail_are_kept(logs):
    log = START + printed(*range(20_000), "::sky-result::7")
    backend = PlaybackBackend([RUNNING] * 3 + [DONE], [[log, 1000], [log, FINISHED]][logs == "final" :])
    assert run(watching(backend, logs=logs, log_limit=100_000)).results.last == 7
    kept = len(backend.shown) - 1000
    assert (4900 < kept < 5100, backend.shown) == (True, [*map(str, range(kept)), *map(str, range(19_000, 20_000))])
    assert f"{19_000 - kept:,} lines are left out here" in backend.log.text
    assert "The whole log: https://sky.example.com/dashboard/jobs/7" in backend.log.text


def test_a_triggerer_keeps_to_its_budget_and_the_worker_copies_the_rest():
    log, cursors = START + printed(*range(100_000), "::sky-result::7"), [{}, {}]
    sites = [PlaybackBackend([RUNNING] * 3 + [DONE], [[log, 1000], [log, FINISHED], [log, FINISHED]]) for _ in cursors]

    async def in_one_triggerer():
        limits = LogLimits(LogBudget(lambda: 0))
        return await asyncio.gather(*map(watching, sites, cursors, [limits] * 2)), now()

    outcomes, seconds = run(in_one_triggerer())
    written = sum(len(backend.log.text) for backend in sites)
    assert 20 * BYTES_PER_SECOND < written < (seconds + 5) * BYTES_PER_SECOND
    assert [(it.status, it.log_is_left, it.results.unread) for it in outcomes] == [("SUCCEEDED", True, True)] * 2
    for backend, cursor in zip(sites, cursors, strict=True):
        assert "falling behind" in backend.log.text
        assert "The task copies the rest" in backend.log.text
        assert run(watching(backend, cursor, logs="final")).results.last == 7
        assert backend.shown == list(map(str, range(100_000)))


def test_nothing_is_written_while_airflow_is_behind():
    async def spend():
        await LogBudget(lambda: 100_000 if now() < 30 else 0).spend(1)
        return now()

    assert 30 <= run(spend()) < 31


def test_a_drain_ends_when_its_own_bytes_are_read_although_others_go_on_logging():
    backlogs = iter([9000, 5000, 8000, 4000, 7000, 3000, 6000, 6000])
    run(LogBudget(lambda: next(backlogs)).drain())
    assert list(backlogs) == [6000, 6000]
