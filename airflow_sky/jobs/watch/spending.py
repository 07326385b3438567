"""Keeps count of what a try's jobs cost while they run."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Sequence
from contextlib import nullcontext

import anyio

from airflow_sky.client.retry import describe_error
from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.cost.charges import in_dollars, known_dollars
from airflow_sky.jobs.cost.lookup import read_charges
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.limits import MAX_COST, LimitReached
from airflow_sky.jobs.model import JobState

_PATIENCE, _ASK_AGAIN = 60.0, 60.0


class SpendingCheck:
    """Enforces ``max_cost``. It reads the cost whenever other machines start to run the jobs, and goes on by the clock.

    A job that waits is not judged: SkyPilot counts a cluster as up from the moment that it asks for one.
    """

    def __init__(
        self, backend: JobBackend, handle: JobHandle, limit: float, spent: float, turn: asyncio.Semaphore | None
    ) -> None:
        self._backend, self._handle, self._limit, self._spent, self._turn = backend, handle, limit, spent, turn
        self._running: object = None  # what ran when the cost was read
        self._dollars = self._hourly = self._read_at = self._ask_at = 0.0
        self._unpriced: set[str] = set()

    async def update(self, jobs: Sequence[JobState]) -> None:
        """Read the cost, if the jobs now run elsewhere."""
        running = _running(jobs)
        if not running or running == self._running or anyio.current_time() < self._ask_at:
            return
        problem = "The server did not answer."
        with anyio.move_on_after(_PATIENCE):
            try:
                async with self._turn or nullcontext():
                    await self._read(jobs)
                self._running = running
                return
            except Exception as error:
                problem = describe_error(error)
        self._ask_at = anyio.current_time() + _ASK_AGAIN
        self._backend.log.warning("max_cost cannot be enforced until the job's cost can be read. %s", problem)

    def time_left(self, jobs: Sequence[JobState]) -> float:
        """Return the seconds until the money is used up. Raises `LimitReached` if it is."""
        if not (running := _running(jobs)) or running != self._running:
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

    async def _read(self, jobs: Sequence[JobState]) -> None:
        charges, log = await read_charges(self._backend, jobs, self._handle.waited_since), self._backend.log
        hourly = sum(charge.hourly or 0.0 for charge in charges if charge.is_open)
        self._dollars, self._read_at = known_dollars(charges), anyio.current_time()
        unpriced = {charge.resources or "its machines" for charge in charges if charge.hourly is None}
        if not any(charge.is_open for charge in charges):
            unpriced.add("its machines")
        if new := sorted(unpriced - self._unpriced):
            log.warning(
                "max_cost cannot be enforced for job %s: the price of %s is unknown. Give it in the connection's "
                "extra `prices`.",
                *(jobs[0], " and ".join(new)),
            )
        if hourly and not math.isclose(hourly, self._hourly):
            used, limit = in_dollars(self._spent + self._dollars), in_dollars(self._limit)
            log.info("Job %s costs %s an hour. %s of max_cost (%s) is used.", jobs[0], in_dollars(hourly), used, limit)
        self._hourly, self._unpriced = hourly, self._unpriced | unpriced


def _running(jobs: Sequence[JobState]) -> list[tuple[object, ...]]:
    stages = ((job.job_id, stage) for job in jobs for stage in job.stages)
    return [(job_id, it.index, it.recoveries, it.recovered_at) for job_id, it in stages if it.is_running]
