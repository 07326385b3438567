"""A copy of a server's managed job table, which one call brings up to date."""

from __future__ import annotations

import time

from airflow_sky.jobs.backends.managed import ManagedBackend
from airflow_sky.jobs.backends.rows import FIELDS
from airflow_sky.jobs.model import JobState
from airflow_sky.jobs.polling.window import BEHIND, is_same_table

MOST_JOBS = 20_000
DETAILED = (*FIELDS, "infra", "links", "user_name")
_AHEAD = 200  # ids past the newest that we ask for. Those that do not exist yet give no rows.
_MOST_IDS = 1500  # what one request can carry
_WHOLE_AFTER = 600.0  # links are added after a job's end, and workspaces that we cannot see leave gaps in the ids


class Table:
    def __init__(self) -> None:
        self._jobs: dict[int, JobState] = {}
        self._whole_at = -float("inf")

    async def refresh(self, backend: ManagedBackend) -> dict[int, JobState]:
        """Update the copy, and return the newest `MOST_JOBS` jobs.

        The dict is a new one each time, and a stopped controller stays stopped.
        """
        jobs = await self._changed(backend) if time.monotonic() < self._whole_at + _WHOLE_AFTER else None
        if jobs is None:
            jobs = {job.job_id: job for job in await backend.peek(DETAILED, limit=MOST_JOBS, page=1)}
            self._whole_at = time.monotonic()
        self._jobs = jobs
        return jobs

    async def _changed(self, backend: ManagedBackend) -> dict[int, JobState] | None:
        """Return the table after reading only the jobs that may have changed, or None if it must be read whole."""
        newest = max(self._jobs, default=0)
        known = [job for job in self._jobs.values() if not job.settled or job.job_id == newest]
        if len(known) + BEHIND + _AHEAD > _MOST_IDS:
            return None
        nearby = range(max(1, newest - BEHIND), newest + _AHEAD + 1)
        ids = [*(job.job_id for job in known), *(job_id for job_id in nearby if job_id not in self._jobs)]
        found = {job.job_id: job for job in await backend.peek(DETAILED, job_ids=ids)}
        rebuilt = not is_same_table(((job.job_id, job.name) for job in known), found.values())
        return None if rebuilt or max(found, default=0) > newest + _AHEAD // 2 else self._jobs | found
