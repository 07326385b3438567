"""Finds the machine time that a job has used, and adds it up.

There is one rule: a job pays for the time that it held its share of a machine. Machines that were made for it are its
own from when they came to their end. On others it holds what it has asked for, while it runs.
"""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from airflow_sky.client.rest import Row
from airflow_sky.jobs.backends.hardware import Hardware
from airflow_sky.jobs.cost.meter import Prices, dearest
from airflow_sky.jobs.cost.report import Rental
from airflow_sky.jobs.model import JobState, Stage, job_cluster_name
from airflow_sky.jobs.stored import Stored

_ROUNDING = 1.0  # the report has whole seconds


@dataclass(frozen=True)
class Charge:
    """Some seconds of a machine, or of a share of one, between two points in time."""

    start: float
    end: float
    seconds: float
    hourly: float | None
    accelerators: float | None
    cluster: str | None
    resources: str | None
    infra: str | None = None
    is_open: bool = False  # it is still growing
    is_estimate: bool = False  # it goes by the job's run time, by the catalogue, or by an uptime with a queue
    is_doubtful: bool = False  # its machines may not have come yet
    share: float = 1.0  # of the machine. `hourly` and `accelerators` are those of the share.

    @property
    def dollars(self) -> float | None:
        return None if self.hourly is None else self.hourly * self.seconds / 3600

    def scaled(self, factor: float) -> Charge:
        return replace(self, seconds=self.seconds * factor)

    def part(self, factor: float) -> Charge:
        """Return the same time of a smaller share."""
        hourly, accelerators = (it and it * factor for it in (self.hourly, self.accelerators))
        return replace(self, hourly=hourly, accelerators=accelerators, share=self.share * factor)


@dataclass(frozen=True)
class Cost(Stored):
    """What a job has used. A value that is not known is None."""

    dollars: float | None = None
    is_estimate: bool = False
    accelerator_seconds: float | None = None
    cluster: str | None = None  # the last that its deciding stage ran on
    resources: str | None = None  # of that cluster
    infra: str | None = None
    recovery_share: float = 0.0  # of its machine time, as in `share_for_recoveries`
    is_open: bool = False  # it was still growing, so it has to be read again

    @classmethod
    def of(cls, job: JobState, by_stage: Sequence[Sequence[Charge]]) -> Cost:
        """Add up the charges of a job's stages."""
        charges = [charge for stage in by_stage for charge in stage]
        parts = [
            cls(
                it.dollars,
                it.is_estimate or (it.is_open and job.ended),
                None if it.accelerators is None else it.accelerators * it.seconds,
                is_open=it.is_open,
            )
            for it in charges
        ]
        lost = sum(
            share_for_recoveries(stage, own) * sum(it.seconds for it in own)
            for stage, own in zip(job.stages, by_stage, strict=True)
        )
        last = next(reversed(by_stage[job.stages.index(job.deciding)]), None)
        place = (last.cluster, last.resources, last.infra) if last else (None, None, None)
        share = lost and lost / sum(it.seconds for it in charges)
        return cls(None, False, None, *place, share, not job.ended).with_others(parts)

    def with_others(self, costs: Collection[Cost]) -> Cost:
        """Return this place with the sum of those costs. If one of them is not known, neither is the sum."""

        def total(values: list[float | None], digits: int) -> float | None:
            return None if None in values else round(float(sum(filter(None, values))), digits)

        dollars = total([it.dollars for it in costs], 6)
        return replace(
            self,
            dollars=dollars,
            is_estimate=dollars is not None and any(it.is_estimate for it in costs),
            accelerator_seconds=total([it.accelerator_seconds for it in costs], 3),
            is_open=self.is_open or any(it.is_open for it in costs),
        )


@dataclass(frozen=True)
class Tenant:
    """A job of a cluster's own table."""

    cluster: str
    job: JobState
    sent_at: float  # its launch
    takes_down: bool  # then it holds all of the cluster, from its launch to the cluster's end
    conn_id: str | None = None  # if it is from Airflow's record

    @property
    def send_id(self) -> str | None:
        return (self.job.owner and self.job.owner.send_id) or None

    def has_launched(self, rental: Rental) -> bool:
        """Return whether the last launch on a cluster was this job's."""
        return rental.owner is not None and rental.owner.send_id == self.send_id


