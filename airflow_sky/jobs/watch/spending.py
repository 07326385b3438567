"""Keeps count of what a try's jobs cost while they run."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Sequence
from contextlib import nullcontext

import anyio

from airflow_sky.client.retry import describe_error
from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.cost.charges import in_dollars, known_dollars, stages_of
from airflow_sky.jobs.cost.lookup import read_charges
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.limits import MAX_COST, LimitReached
from airflow_sky.jobs.model import JobState

_PATIENCE, _ASK_AGAIN = 60.0, 60.0
_LONG_START = 300.0  # after that the cost of a start-up is read, and as often again
_STARTING = ("STARTING", "RECOVERING")


class SpendingCheck:
    """Enforces ``max_cost``. It reads the cost whenever other machines start to run the jobs, and goes on by the clock.

    A start-up counts as far as its machines have certainly come. SkyPilot bills them from when it asks for them.
    """

    def __init__(
        self, backend: JobBackend, handle: JobHandle, limit: float, spent: float, turn: asyncio.Semaphore | None
    ) -> None:
        self._backend, self._handle, self._limit, self._spent, self._turn = backend, handle, limit, spent, turn
        self._read_for: object = None  # the `_situation` in which the cost was read
        self._starting_since: float | None = None
        self._dollars = self._hourly = self._read_at = self._ask_at = 0.0
        self._unpriced: set[str] = set()

    async def update(self, jobs: Sequence[JobState]) -> None:
        """Read the cost if the jobs now run elsewhere, or have been starting for long."""
        now, is_starting = anyio.current_time(), any(it.status in _STARTING for _, it in stages_of(jobs))
        self._starting_since = (self._starting_since or now) if is_starting else None
        situation = self._situation(jobs)
        if not any(situation) or situation == self._read_for or now < self._ask_at:
            return
        problem = "The server did not answer."
        async with self._turn or nullcontext():
            with anyio.move_on_after(_PATIENCE):
                try:
                    await self._read(jobs, is_running=bool(situation[0]))
                    self._read_for = situation
                    return
                except Exception as error:
                    problem = describe_error(error)
        self._ask_at, self._read_for = anyio.current_time() + _ASK_AGAIN, None
        self._backend.log.warning("max_cost cannot be enforced until the job's cost can be read. %s", problem)

    def time_left(self, jobs: Sequence[JobState]) -> float:
        """Return the seconds until the money is used up. Raises `LimitReached` if it is."""
        if self._situation(jobs) != self._read_for:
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
        """Return the attempts that have machines, and how many times `_LONG_START` a start-up has lasted."""
        held = ((job, it) for job, it in stages_of(jobs) if it.is_running or it.has_output)
        waited = 0.0 if self._starting_since is None else anyio.current_time() - self._starting_since
        attempts: list[object] = [(job.job_id, it.index, it.status, it.recoveries, it.recovered_at) for job, it in held]
        return attempts, int(waited // _LONG_START)

    async def _read(self, jobs: Sequence[JobState], is_running: bool) -> None:
        charges, log = await read_charges(self._backend, jobs, self._handle.waited_since), self._backend.log
        if self._starting_since is not None:
            charges = [charge for charge in charges if not charge.is_doubtful]
        hourly = sum(charge.hourly or 0.0 for charge in charges if charge.is_open)
        self._dollars, self._read_at = known_dollars(charges), anyio.current_time()
        unpriced = {charge.resources or "its machines" for charge in charges if charge.hourly is None}
        if is_running and (new := sorted(unpriced - self._unpriced)):
            self._unpriced |= unpriced
            log.warning(
                "max_cost cannot be enforced for job %s: the price of %s is unknown. Give it in the connection's "
                "extra `prices`.",
                *(jobs[0], " and ".join(new)),
            )
        if hourly and not math.isclose(hourly, self._hourly):
            used, limit = in_dollars(self._spent + self._dollars), in_dollars(self._limit)
            log.info("Job %s costs %s an hour. %s of max_cost (%s) is used.", jobs[0], in_dollars(hourly), used, limit)
        self._hourly = hourly
