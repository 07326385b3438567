"""Enforces ``max_run_cost`` while a run's jobs are watched."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import anyio

from airflow_sky.airflow_api.record import FilesRecord
from airflow_sky.budget.ledger import run_key
from airflow_sky.budget.managed_jobs import spent_on
from airflow_sky.budget.spending import RunSpending, over_budget, period_for
from airflow_sky.client.retry import Log
from airflow_sky.jobs.cost.charges import Tenant
from airflow_sky.jobs.cost.lookup import read_each_tenants_charges
from airflow_sky.jobs.cost.meter import Meter
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.limits import MAX_RUN_COST, LimitReached
from airflow_sky.jobs.model import JobState
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.polling.poller import Notes
from airflow_sky.jobs.polling.shared import for_a_poller
from airflow_sky.jobs.watch.shared_limit import Gauge, SharedLimit
from airflow_sky.store.leftovers import newest_save
from airflow_sky.store.outputs import place_of
from airflow_sky.store.watched import WatchedStore

_SOONEST = 2.0
SAVE_WAIT, _SAVE_POLL = 60.0, 2.0


class _RunGauge(Gauge["RunBudget"]):
    """Measures one run, through one connection."""

    def __init__(self, owner: Owner) -> None:
        super().__init__()
        self._spending = RunSpending(owner)

    async def measure(self) -> float:
        spending, first = self._spending, next(iter(self.limits))
        meter, ask = replace(first.meter, client=for_a_poller(first.meter.client, Notes())), first.store.ask
        period = min(it.period for it in self.limits)
        least = min((it.dollars for it in self.limits if not it.reached), default=0.0)
        try:
            if on_clusters := {it.handle.send_id: tenant for it in self.limits if (tenant := it.tenant)}:
                charges = await read_each_tenants_charges(meter, list(on_clusters.values()))
                await spending.share(ask, dict(zip(on_clusters, map(spent_on, charges), strict=True)))
            await spending.refresh(meter, ask, least, period)
        finally:  # what is known counts, even if more cannot be read
            for limit in (it for it in self.limits if spending.costs.dollars >= it.dollars):
                limit.reached = LimitReached(MAX_RUN_COST, f"{over_budget(spending.costs.dollars, limit.dollars)}.")
        unpriced = spending.unpriced and f"The price of {' and '.join(sorted(spending.unpriced))} is unknown."
        self.problem = spending.unshared or unpriced or None
        return min(period, max(_SOONEST, spending.seconds_left(least)))


@dataclass(eq=False)
class RunBudget(SharedLimit[_RunGauge]):
    """One task's part in the budget. A job that keeps a checkpoint gets the time to save once more."""

    dollars: float
    owner: Owner
    handle: JobHandle
    meter: Meter
    files: FilesRecord | None
    store: WatchedStore
    poll_interval: float
    log: Log

    name = MAX_RUN_COST

    def __post_init__(self) -> None:
        super().__init__(self.log)
        self._has_waited = False

    @property
    def key(self) -> Hashable:
        return run_key(self.owner), self.meter.client.conn_id, self.meter.client.identity

    @property
    def period(self) -> float:
        return period_for(self.poll_interval)

    @property
    def tenant(self) -> Tenant | None:
        """The job, if it is a cluster's. A server has no one table of those."""
        table = self.meter.jobs
        if not (table.cluster and self.jobs):
            return None
        return Tenant(table.cluster, self.jobs[0], self.handle.waited_since, table.machines.are_own)

    def new_gauge(self) -> _RunGauge:
        return _RunGauge(self.owner)

    async def update(self, jobs: Sequence[JobState]) -> LimitReached | None:
        reached = await super().update(jobs)
        if reached and self.files and self.files.checkpoint and not self._has_waited:
            self._has_waited = True
            if running := [rank for rank, job in enumerate(jobs) if job.is_running]:
                self.log.info("%s The job is cancelled after its next save, or in %g s.", reached, SAVE_WAIT)
                with anyio.move_on_after(SAVE_WAIT):
                    await self._await_saves(self.files.checkpoint[1], running, self.files.stages)
        return reached

    async def _await_saves(self, folder: str, ranks: list[int], stages: int) -> None:
        """Return once each rank has a save that it did not have. If the store cannot be read, never return."""
        with contextlib.suppress(Exception):
            newest = functools.partial(newest_save, await self.store.open(), place_of(folder), stages=stages)

            def saved_at() -> list[float]:
                return [found[1].at if (found := newest(rank)) else 0.0 for rank in ranks]

            before = now = await asyncio.to_thread(saved_at)
            while any(map(operator.eq, before, now)):
                await asyncio.sleep(_SAVE_POLL)
                now = await asyncio.to_thread(saved_at)
            return
        await anyio.sleep_forever()
