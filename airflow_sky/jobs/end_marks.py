"""Knows from a managed job's log alone that it has all of the job's output, and is no other job's."""

from __future__ import annotations

from airflow_sky.jobs.model import JobState, Stage
from airflow_sky.spec.once import END_MARK


class EndMarks:
    """Collects the line with which each node ends its output. A node that was stopped or killed prints none."""

    def __init__(self, job: JobState, stage: Stage) -> None:
        self._launch, self._job = job.owner.send_id if job.owner else None, f"{job.job_id}-{stage.index}"
        self._ranks: set[int] = set()
        self._nodes = 1

    def take(self, text: str) -> bool:
        """Collect the marks in some of the log, and return whether it has one of this job's, or may have."""
        marks = [it for it in END_MARK.finditer(text) if self._launch in (it["launch"], None)]
        for mark in marks:
            if (mark["launch"], mark["job"]) == (self._launch, self._job):
                self._ranks.add(int(mark["rank"]))
                self._nodes = int(mark["nodes"])
        return bool(marks)

    @property
    def are_complete(self) -> bool:
        return len(self._ranks) == self._nodes
