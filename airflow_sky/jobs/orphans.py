"""Says whose a job, a cluster or a launch in flight is, and describes one that has outlived its task."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from airflow_sky.client.label import Label
from airflow_sky.errors import SkyError
from airflow_sky.jobs.model import JobState, Stage
from airflow_sky.jobs.owner import Owner

if TYPE_CHECKING:  # the scheduler imports this module
    from airflow_sky.client.rest import RestClient, Row
    from airflow_sky.jobs.backends.base import JobBackend

ENDED_STATES = frozenset({"success", "failed", "skipped", "upstream_failed", "removed"})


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

    def __str__(self) -> str:
        owner, job = self.owner, self.job
        index = f"[{owner.map_index}]" if owner.map_index >= 0 else ""
        fate = f"is {self.task_state}" if self.task_state else "cannot be found"
        task = f"{owner.dag_id}.{owner.task_id}{index} in run {owner.run_id}"
        subject = f"Job {job}" if job.job_id else f"The cluster of job {job.name}"
        doubt = " It may be another Airflow's." if self.task_state and not self.is_certain else ""
        return f"{subject} is {job.status}, and its task {task} {fate}.{doubt}"


def last_launch(record: Row) -> list[JobState]:
    """Return a job with id 0 that stands for a cluster itself. The last launch's label says whose it is."""
    label = Label.parse(record.get("last_use"))
    return [_stand_in(label, record["status"])] if label else []


async def launches_in_flight(client: RestClient, *kinds: str) -> list[JobState]:
    """Return a job with id 0 for each launch request that the server is still working on."""
    return [_stand_in(Label(it.name, it.values), "PENDING") for it in await client.in_flight(*kinds)]


async def spare_shared_cluster(backend: JobBackend, airflow_id: str | None) -> None:
    """Keep a task from taking down a named cluster on which another Airflow has live jobs."""
    if backend.owns_cluster and airflow_id and f"-{airflow_id}-" not in str(backend.cluster):
        with suppress(SkyError):  # its jobs are out of reach
            if any(it.owner and it.owner.airflow_id not in (None, airflow_id) for it in await backend.live()):
                backend.log.info("Cluster %s is left up for another Airflow's jobs.", backend.cluster)
                backend.owns_cluster = False


def _stand_in(label: Label, status: str) -> JobState:
    return JobState(0, label.name, (Stage(0, "", status, ended=False),), Owner.from_metadata(label.values))
