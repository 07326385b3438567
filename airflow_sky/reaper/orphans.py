"""Describes a job that has outlived its task."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from airflow_sky.jobs.model import JobState
from airflow_sky.jobs.owner import Owner, task_label


@dataclass(frozen=True)
class Orphan:
    """A live job whose task has ended or cannot be found."""

    job: JobState
    owner: Owner
    task_state: str | None  # None if Airflow has no such task instance, or cannot say
    is_certain: bool  # whether the job is known to be that task's, and the task to be over

    def summary(self, cancelled: bool) -> dict[str, Any]:
        """Return the job's entry in the reaper's report."""
        return {
            **{"job_id": self.job.job_id or None, "name": self.job.name, "status": self.job.status},
            **{name: getattr(self.owner, name) for name in ("dag_id", "run_id", "task_id", "map_index")},
            **{"task_state": self.task_state, "cancelled": cancelled},
        }

    def describe(self, kind: str) -> str:
        """Say what has outlived its task. A job with the id 0 stands for a thing of that ``kind``."""
        owner, job = self.owner, self.job
        fate = f"is {self.task_state}" if self.task_state else "cannot be found"
        task = f"{owner.dag_id}.{task_label(owner.task_id, owner.map_index)} in run {owner.run_id}"
        subject = f"Job {job}" if job.job_id else f"{kind} {job.name}"
        doubt = " It may be another Airflow's." if self.task_state and not self.is_certain else ""
        return f"{subject} is {job.status}, and its task {task} {fate}.{doubt}"
