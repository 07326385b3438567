"""Takes a named cluster down, unless another Airflow is using it."""

from __future__ import annotations

from contextlib import suppress

from airflow_sky.airflow_api.identity import await_identity
from airflow_sky.client.rest import RestClient
from airflow_sky.client.retry import Log
from airflow_sky.compat import AirflowSkipException
from airflow_sky.connections.connector import Connector
from airflow_sky.errors import SkyError
from airflow_sky.jobs.backends.api_launches import last_launch
from airflow_sky.jobs.backends.cluster import ClusterBackend
from airflow_sky.jobs.model import JobState


def take_down(connector: Connector, cluster: str, purge: bool, log: Log) -> None:
    """Take the cluster down with any jobs on it, or skip the task if one of those is another Airflow's."""
    this = await_identity(log)

    async def unless_in_use(client: RestClient) -> JobState | None:
        backend = ClusterBackend(client, cluster)
        if this.id and (record := await client.cluster(cluster)) and record["status"] != "STOPPED":
            jobs = last_launch(record)  # which is all that can be known of a cluster whose jobs are out of reach
            if record["status"] == "UP":
                with suppress(SkyError):
                    jobs = await backend.live()
            if others := [it for it in jobs if it.owner and not this.has(it.owner.airflow_id)]:
                return others[0]
        await backend.machines.take_down(purge)
        return None

    if (job := connector.call(unless_in_use, log)) and job.owner:
        if job.owner.airflow_id in (None, *this.former):
            this.check(job.owner.airflow_id, f"Job {job.name} on cluster {cluster}")
        raise AirflowSkipException(f"Cluster {cluster} is left up for job {job.name}, which is another Airflow's.")
