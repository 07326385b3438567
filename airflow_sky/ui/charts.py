"""Lays curves out as charts. Their coordinates run from 0 to 1,000 in both directions, and the page stretches them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from airflow_sky.remote.curves import Curve, Point

SIZE = 1000
_LOG_FROM = 100  # the ratio of the highest value to the lowest, as when one trial has diverged

Scale = Callable[[float], int]


class Trace(NamedTuple):
    """A curve as an SVG path."""

    label: str
    colour: int | None
    path: str


class Chart(NamedTuple):
    name: str
    traces: list[Trace]  # the last is drawn on top
    band: str  # of a single curve: the lowest and the highest of the reports that each point stands for
    steps: tuple[float, float]
    ticks: list[float]  # from the top
    is_log: bool
    recoveries: list[tuple[float, int]]  # each one's step, and its place


def chart(name: str, curves: Sequence[tuple[str, int | None, Curve]], recoveries: Sequence[float] = ()) -> Chart:
    """Draw curves, each with its label and its colour, on the same axes."""
    points = [point for _, _, curve in curves for point in curve.points]
    has_band = len(curves) == 1 and any(it.low != it.high for it in points)
    known = [it for point in points for it in (point[1:4] if has_band else point[1:2]) if it is not None] or [0.0]
    low, high = min(known), max(known)
    steps = min(it.step for it in points), max(it.step for it in points)
    is_log = low > 0 and high > low * _LOG_FROM
    x, y = _scale(*steps), _scale(high, low, math.log if is_log else float)
    middle = math.sqrt(low) * math.sqrt(high) if is_log else low / 2 + high / 2
    return Chart(
        name,
        [Trace(label, colour, "".join(_path(curve.points, x, y))) for label, colour, curve in curves],
        _band(points, x, y) if has_band else "",
        steps,
        [high, middle, low] if high > low else [high],
        is_log,
        [(step, min(SIZE, max(0, x(step)))) for step in recoveries if step <= steps[1]],
    )


def _scale(start: float, end: float, spread: Callable[[float], float] = float) -> Scale:
    origin = spread(start) / 2  # the halves of any two numbers have a finite difference
    width = spread(end) / 2 - origin
    return lambda value: round(max(-1, (spread(value) / 2 - origin) / width) * SIZE) if width else SIZE // 2


def _path(points: Sequence[Point], x: Scale, y: Scale) -> Iterator[str]:
    """Yield the steps of a line that breaks at each NaN. A point on its own becomes a dot."""
    is_broken = True
    for point in points:
        if point.value is not None:
            place = f"{x(point.step)} {y(point.value)}"
            yield f"M{place}h0" if is_broken or point.has_gap else f"L{place}"
        is_broken = point.value is None


def _band(points: Sequence[Point], x: Scale, y: Scale) -> str:
    spans = ((it.step, it.low, it.high) for it in points)
    return "".join(
        f"M{x(step)} {y(low)}V{y(high)}" for step, low, high in spans if low is not None and high is not None
    )
