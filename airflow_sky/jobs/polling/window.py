"""What the readers have in common that follow a managed job table by its newest rows."""

from __future__ import annotations

from collections.abc import Iterable

from airflow_sky.jobs.model import JobState

BEHIND = 50  # launches run side by side, so a job can show after one with a higher id


def is_same_table(seen: Iterable[tuple[int, str]], jobs: Iterable[JobState]) -> bool:
    """Return whether jobs have these ids and names from an earlier read. A rebuilt table uses its ids again."""
    return {(job.job_id, job.name) for job in jobs}.issuperset((job_id, name) for job_id, name in seen)
