"""Keeps one process's knowledge of what a run has spent up to date, from the ledger and from SkyPilot."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping

from airflow_sky.budget.ledger import RunCosts, Spent, Unwritable, exchange
from airflow_sky.budget.managed_jobs import ManagedJobs, spent_on
from airflow_sky.client.retry import describe_error
from airflow_sky.connections.gateway import gateway
from airflow_sky.jobs.background import BlockingCaller
from airflow_sky.jobs.cost.charges import in_dollars
from airflow_sky.jobs.cost.meter import Meter
from airflow_sky.jobs.owner import Owner
from airflow_sky.spec.fingerprint import hash_of

LONGEST_PERIOD = 30.0
_SHORTEST_PERIOD = 4.0
_VARIABLE = "Airflow's Variable for the run's cost"
_GROWS_FOR = 2 * LONGEST_PERIOD  # after that, nothing says that the jobs of a reading still run


def period_for(poll_interval: float) -> float:
    """Return the seconds for which a reading is good, as long as it is far from the budget."""
    return min(LONGEST_PERIOD, max(_SHORTEST_PERIOD, 2 * poll_interval))


def over_budget(dollars: float, limit: float) -> str:
    return f"The run's jobs have cost {in_dollars(dollars)}, which reaches max_run_cost ({in_dollars(limit)})"


class RunSpending:
    """Only amounts that were read can reach a budget. The price of an hour says when to read them again."""

    def __init__(self, owner: Owner) -> None:
        self._owner, self._managed = owner, ManagedJobs(owner)
        self.costs = RunCosts()
        self.unshared: str | None = None  # why the ledger could not be used, the last time
        self.is_whole = False  # whether the ledger has been read

    @property
    def unpriced(self) -> set[str]:
        return self._managed.unpriced

    def seconds_left(self, limit: float) -> float:
        """Return when a budget will be reached, if the jobs that were last seen go on."""
        now = time.time()
        growing = [it for it in self.costs.sources.values() if abs(now - it.read_at) < _GROWS_FOR]
        left = limit - self.costs.dollars - sum(it.hourly * max(0, now - it.read_at) / 3600 for it in growing)
        hourly = sum(it.hourly for it in growing)
        return 0.0 if left <= 0 else left / hourly * 3600 if hourly else math.inf

    async def refresh(self, meter: Meter, ask: BlockingCaller, limit: float, period: float) -> None:
        """Read the ledger. Ask SkyPilot too, unless another process has just done so and the budget is not near."""
        await self.share(ask)
        client = meter.client
        source = hash_of([client.server.url, client.identity.id, client.identity.workspace])[
            :12
        ]  # it has only the time
        last = self.costs.sources.get(source, Spent(0, 0, 0))
        is_old = abs(time.time() - last.read_at) >= gateway().settle_time(period)
        if self.costs.dollars < limit and (is_old or not self.seconds_left(limit)):
            await self.share(ask, await self._managed.read(meter) | {source: spent_on([])})

    async def share(self, ask: BlockingCaller, news: Mapping[str, Spent] = {}, priced: str | None = None) -> None:
        """Take note of new amounts, and exchange all with the ledger if that can be used."""
        self.costs = known = self.costs.merged(RunCosts(dict(news), [priced] if priced else []))
        try:
            self.costs, self.unshared = await ask(lambda: exchange(self._owner, known)), None
        except Unwritable as error:
            self.costs, self.unshared = error.args[0], f"{_VARIABLE} cannot be written. {error.args[1]}"
        except Exception as error:
            self.unshared = f"{_VARIABLE} cannot be read. {describe_error(error)}"
            return
        self.is_whole = True
