"""Shares out all machine time since some moment among DAGs, tasks, users and pools."""

from __future__ import annotations

import itertools
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from airflow_sky.client.replies import ControllerIdle
from airflow_sky.client.rest import RestClient, Row
from airflow_sky.jobs.backends.managed import ManagedBackend
from airflow_sky.jobs.backends.rows import FIELDS
from airflow_sky.jobs.cost.charges import (
    Charge,
    Rentals,
    accelerator_seconds,
    between,
    known_dollars,
    share_for_recoveries,
    stages_of,
    uptime,
)
from airflow_sky.jobs.cost.hardware import Hardware, Prices
from airflow_sky.jobs.cost.report import Rental, read_rentals
from airflow_sky.jobs.model import SUCCEEDED, JobState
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
    job: object  # anything that tells one job from another. None for an idle worker.
    owner: Owner | None
    user: str | None
    user_name: str | None
    pool: str | None = None

    def group(self, by: str, deployment: str) -> str:
        """Return the name that it is listed under. Another Airflow's DAG has that deployment's name in front."""
        if by == "user":
            return self.user_name or self.user or "(unknown user)"
        if by == "pool":
            return self.pool or "(no pool)"
        if self.purpose == IDLE:
            return "(idle pool workers)"
        if not (self.owner and self.owner.dag_id):
            return "(not from a DAG)"
        name = self.owner.dag_id if by == "dag" else f"{self.owner.dag_id}.{self.owner.task_id}"
        return name if self.owner.deployment == deployment else f"{self.owner.deployment or '(unnamed)'}: {name}"


async def read_usage(client: RestClient, since: float, table: Iterable[JobState] | None = None) -> list[Item]:
    """Read everyone's machine time since then. Unless given the job table, it restarts a stopped controller for it."""
    table = await _read_jobs(client) if table is None else table
    jobs = [job for job in table if any((it.ended_at or since) > since - _TEARDOWN for it in job.stages)]
    rentals = await read_rentals(client, since)
    records, prices = await client.pool_status(None), Prices(client.prices)
    pools = {job.pool for job in jobs} | {record["name"] for record in records}
    rentals += _unreported_workers(records, rentals, jobs, prices)
    index = Rentals(rentals, prices, records)
    claimed = {id(rental) for job, stage in stages_of(jobs) for rental in index.own(job, stage)}
    others = [it for it in rentals if id(it) not in claimed and between(uptime(it), since)]
    workers = [it for it in others if _pool_of(it, pools)]
    clusters = await _with_owners(client, since, sorted({it.name for it in others if not _pool_of(it, pools)}))
    return [
        *_job_items(index, [job for job in jobs if not job.pool], since),
        *_pool_items(index, [job for job in jobs if job.pool], workers, since),
        *_cluster_items(clusters, since),
    ]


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
    await client.queue(wake=True, limit=1, fields=["job_id", "status"])
    for page in itertools.count(1):
        try:
            jobs = await backend.peek((*FIELDS, "user_name"), limit=_PAGE, page=page)
        except ControllerIdle:  # there has never been one
            break
        found |= {job.job_id: job for job in jobs}
        if len(jobs) < _PAGE:
            break
    return list(found.values())


async def _with_owners(client: RestClient, since: float, names: list[str]) -> list[Rental]:
    batches = (names[at : at + _NAMES_AT_ONCE] for at in range(0, len(names), _NAMES_AT_ONCE))
    return [rental for batch in batches for rental in await read_rentals(client, since, batch)]


def _unreported_workers(pools: list[Row], rentals: list[Rental], jobs: list[JobState], prices: Prices) -> list[Rental]:
    """Return a separate controller's workers, which the report lacks. Only those that still exist can be known."""
    reported, workers = {rental.name for rental in rentals}, []
    cannot_place = {job.pool for job, stage in stages_of(jobs) if stage.started_at and not stage.worker}
    for pool in (it for it in pools if it["name"] not in cannot_place):
        hardware = Hardware.parse(resources := pool["requested_resources_str"])
        for worker in pool["replica_info"]:
            if worker["name"] not in reported and (began := worker["launched_at"]):
                held = resources, hardware, prices.hourly(hardware)
                workers.append(
                    Rental(worker["name"], ((began, time.time()),), True, *held, began, None, pool["user_hash"])
                )
    return workers


def _pool_of(rental: Rental, pools: Iterable[str | None]) -> str | None:
    pool, _, number = rental.name.rpartition("-")
    return pool if number.isdecimal() and pool in pools else None


def _item(job: JobState, charge: Charge) -> Item:
    purpose = FAILED if job.ended and job.status != SUCCEEDED else WORK
    return Item(charge, purpose, (job.name, job.job_id), job.owner, job.user, job.user_name, job.pool)


def _job_items(index: Rentals, jobs: list[JobState], since: float) -> Iterator[Item]:
    for job, stage in stages_of(jobs):
        charges = index.of_stage(job, stage)
        lost = share_for_recoveries(stage, charges)
        for item in (_item(job, charge) for charge in between(charges, since)):
            if lost and item.purpose == WORK:
                yield replace(item, charge=item.charge.scaled(lost), purpose=RECOVERY)
                item = replace(item, charge=item.charge.scaled(1 - lost))
            yield item


def _pool_items(index: Rentals, jobs: list[JobState], workers: list[Rental], since: float) -> Iterator[Item]:
    """Share out each worker's uptime among its jobs. What is left was idle, and jobs that overlap divide it all."""
    by_worker: dict[int, list[Item]] = {id(worker): [] for worker in workers}
    for job, stage in stages_of(jobs):
        items = [_item(job, charge) for charge in between(index.of_stage(job, stage), since)]
        if (host := id(index.host(stage, stage.worker))) in by_worker:
            by_worker[host] += items
        else:
            yield from items
    for worker in workers:
        charges, items = between(uptime(worker), since), by_worker[id(worker)]
        busy = sum(it.charge.seconds * it.charge.share for it in items) / sum(charge.seconds for charge in charges)
        yield from (replace(item, charge=item.charge.scaled(1 / max(1.0, busy))) for item in items)
        for charge in charges if busy < 1 else ():
            idle = replace(charge.scaled(1 - busy), is_estimate=bool(items))
            yield Item(idle, IDLE, None, None, worker.user, worker.user_name, worker.name.rpartition("-")[0])


def _cluster_items(clusters: list[Rental], since: float) -> Iterator[Item]:
    """Charge each cluster to the task that launched it. Its jobs went with it, so only a retry shows a failure."""
    last_tries: dict[str, int] = defaultdict(int)
    for owner in filter(None, (cluster.owner for cluster in clusters)):
        last_tries[owner.execution_id] = max(last_tries[owner.execution_id], owner.try_number)
    for it in clusters:
        purpose = FAILED if it.owner and it.owner.try_number < last_tries[it.owner.execution_id] else WORK
        for charge in between(uptime(it), since):
            yield Item(charge, purpose, (it.name, it.launched_at), it.owner, it.user, it.user_name)
