"""The median stopping rule, as Optuna's ``MedianPruner`` has it.

A trial is stopped if its best value up to a step is worse than the median of its siblings' values at that step. Here
the siblings that still run count too, NaN is the worst value, and the best trial so far is never stopped.
"""

from __future__ import annotations

import functools
import itertools
import math
import statistics
from array import array
from bisect import bisect_right
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from airflow_sky.jobs.limits import Stop
from airflow_sky.remote.curves import Curve
from airflow_sky.spec.files import StopRule

_MOST_KEPT = 41  # of the siblings that a stop names


class Scores(NamedTuple):
    """A trial's curve in a form in which less is always better, and NaN is infinity."""

    steps: Sequence[float]
    values: Sequence[float]
    bests: Sequence[float]  # up to each step

    @classmethod
    def of(cls, curve: Curve, rule: StopRule) -> Scores:
        bests = (_score(it.low if rule.mode == "min" else it.high, rule) for it in curve.points)
        steps, values = (it.step for it in curve.points), (_score(it.value, rule) for it in curve.points)
        return cls(array("d", steps), array("d", values), array("d", itertools.accumulate(bests, min)))


def stops(trials: Mapping[int, Scores], judged: Iterable[int], rule: StopRule) -> dict[int, Stop]:
    """Return why each of the ``judged`` trials is to be stopped, by map index, for those that are."""
    if len(trials) <= rule.min_siblings:
        return {}
    reaches = sorted((it.steps[-1] for it in trials.values()), reverse=True)
    leaders = sorted((it.values[-1], index) for index, it in trials.items())[:2]

    @functools.lru_cache(maxsize=4)
    def at_step(step: float) -> list[tuple[float, int]]:
        there = ((index, it) for index, it in trials.items() if it.steps[0] <= step <= it.steps[-1])
        return sorted((it.values[bisect_right(it.steps, step) - 1], index) for index, it in there)

    found = {}
    for index in sorted((it for it in judged if it in trials), key=lambda it: trials[it].steps[-1]):
        own = trials[index]
        # It is compared at its latest step that enough siblings have come to.
        at = bisect_right(own.steps, reaches[rule.min_siblings - (own.steps[-1] < reaches[rule.min_siblings - 1])]) - 1
        has_diverged = own.values[-1] == math.inf
        is_best = not has_diverged and own.bests[-1] <= next(score for score, it in leaders if it != index)
        if at < 0 or own.steps[at] < rule.after or is_best:
            continue
        others, score = (
            [it for it in at_step(own.steps[at]) if it[1] != index],
            math.inf if has_diverged else own.bests[at],
        )
        if len(others) >= rule.min_siblings and _is_worse(score, scores := [it for it, _ in others]):
            step = own.steps[-1 if has_diverged else at]
            kept = [(it, _value(its, rule)) for its, it in others[:: math.ceil(len(others) / _MOST_KEPT)]]
            values = _value(score, rule), _value(statistics.median(scores), rule)
            found[index] = Stop(
                rule.metric, rule.mode, int(step) if step % 1 == 0 else step, *values, len(others), kept
            )
    return found


def still_holds(stop: Stop, present: Collection[int], rule: StopRule) -> bool:
    """Return whether a stop's reason holds under a rule: most of its siblings are ``present``, and it is worse."""
    if (
        (stop.metric, stop.mode) != (rule.metric, rule.mode)
        or stop.step < rule.after
        or stop.siblings < rule.min_siblings
    ):
        return False
    scores = [_score(value, rule) for index, value in stop.compared if index in present]
    is_worse = 2 * len(scores) > len(stop.compared) and _is_worse(_score(stop.value, rule), scores)
    return is_worse or len(scores) == len(stop.compared)  # a sample's median is not quite that of all


def _is_worse(score: float, others: Sequence[float]) -> bool:
    return score > (min(others) if score == math.inf else statistics.median(others))


def _score(value: float | None, rule: StopRule) -> float:
    return math.inf if value is None else value if rule.mode == "min" else -value


def _value(score: float, rule: StopRule) -> float | None:
    return _score(score, rule) if math.isfinite(score) else None
