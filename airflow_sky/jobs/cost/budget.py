"""What a budget needs before a launch: a price for the machines, and what the earlier tries have spent."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from airflow_sky.client.replies import ControllerIdle
from airflow_sky.client.rest import RestClient
from airflow_sky.errors import SkyConfigError
from airflow_sky.jobs.backends.hardware import Hardware
from airflow_sky.jobs.cost.catalogue import catalogue_for, read_catalogue
from airflow_sky.jobs.cost.charges import between, known_dollars, uptime
from airflow_sky.jobs.cost.lookup import read_charges
from airflow_sky.jobs.cost.meter import Meter
from airflow_sky.jobs.cost.report import OWN_HARDWARE, read_rentals
from airflow_sky.jobs.limits import MAX_COST
from airflow_sky.jobs.model import CANCELLED, JobState, Stage
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.spec.resources import cloud_of

_BY_MEMORY = "an accelerator that is chosen by its memory"


class _Machine(NamedTuple):
    """One kind of node that a job may get."""

    accelerator: str | None
    cloud: str | None = None  # if the task says


async def require_price(meter: Meter, plan: LaunchPlan, owner: Owner, limit: str = MAX_COST) -> None:
    """Raise unless all machines that a plan may run on will have a price. A source that fails raises its own error."""
    machines, may_be_reported = await _unpriced_machines(meter, plan, owner)
    named = [it for it in machines if it.accelerator != _BY_MEMORY]
    catalogue = await read_catalogue(meter, (Hardware(1, it.accelerator, 1) for it in named))
    machines = [it for it in machines if catalogue.hourly(Hardware(1, it.accelerator, 1)) is None]
    if may_be_reported and any(it.accelerator in (None, _BY_MEMORY) for it in machines):
        clouds = await meter.client.enabled_clouds()
        is_reported = bool(meter.jobs.cluster) or not await _has_separate_controller(meter.client)
        machines = [it for it in machines if not _will_have_a_price(it, clouds, is_reported)]
    if any(it.accelerator == _BY_MEMORY for it in machines):
        raise SkyConfigError(f"{limit} has no price for {_BY_MEMORY}, so no job is launched. Name the accelerator.")
    if names := sorted({it.accelerator or "CPU" for it in machines}):
        example = ", ".join(f'"{name}": {0.1 if name == "CPU" else 2.5}' for name in names)
        raise SkyConfigError(
            f"{limit} cannot be enforced, so no job is launched: SkyPilot has no price for {' or '.join(names)} here. "
            f"In the extra of connection {meter.client.conn_id}, give the dollars for an hour of one accelerator, or "
            f'with CPU of a node that has none, as in {{"prices": {{{example}}}}}. Or pass {limit}=None.'
        )


async def read_spent(meter: Meter | None, owner: Owner, but: Collection[int] = (), before: float = math.inf) -> float:
    """Read what the tries before ``owner``'s have cost since the last clear. It raises if that cannot be read.

    The jobs that the try goes on with are left out, by their ids and by when they were sent.
    """
    if meter is None:
        return 0.0

    def is_earlier(its: Owner) -> bool:
        return its.execution_id == owner.execution_id and its.turn < owner.turn

    if meter.jobs.machines.are_own:  # their jobs went with their clusters
        rentals = await read_rentals(meter, owner.run_started, [str(meter.jobs.cluster)], or_raise=True)
        ours = [it for it in rentals if it.owner and it.owner.execution_id == owner.execution_id]
        since = {it: 0.0 if it.is_one_tasks or not it.owner else math.floor(it.owner.sent_at) for it in ours}
        charges = [charge for it in ours if not it.may_have_queued for charge in between(uptime(it), since[it], before)]
        return known_dollars(map((await catalogue_for(meter, charges, or_raise=True)).priced, charges))
    found = await meter.jobs.search(owner.key, mine=True)
    tries = ((job, job.owner) for job in found if job.owner and job.job_id not in but)
    jobs = [_with_certain_run_time(job) for job, its in tries if is_earlier(its)]
    return known_dollars(await read_charges(meter, jobs, owner.run_started))


async def _unpriced_machines(meter: Meter, plan: LaunchPlan, owner: Owner) -> tuple[list[_Machine], bool]:
    """List the machines that the report has no price for, and say whether that is because they are still to come.

    The report is read in any case, since the limit cannot do without it.
    """
    pool = next(iter(await meter.client.pool_status([plan.pool])), None) if plan.pool else None
    workers = (it["name"] for it in (pool["replica_info"] if pool else ()) if it["name"])
    names = {meter.jobs.cluster or owner.key, *workers}
    rentals = [it for it in await read_rentals(meter, owner.run_started, names) if it.exists and it.spans]
    if rentals:
        unpriced = (it.resources for it in rentals if it.hourly is None)
        return [_Machine(it.accelerator) for text in unpriced for it in Hardware.candidates(text)], False
    if plan.pool:  # if there is none, the launch says so
        asked = pool["requested_resources_str"] if pool else None
        return [_Machine(it.accelerator) for it in Hardware.candidates(asked)], True
    return [it for task in plan.spec.tasks for it in _candidates(task.get("resources") or {}, {})], True


def _candidates(level: Mapping[str, Any], inherited: Mapping[str, Any]) -> Iterator[_Machine]:
    """Yield each kind of node that a task's ``resources`` allow."""
    own = {key: value for key, value in level.items() if value is not None}
    choices = [it for key in ("any_of", "ordered") for it in own.pop(key, ())]
    given = {**inherited, **own}
    for choice in choices:
        yield from _candidates(choice, given)
    if not choices:
        wanted = given.get("accelerators") or given.get("gpus") or [""]
        for text in map(str, wanted if isinstance(wanted, list | dict) else [wanted]):
            is_by_memory = any(part.strip(" +")[:1].isdecimal() and "b" in part.lower() for part in text.split(":"))
            name = _BY_MEMORY if is_by_memory else text.partition(":")[0].strip() or None
            yield _Machine(name, cloud_of(given))


def _will_have_a_price(machine: _Machine, enabled: list[str], is_reported: bool) -> bool:
    """Return whether a machine that the catalogue cannot be asked for will have a price once it is known."""
    clouds = [machine.cloud] if machine.cloud in enabled else enabled
    is_known_later = machine.accelerator == _BY_MEMORY or (machine.accelerator is None and is_reported)
    return is_known_later and set(clouds).isdisjoint(OWN_HARDWARE)


async def _has_separate_controller(client: RestClient) -> bool:
    try:
        await client.queue(wake=False, limit=1, fields=["job_id", "status"])
    except ControllerIdle:  # also before its first job
        return True
    return await client.controller() is not None


def _with_certain_run_time(job: JobState) -> JobState:
    """Return a job without its last run, if it was cancelled after a recovery. That may have been mostly a wait."""

    def certain(stage: Stage) -> Stage:
        if stage.status != CANCELLED or stage.interrupted or not (stage.recoveries and stage.recovered_at):
            return stage
        return replace(stage, ran=stage.run_time - ((stage.ended_at or stage.recovered_at) - stage.recovered_at))

    return replace(job, stages=tuple(map(certain, job.stages)))
