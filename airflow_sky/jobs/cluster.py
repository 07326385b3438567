"""One cluster's jobs, through the API server."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from urllib.parse import quote

from airflow_sky.client.masking import Masker
from airflow_sky.client.rest import RestClient, Row
from airflow_sky.errors import SkyError, SkyRequestError
from airflow_sky.jobs.managed import links_of
from airflow_sky.jobs.model import JobState, Stage, is_final
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.prepare import prepare
from airflow_sky.jobs.site import Site
from airflow_sky.spec.model import Spec


def job_from_row(row: Row, exit_codes: Sequence[int] | None = None) -> JobState:
    """Both protocols give a cluster's job in this shape."""
    status = str(row["status"])
    started, ended = (time if (time := row.get(key)) and time > 0 else None for key in ("start_at", "end_at"))
    stage = Stage(
        index=0,
        name=row["job_name"],
        status=status,
        ended=is_final(status) or ended is not None,
        exit_codes=tuple(exit_codes) if exit_codes else None,
        submitted_at=row["submitted_at"],
        started_at=started,
        ended_at=ended,
        resources=row.get("resources"),
        links=links_of(row, Masker()),
    )
    return JobState(
        job_id=row["job_id"],
        name=row["job_name"],
        stages=(stage,),
        owner=Owner.from_metadata(row.get("metadata")),
        user=row.get("user_hash") or row.get("username"),
        user_name=row.get("username"),
        # A job that is never queued stays INIT for a minute, and then becomes FAILED_DRIVER.
        handed_over=status != "INIT" and (status != "FAILED_DRIVER" or started is not None),
    )


class ClusterSite:
    managed = False
    workspace = None

    def __init__(self, client: RestClient, cluster: str, owned: bool = False) -> None:
        """An ``owned`` cluster goes when its task ends."""
        self.client, self.cluster, self.owned = client, cluster, owned
        self.log, self.mask = client.log, client.mask

    async def states(self, job_ids: Sequence[int]) -> list[JobState]:
        try:
            return [job for job in await self._queue(all_users=True) if job.job_id in job_ids]
        except SkyRequestError as error:
            # One job of a user whom the server does not know, added through the skylet, fails the whole list.
            own = await self._queue(all_users=False) if error.kind == "ValidationError" else []
            if {job.job_id for job in own}.issuperset(job_ids):
                return [job for job in own if job.job_id in job_ids]
            raise

    async def search(self, text: str, *, mine: bool) -> list[JobState]:
        try:
            return [job for job in await self._queue(all_users=not mine) if text in job.name]
        except SkyRequestError as error:
            if error.kind == "ClusterNotUpError":  # half launched: only another launch brings it up
                return []
            raise

    async def live(self, pool: str | None = None) -> list[JobState]:
        return [job for job in await self._queue(all_users=True) if not job.ended and pool is None]

    async def in_flight(self, key: str) -> bool:
        labels = await self.client.launches_in_flight(("sky.launch", "sky.down"))
        return any(label.endswith(key) for label in labels)

    async def cancel(self, job_ids: Sequence[int], workspace: str | None) -> None:
        await self.client.cluster_cancel(self.cluster, job_ids)

    def output(self, job: JobState, stage: Stage, *, follow: bool) -> AsyncGenerator[str, None]:
        return self.client.cluster_logs(self.cluster, job.job_id, follow=follow)

    async def controller_log(self, job: JobState) -> list[str]:
        return []

    async def take_down(self, purge: bool = False) -> None:
        existed = await self.client.cluster_down(self.cluster, purge)
        self.log.info("Cluster %s %s.", self.cluster, "has been taken down" if existed else "does not exist")

    def url(self, job_id: int) -> str | None:
        return self.client.server.dashboard(f"clusters/{quote(self.cluster, safe='')}/{job_id}")

    async def aclose(self) -> None:
        await self.client.aclose()

    def __str__(self) -> str:
        return f"cluster {self.cluster} of {self.client.server.url}"

    async def _queue(self, all_users: bool) -> list[JobState]:
        rows = await self.client.cluster_queue(self.cluster, all_users)
        return [job_from_row(row) for row in sorted(rows, key=lambda row: row["job_id"])]


@dataclass
class ClusterSender:
    site: ClusterSite
    spec: Spec
    name: str

    @property
    def digest(self) -> str:
        return self.spec.digest

    async def submit(self, owner: Owner) -> str:
        spec, blob_id = await prepare(self.site.client, self.spec)
        self.site.log.info("Launching on cluster %s. Machines can take minutes to start.", self.site.cluster)
        task = spec.to_cluster_yaml(self.name, owner.to_metadata())
        return await self.site.client.submit_cluster_launch(task, self.name, self.site.cluster, blob_id)

    async def finish(self, receipt: str) -> list[int]:
        return await self.site.client.launched(receipt)


async def release(site: Site) -> bool:
    """Take down the task's own cluster, if it has one, and say whether that was done. It ends any launch there too."""
    if not (isinstance(site, ClusterSite) and site.owned):
        return False
    try:
        await site.take_down()
    except SkyError as error:
        site.log.warning("Cluster %s is left to take itself down when idle. %s", site.cluster, error)
        return False
    return True


async def our_clusters(client: RestClient) -> list[ClusterSite]:
    """The running clusters on which the last launch was this provider's."""
    return [ClusterSite(client, name) for name in await client.clusters_launched_by_us()]
