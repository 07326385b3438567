"""How near a job is to each of its limits."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from airflow_sky.jobs.limits import Limits
from airflow_sky.jobs.logs.cursor import stage_key
from airflow_sky.jobs.model import JobState
from airflow_sky.jobs.watch.loop import WatchOptions

SECONDS, DOLLARS, COUNT = "seconds", "dollars", "count"


class Gauge(NamedTuple):
    """One limit, by its argument's name, and how much of it is used if that is known."""

    name: str
    unit: str
    limit: float
    used: float | None

    @property
    def share(self) -> float:
        used = self.used or 0
        return min(1.0, used / self.limit) if self.limit else float(used > 0)


def gauges(
    options: WatchOptions, job: JobState, sent_at: float, dollars: float | None, marks: dict[str, Any], now: float
) -> list[Gauge]:
    """List a try's limits. ``dollars`` are its jobs', ``marks`` its `LogMarks`, and ``now`` when the job was seen."""
    limits, waited = options.limits or Limits(), job.queue_time(sent_at)
    ended_at = max(stage.ended_at or now for stage in job.stages)
    began_at = (options.deadline or 0) - (options.execution_timeout or 0)
    every = (
        ("max_cost", DOLLARS, limits.max_cost, None if dollars is None else limits.spent + dollars),
        ("run_timeout", SECONDS, limits.run_timeout, job.run_time),
        ("no_output_timeout", SECONDS, limits.no_output_timeout, min(_silences(job, marks, now), default=None)),
        ("max_recoveries", COUNT, limits.max_recoveries, job.interruptions),
        ("start_timeout", SECONDS, options.start_timeout, now - sent_at if waited is None else waited),
        ("execution_timeout", SECONDS, options.execution_timeout, ended_at - began_at),
    )
    return [Gauge(name, unit, limit, used) for name, unit, limit, used in every if limit is not None]


def _silences(job: JobState, marks: dict[str, Any], now: float) -> Iterator[float]:
    for mark in (marks.get(stage_key(job, stage)) for stage in job.stages if stage.has_output):
        if isinstance(mark, list) and mark and isinstance(mark[-1], int | float):
            yield max(0.0, now - mark[-1])
