"""The limits that a task sets on its job's time and money."""

from __future__ import annotations

import math
from dataclasses import dataclass

from airflow_sky.errors import SkyTimeoutError
from airflow_sky.jobs.stored import Stored
from airflow_sky.spec.files import StopRule

MAX_COST, MAX_RECOVERIES = "max_cost", "max_recoveries"
MAX_RUN_COST, STOP_EARLY = "max_run_cost", "stop_early"
BUDGETS = (MAX_COST, MAX_RUN_COST)
NO_IMAGE = "ErrImagePull"


@dataclass(frozen=True)
class Limits(Stored):
    """The operator's arguments of the same names, in seconds and dollars. Points in time are since the epoch."""

    run_timeout: float | None = None
    no_output_timeout: float | None = None
    max_cost: float | None = None
    max_recoveries: int | None = None
    slow_start_after: float | None = None  # None if there is no callback, or once it has been called
    began_at: float = 0.0  # the try
    spent: float = 0.0  # by earlier tries
    max_run_cost: float | None = None
    stop_early: StopRule | None = None

    def slow_start_at(self, launched_at: float = math.inf) -> float:
        """Return when the start counts as slow. A job that an earlier try has launched has waited since then."""
        return math.inf if self.slow_start_after is None else min(self.began_at, launched_at) + self.slow_start_after


class LimitReached(SkyTimeoutError):
    """Raised to have a job cancelled. ``name`` is the argument that sets the limit, or Kubernetes's word for why."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name


@dataclass(frozen=True)
class Stop(Stored):
    """Why ``stop_early`` has stopped a trial. None stands for NaN."""

    metric: str
    mode: str
    step: int | float
    value: float | None  # the trial's best up to that step
    median: float | None
    siblings: int
    compared: list[tuple[int, float | None]]  # the map indexes and the values of those, or of an even sample of them

    def __str__(self) -> str:
        if self.value is None or self.median is None:
            return f"At step {self.step} its {self.metric} was NaN, which is worse than its siblings' values."
        return (
            f"Up to step {self.step} its best {self.metric} was {self.value:.6g}, which is worse than "
            f"{self.median:.6g}, the median of {self.siblings} siblings at that step."
        )


class Stopped(LimitReached):
    """Raised to have a trial cancelled by ``stop_early``."""

    def __init__(self, stop: Stop) -> None:
        super().__init__(STOP_EARLY, f"stop_early has stopped this trial. {stop}")
        self.stop = stop
