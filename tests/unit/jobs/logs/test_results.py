"""From a job's log to its result: the right value, or an error."""

import json
import time

import pytest
from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowFailException
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_sky.attempt.conclusion import error_of, job_dict
from airflow_sky.client.masking import HideAll
from airflow_sky.client.retry import OutcomeUnknown
from airflow_sky.errors import SkyJobFailedError, SkyUnavailableError
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.watch.loop import WatchOptions, watch_to_completion
from airflow_sky.operators import SkyJobOperator
from airflow_sky.remote.values import LARGEST
from tests.support.jobs import FINISHED, START, PlaybackBackend, job, printed, row
from tests.support.tasks import execute
from tests.support.virtual_time import run

RESULT = "::sky-result::"
RUNNING, DONE = job("RUNNING"), job("SUCCEEDED")


def conclude(backend, logs="final", expect_result=False):
    handle = JobHandle([7], "train", time.time())
    outcome = run(watch_to_completion(backend, handle, WatchOptions(10, 60, logs), {}))
    if error := error_of(handle, outcome, (), expect_result):
        raise error
    return job_dict(handle, None, outcome)


def saved(*lines, secrets=(), state=DONE):
    return PlaybackBackend([state], [[START, printed(*lines), FINISHED]], secrets)


def test_the_last_wins_and_none_is_shown():
    backend = saved(RESULT + "{broken", "working", f"+ echo '{RESULT}[2]'", RESULT + "[2]", "bye")
    assert (conclude(backend)["result"], backend.shown) == ([2], ["working", "bye"])


@pytest.mark.parametrize(
    "prefix", ["", "(head, rank=0, pid=7) ", "(worker1, rank=0, pid=7, ip=10.0.0.2) ", "(setup pid=7) "]
)
def test_behind_any_prefix(prefix):
    assert conclude(PlaybackBackend([DONE], [[START, f"{prefix}{RESULT}1\r\n", FINISHED]]))["result"] == 1


text = st.text(st.characters(exclude_characters="\0\ufffd", exclude_categories=["Cs"]), max_size=20)
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats(allow_nan=False, allow_infinity=False)
    | text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(text, inner, max_size=3),
)


@settings(derandomize=True, deadline=None)
@given(values | st.sampled_from(["\x7f", "\u2028", FINISHED, START, "</sky-payload>"]), st.booleans(), st.booleans())
def test_any_value_arrives_as_printed(value, ascii_only, line_end):
    line = printed(RESULT + json.dumps(value, ensure_ascii=ascii_only))
    backend = PlaybackBackend([DONE], [[START, line if line_end else line[:-1], FINISHED]])
    assert conclude(backend)["results"] == [value]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{'a': 1}", "not JSON .* at character 2"),
        ("", "not JSON"),
        ('{"loss": NaN}', r"result\['loss'\] is nan"),
        ("[1e999]", r"result\[0\] is inf"),
        ("18446744073709551616", "more than 64 bits"),
        (r'"\u0000"', "NUL"),
        (r'{"\ud800": 1}', "surrogate"),
        ('{"__classname__": "os.system"}', "Airflow reserves"),
        ("[" * 200 + "]" * 200, "nested"),
        ("[" * 100_000, "nested"),
        ('"caf\ufffd\ufffd"', "damaged"),
        (f'"{"x" * (LARGEST - 1)}"', "over 1 MB"),
        (f'"{"x" * 3 * LARGEST}"', "over 1 MB"),
        ('{"key": "hünter/2"}', "holds a secret"),
        ('{"pin": 48151623}', "holds a secret"),
        (r'["\u0068\u00fcnter\/2"]', "holds a secret"),
        ('{"key": hünter/2}', r"not JSON .*\*\*\*"),
    ],
    ids=lambda value: value[:20],
)
def test_a_result_that_cannot_be_used_fails_without_retries(line, cause):
    backend = saved(RESULT + "1", RESULT + line, secrets=["hünter/2", "48151623"])
    with pytest.raises(AirflowFailException, match=rf"result of job 7 \(train\) cannot be used: .*{cause}") as raised:
        conclude(backend)
    assert "nter" not in str(raised.value) + backend.log.text


def test_the_largest_result():
    assert len(conclude(saved(f'{RESULT}"{"x" * (LARGEST - 2)}"'))["result"]) == LARGEST - 2


def test_a_marker_inside_a_line_is_no_result():
    backend = saved(f"100%{RESULT}1", f'print("{RESULT}" + text)')
    assert (conclude(backend)["result"], len(backend.shown), backend.log.text.count("must start its line")) == (
        None,
        2,
        1,
    )


def test_each_stage_has_its_own():
    logs = [[START, printed(line), FINISHED] for line in (RESULT + '"a"', RESULT + '"b"', "nothing")]
    returned = conclude(PlaybackBackend([job(*["SUCCEEDED"] * 3)], logs))
    assert (returned["result"], returned["results"]) == ("b", ["a", "b", None])


def test_a_preempted_attempts_result_does_not_count():
    recovered = job(row("SUCCEEDED", recovery_count=1))
    backend = PlaybackBackend([RUNNING] * 3 + [recovered], [[START, printed(RESULT + "1"), 1000], [START, FINISHED]])
    assert conclude(backend, "live")["result"] is None


