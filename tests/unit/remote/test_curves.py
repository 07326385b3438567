"""The lines that report metrics, and the history that is kept of them."""

import contextlib
import json
import math

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_sky import log_metrics
from airflow_sky.remote import curves
from airflow_sky.remote.curves import MOST_METRICS, MOST_POINTS, History
from airflow_sky.remote.metric_lines import METRIC, BadLine


def history_of(*reports, secret="no secret"):
    history = History()
    for report in reports:
        history.take(report if isinstance(report, str) else json.dumps(report), lambda text: secret in text)
    return history


def values(history, name="loss"):
    return [(it.step, it.value) for it in history.curves[name].points]


@pytest.mark.parametrize("nan", ["NaN", "nan", "-nan", "null", '"NaN"', "Infinity", "-inf", "Inf", "1e999"])
def test_each_languages_nan_is_a_gap(nan):
    assert history_of(f'{{"step": 1, "loss": {nan}, "rate":{nan} }}').last_values == {
        "step": 1,
        "loss": None,
        "rate": None,
    }


@pytest.mark.parametrize(
    ("line", "problem", "kept"),
    [
        ("{'loss': 1}", "JSON object", {}),
        ("[1]", "JSON object", {}),
        ("[" * 50_000, "JSON object", {}),
        ('{"step": "last", "loss": 1}', "not a number", {}),
        ('{"step": NaN, "loss": 1}', "step is not a number", {}),
        ('{"step": 2, "phase": "train", "loss": 1}', "not a number", {"step": 2, "loss": 1}),
        ('{"step": 2, "huge": ' + "9" * 400 + "}", "not a number", {}),
        ('{"step": 2, "a\\u0000": 1}', "printable", {}),
        ('{"step": 2, "__classname__": 1}', "Airflow's own", {}),
        ('{"step": 2, "loss of 12345678": 1, "loss": 3}', "secret", {"step": 2, "loss": 3}),
        ('{"step": 2, "pin": 12345678, "text": "12345678", "float": 12345678.0}', "secret", {}),
        ('{"loss": 1, "a": "' + "x" * 70_000 + '"}', "64 kB", {}),
    ],
    ids=lambda it: str(it)[:30],
)
def test_a_bad_line_is_named_and_keeps_what_is_good(line, problem, kept):
    with pytest.raises(BadLine, match=problem):
        (history := History()).take(line, lambda text: "12345678" in text)
    assert history.last_values == kept


def test_there_is_a_most_of_metrics():
    history = history_of({f"m{it}": 1 for it in range(MOST_METRICS)})
    with pytest.raises(BadLine, match="at most 50"):
        history.take('{"one more": 1, "m0": 2}', lambda text: False)
    assert (len(history.curves), history.last_values["m0"]) == (MOST_METRICS, 2)


def test_reports_without_a_step_are_counted_for_each_metric():
    history = history_of({"loss": 3}, {"loss": 2}, {"step": 7, "loss": 1}, {"accuracy": 0.9})
    assert (values(history), values(history, "accuracy")) == ([(1, 3), (2, 2), (7, 1)], [(1, 0.9)])


def test_a_later_start_replaces_the_steps_that_it_repeats():
    history = history_of(*({"step": it, "loss": 10} for it in range(1, 6)))
    history.extend(history_of({"step": 3, "loss": 2}), has_recovered=True)
    assert (values(history), history.recoveries) == ([(1, 10), (2, 10), (3, 2)], [3])
    history.extend(history_of({"step": 2, "loss": 1}), has_recovered=True)
    assert (values(history), history.recoveries) == ([(1, 10), (2, 1)], [2])


@pytest.mark.parametrize("repeats", [1, 2])
def test_a_long_run_keeps_its_shape_its_spike_its_gap_and_its_last_value(repeats):
    curve, odd = curves.Curve(0, []), {31_337: 99.0, 60_001: None}
    for step in range(100_000):
        for _ in range(repeats):
            curve.add(step, odd.get(step, 1 / (1 + step)))
    gaps = numpy.diff([it.step for it in curve.points])
    assert MOST_POINTS / 2 <= len(curve.points) <= MOST_POINTS
    assert gaps.max() <= 100_000 / MOST_POINTS * 4
    assert max(it.high for it in curve.points) == 99
    assert [60_001 <= it.step < 60_001 + gaps.max() for it in curve.points if it.has_gap or it.value is None] == [True]
    assert curve.points[-1] == (99_999, 1e-5, 1e-5, 1e-5, False)


@given(st.lists(st.tuples(st.integers(-2, 5), st.none() | st.floats(-9, 9)), min_size=1, max_size=120))
def test_a_thinned_curve_has_only_what_was_reported_last(moves):
    curve, exact, step = curves.Curve(0, []), {}, 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(curves, "MOST_POINTS", 8)
        for move, value in moves:
            step += move
            exact = {it: its for it, its in exact.items() if it < step} | {step: value}
            curve.add(step, value)
    steps = [it.step for it in curve.points]
    assert (steps == sorted(set(steps)), steps[-1], len(steps) <= 8) == (True, step, True)
    assert all(exact[it.step] == it.value and {it.low, it.high} <= {*exact.values()} for it in curve.points)


def test_a_history_is_read_back_as_it_was():
    history = history_of(*({"step": it, "loss": math.nan if it % 97 == 0 else it % 7} for it in range(2000)))
    again = History.decode(json.loads(json.dumps(history.encode(), allow_nan=False)))
    assert again.curves["loss"].points == history.curves["loss"].points


@given(st.recursive(st.none() | st.floats() | st.integers() | st.text(max_size=2), lambda it: st.lists(it, max_size=5)))
def test_a_damaged_history_is_read_without_an_error(junk):
    for stored in (junk, {"curves": junk, "recoveries": []}, {"curves": [["a", 0, junk]], "recoveries": junk}):
        assert json.dumps(History.decode(stored).last_values, allow_nan=False)


def test_log_metrics_takes_what_training_code_has(capsys):
    log_metrics({"val/loss": numpy.float32(0.5)}, step=numpy.int64(3), a=numpy.array([2.0]), b=math.nan, c=object())
    [line] = capsys.readouterr().out.splitlines()
    with contextlib.suppress(BadLine):
        (history := History()).take(line.removeprefix(METRIC), lambda text: False)
    assert history.last_values == {"step": 3, "val/loss": 0.5, "a": 2, "b": None}
