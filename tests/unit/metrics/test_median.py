"""The median stopping rule, beside Optuna's."""

import json
import math
import random

import optuna
import pytest

from airflow_sky.errors import SkyConfigError
from airflow_sky.metrics.median import Scores, still_holds, stops
from airflow_sky.metrics.stop_early import read_rule
from airflow_sky.remote.curves import History
from airflow_sky.spec.files import StopRule

RULE, NAN = StopRule("loss", "min", 2), math.nan


def stopped(curves, rule=RULE):
    """Each curve is a list of values from step 1 on, or a dict by step."""
    trials = {}
    for index, curve in enumerate(curves):
        history = History()
        for step, value in curve.items() if isinstance(curve, dict) else enumerate(curve, 1):
            history.take(json.dumps({"step": step, "loss": value}), lambda text: False)
        trials[index] = Scores.of(history.curves["loss"], rule)
    return stops(trials, trials, rule)


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("seed", range(3))
def test_it_decides_as_optunas_median_pruner_does(mode, seed):
    """Optuna counts only the trials that have ended, so the trials run one after the other."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    chance, rule = random.Random(seed), StopRule("loss", mode, 3)
    pruner = optuna.pruners.MedianPruner(n_startup_trials=0, n_warmup_steps=rule.after, n_min_trials=rule.min_siblings)
    study, ended, decisions = optuna.create_study(direction=f"{mode}imize", pruner=pruner), [], []
    for number in range(30):
        trial, floor, rate, curve = study.ask(), chance.random(), chance.uniform(0.1, 1), []
        for step in range(1, 16):
            loss = NAN if number % 10 == 9 else floor + math.exp(-rate * step) + chance.gauss(0, 0.05)
            curve.append(loss if mode == "min" else -loss)
            trial.report(curve[-1], step)
            is_pruned = bool(trial.should_prune()) and step >= rule.after and len(ended) >= rule.min_siblings
            decisions.append((is_pruned, len(ended) in stopped([*ended, curve], rule)))
            if is_pruned:
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                break
        else:
            study.tell(trial, curve[-1])
            ended.append(curve)
    assert set(decisions) == {(True, True), (False, False)}


@pytest.mark.parametrize(
    ("curves", "expected"),
    [
        pytest.param([[5, 1], [5, 2], [5, 3], [5, 4]], {2, 3}, id="the worse half"),
        pytest.param([[1], [2], [3], [4]], set(), id="before `after`"),
        pytest.param([[5, 1], [5, 2], [5, 9]], set(), id="too few siblings"),
        pytest.param([[5, 1], [5, 2], [5], [9, 9]], set(), id="too few at that step"),
        pytest.param([[2, 2]] * 5, set(), id="a tie"),
        pytest.param([[5, 1], [5, 1], [5, 1], [0.5, 9]], set(), id="a spike after a good value"),
        pytest.param([[5, 1], [5, 1], [5, 1], [0.1, NAN]], {3}, id="NaN after the best value"),
        pytest.param([[5, 1], [5, 1], [5, 1], [5, NAN, 1]], set(), id="NaN that has passed"),
        pytest.param([[5, 1], [5, NAN], [5, NAN], [5, NAN]], {1, 2, 3}, id="most are NaN"),
        pytest.param([[NAN, NAN]] * 4, set(), id="all are NaN"),
        pytest.param([[5, 1], [5, 1], [5, 1], [9, 9, 0.5]], set(), id="a late bloomer that leads by now"),
        pytest.param([[5, 1], [5, 1], [5, 1], [9, 9, 8]], {3}, id="one that is ahead of the others"),
        pytest.param([{1: 5, 3: 1}] * 3 + [{2: 4.0}], set(), id="between a sibling's steps, its earlier one counts"),
        pytest.param([{1: 5, 3: 1}] * 3 + [{2: 6.0}], {3}, id="and can be beaten"),
    ],
)
def test_which_trials_are_stopped(curves, expected):
    assert stopped(curves).keys() == expected


def test_the_best_trial_is_never_stopped_wherever_the_others_are():
    chance, count = random.Random(0), 0
    for _ in range(300):
        curves = [[chance.random() for _ in range(chance.randint(1, 6))] for _ in range(chance.randint(4, 9))]
        count += len(found := stopped(curves))
        assert min(range(len(curves)), key=lambda it: curves[it][-1]) not in found
    assert count > 100


def test_long_curves_are_compared_although_they_are_thinned_apart():
    curves = [
        {step: floor + 1 / step for step in range(1, last)} for floor, last in enumerate((9000, 4000, 2500, 1300))
    ]
    assert {index: (it.step, it.siblings) for index, it in stopped(curves).items()}[3] == (1299, 3)


def test_a_stop_says_why_and_holds_while_its_siblings_are_there():
    stop = stopped([[5, it] for it in (1, 2, 3, 4, 8, 9, 3.5)])[6 - 3]
    assert (
        str(stop)
        == "Up to step 2 its best loss was 4, which is worse than 3.25, the median of 6 siblings at that step."
    )
    assert [still_holds(stop, it, RULE) for it in (range(7), (0, 1, 2, 4), (0, 1, 2), (2, 4, 5, 6))] == [
        True,
        True,
        False,
        False,
    ]
    others = RULE._replace(after=3), RULE._replace(mode="max"), RULE._replace(metric="error")
    assert not any(still_holds(stop, range(7), it) for it in others)


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ("loss", "must be a dict"),
        ({"metric": "loss", "after": 3}, "needs the key mode"),
        ({"metric": "loss", "mode": "min", "afer": 3}, "has no key 'afer'"),
        ({"metric": "loss", "mode": "minimize", "after": 3}, "mode of stop_early"),
        ({"metric": None, "mode": "min", "after": 3}, "metric of stop_early"),
        ({"metric": "loss", "mode": "min", "after": True}, "a step from 0 up"),
        ({"metric": "loss", "mode": "min", "after": 1, "min_siblings": 0}, "min_siblings"),
    ],
)
def test_a_bad_rule_is_refused(given, problem):
    with pytest.raises(SkyConfigError, match=problem):
        read_rule("stop_early", given)


def test_a_rule_can_come_from_templates():
    assert read_rule("stop_early", {"metric": "loss", "mode": "min", "after": "2"}) == RULE
