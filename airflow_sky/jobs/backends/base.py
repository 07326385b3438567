"""What launching and watching need from a place where jobs run."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from airflow_sky.client.masking import Masker
from airflow_sky.client.retry import Log
from airflow_sky.errors import SkyNotFoundError, SkyProtocolError
from airflow_sky.jobs.model import UNREADABLE, JobState, Stage
from airflow_sky.jobs.owner import Owner

if TYPE_CHECKING:
    from airflow_sky.client.rest import RestClient
    from airflow_sky.client.skylet import SkyletClient


class JobBackend(Protocol):
    """A job table: an API server's managed jobs, or one cluster's jobs."""

    log: Log
    mask: Masker

    @property
    def client(self) -> RestClient | SkyletClient: ...

    @property
    def managed(self) -> bool: ...

    @property
    def workspace(self) -> str | None:
        """The one workspace that names and pools are looked for in, if one was asked for."""

    async def states(self, job_ids: Sequence[int]) -> list[JobState]:
        """Those of the jobs that exist, by rising id."""

    async def search(self, text: str, *, mine: bool) -> list[JobState]:
        """The jobs with ``text`` in their name, by rising id; if ``mine``, only those that we launched."""

    async def live(self, pool: str | None = None) -> list[JobState]:
        """Everyone's jobs that have not ended, by rising id; only those on ``pool`` if it is given."""

    async def launched(self, request_id: str) -> list[int]:
        """Wait until a launch has made its jobs. Raises `OutcomeUnknown` when its effect is not known."""

    async def withdraw(self, request_id: str) -> None:
        """Cancel a launch if it is still queued."""

    async def rows_of_launch(self, job_ids: Sequence[int], key: str) -> list[JobState]:
        """Read back what a launch has just made, where that can be more or other than what it reported."""

    async def await_launches(self, key: str) -> None:
        """Wait until no request for this owner key is in flight that may still make a job."""

    async def wake(self, name: str) -> bool:
        """Send a request under this job name, if the job table cannot be read without one, and say so."""

    async def is_stranded(self, job: JobState) -> bool:
        """Whether a job whose launch has ended will certainly never be handed over. If we cannot tell, it is not."""

    async def cancel(self, job_ids: Sequence[int], workspace: str | None) -> None:
        """Send a cancel, and raise if it is refused. It takes effect later."""

    async def is_being_cancelled(self, job: JobState) -> bool:
        """Whether a cancel has been sent that the job's status does not show yet."""

    def output(self, job: JobState, stage: Stage, *, follow: bool) -> AsyncGenerator[str, None]:
        """The raw log of a stage's latest attempt, from its start."""

    async def controller_log(self, job: JobState) -> list[str]:
        """The last lines that SkyPilot itself wrote about the job, if it keeps any."""

    def url(self, job_id: int) -> str | None: ...

    async def aclose(self) -> None: ...


class NoRequests:
    """The launching part of a `JobBackend` on a skylet, which stores no requests: a send returns its job's own id."""

    async def launched(self, request_id: str) -> list[int]:
        return [int(request_id)]

    async def withdraw(self, request_id: str) -> None:
        return None

    async def rows_of_launch(self, job_ids: Sequence[int], key: str) -> list[JobState]:
        return []

    async def await_launches(self, key: str) -> None:
        return None

    async def wake(self, name: str) -> bool:
        return False

    async def is_being_cancelled(self, job: JobState) -> bool:
        return False


class Sender(Protocol):
    """Launches one piece of work on a site."""

    @property
    def name(self) -> str: ...

    @property
    def digest(self) -> str:
        """The same for two launches that would run the same thing."""

    async def submit(self, owner: Owner) -> str:
        """Send the launch, and return the id for `JobBackend.launched`. Raises `OutcomeUnknown` when its effect is not known."""


@dataclass(frozen=True)
class JobHandle:
    """The jobs that one try answers for. It is stored in triggers and XCom, so fields are only ever added."""

    job_ids: list[int]
    name: str
    launched_at: float
    workspace: str | None = None
    adopted: bool = False  # launched by an earlier try
    in_doubt: bool = False  # a send whose fate was never seen may yet turn into another job
    attached_at: float = 0.0
    send_id: str = ""

    async def look(self, backend: JobBackend) -> list[JobState]:
        """The jobs' states. An id is not trusted without its name: a rebuilt server hands out the same ids again."""
        found = await backend.states(self.job_ids)
        for job in found:
            if job.status == UNREADABLE:
                raise SkyProtocolError(f"Job {job.job_id} on {backend}: {job.deciding.reason}")
        jobs = [job for job in found if self._names(job)]
        if missing := sorted(set(self.job_ids) - {job.job_id for job in jobs}):
            raise SkyNotFoundError(
                f"SkyPilot no longer has job {missing[0]} ({self.name}). Its cluster may be gone or its job table "
                "reset, the connection may point at another server, or its user may have lost access to the workspace."
            )
        return jobs

    def _names(self, job: JobState) -> bool:
        """The send's id decides. An admin policy can change a name, and on a new cluster another try has the same."""
        return job.owner.send_id == self.send_id if job.owner and self.send_id else job.name == self.name


async def require_jobs(backend: JobBackend, job_ids: Sequence[int]) -> list[JobState]:
    """The states of jobs that a user named by id, all of which must exist."""
    jobs = await backend.states(job_ids) if job_ids else []
    if missing := sorted(set(job_ids) - {job.job_id for job in jobs}):
        raise SkyNotFoundError(
            f"There is no job {', '.join(map(str, missing))} on {backend}, or none in a workspace that this user may see."
        )
    return jobs
