"""The interface of a place where jobs run, and the address by which another process finds that place."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from airflow_sky.client.masking import Masker
from airflow_sky.client.rest import Row
from airflow_sky.client.retry import Log
from airflow_sky.errors import SkyConfigError, SkyError, SkyNotFoundError
from airflow_sky.jobs.backends.history import History
from airflow_sky.jobs.model import CLUSTER_STATUSES, JobState, Stage
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.jobs.polling.schedule import FixedSchedule, PollSchedule
from airflow_sky.jobs.stored import Stored

Remarks = Mapping[int, str | None]  # by the index of a stage


class LostNode(SkyError):
    """Raised when the cloud has taken one of a cluster's nodes.

    SkyPilot can no longer read or cancel the jobs there.
    """


@dataclass(frozen=True)
class BackendRef(Stored):
    """The address of a backend. It names an Airflow connection, and holds no credentials."""

    conn_id: str
    user_id: str | None = None
    user_name: str | None = None
    workspace: str | None = None
    conn_type: str | None = "skypilot"  # None: whichever type the connection has
    cluster: str | None = None  # on an API server, this cluster's jobs instead of the managed jobs
    managed: bool = False  # on a skylet, the managed jobs instead of its cluster's jobs
    down: bool = False  # whether `cluster` is taken down when its task ends


class Launches:
    """Sends a backend's launch requests, and follows them. The defaults suit a backend that has no request queue."""

    include_provisioning: ClassVar[bool] = False  # a launch lasts until the job's machines are up
    hand_over_later: ClassVar[bool] = False  # a job can still fail to reach the scheduler after its launch

    def __init__(self, jobs: JobBackend) -> None:
        self._jobs = jobs

    async def submit(self, plan: LaunchPlan, owner: Owner) -> str:
        """Send a launch request, and return its id. Raises `OutcomeUnknown` if it may or may not have arrived."""
        raise SkyConfigError(f"No job can be launched through {self._jobs}.")

    async def launched(self, request_id: str) -> list[int]:
        """Wait until a launch request has made its jobs, and return their ids. It too can raise `OutcomeUnknown`."""
        return [int(request_id)]  # with no request queue, `submit` returns the job's own id

    async def progress(self, request_id: str, name: str) -> str | None:
        """Say what a launch request is waiting for, unless it has ended."""
        return None

    async def withdraw(self, request_id: str) -> None:
        """Cancel a launch request if it is still queued."""

    async def rows_of_launch(self, job_ids: Sequence[int], key: str) -> list[JobState]:
        """Read back the jobs that a launch has just made, where they can differ from what it reported."""
        return []

    async def await_launches(self, key: str) -> None:
        """Wait until no request for this owner key is in flight that may still make a job."""

    async def of_any_airflow(self, owner: Owner) -> list[JobState]:
        """List what may be a task instance's jobs, under any id. A launch in flight or a cluster stands for its job."""
        return await self._jobs.search(owner.task_key, mine=True)

    async def is_stranded(self, job: JobState) -> bool:
        """Return whether a job whose launch has ended will certainly never reach the scheduler."""
        return True

    async def is_being_cancelled(self, job: JobState) -> bool:
        """Return whether a cancel has been sent that the job's status does not show yet."""
        return False

    async def lost(self, jobs: Sequence[JobState], *, stop: bool, fresh: bool = False) -> list[tuple[JobState, str]]:
        """List the cancelled jobs whose launch SkyPilot has let go on, each with its cluster, and ``stop`` those.

        If the jobs' ends are ``fresh``, a launch is given the time to arrive.
        """
        return []


class Machines:
    """Starts and stops the cluster that a backend's jobs run on. By default that is not the task's business."""

    are_own = False  # whether they go with the task, in `release`
    had_lost_nodes = False  # whether `wake` has found that the cloud itself reports some as gone or stopped

    async def wake(self, name: str) -> str | None:
        """Start whatever must run before the job table can be read. Return the request's id, if one was sent."""
        return None

    async def woken(self, request_id: str) -> None:
        """Wait for the request that `wake` has sent, and raise if it has failed or is lost."""

    async def stop_when_idle(self) -> None:
        """Give a cluster that a task has created and keeps the default autostop, unless it has one."""

    async def keep_for(self, minutes: int) -> bool:
        """Have the task's own cluster take itself down after that time, in use or not. Return whether it will."""
        return False

    async def release(self, key: str | None = None) -> bool:
        """Take down the task's own cluster, and any queued launch of owner ``key``. Return whether that was done."""
        return False


