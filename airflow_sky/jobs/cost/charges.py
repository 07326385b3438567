"""Finds the machine time that a job has used, and adds it up."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from airflow_sky.client.rest import Row
from airflow_sky.jobs.cost.hardware import Hardware, Prices
from airflow_sky.jobs.cost.report import Rental, job_cluster_name
from airflow_sky.jobs.model import JobState, Stage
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
    is_estimate: bool = False  # it goes by the job's run time, or by an uptime that may include a queue
    is_doubtful: bool = False  # its machines may not have come yet
    share: float = 1.0  # of the machine. `hourly` and `accelerators` are those of the share.

    @property
    def dollars(self) -> float | None:
        return None if self.hourly is None else self.hourly * self.seconds / 3600

    def scaled(self, factor: float) -> Charge:
        return replace(self, seconds=self.seconds * factor)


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

    @classmethod
    def of(cls, job: JobState, by_stage: Sequence[Sequence[Charge]]) -> Cost:
        """Add up the charges of a job's stages."""
        charges = [charge for stage in by_stage for charge in stage]
        parts = [
            cls(it.dollars, it.is_estimate, None if it.accelerators is None else it.accelerators * it.seconds)
            for it in charges
        ]
        lost = sum(
            share_for_recoveries(stage, own) * sum(it.seconds for it in own)
            for stage, own in zip(job.stages, by_stage, strict=True)
        )
        last = next(reversed(by_stage[job.stages.index(job.deciding)]), None)
        place = (last.cluster, last.resources, last.infra) if last else (None, None, None)
        return cls(None, False, None, *place, lost and lost / sum(it.seconds for it in charges)).with_others(parts)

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
        )


class Rentals:
    """Says which of a report's clusters, or how much of one, a job is charged for.

    :param pools: Pools' records, which give the hardware of workers that the report lacks.
    """

    def __init__(self, rentals: Iterable[Rental], prices: Prices, pools: Iterable[Row] = ()) -> None:
        self._prices, self._pools = prices, {pool["name"]: pool["requested_resources_str"] for pool in pools}
        self._by_name: dict[str | None, list[Rental]] = defaultdict(list)
        for rental in rentals:
            self._by_name[rental.name].append(rental)

    def of_stage(self, job: JobState, stage: Stage) -> list[Charge]:
        """Return the charges for a managed job's stage."""
        if job.pool:
            return self.share(stage, stage.worker, self._pools.get(job.pool))
        own = self.own(job, stage)
        used = [rental for rental in own if rental.spans]
        if own and not any(rental.may_have_queued for rental in used):
            return [charge for rental in used for charge in uptime(rental)]
        if stage.submitted_at is None:
            return []
        # If there is no cluster, a separate controller has kept it out of the report.
        return [self._by_run_time(stage, used[-1] if used else None, job_cluster_name(stage.name, job.job_id), None)]

    def own(self, job: JobState, stage: Stage) -> list[Rental]:
        """List the clusters that were made for a managed job's stage. Two stages can have the same name."""
        if job.pool or stage.submitted_at is None:
            return []
        later = (it.submitted_at for it in job.stages[stage.index + 1 :] if it.name == stage.name)
        until = next(filter(None, later), math.inf)
        named = self._by_name[job_cluster_name(stage.name, job.job_id)]
        return [it for it in named if stage.submitted_at <= it.launched_at + _ROUNDING < until]

    def share(self, stage: Stage, cluster: str | None, resources: str | None = None) -> list[Charge]:
        """Return the charge for a job on a cluster that other jobs use too."""
        if stage.started_at is None:
            return []
        return [self._by_run_time(stage, self.host(stage, cluster), cluster, resources)]

    def host(self, stage: Stage, cluster: str | None) -> Rental | None:
        """Return the cluster of that name on which the stage ran last. A name can be used again."""
        named = [it for it in self._by_name[cluster] if it.spans]
        began = (stage.recovered_at or stage.started_at or 0) + _ROUNDING
        return next((it for it in reversed(named) if it.launched_at <= began), next(iter(named), None))

    def _by_run_time(self, stage: Stage, host: Rental | None, cluster: str | None, resources: str | None) -> Charge:
        resources = (host.resources if host else resources) or stage.resources
        machine, asked = Hardware.parse(resources), Hardware.parse(stage.resources)
        share = asked.share_of(machine) if asked and machine else 1.0
        hourly, end = host.hourly if host else self._prices.hourly(machine), stage.ended_at or time.time()
        return Charge(
            start=stage.started_at or end,
            end=end,
            seconds=stage.run_time,
            hourly=None if hourly is None else hourly * share,
            accelerators=machine.accelerators * share if machine else None,
            cluster=cluster,
            resources=resources,
            infra=host.infra if host else stage.infra,
            is_open=stage.is_running,
            is_estimate=True,
            share=share,
        )


def stages_of(jobs: Iterable[JobState]) -> list[tuple[JobState, Stage]]:
    """List every stage, with its job."""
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
            parts.append(replace(charge.scaled((last - first) / (charge.end - charge.start)), start=first, end=last))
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
