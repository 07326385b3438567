"""One cluster's jobs, through the API server."""

from __future__ import annotations

import contextlib
import math
from collections.abc import AsyncGenerator, Callable, Sequence
from functools import partial
from urllib.parse import quote

from airflow_sky.client.replies import ClusterNotUp
from airflow_sky.client.rest import RestClient
from airflow_sky.errors import SkyRequestError
from airflow_sky.jobs.backends.base import JobBackend, LostNode
from airflow_sky.jobs.backends.cluster_launches import ClusterLaunches
from airflow_sky.jobs.backends.cluster_machines import ClusterMachines, hides_jobs, lost_node
from airflow_sky.jobs.backends.rows import parse_cluster_job
from airflow_sky.jobs.model import JobState, Stage
from airflow_sky.jobs.polling.poller import Notes, Poller
from airflow_sky.jobs.polling.schedule import FixedSchedule, PollSchedule
from airflow_sky.jobs.polling.shared import Sharing, for_a_poller
from airflow_sky.jobs.polling.subscription import Subscription


class ClusterBackend(JobBackend):
    limits_log_streams = True
    cluster: str
    machines: ClusterMachines

    def __init__(self, client: RestClient, cluster: str, owns_cluster: bool = False) -> None:
        self._client, self.log, self.mask, self.cluster = client, client.log, client.mask, cluster
        self.launches = ClusterLaunches(self, client, cluster)
        self.machines = ClusterMachines(client, cluster, owns_cluster)

    async def states(self, job_ids: Sequence[int]) -> list[JobState]:
        try:
            return [job for job in await self._everyones() if job.job_id in job_ids]
        except SkyRequestError as error:
            # One job of a user whom the server does not know, added through the skylet, fails the whole list.
            own = await self._queue(all_users=False) if error.kind == "ValidationError" else []
            if {job.job_id for job in own}.issuperset(job_ids):
                return [job for job in own if job.job_id in job_ids]
            raise

    async def search(self, text: str, *, mine: bool) -> list[JobState]:
        # An admin policy can rename a job, so our own are also found by their owner's key.
        is_own = await self._client.own_users() if mine else None
        jobs = await self._queue(all_users=bool(is_own) or not mine)
        jobs = [job for job in jobs if not is_own or is_own(job.user, job.user_name)]
        return [job for job in jobs if text in job.name or (mine and job.owner and job.owner.key == text)]

    async def live(self) -> list[JobState]:
        return [job for job in await self._queue(all_users=True) if not job.ended]

    async def cancel(self, job_ids: Sequence[int], workspace: str | None) -> None:
        await self._client.cluster_cancel(self.cluster, job_ids)

    def output(self, job: JobState, stage: Stage, *, follow: bool) -> AsyncGenerator[str, None]:
        return self._client.cluster_logs(self.cluster, job.job_id, follow=follow)

    def output_so_far(self, job: JobState, stage: Stage, tail: int | None) -> AsyncGenerator[str, None]:
        return self._client.cluster_logs(self.cluster, job.job_id, follow=False, tail=tail or 0)

    def url(self, job_id: int) -> str | None:
        return self._client.server.dashboard(f"clusters/{quote(self.cluster, safe='')}/{job_id}")

    def shared(self) -> contextlib.AbstractAsyncContextManager[JobBackend]:
        polled = partial(_PolledCluster, self.cluster, self.machines.are_own)
        return Sharing(self._client, ("cluster", self.cluster), partial(_Queue, self.cluster), polled)

    async def aclose(self) -> None:
        await self._client.aclose()

    def __str__(self) -> str:
        return f"cluster {self.cluster} of {self._client.server.url}"

    async def _everyones(self) -> list[JobState]:
        return await self._queue(all_users=True)

    async def _queue(self, all_users: bool) -> list[JobState]:
        try:
            rows = await self._client.cluster_queue(self.cluster, all_users)
        except ClusterNotUp:
            record = await self._client.cluster(self.cluster, refresh=True)  # this also brings a healthy one back UP
            if record and record["status"] == "INIT" and not hides_jobs(record):
                return []
            if reason := lost_node(record):
                raise LostNode(f"Cluster {self.cluster} has lost a node. SkyPilot says: {reason}.") from None
            rows = await self._client.cluster_queue(self.cluster, all_users)
        return [parse_cluster_job(row) for row in sorted(rows, key=lambda row: row["job_id"])]


class _Queue(Poller[str, list[JobState]]):
    """Reads a cluster's whole job table, for all the triggers of an event loop that watch a job there."""

    def __init__(self, cluster: str, client: RestClient) -> None:
        notes = Notes()
        backend = ClusterBackend(for_a_poller(client, notes), cluster)

        async def read(clusters: list[str]) -> dict[str, list[JobState]]:
            return {cluster: await backend.search("", mine=False)}

        super().__init__(read, notes)


class _PolledCluster(ClusterBackend):
    """A cluster's jobs, whose states come from a shared `_Queue`."""

    def __init__(
        self, cluster: str, owns_cluster: bool, client: RestClient, queue: _Queue, may_hurry: Callable[[], bool]
    ) -> None:
        super().__init__(client, cluster, owns_cluster)
        self._table, self._may_hurry = Subscription(queue, self.log), may_hurry

    def poll_schedule(self, job_ids: Sequence[int], interval: float) -> PollSchedule:
        hints = FixedSchedule(math.inf)
        return self._table.schedule([self.cluster], interval, lambda: hints if self._may_hurry() else None)

    def name_schedule(self, name: str, interval: float) -> PollSchedule:
        return self._table.schedule([self.cluster], interval)

    async def named(self, name: str) -> list[JobState]:
        return [job for job in await self._everyones() if job.name == name]

    async def _everyones(self) -> list[JobState]:
        if not self._table.has_answer:  # such as the read before a cancel, which must not wait for anyone else's
            return await super()._everyones()
        return (await self._table.read([self.cluster]))[self.cluster]
