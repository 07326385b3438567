"""Identifies the jobs that a try has launched, so that any process can find them again."""

from __future__ import annotations

from dataclasses import dataclass

from airflow_sky.errors import SkyNotFoundError, SkyProtocolError
from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.model import UNREADABLE, JobState
from airflow_sky.jobs.owner import Fingerprint
from airflow_sky.jobs.stored import Stored


@dataclass(frozen=True)
class JobHandle(Stored):
    """The jobs that one try is responsible for: one job, or one for each rank."""

    job_ids: list[int]
    name: str
    launched_at: float
    workspace: str | None = None
    adopted: bool = False  # an earlier try launched them
    in_doubt: bool = False  # a launch request whose outcome is unknown may still make another job
    attached_at: float = 0.0
    send_id: str = ""  # the launch request that made them
    try_number: int = 0  # of the try that launched them
    spec_hash: str = ""  # of what they run, which for an earlier try's jobs may not be what the task now says
    sent_at: float | None = None  # the launch request, which for a cluster is long before `launched_at`
    fallback: str | None = None  # as in `Owner`
    fingerprint: Fingerprint | None = None  # likewise
    airflow_id: str | None = None  # likewise

    @property
    def waited_since(self) -> float:
        """When the jobs were asked for. Release 0.1.0 did not store that."""
        return self.sent_at or self.launched_at

    async def states(self, backend: JobBackend) -> list[JobState]:
        """Read the jobs' states. An id alone is not trusted, because a rebuilt server uses the same ids again."""
        found = await backend.states(self.job_ids)
        for job in found:
            if job.status == UNREADABLE:
                raise SkyProtocolError(f"Job {job.job_id} on {backend}: {job.deciding.reason}")
        jobs = [job for job in found if self._is_ours(job)]
        if missing := sorted(set(self.job_ids) - {job.job_id for job in jobs}):
            raise SkyNotFoundError(
                f"SkyPilot no longer has job {missing[0]} ({self.name}). Its cluster may be gone or its job table "
                "reset, the connection may point at another server, or its user may have lost access to the workspace."
            )
        return jobs

    def _is_ours(self, job: JobState) -> bool:
        # An admin policy can change a name, and on a new cluster another try's job has the same name and id.
        return job.owner.send_id == self.send_id if job.owner and self.send_id else job.name == self.name
