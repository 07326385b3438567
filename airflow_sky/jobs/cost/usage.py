"""Shares out all machine time since some moment among jobs, services and idleness, and adds it up."""

from __future__ import annotations

import asyncio
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from airflow_sky.client.replies import ControllerIdle
from airflow_sky.client.rest import RestClient, Row
from airflow_sky.client.serve import POOL, SERVICE
from airflow_sky.errors import SkyError
from airflow_sky.jobs.backends.hardware import Hardware
from airflow_sky.jobs.backends.managed import ManagedBackend
from airflow_sky.jobs.backends.rows import FIELDS
from airflow_sky.jobs.cost.catalogue import catalogue_for
from airflow_sky.jobs.cost.charges import (
    Charge,
    Rentals,
    Tenant,
    accelerator_seconds,
    between,
    known_dollars,
    share_for_recoveries,
    stages_of,
    uptime,
)
from airflow_sky.jobs.cost.lookup import read_tables
from airflow_sky.jobs.cost.meter import Meter, Prices, dearest
from airflow_sky.jobs.cost.report import Rental, read_rentals
from airflow_sky.jobs.cost.sharing import Load
from airflow_sky.jobs.model import CANCELLED, RUNNING, SUCCEEDED, JobState, Stage, is_final
from airflow_sky.jobs.owner import Owner

WORK, FAILED, RECOVERY, IDLE = "work", "failed", "recovery", "idle"  # what machine time went on
LOSSES = (FAILED, RECOVERY, IDLE)
_PAGE, _NAMES_AT_ONCE = 2000, 200
_TEARDOWN = 3600.0  # a job's machines are up for a while after its end


@dataclass(frozen=True)
class Item:
    """A charge, whose it is, and what it went on."""

    charge: Charge
    purpose: str
    job: object  # anything that tells one job from another. None for time that is no job's.
    owner: Owner | None
    user: str | None
    user_name: str | None
    pool: str | None = None
    service: str | None = None

    def group(self, by: str, deployment: str) -> str:
        """Return the name that it is listed under. Another Airflow's DAG has that deployment's name in front."""
        if by == "user":
            return self.user_name or self.user or "(unknown user)"
        if by == "pool":
            return self.pool or "(no pool)"
        if self.service:
            return f"(service {self.service})"
        if self.purpose == IDLE:
            return "(idle pool workers)" if self.pool else "(idle clusters)"
        if self.job is None:
            return "(clusters whose jobs are unknown)"
        if not ((owner := self.owner) and owner.dag_id):
            return "(not from a DAG)"
        name = owner.dag_id + {"dag": "", "run": f"/{owner.run_id}", "task": f".{owner.task_id}"}[by]
        return name if owner.deployment == deployment else f"{owner.deployment or '(unnamed)'}: {name}"


async def read_usage(
    meter: Meter, since: float, table: Iterable[JobState] | None = None, recorded: Sequence[Tenant] = ()
) -> list[Item]:
    """Read everyone's machine time since then. It leaves a stopped jobs controller as it is.

    :param table: The managed jobs, if they have been read.
    :param recorded: Clusters' jobs as Airflow has recorded them. SkyPilot forgets them when their cluster stops.
    """
    table = await _read_jobs(meter.client) if table is None else table
    jobs = [job for job in table if any((it.ended_at or since) > since - _TEARDOWN for it in job.stages)]
    (rentals, pools, services), prices = await _read_machines(meter, since), meter.prices
    cannot_place = {job.pool for job, stage in stages_of(jobs) if stage.started_at and not stage.worker}
    rentals += _unreported([*(it for it in pools if it["name"] not in cannot_place), *services], rentals, prices)
    index = Rentals(rentals, prices, pools)
    claimed = {rental for job, stage in stages_of(jobs) for rental in index.own(job, stage)}
    kinds = {it["name"]: SERVICE.noun for it in services} | {it["name"]: POOL.noun for it in pools}
    kinds |= {job.pool: POOL.noun for job in jobs if job.pool}
    others = [it for it in rentals if it not in claimed and between(uptime(it), since)]
    replicas = {it: kinds[_stem(it)] for it in others if _stem(it) in kinds}
    clusters = await _with_owners(meter, since, sorted({it.name for it in others if it not in replicas}))
    hashes = {it.cluster_hash for it in claimed} - {None}
    clusters = [it for it in clusters if it.cluster_hash not in hashes]  # a name can be used again
    replicas |= {it: it.replica_of for it in clusters if it.replica_of and _stem(it)}  # of one that has gone
    clusters = [it for it in clusters if it not in replicas]
    workers = [it for it, kind in replicas.items() if kind == POOL.noun]
    items = [
        *_job_items(index, [job for job in jobs if not job.pool]),
        *_pool_items(index, [job for job in jobs if job.pool], workers),
        *(it for replica, kind in replicas.items() if kind == SERVICE.noun for it in _service_items(replica)),
        *await _cluster_items(meter, clusters, recorded),
    ]
    items = list(within(items, since))
    priced = (await catalogue_for(meter, (item.charge for item in items))).priced
    return [item if item.charge.hourly is not None else replace(item, charge=priced(item.charge)) for item in items]


