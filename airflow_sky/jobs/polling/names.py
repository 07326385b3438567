"""Follows the managed jobs of many names with two status calls. SkyPilot's queue can be asked for only one name."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Protocol

from airflow_sky.client.replies import ControllerIdle
from airflow_sky.jobs.model import JobState
from airflow_sky.jobs.polling.window import BEHIND, is_same_table

_FEW_NAMES, _MOST_SEARCHES = 2, 10  # more new names than that share one search, which may read the whole table
_MOST_KEPT = 20  # of one name


class JobTable(Protocol):
    """The calls of a managed job backend that the index needs."""

    workspace: str | None

    async def states(self, job_ids: Sequence[int]) -> list[JobState]: ...

    async def search(self, text: str, *, mine: bool) -> list[JobState]: ...

    async def newest(self, count: int, page: int = 1) -> list[JobState]: ...

    async def newer_than(self, job_id: int) -> list[JobState]: ...


class NameIndex:
    """Searches for each name once. After that it reads the table's newest jobs, and those found that can change."""

    def __init__(self, table: JobTable) -> None:
        self._table = table
        self._found: dict[str, list[JobState]] = {}
        self._newest: JobState | None = None

    async def read(self, names: Sequence[str]) -> dict[str, list[JobState]]:
        """Return the newest jobs of each name, by rising id."""
        latest = await self._latest() if len(names) > _FEW_NAMES else None
        seen = [(self._newest.job_id, self._newest.name)] if self._newest else []
        before = self._found if latest is not None and is_same_table(seen, latest) else {}
        known = {name: before[name] for name in names if name in before}
        old = {job.job_id: job for jobs in known.values() for job in jobs}
        final = [job for job in old.values() if job.ended and not job.cleaning_up]
        jobs = {job.job_id: job for job in (*final, *(latest or ()))}
        changing = sorted(old.keys() - jobs.keys())
        jobs |= {job.job_id: job for job in await self._table.states(changing)} if changing else {}
        new = [name for name in names if name not in known]
        for text in new if len(new) <= _MOST_SEARCHES else [os.path.commonprefix(new)]:  # noqa: RUF071
            jobs |= {job.job_id: job for job in await self._table.search(text, mine=False)}
        found: dict[str, list[JobState]] = {name: [] for name in names}
        for job in (jobs[job_id] for job_id in sorted(jobs)):
            if job.name in found and self._table.workspace in (None, job.workspace):
                found[job.name].append(job)
        found = {name: its[-_MOST_KEPT:] for name, its in found.items()}
        self._found, self._newest = ({}, None) if latest is None else (found, latest[-1] if latest else None)
        return found

    async def _latest(self) -> list[JobState] | None:
        """Read the jobs that have come since the last read, and a few before. None if the controller has stopped."""
        try:
            if self._found:
                return await self._table.newer_than(max(0, self._newest.job_id - BEHIND) if self._newest else 0)
            return await self._table.newest(BEHIND)
        except ControllerIdle:
            return None
