"""Where the time and the money have gone. The sums are those of ``airflow-sky usage``, within the viewer's rights."""

from __future__ import annotations

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from airflow_sky.jobs.backends.base import BackendRef, JobBackend
from airflow_sky.jobs.cost.charges import Charge, between
from airflow_sky.jobs.cost.usage import FAILED, IDLE, RECOVERY, WORK, Item, grouped, read_usage, totals
from airflow_sky.jobs.model import SUCCEEDED
from airflow_sky.runtime import settings
from airflow_sky.ui import sky
from airflow_sky.ui.access import Viewer
from airflow_sky.ui.cache import Reading
from airflow_sky.ui.gather import Gathered
from airflow_sky.ui.lines import Line

_HOUR, _DAY = 3600, 86_400
RANGES = {"24h": _DAY, "7d": 7 * _DAY, "30d": 30 * _DAY, "90d": 90 * _DAY}
STACKS = ("dag", "user")
OTHERS = "Others"
_AGE = 60.0
_SERIES = _TASKS = 5


class Bar(NamedTuple):
    """One day or hour of the chart, with the amount of each series."""

    start: float
    amounts: dict[str, float]


@dataclass
class Money:
    """The values that the page's template shows for a time range."""

    total: dict[str, Any]
    lost: float | None  # the share for failed tries and recoveries
    wait: float | None  # the median
    in_dollars: bool  # the chart and the share. Where no price is known, they go by accelerator-hours.
    step: int
    bars: list[Bar]
    series: list[str]
    tasks: list[dict[str, Any]]
    as_of: float | None
    is_recorded: bool  # some of it is Airflow's record of ended jobs, for want of SkyPilot's report

    @property
    def highest(self) -> float:
        """The top of the chart's scale: a round number that the highest bar stays under."""
        most = max(0.02, *(sum(bar.amounts.values()) for bar in self.bars))
        power = 10.0 ** math.floor(math.log10(most))
        return next(it * power for it in (1.2, 1.6, 2, 3, 4, 6, 8, 10) if it * power >= most)