def within(items: Iterable[Item], start: float, end: float = math.inf) -> Iterator[Item]:
    """Yield the parts of the items that fall in a span of time."""
    for item in items:
        for charge in between([item.charge], start, end):
            yield item if charge is item.charge else replace(item, charge=charge)


def is_lost(job: JobState) -> bool:
    """Return whether a job is known to have ended without success."""
    return job.ended and is_final(job.status) and job.status != SUCCEEDED


def totals(items: Sequence[Item]) -> dict[str, Any]:
    """Add up items. The cost is that of those with a price, and None if none has one."""
    row: dict[str, Any] = {"jobs": len({item.job for item in items} - {None}), **_sums(items, "")}
    for loss in LOSSES:
        row |= _sums([item for item in items if item.purpose == loss], f"{loss}_")
    return row | {
        "has_unknown_prices": any(item.charge.hourly is None for item in items),
        "has_estimates": any(item.charge.is_estimate for item in items),
    }


def grouped(items: Iterable[Item], by: str, deployment: str) -> list[dict[str, Any]]:
    """Return a row of `totals` for each group, the costliest first."""
    groups = defaultdict(list)
    for item in items:
        groups[item.group(by, deployment)].append(item)
    rows = [{by: name, **totals(members)} for name, members in groups.items()]
    return sorted(rows, key=lambda row: (-(row["cost"] or 0), -row["accelerator_hours"], row[by]))


def _sums(items: Sequence[Item], prefix: str) -> dict[str, float | None]:
    charges = [item.charge for item in items]
    is_known = not charges or any(charge.hourly is not None for charge in charges)
    return {
        f"{prefix}accelerator_hours": round(accelerator_seconds(charges) / 3600, 6),
        f"{prefix}cost": round(known_dollars(charges), 6) if is_known else None,
    }


async def _read_jobs(client: RestClient) -> list[JobState]:
    """Read the whole table, since no filter finds the jobs that began earlier and were still running."""
    backend, found = ManagedBackend(client), dict[int, JobState]()
    for page in itertools.count(1):
        try:
            jobs = await backend.peek((*FIELDS, "user_name", "infra"), limit=_PAGE, page=page)
        except ControllerIdle:
            break
        found |= {job.job_id: job for job in jobs}
        if len(jobs) < _PAGE:
            break
    return list(found.values())


async def _read_machines(meter: Meter, since: float) -> tuple[list[Rental], list[Row], list[Row]]:
    """Read the clusters, the pools and the services side by side, since each can take seconds."""
    rentals = asyncio.create_task(read_rentals(meter, since))
    pools, services = map(asyncio.create_task, (meter.client.pool_status(None), _read_services(meter.client)))
    try:
        return await asyncio.gather(rentals, pools, services)
    finally:
        for read in (rentals, pools, services):
            read.cancel()


async def _read_services(client: RestClient) -> list[Row]:
    try:
        return list((await client.serve_status(SERVICE, None)).values())
    except SkyError as error:
        client.log.warning("The services of a separate controller are left out. %s", error)
        return []


async def _with_owners(meter: Meter, since: float, names: list[str]) -> list[Rental]:
    batches = (names[at : at + _NAMES_AT_ONCE] for at in range(0, len(names), _NAMES_AT_ONCE))
    return [rental for batch in batches for rental in await read_rentals(meter, since, batch)]


def _unreported(records: list[Row], rentals: list[Rental], prices: Prices) -> list[Rental]:
    """Return a separate controller's workers and replicas, which the report lacks. It names only those that exist.

    Their time is an estimate, as it counts from when they were asked for.
    """
    reported, found, now = {rental.name for rental in rentals}, [], time.time()
    for record in records:
        for it in record["replica_info"]:
            if it["name"] not in reported and (began := it["launched_at"]) and not it["status"].startswith("FAILED"):
                text = it.get("resources_str") or record["requested_resources_str"]
                held = text, Hardware.parse(text), dearest(text, prices.hourly)
                where = {"infra": it.get("infra"), "user": record["user_hash"]}
                found.append(Rental(it["name"], ((began, now),), True, *held, began, **where, may_have_queued=True))
    return found


def _stem(rental: Rental) -> str | None:
    """Return the pool or the service that a cluster's name could be that of a replica of."""
    stem, _, number = rental.name.rpartition("-")
    return stem if number.isdecimal() else None


