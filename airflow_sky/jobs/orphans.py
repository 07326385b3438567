"""Finds the jobs that have outlived their tasks, because no code of ours had time to run when the task ended."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from airflow_sky.client.label import Label
from airflow_sky.client.rest import Row
from airflow_sky.jobs.model import JobState, Stage
from airflow_sky.jobs.owner import Owner

ENDED_STATES = frozenset({"success", "failed", "skipped", "upstream_failed", "removed"})


@dataclass(frozen=True)
class Orphan:
    """A live job whose task has ended or cannot be found."""

    job: JobState
    owner: Owner
    task_state: str | None  # None if Airflow has no such task instance, which is no reason to cancel

    def summary(self, cancelled: bool) -> dict[str, Any]:
        """Return the job's entry in the reaper's report."""
        return {
            **{"job_id": self.job.job_id or None, "name": self.job.name, "status": self.job.status},
            **{name: getattr(self.owner, name) for name in ("dag_id", "run_id", "task_id", "map_index")},
            **{"task_state": self.task_state, "cancelled": cancelled},
        }

    def __str__(self) -> str:
        owner, job = self.owner, self.job
        index = f"[{owner.map_index}]" if owner.map_index >= 0 else ""
        fate = f"is {self.task_state}" if self.task_state else "cannot be found"
        task = f"{owner.dag_id}.{owner.task_id}{index} in run {owner.run_id}"
        subject = f"Job {job}" if job.job_id else f"The cluster of job {job.name}"
        return f"{subject} is {job.status}, and its task {task} {fate}."


def orphans(jobs: Iterable[JobState], deployment: str, state_of: Callable[[Owner], str | None]) -> list[Orphan]:
    """Return this deployment's live jobs whose tasks have ended or cannot be found.

    The jobs must have been listed before the states are read. The other order could take a new try's job.
    """
    found = []
    for job in jobs:
        owner = job.owner
        if job.ended or not owner or owner.deployment != deployment or not owner.waited:
            continue
        if job.name.endswith(owner.key) and ((state := state_of(owner)) is None or state in ENDED_STATES):
            found.append(Orphan(job, owner, state))
    return found


def last_launch(record: Row) -> list[JobState]:
    """Return a job with id 0 that stands for a cluster itself. The last launch's label says whose it is."""
    label, stage = Label.parse(record.get("last_use")), Stage(0, "", record["status"], ended=False)
    return [JobState(0, label.name, (stage,), Owner.from_metadata(label.values))] if label else []
