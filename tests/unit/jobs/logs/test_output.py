"""Each line once and in order, however the log arrives."""

import itertools
import time

from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_sky.client.lines import LONGEST_LINE, lines_of
from airflow_sky.client.masking import Masker
from airflow_sky.client.retry import OutcomeUnknown
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.logs.cursor import attempt_of
from airflow_sky.jobs.watch.loop import WatchOptions, watch_to_completion
from tests.support.jobs import FINISHED, START, STARTED, PlaybackBackend, job, printed, row
from tests.support.virtual_time import run

HEARTBEAT = '<sky-payload>"<heartbeat></heartbeat>"</sky-payload>\n'
RUNNING, DONE = job("RUNNING"), job("SUCCEEDED")


def watch(backend, cursor=None):
    return run(
        watch_to_completion(backend, JobHandle([7], "train", time.time()), WatchOptions(10, 60, "live"), cursor or {})
    )


def lines(*chunks):
    async def stream():
        for chunk in chunks:
            yield chunk

    async def collect():
        return [line async for line in lines_of(stream())]

    return run(collect())


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 150), max_size=6))
def test_lines_do_not_depend_on_where_chunks_end(cuts):
    text = f"\x1b[31mred\x1b[0m\r\n10%\r20%\rhalf {HEARTBEAT}a line\n\n{HEARTBEAT}no end"
    edges = [0, *sorted(cuts), None]
    assert lines(*(text[a:b] for a, b in itertools.pairwise(edges))) == ["red", "10%", "20%", "half a line", "no end"]


def test_an_endless_line_is_cut():
    cut, following = lines(*["x" * 100_000] * 100, "\nnext\n")
    assert (cut[LONGEST_LINE - 1 :], following) == ("x [line cut at 2,000,000 characters]", "next")


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.integers(0, 3000), max_size=5))
def test_dropped_streams_repeat_and_lose_nothing(cuts):
    log = START + STARTED + printed(*["same"] * 5, *range(80))
    streams = [[log[:cut], OutcomeUnknown("reset")] for cut in cuts] + [[log, 10_000]] * 2
    backend = PlaybackBackend([RUNNING] * 40 + [DONE], streams)
    backend.streams[-1] = [log + printed("last")[:-1] + FINISHED]
    watch(backend)
    assert backend.shown == [*["same"] * 5, *map(str, range(80)), "last"]
    assert not [line for line in backend.log.lines if "Job started" in line or "\x1b" in line or "finished" in line]


def test_a_recovery_starts_a_new_log():
    recovered = job(row("RUNNING", recovery_count=1))
    first = [START, printed(1, 2, 3), 25, "The job cluster is preempted or failed.\n", 1000]
    second = [START, printed(1, "again"), 1000]
    states = [RUNNING] * 3 + [job("RECOVERING")] + [recovered] * 4 + [job(row("SUCCEEDED", recovery_count=1))]
    backend = PlaybackBackend(states, [first, second, [*second[:2], FINISHED]])
    assert watch(backend).recoveries == 1
    assert backend.shown == ["1", "2", "3", "1", "again"]
    assert "has recovered" in backend.log.text


def test_a_recovery_that_skypilot_does_not_count_starts_a_new_log_too():
    def attempt(status, began):
        return job(row(status, last_recovered_at=began))

    states = [attempt("RUNNING", 100.0)] * 3 + [attempt("RUNNING", 130.0)] * 4 + [attempt("SUCCEEDED", 130.0)]
    second = [START, printed("again")]
    backend = PlaybackBackend(states, [[START, printed(1, 2, 3), 1000], [*second, 1000], [*second, FINISHED]])
    watch(backend)
    assert backend.shown == ["1", "2", "3", "again"]


def test_an_attempt_keeps_its_number_whichever_source_reports_it():
    """A controller's skylet gives no `last_recovered_at`, and a job that fails while it recovers gives its end."""
    seen = [("RUNNING", 0, 100.0), ("RUNNING", 0, None), ("RUNNING", 1, None), ("RUNNING", 1, 130.0)]
    seen += [("RUNNING", 1, 140.0), ("RUNNING", 1, None), ("FAILED", 1, 160.0)]
    jobs, cursor = [job(row(it, recovery_count=count, last_recovered_at=at)) for it, count, at in seen], {}
    assert [attempt_of(it, it.deciding, cursor) for it in jobs] == [0, 0, 1, 1, 2, 2, 2]


def test_a_stream_opened_as_a_pipeline_ends_is_not_taken_for_its_last_stage():
    saved = [START, printed("one"), FINISHED, START, printed("two"), FINISHED]
    backend = PlaybackBackend(
        [job("SUCCEEDED", "RUNNING"), job("SUCCEEDED", "SUCCEEDED")], [saved, saved[:3], saved[3:]]
    )
    watch(backend)
    assert backend.shown == ["one", "two"]


def test_a_stored_cursor_skips_what_was_shown():
    backend = PlaybackBackend([DONE], [[START, printed(1, 2, 3), FINISHED]])
    watch(backend, {"7/0": [0, 2, 0]})
    assert backend.shown == ["3"]


def test_a_log_that_never_works_decides_nothing():
    backend = PlaybackBackend([RUNNING] * 5 + [DONE], [[OutcomeUnknown("reset")]] * 100)
    assert watch(backend).status == "SUCCEEDED"
    assert "could not be read" in backend.log.text


def test_a_secret_is_masked_in_the_log_and_in_the_error():
    key = "-----BEGIN-----\nkey-material\n-----END-----"
    backend = PlaybackBackend(
        [job("FAILED")], [[START, printed("t=hunter2", *key.splitlines()), FINISHED]], ["hunter2", key]
    )
    message = watch(backend).message
    assert backend.shown == ["t=***", "***", "***", "***"]
    assert "t=***" in message
    assert Masker(['a"b\\c'])('{"k": "a\\"b\\\\c"}') == '{"k": "***"}'
