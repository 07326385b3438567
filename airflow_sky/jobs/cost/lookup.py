"""Asks SkyPilot what some jobs have cost."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import anyio

from airflow_sky.client.rest import RestClient, Row
from airflow_sky.errors import SkyError
from airflow_sky.jobs.backends.hardware import Hardware
from airflow_sky.jobs.backends.rows import FIELDS, parse_cluster_job
from airflow_sky.jobs.cost.catalogue import catalogue_for
from airflow_sky.jobs.cost.charges import Charge, Cost, Rentals, Tenant, stages_of
from airflow_sky.jobs.cost.meter import Meter
from airflow_sky.jobs.cost.report import Rental, read_rentals
from airflow_sky.jobs.cost.sharing import Load
from airflow_sky.jobs.model import JobState, Stage, job_cluster_name

ByStage = list[list[Charge]]  # one job's charges

_TABLE_WAIT, _TABLES_AT_ONCE = 20.0, 4


async def read_costs(meter: Meter | None, jobs: Sequence[JobState], sent_at: float) -> dict[int, Cost]:
    """Read each job's cost so far, by its id. None of their launches was sent before that time."""
    if meter is None or not jobs:
        return {job.job_id: Cost() for job in jobs}
    costs = await _as_costs(meter, jobs, await _charges(meter, jobs, sent_at, False))
    return {job.job_id: cost for job, cost in zip(jobs, costs, strict=True)}


async def read_tenants_costs(meter: Meter, tenants: Sequence[Tenant]) -> list[Cost]:
    """Read the cost of jobs on any of a server's clusters."""
    return await _as_costs(meter, [it.job for it in tenants], await _of_tenants(meter, tenants))


async def read_charges(meter: Meter, jobs: Sequence[JobState], sent_at: float) -> list[Charge]:
    """List what jobs have been charged so far, for a limit. It raises if a price cannot be read."""
    return list(itertools.chain(*await read_each_jobs_charges(meter, jobs, sent_at)))


async def read_each_jobs_charges(meter: Meter, jobs: Sequence[JobState], sent_at: float) -> list[list[Charge]]:
    """Do as `read_charges`, with a list for each job."""
    return await _priced(meter, await _charges(meter, jobs, sent_at, for_a_limit=True)) if jobs else []


async def read_each_tenants_charges(meter: Meter, tenants: Sequence[Tenant]) -> list[list[Charge]]:
    """Do the same for jobs on any of a server's clusters."""
    return await _priced(meter, await _of_tenants(meter, tenants))


async def read_tables(client: RestClient, clusters: Sequence[Rental]) -> dict[Rental, list[Tenant]]:
    """Read the jobs of those clusters that are up, and answer soon. A table goes with its cluster."""
    found, room = {}, anyio.Semaphore(_TABLES_AT_ONCE)

    async def read(cluster: Rental) -> None:
        async with room:
            with anyio.move_on_after(_TABLE_WAIT), contextlib.suppress(SkyError):
                jobs = map(parse_cluster_job, await client.cluster_queue(cluster.name, all_users=True))
                if tenants := [Tenant(cluster.name, job, job.created_at or 0.0, False) for job in jobs]:
                    goes = cluster.goes_with_task
                    found[cluster] = [replace(it, takes_down=goes and it.has_launched(cluster)) for it in tenants]

    async with anyio.create_task_group() as group:
        for cluster in clusters:
            if cluster.is_up and not (cluster.is_coming or cluster.is_one_tasks):
                group.start_soon(read, cluster)
    return found


async def _priced(meter: Meter, found: Sequence[ByStage]) -> list[list[Charge]]:
    by_job = [list(itertools.chain(*stages)) for stages in found]
    priced = (await catalogue_for(meter, itertools.chain(*by_job), or_raise=True)).priced
    return [list(map(priced, charges)) for charges in by_job]


async def _as_costs(meter: Meter, jobs: Sequence[JobState], found: Sequence[ByStage]) -> list[Cost]:
    priced = (await catalogue_for(meter, (charge for job in found for stage in job for charge in stage))).priced
    return [Cost.of(job, [list(map(priced, it)) for it in stages]) for job, stages in zip(jobs, found, strict=True)]


async def _charges(meter: Meter, jobs: Sequence[JobState], since: float, for_a_limit: bool) -> list[ByStage]:
    if meter.jobs.cluster:
        return await _of_tenants(
            meter, [Tenant(meter.jobs.cluster, it, since, meter.jobs.machines.are_own) for it in jobs]
        )
    rows: Mapping[tuple[int, int], Row] = {}
    if any(job.pool and job.started and not job.stages[0].worker for job in jobs):
        jobs = _placed(jobs, rows := await _read_places(meter.client, jobs), False)  # a skylet names no worker
    names = {stage.worker if job.pool else job_cluster_name(stage.name, job.job_id) for job, stage in stages_of(jobs)}
    found = await read_rentals(meter, since, set(filter(None, names)))
    # A separate controller keeps its machines out of the report.
    if not found and any(it.started_at and not it.infra for _, it in stages_of(jobs)):
        jobs = _placed(jobs, rows or await _read_places(meter.client, jobs), for_a_limit)
    pools = sorted({job.pool for job in jobs if job.pool and job.started})
    rentals = Rentals(found, meter.prices, await meter.client.pool_status(pools) if pools and not found else ())
    return [[rentals.of_stage(job, stage) for stage in job.stages] for job in jobs]


async def _of_tenants(meter: Meter, tenants: Sequence[Tenant]) -> list[ByStage]:
    found = await read_rentals(meter, min(it.sent_at for it in tenants), {it.cluster for it in tenants})
    rentals = Rentals(found, meter.prices)
    hosts = [rentals.host_of(it) for it in tenants]
    tables, own = await read_tables(meter.client, list(set(filter(None, hosts)))), list(map(rentals.of_tenant, tenants))
    held: dict[Rental | None, dict[int, list[Charge]]] = defaultdict(dict)  # by job id
    for cluster, table in tables.items():
        held[cluster] = {it.job.job_id: rentals.on_cluster(it, cluster) for it in table}
    for tenant, host, charges in zip(tenants, hosts, own, strict=True):
        held[host][tenant.job.job_id] = charges
    loads = {host: Load(itertools.chain(*jobs.values())) for host, jobs in held.items()}
    return [[list(map(loads[host].divided, it)) if host else it] for host, it in zip(hosts, own, strict=True)]


async def _read_places(client: RestClient, jobs: Sequence[JobState]) -> dict[tuple[int, int], Row]:
    fields, ids = (*FIELDS, "infra", "cluster_resources"), [job.job_id for job in jobs]
    try:
        rows = (await client.queue(wake=False, all_users=True, job_ids=ids, fields=fields))["jobs"]
    except SkyError:  # the price then goes by what was asked for
        return {}
    return {(row["job_id"], row.get("task_id") or 0): row for row in rows}


def _placed(jobs: Sequence[JobState], rows: Mapping[tuple[int, int], Row], as_launched: bool) -> list[JobState]:
    """Add where each stage has run. Only while it runs does SkyPilot say on which machines."""

    def placed(job: JobState, stage: Stage) -> Stage:
        row = rows.get((job.job_id, stage.index), {})
        launched = row.get("cluster_resources") if as_launched and not job.pool else None
        return replace(
            stage,
            worker=stage.worker or row.get("current_cluster_name"),
            infra=stage.infra if row.get("infra") in (None, "-") else row["infra"],
            resources=launched if Hardware.parse(launched) else stage.resources,
        )

    return [replace(job, stages=tuple(placed(job, it) for it in job.stages)) for job in jobs]