class Rentals:
    """Says which of a report's clusters, or how much of one, a job is charged for.

    :param pools: Pools' records, which give the hardware of workers that the report lacks.
    """

    def __init__(self, rentals: Iterable[Rental], prices: Prices, pools: Iterable[Row] = ()) -> None:
        self._prices, self._pools = prices, {pool["name"]: pool["requested_resources_str"] for pool in pools}
        self._by_name: dict[str | None, list[Rental]] = defaultdict(list)
        self._by_stem: dict[str | None, list[Rental]] = defaultdict(list)
        for rental in rentals:
            self._by_name[rental.name].append(rental)
            self._by_stem[rental.name.rpartition("-")[0]].append(rental)

    def of_stage(self, job: JobState, stage: Stage) -> list[Charge]:
        """Return the charges for a managed job's stage."""
        if job.pool:
            return [charge for _, charge in self.on_workers(job.pool, stage)]
        own = self.own(job, stage)
        used = [rental for rental in own if rental.spans]
        if own and not any(rental.may_have_queued for rental in used):
            return [charge for rental in used for charge in uptime(rental)]
        if stage.submitted_at is None:
            return []
        # If there is no cluster, a separate controller has kept it out of the report.
        host, name = used[-1] if used else None, job_cluster_name(stage.name, job.job_id)
        now = stage.ended_at or time.time()
        return [self._by_run_time(stage, run, host, name) for run in _runs(stage) or [(now, now)]]

    def on_workers(self, pool: str, stage: Stage) -> list[tuple[Rental | None, Charge]]:
        """Return the charges for a pool's job, each with its worker. SkyPilot names only the last that it ran on."""
        found, runs = [], _runs(stage)
        last = self._up_at(stage.worker, runs[-1][0]) if runs else None
        for run in runs:
            lost = (it for it in self._by_stem[pool] if it.spans and not it.is_up and run is not runs[-1])
            host = next((it for it in lost if it.launched_at <= run[0] < it.spans[-1][1] <= runs[-1][0]), last)
            found.append((host, self._by_run_time(stage, run, host, stage.worker, self._pools.get(pool), shared=True)))
        return found

    def of_tenant(self, tenant: Tenant) -> list[Charge]:
        """Return the charges for a cluster's job. One whose cluster the report lacks is not free."""
        host = self.host_of(tenant)
        others = (it for it in self._by_name[tenant.cluster] if tenant.takes_down and tenant.has_launched(it))
        hosts = [*(it for it in others if it is not host), host]  # a launch can fail on one machine, and try another
        unknown = Charge(tenant.sent_at, tenant.sent_at, 0, None, None, tenant.cluster, None)
        charges = [charge for it in hosts for charge in self.on_cluster(tenant, it)]
        return charges or [unknown] * (tenant.takes_down or tenant.job.submitted_at is None)

    def host_of(self, tenant: Tenant) -> Rental | None:
        """Return the cluster that a job was launched on. A name can be used again."""
        named = [it for it in self._by_name[tenant.cluster] if it.spans]
        by_label = (it for it in reversed(named) if tenant.has_launched(it))
        began = tenant.job.submitted_at or tenant.sent_at
        return next(by_label, None) or next((it for it in named if it.is_up or it.spans[-1][1] >= began), None)

    def on_cluster(self, tenant: Tenant, host: Rental | None) -> list[Charge]:
        stage = tenant.job.stages[0]
        if not tenant.takes_down:
            charges = [self._by_run_time(stage, run, host, tenant.cluster, shared=True) for run in _runs(stage)]
            stops = (end for _, end in (host.spans[: -1 if host.is_up else None] if host else ()))
            stop = None if stage.ended_at else next((it for it in stops if it > (stage.started_at or 0)), None)
            return [replace(it, is_open=False) for it in between(charges, 0, stop)] if stop else charges
        if host is None:
            return []
        began = (host.may_have_queued and stage.submitted_at) or math.floor(tenant.sent_at)  # it is submitted when up
        last = host.owner.sent_at if host.owner and not tenant.has_launched(host) else 0.0  # another try's launch
        return between(uptime(host), began, math.floor(last) if last > tenant.sent_at + _ROUNDING else math.inf)

    def own(self, job: JobState, stage: Stage) -> list[Rental]:
        """List the clusters that were made for a managed job's stage. Two stages can have the same name."""
        if job.pool or stage.submitted_at is None:
            return []
        later = (it.submitted_at for it in job.stages[stage.index + 1 :] if it.name == stage.name)
        until = next(filter(None, later), math.inf)
        named = self._by_name[job_cluster_name(stage.name, job.job_id)]
        return [it for it in named if stage.submitted_at <= it.launched_at + _ROUNDING < until]

    def _up_at(self, cluster: str | None, moment: float) -> Rental | None:
        named = [it for it in self._by_name[cluster] if it.spans]
        return next((it for it in reversed(named) if it.launched_at <= moment + _ROUNDING), next(iter(named), None))

    def _by_run_time(
        self,
        stage: Stage,
        run: tuple[float, float],
        host: Rental | None,
        cluster: str | None,
        resources: str | None = None,
        shared: bool = False,
    ) -> Charge:
        resources = (host.resources if host else resources) or stage.resources
        machine, asked = Hardware.parse(resources), Hardware.parse(stage.resources)
        whole = Charge(
            *(*run, run[1] - run[0]),
            hourly=host.hourly if host else dearest(resources, self._prices.hourly),
            accelerators=machine.accelerators if machine else None,
            cluster=host.name if host else cluster,
            resources=resources,
            infra=(host and host.infra) or stage.infra,
            is_open=stage.is_running and run[0] >= (stage.recovered_at or 0),
            is_estimate=True,
        )
        return whole.part(asked.share_of(machine)) if shared and asked and machine else whole


