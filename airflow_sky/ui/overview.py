"""What the page in the navigation shows."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from airflow_sky.airflow_api import settings
from airflow_sky.compat import TaskKey
from airflow_sky.jobs.model import FAILED
from airflow_sky.jobs.owner import task_label
from airflow_sky.ui import database, sky
from airflow_sky.ui.access import Viewer
from airflow_sky.ui.cache import Reading
from airflow_sky.ui.costs import with_costs
from airflow_sky.ui.gather import Gathered, gather, is_live, read_sources, recorded_only
from airflow_sky.ui.lines import Line, is_chosen
from airflow_sky.ui.money import RANGES, STACKS, Money, money
from airflow_sky.ui.records import Records

FILTERS = ("status", "dag", "pool", "user")
LIVE, ORPHANED = "live", "orphaned"  # besides SkyPilot's own statuses
PAGE_SIZE = 25
_DEFAULTS = {"range": "7d", "stack": "dag"}
_RECORDS_AGE = 5.0
_records = Records()


@dataclass
class Overview:
    """The values that the page's template shows."""

    deployment: str
    chosen: dict[str, str]  # all of the page's query that differs from the defaults, less the page number
    found: Gathered
    is_partial: bool  # it has only the newest jobs, while the rest are being read
    money: Money | None = None
    choices: dict[str, list[str]] = field(default_factory=dict)
    live: int = 0
    orphaned: int = 0
    total: int = 0
    page: int = 1
    pages: int = 1
    lines: list[Line] = field(default_factory=list)
    tasks: set[TaskKey] = field(default_factory=set)  # those of the lines that Airflow still has

    @property
    def pending(self) -> bool:
        return self.is_partial or self.found.pending

    @property
    def shown(self) -> dict[str, str]:
        """The choices in force."""
        return _DEFAULTS | self.chosen

    @property
    def unfiltered(self) -> dict[str, str]:
        """The choices that are no filters."""
        return {name: value for name, value in self.chosen.items() if name in _DEFAULTS}


def overview(viewer: Viewer, query: Mapping[str, str]) -> Overview:
    """Build one page of the jobs that the viewer may see, with the filters of its query.

    Until all records have been read, it has only the newest, so that it opens at once.
    """
    chosen = {name: query[name].strip() for name in (*FILTERS, "q") if query.get(name, "").strip()}
    for name, known in (("range", RANGES), ("stack", STACKS)):
        chosen |= {name: query[name]} if query.get(name) in known and query[name] != _DEFAULTS[name] else {}
    if sky.cache.has("records") and (recorded := read_records()).value is not None:
        view = Overview(settings.deployment(), chosen, gather(viewer, recorded.value), is_partial=False)
        view.found.problems += [f"Airflow's database: {recorded.error}"] if recorded.error else []
        view.money = money(view.found, viewer, RANGES[view.shown["range"]], view.shown["stack"], chosen)
    else:
        newest = Records(2 * PAGE_SIZE, **({"dag_id": chosen["dag"]} if "dag" in chosen else {})).refresh()
        view = Overview(settings.deployment(), chosen, recorded_only(viewer, newest), is_partial=True)
    page = query.get("page", "")
    _choose_lines(view, int(page) if page.isdecimal() and len(page) < 10 else 1)
    view.tasks = database.existing(TaskKey.of(line.owner) for line in view.lines)
    return view


def read_ahead(viewer: Viewer) -> None:
    """Start the reads that a partial page lacks, side by side."""
    is_first = not sky.cache.has("records")
    read_records()
    read_sources()
    uses = database.sources() if is_first else []
    for ref in {it.ref for it in uses if viewer.sees_tasks(it.dag_id) and not (it.is_skylet or it.is_missing)}:
        sky.listing(ref)


def read_records() -> Reading[list[Line]]:
    """Return all tasks' recorded jobs from the cache."""
    return sky.cache.get("records", lambda: asyncio.to_thread(_records.refresh), _RECORDS_AGE)


def _choose_lines(view: Overview, page: int) -> None:
    lines = list(view.found.lines.values())
    view.live, view.orphaned = sum(map(is_live, lines)), sum(line.is_orphan for line in lines)
    every = [line.facets | {"status": line.job.status} for line in lines]
    for name in FILTERS:
        values = {facets[name] for facets in every} | {view.chosen.get(name)}
        values |= {FAILED} if name == "status" and any(str(it).startswith(FAILED) for it in values) else set()
        view.choices[name] = sorted(it for it in values if it and (name != "status" or it not in (LIVE, ORPHANED)))
    lines = [line for line in lines if _matches(line, view.chosen)]
    text = view.chosen.get("q")
    lines.sort(key=lambda it: (str(it.job.job_id) == text, it.owner.sent_at, it.job.job_id), reverse=True)
    view.total, view.pages = len(lines), max(1, math.ceil(len(lines) / PAGE_SIZE))
    view.page = min(max(page, 1), view.pages)
    view.lines, readings = with_costs(lines[(view.page - 1) * PAGE_SIZE :][:PAGE_SIZE])
    view.found.pending |= any(reading.pending for reading in readings)


def _matches(line: Line, chosen: dict[str, str]) -> bool:
    if not is_chosen(line.facets, chosen):
        return False
    if (status := chosen.get("status")) and line.job.status != status:
        kinds = {LIVE: is_live(line), ORPHANED: line.is_orphan, FAILED: line.job.status.startswith(FAILED)}
        if not kinds.get(status):
            return False
    if not (text := chosen.get("q", "").lower()):
        return True
    owner = line.owner
    task = f"{owner.dag_id}.{task_label(owner.task_id, owner.map_index)} {owner.run_id}"
    if text == str(line.job.job_id) or text in task.lower():
        return True
    is_by_chance = text.isdecimal() and len(text) < 4  # these names have hashes in them
    return not is_by_chance and text in f"{line.job.name} {line.cluster or ''}".lower()
