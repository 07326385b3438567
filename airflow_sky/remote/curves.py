"""Keeps a job's metrics in a bounded size, however many it reports. The encoded form is a stored format."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

from .metric_lines import STEP, BadLine, read_number, read_object
from .values import RESERVED_KEYS

MOST_POINTS, MOST_METRICS = 512, 50
_LONGEST_NAME, _MOST_RECOVERIES = 100, 100
_SHORTEST_PIN = 100_000  # a smaller number is no secret


class Point(NamedTuple):
    """One report, or several in a row. None stands for NaN."""

    step: float  # of the last
    value: float | None  # likewise
    low: float | None
    high: float | None
    has_gap: bool = False  # one before the last was NaN

    def then(self, later: Point) -> Point:
        """Return the point that stands for this one and the next."""
        has_gap = self.has_gap or later.has_gap or self.value is None
        if self.low is None or self.high is None or later.low is None or later.high is None:
            known = later if self.low is None else self
            return Point(later.step, later.value, known.low, known.high, has_gap)
        return Point(later.step, later.value, min(self.low, later.low), max(self.high, later.high), has_gap)

    def encode(self) -> list[Any]:
        return list(self if self.has_gap or not self.value == self.low == self.high else self[:2])

    @classmethod
    def decode(cls, stored: Any) -> Point:
        step, value, low, high, has_gap = stored if len(stored) > 2 else (*stored, stored[1], stored[1], False)
        return cls(_read_step(step), read_number(value), read_number(low), read_number(high), bool(has_gap))


class Curve:
    """One metric, by rising step. When it is full, neighbours become one point. The last report stays as it is."""

    def __init__(self, first: float, points: list[Point]) -> None:
        self.first, self.points = first, points  # the first point may stand for steps from `first` on
        self._per_point, self._room = 1, 0  # how many reports a point takes, and the last but one has room for

    def add(self, step: float, value: float | None) -> None:
        """Add a report. It replaces those of this step and of later ones."""
        points = self.points
        if points and step <= points[-1].step:
            self._cut(step)
        elif self._room:
            self._room -= 1
            last = points.pop()
            points[-1] = points[-1].then(last)
        elif points:
            self._room = self._per_point - 1
        points.append(Point(step, value, value, value))
        if len(points) > MOST_POINTS:
            self._per_point, self._room = 2 * self._per_point, 0
            self.thin(MOST_POINTS)

    def extend(self, later: Curve) -> None:
        """Add the curve of a later start, which replaces all from its first step on."""
        self._cut(later.first)
        self.points += later.points
        self.thin(MOST_POINTS)

    def thin(self, most: int) -> None:
        """Join neighbours until at most so many points are left."""
        while len(self.points) > max(most, 2):
            *old, last = self.points
            pairs = [old[at].then(old[at + 1]) for at in range(0, len(old) - 1, 2)]
            self.points = [*pairs, *old[2 * len(pairs) :], last]

    def _cut(self, step: float) -> None:
        count = len(self.points)
        while self.points and self.points[-1].step >= step:
            self.points.pop()
        if not self.points:
            self.first, self._per_point = step, 1
        if len(self.points) != count - 1 or not self.points:
            self._room = 0


class History:
    """A job's curves by name, and the steps from which it went on after a recovery or a retry."""

    def __init__(self) -> None:
        self.curves: dict[str, Curve] = {}
        self.recoveries: list[float] = []

    def __bool__(self) -> bool:
        return bool(self.curves)

    @property
    def first_step(self) -> float:
        return min((it.first for it in self.curves.values()), default=0)

    @property
    def last_step(self) -> float:
        return max((it.points[-1].step for it in self.curves.values()), default=0)

    @property
    def last_values(self) -> dict[str, float | None]:
        """The highest step, and each metric's last value."""
        return {STEP: self.last_step, **{name: it.points[-1].value for name, it in self.curves.items()}} if self else {}

    def take(self, text: str, is_secret: Callable[[str], bool]) -> None:
        """Add what can be used of a line's text after its marker, and raise `BadLine` if that is not all."""
        report, problem = read_object(text), None
        step = _read_step(report.pop(STEP)) if STEP in report else None
        if _is_a_pin(step, is_secret):
            raise BadLine("it holds a secret")
        for name, given in report.items():
            try:
                self._add(name, step, read_number(given), is_secret)
            except BadLine as error:
                problem = error
        if problem:
            raise problem

    def extend(self, later: History, has_recovered: bool) -> None:
        """Add the history of a later start, or of a later stage."""
        if later and has_recovered:
            self.recoveries = [*(it for it in self.recoveries if it < later.first_step), later.first_step]
        self.recoveries = sorted({*self.recoveries, *later.recoveries})[-_MOST_RECOVERIES:]
        for name, curve in later.curves.items():
            if name in self.curves or len(self.curves) < MOST_METRICS:
                self.curves.setdefault(name, Curve(curve.first, [])).extend(curve)

    def encode(self) -> dict[str, Any]:
        curves = [[name, it.first, [point.encode() for point in it.points]] for name, it in self.curves.items()]
        return {"curves": curves, "recoveries": self.recoveries}

    @classmethod
    def decode(cls, stored: Any, only: str | None = None) -> History:
        """Read a history, or ``only`` one metric. One that is damaged is empty: jobs and users can write anything."""
        history = cls()
        try:
            history.recoveries = list(map(_read_step, stored["recoveries"][:_MOST_RECOVERIES]))
            for name, first, points in (it for it in stored["curves"][:MOST_METRICS] if only in (None, it[0])):
                read = sorted(map(Point.decode, points[:MOST_POINTS]), key=lambda point: point.step)
                if read:
                    history.curves[_read_name(name)] = Curve(min(_read_step(first), read[0].step), read)
        except (AttributeError, LookupError, TypeError, ValueError):
            return cls()
        return history

    def _add(self, name: str, step: float | None, value: float | None, is_secret: Callable[[str], bool]) -> None:
        curve = self.curves.get(name)
        if _is_a_pin(value, is_secret) or (curve is None and is_secret(_read_name(name))):
            raise BadLine("it holds a secret")
        if step is None:
            step = curve.points[-1].step + 1 if curve else 1
        if curve is None:
            if len(self.curves) >= MOST_METRICS:
                raise BadLine(f"a job has at most {MOST_METRICS} metrics")
            curve = self.curves[name] = Curve(step, [])
        curve.add(step, value)


def _is_a_pin(number: float | None, is_secret: Callable[[str], bool]) -> bool:
    return number is not None and abs(number) >= _SHORTEST_PIN and is_secret(str(int(number)))


def _read_step(given: Any) -> float:
    step = read_number(given)
    if step is None:
        raise BadLine("its step is not a number")
    return step


def _read_name(name: str) -> str:
    if not (0 < len(name) <= _LONGEST_NAME and name.isprintable()) or name in (STEP, *RESERVED_KEYS):
        raise BadLine(f"a metric's name is printable text of up to {_LONGEST_NAME} characters, and not Airflow's own")
    return name
