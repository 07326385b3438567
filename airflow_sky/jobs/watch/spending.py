"""Keeps count of what a try's jobs cost while they run."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Sequence
from contextlib import nullcontext

import anyio

from airflow_sky.client.patience import answer_within
from airflow_sky.client.retry import describe_error
from airflow_sky.jobs.cost.budget import read_spent
from airflow_sky.jobs.cost.charges import in_dollars, known_dollars, stages_of
from airflow_sky.jobs.cost.lookup import read_charges
from airflow_sky.jobs.cost.meter import Meter
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.limits import MAX_COST, LimitReached
from airflow_sky.jobs.model import JobState

_PATIENCE, _ASK_AGAIN = 60.0, 60.0
_NOW_AND_THEN = 300.0  # a cost that may not go by the clock is read this often
_STARTING = ("STARTING", "RECOVERING")


class SpendingCheck:
    """Enforces ``max_cost``. It reads the cost whenever other machines start to run the jobs, and goes on by the clock.

    On a shared cluster, where other jobs change its share, and while a price is unknown, it reads it now and then.
    A start-up counts as far as its machines have certainly come. SkyPilot bills them from when it asks for them.
    """

    def __init__(
        self, meter: Meter, handle: JobHandle, limit: float, spent: float, turn: asyncio.Semaphore | None
    ) -> None:
        self._meter, self._handle, self._limit, self._spent, self._turn = meter, handle, limit, spent, turn
        self._read_for: tuple[list[object], int] | None = None  # the `_situation` in which the cost was read
        self._starting_since: float | None = None
        self._dollars = self._hourly = self._read_at = self._ask_at = 0.0
        self._unpriced: set[str] = set()
        self._knows_spent, self._stale_at = spent > 0, math.inf

    async def update(self, jobs: Sequence[JobState]) -> None:
        """Read the cost if the jobs now run elsewhere, or have been starting for long."""
        now, is_starting = anyio.current_time(), any(it.status in _STARTING for _, it in stages_of(jobs))
        self._starting_since = (self._starting_since or now) if is_starting else None
        situation = self._situation(jobs)
        is_read = situation == self._read_for and now < self._stale_at and self._knows_spent
        if not any(situation) or is_read or now < self._ask_at:
            return
        try:
            async with self._turn or nullcontext():
                with answer_within(_PATIENCE, "The server did not answer."):
                    await self._read(jobs, is_running=bool(situation[0]))
                    self._read_for = situation
                    await self._read_earlier_tries(jobs)
        except Exception as error:
            self._ask_at, problem = anyio.current_time() + _ASK_AGAIN, describe_error(error)
            self._meter.jobs.log.warning("max_cost cannot be enforced until the cost can be read again. %s", problem)

    def time_left(self, jobs: Sequence[JobState]) -> float:
        """Return the seconds until the money is used up. Raises `LimitReached` if it is."""
        if self._read_for is None or self._situation(jobs)[0] != self._read_for[0]:
            return math.inf
        dollars = self._dollars + self._hourly * (anyio.current_time() - self._read_at) / 3600
        if (left := self._limit - self._spent - dollars) > 0:
            return left / self._hourly * 3600 if self._hourly else math.inf
        earlier = f", and earlier tries {in_dollars(self._spent)}" if self._spent else ""
        raise LimitReached(
            MAX_COST,
            f"Job {jobs[0]} has cost {in_dollars(dollars)}{earlier}, which reaches max_cost "
            f"({in_dollars(self._limit)}).",
        )

    def _situation(self, jobs: Sequence[JobState]) -> tuple[list[object], int]:
        """Return the attempts that have machines, and how many times `_NOW_AND_THEN` a start-up has lasted."""
        held = ((job, it) for job, it in stages_of(jobs) if it.is_running or it.has_output)
        waited = 0.0 if self._starting_since is None else anyio.current_time() - self._starting_since
        attempts: list[object] = [(job.job_id, it.index, it.status, it.recoveries, it.recovered_at) for job, it in held]
        return attempts, int(waited // _NOW_AND_THEN)

    async def _read(self, jobs: Sequence[JobState], is_running: bool) -> None:
        charges, log = await read_charges(self._meter, jobs, self._handle.waited_since), self._meter.jobs.log
        if self._starting_since is not None:
            charges = [charge for charge in charges if not charge.is_doubtful]
        hourly = sum(charge.hourly or 0.0 for charge in charges if charge.is_open)
        self._dollars, self._read_at = known_dollars(charges), anyio.current_time()
        unpriced = {charge.resources or "its machines" for charge in charges if charge.hourly is None}
        is_shared = self._meter.jobs.cluster and not self._meter.jobs.machines.are_own
        self._stale_at = self._read_at + _NOW_AND_THEN if unpriced or is_shared else math.inf
        if is_running and (new := sorted(unpriced - self._unpriced)):
            self._unpriced |= unpriced
            log.warning(
                "max_cost cannot be enforced for job %s while the price of %s is unknown. Give it in the "
                "connection's extra `prices`.",
                *(jobs[0], " and ".join(new)),
            )
        if hourly and not math.isclose(hourly, self._hourly):
            used, limit = in_dollars(self._spent + self._dollars), in_dollars(self._limit)
            log.info("Job %s costs %s an hour. %s of max_cost (%s) is used.", jobs[0], in_dollars(hourly), used, limit)
        self._hourly = hourly

    async def _read_earlier_tries(self, jobs: Sequence[JobState]) -> None:
        """Read what they have spent, unless the task could when it began to watch."""
        if not self._knows_spent and (owner := jobs[0].owner) and owner.try_number > 1:
            sent_at = math.floor(self._handle.waited_since)
            self._spent = await read_spent(self._meter, owner, self._handle.job_ids, sent_at)
        self._knows_spent = True
