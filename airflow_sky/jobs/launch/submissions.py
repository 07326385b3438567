"""Sorts the rows of a job table into the launch requests that made them. One launch is not always one row.

SkyPilot runs a launch again from the top when it meets a lock. Each run adds rows, and only the last one's are ever
handed to the scheduler.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

from airflow_sky.jobs.model import CANCELLED, CANCELLING, SUCCEEDED, JobState
from airflow_sky.jobs.owner import Owner


@dataclass
class Submission:
    """One launch request, and the rows that it made."""

    owner: Owner
    rows: list[JobState] = field(default_factory=list)  # by rising id

    @property
    def jobs(self) -> list[JobState]:
        """The rows that count: one for each rank, unless the launch was cut off."""
        ranks = self.owner.ranks
        scheduled = [job for job in self.rows if job.handed_over and job.status != CANCELLED]
        return scheduled[:ranks] if len(scheduled) >= ranks else self.rows[-ranks:]

    @property
    def cancelled(self) -> bool:
        return any(job.status in (CANCELLED, CANCELLING) for job in self.jobs)

    @property
    def healthy(self) -> bool:
        """Whether none of its jobs has failed or been cancelled."""
        return not self.cancelled and all(job.status == SUCCEEDED for job in self.jobs if job.ended)

    @property
    def live(self) -> bool:
        return not all(job.ended for job in self.jobs)


def submissions_of(owner: Owner, rows: Iterable[JobState]) -> list[Submission]:
    """Group the rows of ``owner``'s task instance, whichever try made them."""
    submissions: dict[str, Submission] = {}
    for job in rows:
        if (its := job.owner or _presumed_owner(owner, job)) and its.key == owner.key:
            submissions.setdefault(its.send_id, Submission(its)).rows.append(job)
    return list(submissions.values())


def live_jobs(submissions: Iterable[Submission], but: Collection[int] = ()) -> list[JobState]:
    return [job for submission in submissions for job in submission.rows if not job.ended and job.job_id not in but]


def _presumed_owner(owner: Owner, job: JobState) -> Owner | None:
    """Guess the owner of a job whose metadata an admin policy has dropped. Only its name says that it is this task's.

    One that has ended may be from before a clear, so only a first try takes it.
    """
    if not job.name.endswith(owner.key) or (job.ended and owner.try_number > 1):
        return None
    return replace(owner, try_number=max(1, owner.try_number - 1), send_id="", sent_at=job.submitted_at or 0.0)