def _runs(stage: Stage) -> list[tuple[float, float]]:
    """Return when a stage ran. Of the attempts before its last, only their total is known."""
    if (began := stage.started_at) is None:
        return []
    if not (stage.recoveries and (again := stage.recovered_at)) or stage.interrupted:
        return [(began, began + stage.run_time)]
    last = min(stage.run_time, max(0.0, (stage.ended_at or time.time()) - again))
    return [(began, began + stage.run_time - last), (again, again + last)]


def stages_of(jobs: Iterable[JobState]) -> list[tuple[JobState, Stage]]:
    return [(job, stage) for job in jobs for stage in job.stages]


def uptime(rental: Rental) -> list[Charge]:
    """Return the charges for all the time that a cluster has been up."""
    accelerators = rental.hardware.accelerators if rental.hardware else None
    held = rental.hourly, accelerators, rental.name, rental.resources, rental.infra
    charges = [
        Charge(start, end, end - start, *held, is_estimate=rental.may_have_queued) for start, end in rental.spans
    ]
    return (
        [*charges[:-1], replace(charges[-1], is_open=True, is_doubtful=rental.is_coming)] if rental.is_up else charges
    )


def between(charges: Iterable[Charge], start: float, end: float = math.inf) -> list[Charge]:
    """Return the parts of the charges that fall in a span of time."""
    parts = []
    for charge in charges:
        first, last = max(charge.start, start), min(charge.end, end)
        if first < last:
            is_whole, factor = (first, last) == (charge.start, charge.end), (last - first) / (charge.end - charge.start)
            is_open = charge.is_open and last == charge.end
            parts.append(charge if is_whole else replace(charge.scaled(factor), start=first, end=last, is_open=is_open))
    return parts


def share_for_recoveries(stage: Stage, charges: Sequence[Charge]) -> float:
    """Return the part of a stage's uptime that came after its first start, and in which it was not running."""
    if not (stage.recoveries and stage.started_at) or any(charge.is_estimate for charge in charges):
        return 0.0
    after_start = between(charges, stage.started_at, stage.ended_at or math.inf)
    waited = sum(charge.seconds for charge in after_start) - stage.run_time
    return waited / sum(charge.seconds for charge in charges) if waited > 0 else 0.0


def known_dollars(charges: Iterable[Charge]) -> float:
    """Add up the charges that have a price."""
    return sum(charge.dollars or 0.0 for charge in charges)


def accelerator_seconds(charges: Iterable[Charge]) -> float:
    """Add up the accelerators' time, as far as it is known."""
    return sum(charge.seconds * (charge.accelerators or 0.0) for charge in charges)


def in_dollars(amount: float) -> str:
    """Write an amount of money, with enough digits to show one that is under a cent."""
    return f"${amount:,.2f}" if amount >= 1 or round(amount, 2) == round(amount, 4) else f"${amount:.4f}"
