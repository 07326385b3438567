"""What the launches through an API server have in common. Each is a request that the server queues."""

from __future__ import annotations

from airflow_sky.client.label import Label
from airflow_sky.client.rest import CLUSTER_LAUNCH, JOB_LAUNCH, RestClient, Row
from airflow_sky.jobs.backends.base import JobBackend, Launches
from airflow_sky.jobs.model import JobState, Stage
from airflow_sky.jobs.owner import Owner


class ApiLaunches(Launches):
    """The launch requests of one of an API server's job tables."""

    def __init__(self, jobs: JobBackend, client: RestClient) -> None:
        super().__init__(jobs)
        self._client = client

    async def launched(self, request_id: str) -> list[int]:
        return await self._client.launched(request_id)

    async def progress(self, request_id: str, name: str) -> str | None:
        return await self._client.progress_of(request_id, f"launch job {name}")

    async def withdraw(self, request_id: str) -> None:
        await self._client.withdraw(request_id)


async def launches_in_flight(client: RestClient) -> list[JobState]:
    """Return a job with id 0 for each launch request that the server is still working on."""
    requests = await client.in_flight(JOB_LAUNCH, CLUSTER_LAUNCH)
    return [_stand_in(Label(it.name, it.values), "PENDING") for it in requests]


def last_launch(record: Row) -> list[JobState]:
    """Return a job with id 0 that stands for a cluster itself. The last launch's label says whose it is."""
    label = Label.parse(record.get("last_use"))
    return [_stand_in(label, record["status"])] if label else []


def _stand_in(label: Label, status: str) -> JobState:
    return JobState(0, label.name, (Stage(0, "", status, ended=False),), Owner.from_metadata(label.values))