def money(found: Gathered, viewer: Viewer, seconds: int, stack: str, chosen: Mapping[str, str]) -> Money:
    """Add up the last ``seconds``, for the DAG, the pool and the user that are ``chosen``."""
    now, deployment = time.time(), settings.deployment()
    items, readings = _reported(found, viewer, seconds)
    answered = {ref.conn_id for ref, reading in readings.items() if reading.value is not None}
    known, clusters = {item.job for item in items}, {item.charge.cluster for item in items}
    unreported = (it for it in found.lines.values() if _is_unreported(it.recorded_at, answered, clusters))
    recorded = [it for line in unreported for it in _recorded(line, now - seconds) if it.job not in known]
    items = [it for it in (*items, *recorded) if _is_chosen(it, chosen)]
    total, step = totals(items), _HOUR if seconds <= _DAY else _DAY
    unit = "cost" if total["cost"] else "accelerator_hours"
    lost = sum(total[f"{purpose}_{unit}"] or 0 for purpose in (FAILED, RECOVERY))
    series = [row[stack] for row in grouped(items, stack, deployment) if row[unit]]
    series = series if len(series) <= _SERIES + 1 else [*series[:_SERIES], OTHERS]
    return Money(
        total=total,
        lost=lost / total[unit] if total[unit] else None,
        wait=_median_wait((it for it in found.lines.values() if it.owner.sent_at >= now - seconds), chosen),
        in_dollars=unit == "cost",
        step=step,
        bars=_bars(items, range(int(now - seconds) // step * step, int(now) + 1, step), stack, series, unit),
        series=series,
        tasks=grouped(items, "task", deployment)[:_TASKS],
        as_of=min((reading.at for reading in readings.values() if reading.value is not None), default=None),
        is_recorded=bool(recorded),
    )


def _reported(
    found: Gathered, viewer: Viewer, seconds: int
) -> tuple[list[Item], dict[BackendRef, Reading[list[Item]]]]:
    """Return the machine time that the viewer may see, from each server once, whatever its connections."""
    items, readings, deployment = list[Item](), {}, settings.deployment()
    for ref, uses in found.servers.items():
        if (listing := sky.listing(ref).value) is None:
            continue

        async def read(backend: JobBackend, listing: sky.Listing = listing) -> list[Item]:
            assert backend.api_client is not None
            return await read_usage(backend.api_client, time.time() - seconds, listing.jobs.values())

        reading = readings[ref] = found.use(sky.ask(ref, ("usage", seconds), read, _AGE))
        pools, known = {it.pool for it in uses}, {item.job or item.charge.cluster for item in items}
        for it in reading.value or ():
            is_ours = it.owner and it.owner.deployment == deployment and viewer.sees_tasks(it.owner.dag_id)
            if (it.pool in pools if it.purpose == IDLE else is_ours) and (it.job or it.charge.cluster) not in known:
                items.append(it)
    return items, readings


def _is_unreported(ref: BackendRef | None, answered: set[str], clusters: set[str | None]) -> bool:
    """Return whether a report that should have a job is missing. No report has a skylet's jobs."""
    if ref is None or ref.conn_type == "skylet" or ref.conn_id in answered:
        return False
    return not (ref.cluster and ref.cluster in clusters)  # another connection leads to the same server


def _recorded(line: Line, since: float) -> Iterator[Item]:
    """Turn an ended job's recorded cost into items, spread evenly over its life."""
    job, cost = line.job, line.cost
    end = max(stage.ended_at or line.as_of for stage in job.stages)
    if not job.ended or end <= since:
        return
    start = min(job.submitted_at or line.owner.sent_at, end - 1)
    dollars, used = (cost.dollars, cost.accelerator_seconds) if cost else (None, None)
    rates = None if dollars is None else dollars * _HOUR / (end - start), used and used / (end - start)
    whole = Charge(start, end, end - start, *rates, None, None, is_estimate=bool(cost and cost.is_estimate))
    lost = cost.recovery_share if cost else 0.0
    shares = {WORK: 1 - lost, RECOVERY: lost} if job.status == SUCCEEDED else {FAILED: 1.0}
    for charge in between([whole], since):
        item = Item(charge, WORK, (job.name, job.job_id), line.owner, job.user, job.user_name, job.pool)
        yield from (replace(item, charge=charge.scaled(it), purpose=purpose) for purpose, it in shares.items() if it)


def _is_chosen(item: Item, chosen: Mapping[str, str]) -> bool:
    facets = {"dag": item.owner and item.owner.dag_id, "pool": item.pool, "user": item.user_name or item.user}
    return all(chosen.get(name, value) == value for name, value in facets.items())


def _median_wait(lines: Iterable[Line], chosen: Mapping[str, str]) -> float | None:
    def is_chosen(line: Line) -> bool:
        facets = {"dag": line.owner.dag_id, "pool": line.job.pool, "user": line.job.who}
        return all(chosen.get(name, value) == value for name, value in facets.items())

    waits = [line.job.queue_time(line.owner.sent_at) for line in lines if is_chosen(line)]
    return statistics.median(known) if (known := [it for it in waits if it is not None]) else None


def _bars(items: Iterable[Item], starts: range, stack: str, series: Sequence[str], unit: str) -> list[Bar]:
    amounts: dict[int, dict[str, float]] = {start: defaultdict(float) for start in starts}
    deployment = settings.deployment()
    for item in items:
        charge, name = item.charge, item.group(stack, deployment)
        whole = (charge.dollars if unit == "cost" else charge.seconds * (charge.accelerators or 0) / _HOUR) or 0.0
        for start in range(int(charge.start) // starts.step * starts.step, int(charge.end) + 1, starts.step):
            share = (min(charge.end, start + starts.step) - max(charge.start, start)) / (charge.end - charge.start)
            amounts[min(max(start, starts[0]), starts[-1])][name if name in series else OTHERS] += whole * share
    return [Bar(start, {name: parts[name] for name in series if parts[name]}) for start, parts in amounts.items()]