class Diagnosis:
    """Reads what SkyPilot knows of a job besides its state. By default that is nothing."""

    async def events(self, job: JobState, limit: int | None = None) -> list[Row]:
        """List a job's changes of status, newest first."""
        return []

    async def is_in_first_attempt(self, job: JobState) -> bool | None:
        """Return whether a job is still running for the first time, if that costs less to learn than its status."""
        return None

    async def histories(self, job: JobState) -> Mapping[int, History]:
        """Read what has kept a job's stages from running, by their index, if SkyPilot recovers such jobs."""
        return {}

    async def why_it_waits(self, job: JobState, max_age: float) -> tuple[Mapping[int, History], Remarks]:
        """Read a waiting job's histories, and remarks on its pool or on free GPUs. What is slow to come is left out.

        ``max_age`` is that of a remark that another job has got.
        """
        return {}, {}

    async def controller_log(self, job: JobState) -> list[str]:
        """Read the last lines that SkyPilot itself wrote about the job, if it keeps any. They are not masked."""
        return []


class JobBackend(ABC):
    """A job table: it reads jobs and their logs, and cancels them. Its three parts do the rest.

    Callers use only what is declared here. They never test which subclass they hold, and never take its client.
    """

    job_kind: ClassVar[str] = "A cluster's job"  # for messages
    statuses: ClassVar[Sequence[str]] = CLUSTER_STATUSES
    limits_log_streams: ClassVar[bool] = False  # each open log costs the server much memory

    log: Log
    mask: Masker
    launches: Launches
    machines = Machines()
    diagnosis = Diagnosis()
    workspace: str | None = None  # the one workspace in which names and pools are looked for, if any was asked for
    cluster: str | None = None  # the API server's cluster whose jobs these are

    @abstractmethod
    async def states(self, job_ids: Sequence[int]) -> list[JobState]:
        """Read those of the jobs that exist, by rising id."""

    @abstractmethod
    async def search(self, text: str, *, mine: bool) -> list[JobState]:
        """List the jobs with ``text`` in their name, by rising id. With ``mine``, only those that we launched."""

    async def named(self, name: str) -> list[JobState]:
        """List everyone's jobs of this name, by rising id. A backend that is `shared` may leave out old ones."""
        return [job for job in await self.search(name, mine=False) if job.name == name]

    @abstractmethod
    async def live(self) -> list[JobState]:
        """List everyone's jobs that have not ended, by rising id."""

    async def live_on_pool(self, pool: str) -> list[JobState]:
        """List everyone's jobs on a pool that have not ended, by rising id."""
        raise SkyConfigError("A pool runs managed jobs. Leave out `cluster`, or on a skylet set managed=True.")

    def poll_schedule(self, job_ids: Sequence[int], interval: float) -> PollSchedule:
        """Return the cheapest way to wait between two status checks of these jobs."""
        return FixedSchedule(interval)

    def name_schedule(self, name: str, interval: float) -> PollSchedule:
        """Return the cheapest way to wait between two calls of `named`."""
        return FixedSchedule(interval)

    @abstractmethod
    def output(self, job: JobState, stage: Stage, *, follow: bool) -> AsyncGenerator[str, None]:
        """Stream the raw log of a stage's latest attempt, from its start."""

    def output_so_far(self, job: JobState, stage: Stage, tail: int | None) -> AsyncGenerator[str, None]:
        """Stream the raw log of a stage that is running, as far as it goes. With ``tail``, so many lines will do."""
        return self.output(job, stage, follow=False)

    def url(self, job_id: int) -> str | None:
        """Return the job's page in SkyPilot's dashboard, if there is one."""
        return None

    @abstractmethod
    async def cancel(self, job_ids: Sequence[int], workspace: str | None) -> None:
        """Send a cancel, and raise if it is refused. It takes effect later."""

    def shared(self) -> contextlib.AbstractAsyncContextManager[JobBackend]:
        """Give the same jobs through the connections that this event loop already has open. Use it, not `aclose`."""
        return contextlib.aclosing(self)

    @abstractmethod
    async def aclose(self) -> None:
        """Close the connection."""


async def require_jobs(backend: JobBackend, job_ids: Sequence[int]) -> list[JobState]:
    """Read the jobs that a user has named by id, and raise if one does not exist."""
    jobs = await backend.states(job_ids) if job_ids else []
    if missing := sorted(set(job_ids) - {job.job_id for job in jobs}):
        raise SkyNotFoundError(
            f"There is no job {', '.join(map(str, missing))} on {backend}, "
            "or none in a workspace that this user may see."
        )
    return jobs