@pytest.mark.parametrize("cut", [[], [OutcomeUnknown("reset")]], ids=["in silence", "with an error"])
def test_a_log_that_is_cut_short_never_passes_off_an_earlier_result(cut):
    part = [START, printed(RESULT + "1"), *cut]
    with pytest.raises(SkyUnavailableError, match="its result could not be read"):
        conclude(PlaybackBackend([DONE], [part] * 3))
    assert (
        conclude(PlaybackBackend([DONE], [part, [START, printed(RESULT + "1", RESULT + "2"), FINISHED]]))["result"] == 2
    )


def test_a_result_that_was_seen_live_is_not_dropped_with_the_saved_log():
    backend = PlaybackBackend([RUNNING] * 3 + [DONE], [[START, printed(RESULT + "1"), 1000]])
    with pytest.raises(SkyUnavailableError, match="its result could not be read"):
        conclude(backend, "live")


def test_a_log_is_read_again_for_the_whole_retry_timeout():
    broken = [[OutcomeUnknown("reset")]] * 20
    assert conclude(PlaybackBackend([DONE], [*broken, [START, printed(RESULT + "1"), FINISHED]]))["result"] == 1


def test_a_log_that_is_slow_to_come_is_given_longer():
    assert conclude(PlaybackBackend([DONE], [[400, START, printed(RESULT + "1"), FINISHED]] * 3))["result"] == 1


NEVER_SAVED = "\x1b[33mJob 7 is already in terminal state SUCCEEDED. For more details, run: sky jobs logs\x1b[0m\n"
CLEANED = "Task train(0) log has been cleaned at 2026-01-01 00:00:00.\n"


@pytest.mark.parametrize(
    ("stream", "reads", "error", "advice"),
    [
        ([NEVER_SAVED], 1, AirflowFailException, "Clear the task"),
        ([CLEANED], 1, AirflowFailException, "Clear the task"),
        ([], 24, SkyUnavailableError, "A retry reads it again"),
        ([OutcomeUnknown("reset")], 24, SkyUnavailableError, "A retry reads it again"),
    ],
)
def test_a_result_that_is_unknown_is_never_null(stream, reads, error, advice):
    backend = PlaybackBackend([DONE], [stream] * 100)
    returned = conclude(backend)
    assert (returned["status"], {"result", "results"} & returned.keys(), len(backend.reads)) == (
        "SUCCEEDED",
        set(),
        reads,
    )
    with pytest.raises(error, match=advice):
        conclude(PlaybackBackend([DONE], [stream] * 100), expect_result=True)


def test_a_log_that_is_not_saved_yet_is_not_taken_for_gone():
    cleaning_up = job(row("SUCCEEDED", schedule_state="ALIVE"))
    backend = PlaybackBackend([cleaning_up], [[NEVER_SAVED], [START, printed(RESULT + "1"), FINISHED]])
    assert conclude(backend)["result"] == 1


def test_with_logs_off_the_result_is_null():
    assert conclude(PlaybackBackend([DONE]), "off")["result"] is None


def test_an_expected_result_must_be_printed():
    assert conclude(saved(RESULT + "null"), expect_result=True)["results"] == [None]
    with pytest.raises(AirflowFailException, match="without printing a result"):
        conclude(saved("nothing"), expect_result=True)


@pytest.mark.parametrize("options", [{"logs": "off"}, {"wait_for_completion": False}, {"expect_result": "yes"}])
def test_a_result_cannot_be_expected_where_none_is_read(options):
    task = SkyJobOperator(task_id="task", dag=DAG("dag"), spec="run: a", **{"expect_result": True, **options})
    with pytest.raises(AirflowFailException, match="expect_result"):
        execute(task)


HEAD, WORKER = "(head, rank=0, pid=7) ", "(worker1, rank=1, pid=8, ip=10.0.0.2) "


@pytest.mark.parametrize(
    ("lines", "result"),
    [
        ([f"{HEAD}{RESULT}0", f"{WORKER}{RESULT}1"], 0),
        ([f"{HEAD}{RESULT}0", f"{WORKER}50%", f"{RESULT}1"], 0),
        ([f"{WORKER}{RESULT}1", f"{HEAD}50%", f"{RESULT}0"], 0),
        ([f"(setup pid=7) {RESULT}0", f"(setup pid=8, ip=10.0.0.2) {RESULT}1"], 0),
        ([f"{WORKER}{RESULT}1"], None),
        ([f'{HEAD}{RESULT}["a ', f"{WORKER}other", f"{HEAD} b", f'{HEAD}"]', f"{HEAD}bye"], ["a  b"]),
    ],
)
def test_the_result_is_rank_0s_even_in_pieces(lines, result):
    backend = PlaybackBackend([DONE], [[START, "\n".join(lines) + "\n", FINISHED]])
    assert conclude(backend)["result"] == result
    assert ("not on the node of rank 0" in backend.log.text) == (result is None)


def test_a_result_is_withheld_where_the_secrets_are_not_known():
    backend = saved("said", RESULT + "1")
    backend.mask = HideAll()
    with pytest.raises(SkyUnavailableError, match="its result could not be read"):
        conclude(backend)
    assert backend.shown == []


def test_a_failure_outranks_a_bad_result():
    with pytest.raises(SkyJobFailedError, match="ended FAILED"):
        conclude(saved(RESULT + "{", state=job("FAILED")))
