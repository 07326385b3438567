"""Finds which of a server's jobs have reached a status since the last poll. No clock is compared with another."""

from __future__ import annotations

from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from airflow_sky.jobs.backends.managed import ManagedBackend
from airflow_sky.jobs.model import JobState
from airflow_sky.jobs.polling.window import BEHIND, is_same_table
from airflow_sky.jobs.sensing.condition import statuses_reached
from airflow_sky.jobs.stored import Stored


@dataclass(frozen=True)
class EventCursor(Stored):
    """Records which events have been reported. Airflow keeps it in the state of the watched asset."""

    floor: int = 0  # a job up to this id that is not in `told` has no more events
    told: dict[str, list[str]] = field(default_factory=dict)  # the statuses already reported, by job id
    newest: tuple[int, str] | None = None  # an id and its name, by which a rebuilt job table is noticed
    latest_time: float = 0.0  # the latest that the server has given any job


@dataclass(frozen=True)
class JobEventReader:
    """Reads the events of the jobs that match a name pattern and a pool. An event is reaching one of ``statuses``."""

    statuses: list[str]
    name_pattern: str = "*"
    pool: str | None = None

    async def read(
        self, backend: ManagedBackend, cursor: EventCursor | None
    ) -> tuple[list[tuple[JobState, str]], EventCursor]:
        """Return the new events, oldest job first, and the next cursor. With no cursor, nothing counts as new."""
        jobs = await self._read(backend, cursor)
        if cursor and cursor.newest and not is_same_table([cursor.newest], jobs):
            # The ids have started again, or we may no longer see that job. Either way, only time says what is new.
            if not (jobs := await backend.newer_than(0)):
                return [], cursor
            old = [job for job in jobs if job.ended and _latest_time(job) <= cursor.latest_time]
            same = cursor.told if old else {}
            cursor = EventCursor(
                0, {**same, **{str(job.job_id): self.statuses for job in old}}, None, cursor.latest_time
            )
        newest = max(jobs, key=lambda job: job.job_id, default=None)
        floor = max(cursor.floor if cursor else 0, newest.job_id - BEHIND if newest else 0)
        events, told = [], {}
        for job in filter(lambda job: self._matches(job, backend.workspace), jobs):
            over = job.settled or (cursor is None and job.ended)
            reached = [status for status in self.statuses if status in statuses_reached(job, over)]
            before = cursor.told.get(str(job.job_id), []) if cursor else reached
            events += [(job, status) for status in reached if status not in before]
            if job.job_id > floor or not over:
                told[str(job.job_id)] = sorted({*before, *reached})
        latest = max([cursor.latest_time if cursor else 0.0, *map(_latest_time, jobs)])
        return events, EventCursor(floor, told, (newest.job_id, newest.name) if newest else None, latest)

    async def _read(self, backend: ManagedBackend, cursor: EventCursor | None) -> list[JobState]:
        if cursor is None:
            older, newer = await backend.live(), await backend.newest(BEHIND)
        else:
            newer = await backend.newer_than(cursor.floor)
            ids = [job_id for job_id in map(int, cursor.told) if job_id <= cursor.floor]
            older = await backend.states(ids) if ids else []
        return sorted({job.job_id: job for job in (*older, *newer)}.values(), key=lambda job: job.job_id)

    def _matches(self, job: JobState, workspace: str | None) -> bool:
        return (
            fnmatchcase(job.name, self.name_pattern)
            and self.pool in (None, job.pool)
            and workspace in (None, job.workspace)
        )


def _latest_time(job: JobState) -> float:
    return max(time or 0.0 for stage in job.stages for time in (stage.submitted_at, stage.started_at, stage.ended_at))
