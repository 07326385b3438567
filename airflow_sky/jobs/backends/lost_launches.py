"""Finds what a cancelled managed job has left running.

A cancel can reach SkyPilot's controller while it is sending a stage's launch. The controller then never learns the
request's id, finds nothing to stop, and calls the job CANCELLED. The launch goes on, and runs the command on a new
cluster or on a pool's worker. Only a controller inside the API server sends its requests where they can be seen.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Sequence

from airflow_sky.client.replies import ClusterNotUp, RequestLost
from airflow_sky.client.rest import CLUSTER_EXEC, CLUSTER_LAUNCH, RestClient
from airflow_sky.errors import SkyConfigError, SkyRequestError
from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.backends.rows import parse_cluster_job
from airflow_sky.jobs.model import CANCELLED, JobState, Stage, job_cluster_name

_ARRIVES_WITHIN = 5.0  # the controller's thread goes on, and can send its request after the job has ended


async def lost_launches(
    table: JobBackend, client: RestClient, jobs: Sequence[JobState], *, stop: bool, fresh: bool
) -> list[tuple[JobState, str]]:
    """List the jobs whose launch has outlived them, each with its cluster. See `Launches.lost`."""
    cut_off = [(job, stage) for job in jobs for stage in job.stages if _was_cut_off(job, stage)]
    if not cut_off or not await client.events(cut_off[0][0].job_id, 1):  # a separate controller's jobs have none
        return []
    if fresh:
        await asyncio.sleep(_ARRIVES_WITHIN)
    own = {job_cluster_name(stage.name, job.job_id): job for job, stage in cut_off if not job.pool}
    found = [(own[name], name) for name in await _clusters(client, list(own), stop)] if own else []
    for worker in sorted({stage.worker for job, stage in cut_off if job.pool and stage.worker}):
        theirs = [job for job, stage in cut_off if stage.worker == worker]
        found += [(job, worker) for job in await _on_worker(table, client, worker, theirs, stop)]
    for job, cluster in found:
        fate = "It has now been stopped." if stop else "It goes on billing."
        client.log.warning("SkyPilot has cancelled job %s, but not its launch on %s. %s", job, cluster, fate)
    return found


def _was_cut_off(job: JobState, stage: Stage) -> bool:
    """Return whether a stage of ours was cancelled while the controller was getting machines for it."""
    was_launching = stage.submitted_at is not None and (stage.started_at is None or bool(stage.interrupted))
    return bool(job.owner and stage.status == CANCELLED and was_launching and (stage.worker or not job.pool))


async def _clusters(client: RestClient, names: list[str], stop: bool) -> list[str]:
    """List those of the clusters that exist or are being launched. Only the cost report has a managed job's."""
    launches = await client.requests_on(names, CLUSTER_LAUNCH)  # first, or one that ends meanwhile is in neither list
    found = sorted({*launches.values(), *(row["name"] for row in await client.cost_report(1, names) if row["status"])})
    if stop:
        await client.cancel_requests(list(launches))
        for name in found:
            await client.cluster_down(name, purge=False)
    return found


async def _on_worker(
    table: JobBackend, client: RestClient, worker: str, jobs: list[JobState], stop: bool
) -> list[JobState]:
    """List those of a pool's jobs that are live in their worker's own job table."""
    for request_id in await client.requests_on([worker], CLUSTER_EXEC):  # nothing says which job's it is
        with contextlib.suppress(RequestLost, SkyRequestError, SkyConfigError):
            await client.result(request_id, f"start a job on worker {worker}")
    try:
        rows = await client.cluster_queue(worker, all_users=True)
    except ClusterNotUp:  # a new worker has the name, or the pool is about to replace this one
        return []
    there = [it for it in map(parse_cluster_job, rows) if not it.ended]
    found = [job for job in jobs if any(it.owner == job.owner for it in there)]
    if found:  # on a worker, nothing tells the jobs of one `num_jobs` apart
        wanted = [job.owner for job in await table.live_on_pool(str(found[0].pool))]
        found = [job for job in found if job.owner not in wanted]
    if stop:
        await client.cluster_cancel(worker, [it.job_id for it in there if it.owner in [job.owner for job in found]])
    return found