def _item(job: JobState, charge: Charge, key: object = None) -> Item:
    purpose = FAILED if is_lost(job) else WORK
    return Item(charge, purpose, key or (job.name, job.job_id), job.owner, job.user, job.user_name, job.pool)


def _job_items(index: Rentals, jobs: list[JobState]) -> Iterator[Item]:
    for job, stage in stages_of(jobs):
        charges = index.of_stage(job, stage)
        lost = share_for_recoveries(stage, charges)
        for item in (_item(job, charge) for charge in charges):
            if lost and item.purpose == WORK:
                yield replace(item, charge=item.charge.scaled(lost), purpose=RECOVERY)
                item = replace(item, charge=item.charge.scaled(1 - lost))
            yield item


def _pool_items(index: Rentals, jobs: list[JobState], workers: list[Rental]) -> Iterator[Item]:
    by_worker: dict[Rental | None, list[Item]] = defaultdict(list)
    for job, stage in stages_of(jobs):
        for worker, charge in index.on_workers(str(job.pool), stage):
            by_worker[worker].append(_item(job, charge))
    for it in workers:
        yield from _shared_out(it, by_worker.pop(it, []), IDLE, _stem(it))
    yield from (item for items in by_worker.values() for item in items)


def _service_items(replica: Rental) -> Iterator[Item]:
    return (Item(it, WORK, None, None, replica.user, replica.user_name, None, _stem(replica)) for it in uptime(replica))


def _shared_out(machine: Rental, items: list[Item], rest: str, pool: str | None = None) -> Iterator[Item]:
    """Yield the items of a machine's jobs, and what is left of its uptime with the purpose ``rest``."""
    load, is_estimate = Load(it.charge for it in items), any(it.charge.is_estimate for it in items)
    yield from (replace(it, charge=load.divided(it.charge)) for it in items)
    for charge in load.idle(uptime(machine)):
        charge = replace(charge, is_estimate=True) if is_estimate else charge
        yield Item(charge, rest, None, None, machine.user, machine.user_name, pool)


async def _cluster_items(meter: Meter, clusters: list[Rental], recorded: Sequence[Tenant]) -> list[Item]:
    """Share out each cluster among the jobs in its table, or if that cannot be read, among the recorded ones."""
    index, items = Rentals(clusters, meter.prices), list[Item]()
    sent = {it.owner.send_id for it in clusters if it.owner}
    to_this_server = {meter.client.conn_id, *(it.conn_id for it in recorded if it.send_id in sent)}
    known: dict[Rental | None, list[Tenant]] = defaultdict(list)
    for tenant in (it for it in recorded if it.conn_id in to_this_server):
        known[index.host_of(tenant)].append(tenant)
    tables = await read_tables(meter.client, [it for it in clusters if it.owner or known[it]])
    last_tries: dict[str, int] = defaultdict(int)
    for launch in filter(None, (cluster.owner for cluster in clusters)):
        last_tries[launch.execution_id] = max(last_tries[launch.execution_id], launch.try_number)
    for cluster in clusters:
        tenants, owner, who = tables.get(cluster) or known[cluster], cluster.owner, (cluster.user, cluster.user_name)
        if not (owner or tenants):
            items += (Item(it, WORK, (cluster.name, cluster.launched_at), None, *who) for it in uptime(cluster))
            continue
        has_last = any(it.has_launched(cluster) for it in tenants)
        has_all = has_last and all(it.takes_down or it.job.submitted_at for it in tenants)  # one may not be waited for
        if owner and cluster.goes_with_task and not has_last:
            tenants = [*tenants, _from_label(cluster, owner, owner.try_number < last_tries[owner.execution_id])]
        held = [
            _item(_with_user(it.job, cluster), charge, (cluster.name, it.send_id or it.job.job_id))
            for it in tenants
            for charge in index.on_cluster(it, cluster)
        ]
        is_known = has_all or cluster in tables or cluster.is_coming or cluster.is_one_tasks
        parts = _shared_out(cluster, held, IDLE if is_known else WORK)
        is_queue = cluster.is_one_tasks and cluster.may_have_queued
        items += (it for it in parts if it.job or not is_queue)
    return items


def _from_label(cluster: Rental, owner: Owner, was_retried: bool) -> Tenant:
    """Stand in for the job of which only its launch is known. Then only a retry shows that it has failed."""
    stage = Stage(0, "", CANCELLED if was_retried else RUNNING, ended=was_retried)
    return Tenant(cluster.name, JobState(0, "", (stage,), owner), owner.sent_at, takes_down=True)


def _with_user(job: JobState, cluster: Rental) -> JobState:
    is_another = job.user not in (None, cluster.user)
    return job if is_another else replace(job, user=cluster.user, user_name=cluster.user_name or job.user_name)
