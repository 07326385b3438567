"""One cluster's jobs, through the API server."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Sequence
from urllib.parse import quote

from airflow_sky.client.rest import RestClient, Row
from airflow_sky.jobs.model import JobState, Stage, is_final
from airflow_sky.jobs.owner import Owner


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
    )
    return JobState(
        job_id=row["job_id"],
        name=row["job_name"],
        stages=(stage,),
        owner=Owner.from_metadata(row.get("metadata")),
        user=row.get("user_hash") or row.get("username"),
        # A job that is never queued stays INIT for a minute, and then becomes FAILED_DRIVER.
        handed_over=status != "INIT" and (status != "FAILED_DRIVER" or started is not None),
    )


class ClusterSite:
    managed = False
    workspace = None

    def __init__(self, client: RestClient, cluster: str) -> None:
        self.client, self.cluster, self.log, self.mask = client, cluster, client.log, client.mask

    async def states(self, job_ids: Sequence[int]) -> list[JobState]:
        return [job for job in await self._queue(all_users=True) if job.job_id in job_ids]

    async def search(self, text: str, *, mine: bool) -> list[JobState]:
        return [job for job in await self._queue(all_users=not mine) if text in job.name]

    async def live(self, pool: str | None = None) -> list[JobState]:
        return [job for job in await self._queue(all_users=True) if not job.ended and pool is None]

    async def in_flight(self, key: str) -> bool:
        return any(label.endswith(key) for label in await self.client.launches_in_flight())

    async def cancel(self, job_ids: Sequence[int], workspace: str | None) -> None:
        await self.client.cluster_cancel(self.cluster, job_ids)

    def output(self, job: JobState, stage: Stage, *, follow: bool) -> AsyncGenerator[str, None]:
        return self.client.cluster_logs(self.cluster, job.job_id, follow=follow)

    async def controller_log(self, job: JobState) -> list[str]:
        return []

    def url(self, job_id: int) -> str | None:
        return self.client.server.dashboard(f"clusters/{quote(self.cluster, safe='')}/{job_id}")

    async def aclose(self) -> None:
        await self.client.aclose()

    def __str__(self) -> str:
        return f"cluster {self.cluster} of {self.client.server.url}"

    async def _queue(self, all_users: bool) -> list[JobState]:
        rows = await self.client.cluster_queue(self.cluster, all_users)
        return [job_from_row(row) for row in sorted(rows, key=lambda row: row["job_id"])]
