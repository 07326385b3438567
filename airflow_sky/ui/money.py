"""Where the time and the money have gone. The sums are those of ``airflow-sky usage``, within the viewer's rights."""

from __future__ import annotations

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from airflow_sky.airflow_api import settings
from airflow_sky.jobs.cost.usage import FAILED, IDLE, RECOVERY, Item, grouped, totals, within
from airflow_sky.ui.access import Viewer
from airflow_sky.ui.cache import Reading
from airflow_sky.ui.gather import Gathered
from airflow_sky.ui.lines import Line, is_chosen
from airflow_sky.ui.usage import Usage, places, usage

_HOUR, _DAY = 3600, 86_400
RANGES = {"24h": _DAY, "7d": 7 * _DAY, "30d": 30 * _DAY, "90d": 90 * _DAY}
STACKS = ("dag", "user")
OTHERS = "Others"
_SERIES = _TASKS = 5


class Bar(NamedTuple):
    """One day or hour of the chart, with the amount of each series."""

    start: float
    amounts: dict[str, float]


@dataclass
class Money:
    """The values that the page's template shows for a time range."""

    total: dict[str, Any]
    losses: dict[str, Any]  # the same sums for failed tries and recoveries
    idle: dict[str, Any] | None
    lost: float | None  # the share of the losses
    wait: float | None  # the median
    in_dollars: bool  # the chart and the share. Where no price is known, they go by accelerator-hours.
    step: int
    bars: list[Bar]
    series: dict[str, dict[str, Any]]  # each one's sums, by its name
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
    reported, readings = _reported(found, viewer, seconds)
    launches = {it.owner.send_id for it in reported if it.owner} | {it.job for it in reported}
    parts = [(line, _unreported(line, readings, launches, now - seconds)) for line in found.lines.values()]
    items = [*within(reported, now - seconds), *(item for _, its in parts for item in its)]
    items = [it for it in items if is_chosen(_facets(it), chosen)]
    total, step = totals(items), _HOUR if seconds <= _DAY else _DAY
    unit = "cost" if total["cost"] else "accelerator_hours"
    losses = totals([it for it in items if it.purpose in (FAILED, RECOVERY)])
    idle = [it for it in items if it.purpose == IDLE]
    series = {row[stack]: row for row in grouped(items, stack, deployment) if row[unit]}
    if len(series) > _SERIES + 1:
        series = dict(list(series.items())[:_SERIES])
        series[OTHERS] = totals([it for it in items if it.group(stack, deployment) not in series])
    return Money(
        total=total,
        losses=losses,
        idle=totals(idle) if idle else None,
        lost=(losses[unit] or 0) / total[unit] if total[unit] else None,
        wait=_median_wait((it for it in found.lines.values() if it.owner.sent_at >= now - seconds), chosen),
        in_dollars=unit == "cost",
        step=step,
        bars=_bars(items, range(int(now - seconds) // step * step, int(now) + 1, step), stack, list(series), unit),
        series=series,
        tasks=grouped(items, "task", deployment)[:_TASKS],
        as_of=min((reading.at for reading in readings.values()), default=None),
        is_recorded=any(its and not _is_on_a_skylet(line) for line, its in parts),
    )


def _reported(found: Gathered, viewer: Viewer, seconds: int) -> tuple[list[Item], dict[str, Reading[Usage]]]:
    """Return the machine time that the viewer may see, from each server once, and the answers by connection."""
    items, readings = list[Item](), {}
    for ref, uses in found.servers.items():
        if (reading := found.use(usage(ref, seconds))).value is not None:
            readings[ref.conn_id], known = reading, {item.job or item.charge.cluster for item in items}
            recorded = (it.recorded_at for it in found.lines.values())
            clusters = (it.cluster for it in recorded if it and it.conn_id == ref.conn_id)
            visible = reading.value.visible(viewer, places(uses, clusters))
            items += [it for it in visible if (it.job or it.charge.cluster) not in known]
    return items, readings


def _unreported(line: Line, readings: Mapping[str, Reading[Usage]], launches: set[Any], since: float) -> list[Item]:
    """Return what an ended job's record has, and no report: a skylet's job, or one from before or after the answer."""
    if not (line.recorded_at and line.job.ended):
        return []
    is_reported = (line.owner.send_id or (line.job.name, line.job.job_id)) in launches
    if not ((reading := readings.get(line.recorded_at.conn_id)) and reading.value):
        return [] if is_reported else list(within(line.recorded_items, since))  # another connection leads to its server
    is_newer = line.cost and not is_reported and line.ended_at > reading.at
    until = math.inf if is_newer else reading.value.since
    return list(within(line.recorded_items, since, until)) if until > since else []


def _is_on_a_skylet(line: Line) -> bool:
    return line.recorded_at is not None and line.recorded_at.conn_type == "skylet"


def _facets(item: Item) -> dict[str, str | None]:
    return {"dag": item.owner.dag_id if item.owner else None, "pool": item.pool, "user": item.user_name or item.user}


def _median_wait(lines: Iterable[Line], chosen: Mapping[str, str]) -> float | None:
    waits = [line.job.queue_time(line.owner.sent_at) for line in lines if is_chosen(line.facets, chosen)]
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
