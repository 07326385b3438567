"""The limits that a task sets on its job's time and money."""

from __future__ import annotations

import math
from dataclasses import dataclass

from airflow_sky.errors import SkyTimeoutError
from airflow_sky.jobs.stored import Stored

MAX_COST, MAX_RECOVERIES = "max_cost", "max_recoveries"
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

    def slow_start_at(self, launched_at: float = math.inf) -> float:
        """Return when the start counts as slow. A job that an earlier try has launched has waited since then."""
        return math.inf if self.slow_start_after is None else min(self.began_at, launched_at) + self.slow_start_after


class LimitReached(SkyTimeoutError):
    """Raised to have a job cancelled. ``name`` is the argument that sets the limit, or Kubernetes's word for why."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name
