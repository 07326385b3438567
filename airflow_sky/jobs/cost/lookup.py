"""Asks SkyPilot what one task's jobs have cost."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from airflow_sky.client.rest import RestClient
from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.backends.rows import FIELDS
from airflow_sky.jobs.cost.charges import Charge, Cost, Rentals, between, stages_of, uptime
from airflow_sky.jobs.cost.hardware import Prices
from airflow_sky.jobs.cost.report import job_cluster_name, read_rentals
from airflow_sky.jobs.model import JobState
from airflow_sky.jobs.owner import Owner

ByStage = dict[tuple[int, int], list[Charge]]  # by job id and stage index


async def read_costs(backend: JobBackend, jobs: Sequence[JobState], sent_at: float) -> dict[int, Cost]:
    """Read each job's cost so far, by its id. None of their launches was sent before that time."""
    if backend.api_client is None or not jobs:
        return {job.job_id: Cost() for job in jobs}
    found = await _charges_by_stage(backend, backend.api_client, jobs, sent_at)
    return {job.job_id: Cost.of(job, [found[job.job_id, it.index] for it in job.stages]) for job in jobs}


async def read_charges(backend: JobBackend, jobs: Sequence[JobState], sent_at: float) -> list[Charge]:
    """List what jobs have been charged so far. None of their launches was sent before that time."""
    if backend.api_client is None or not jobs:
        return []
    by_stage = await _charges_by_stage(backend, backend.api_client, jobs, sent_at)
    return [charge for charges in by_stage.values() for charge in charges]


async def read_cluster_charges(backend: JobBackend, owner: Owner, before: float = math.inf) -> list[Charge]:
    """List what a task's own cluster has cost in the tries of a generation. Their jobs went with the cluster."""
    assert backend.api_client is not None
    rentals = await read_rentals(backend.api_client, owner.run_started, [str(backend.cluster)])
    ours = [it for it in rentals if it.owner and it.owner.execution_id == owner.execution_id]
    ours = [replace(it, hourly=None) if it.may_have_queued else it for it in ours]
    return between((charge for rental in ours for charge in uptime(rental)), 0, before)


async def _charges_by_stage(backend: JobBackend, client: RestClient, jobs: Sequence[JobState], since: float) -> ByStage:
    if backend.cluster:
        found = await read_rentals(client, since, [backend.cluster])
        if backend.owns_cluster:  # a job is submitted when its cluster has come
            began = (any(it.may_have_queued for it in found) and jobs[0].submitted_at) or math.floor(since)
            charges = between((charge for rental in found for charge in uptime(rental)), began)
            return {(jobs[0].job_id, 0): charges or [Charge(since, since, 0, None, None, backend.cluster, None)]}
        rentals = Rentals(found, Prices(client.prices))
        return {(job.job_id, 0): rentals.share(job.stages[0], backend.cluster) for job in jobs}
    if backend.pages_jobs and any(job.pool and job.started and not job.stages[0].worker for job in jobs):
        jobs = await backend.peek(FIELDS, job_ids=[job.job_id for job in jobs]) or jobs  # a skylet names no worker
    stages = stages_of(jobs)
    names = {stage.worker if job.pool else job_cluster_name(stage.name, job.job_id) for job, stage in stages}
    found = await read_rentals(client, since, set(filter(None, names)))
    pools = sorted({job.pool for job in jobs if job.pool and job.started})
    rentals = Rentals(found, Prices(client.prices), await client.pool_status(pools) if pools and not found else ())
    return {(job.job_id, stage.index): rentals.of_stage(job, stage) for job, stage in stages}
