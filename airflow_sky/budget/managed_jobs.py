"""Reads what a run's managed jobs on one server have cost. It takes the same few calls for 1 job and for 1,000."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence

from airflow_sky.budget.ledger import Spent, run_key
from airflow_sky.client.replies import ControllerIdle
from airflow_sky.jobs.backends.managed import ManagedBackend
from airflow_sky.jobs.cost.charges import Charge, known_dollars
from airflow_sky.jobs.cost.lookup import read_each_jobs_charges
from airflow_sky.jobs.cost.meter import Meter
from airflow_sky.jobs.model import JobState
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.polling.window import BEHIND

_PAGE, _AT_ONCE = 200, 1000
_CLOCK_SKEW, _DAY = 300.0, 86_400


def spent_on(charges: Sequence[Charge]) -> Spent:
    """Add up charges. Machines that may not have come yet do not count."""
    certain = [it for it in charges if not it.is_doubtful]
    hourly = sum(it.hourly or 0.0 for it in certain if it.is_open)
    return Spent(round(known_dollars(certain), 6), round(hourly, 6), round(time.time(), 3))


class ManagedJobs:
    """Finds a run's jobs by their owners, whichever task or try has launched them. It reads an ended one once."""

    def __init__(self, owner: Owner) -> None:
        self._run, self._since = run_key(owner), owner.run_started or time.time() - _DAY
        self._newest: int | None = None
        self._live: set[int] = set()
        self._settled: dict[int, tuple[str | None, float]] = {}  # each one's workspace and dollars
        self._names: dict[str | None, str] = {}  # by workspace
        self.unpriced: set[str] = set()

    async def read(self, meter: Meter) -> dict[str, Spent]:
        """Return their cost so far in each workspace. It raises if a job or a price cannot be read.

        An amount is named after its first job, which is the same through any connection that leads there.
        """
        backend = ManagedBackend(meter.client)
        try:
            newest = await self._newest_jobs(backend)
            jobs = {job.job_id: job for job in newest}
            jobs |= {job.job_id: job for job in await backend.states(sorted(self._live - jobs.keys()))}
        except ControllerIdle:  # so it runs no job, and the ledger has what they have cost
            return {}
        ours = [it for it in jobs.values() if it.owner and run_key(it.owner) == self._run]
        for job in sorted(ours, key=lambda it: it.job_id):
            self._names.setdefault(job.workspace, f"from {job.owner and job.owner.send_id}")
        ours = [it for it in ours if it.job_id not in self._settled]
        growing = {workspace: list[Charge]() for workspace in self._names}
        meter = Meter(meter.client, backend, meter.given_prices)
        for some in (ours[at : at + _AT_ONCE] for at in range(0, len(ours), _AT_ONCE)):
            for job, charges in zip(some, await read_each_jobs_charges(meter, some, self._since), strict=True):
                self.unpriced |= {it.resources or "a machine" for it in charges if it.hourly is None and it.seconds}
                if job.settled and not any(it.is_open for it in charges):
                    self._settled[job.job_id] = job.workspace, known_dollars(charges)
                else:
                    growing[job.workspace] += charges
        self._live = {job.job_id for job in ours} - self._settled.keys()
        self._newest = max((job.job_id for job in newest), default=None)
        return {
            self._names[workspace]: self._with_settled(workspace, spent_on(it)) for workspace, it in growing.items()
        }

    def _with_settled(self, workspace: str | None, spent: Spent) -> Spent:
        settled = sum(dollars for its, dollars in self._settled.values() if its == workspace)
        return spent._replace(dollars=round(spent.dollars + settled, 6))

    async def _newest_jobs(self, backend: ManagedBackend) -> list[JobState]:
        """Read everyone's jobs since the last read, or else since the run began."""
        if self._newest is not None:
            return await backend.newer_than(max(0, self._newest - BEHIND))
        found: list[JobState] = []
        for page in itertools.count(1):
            jobs = await backend.newest(_PAGE, page)
            found += jobs
            oldest = [it.created_at for it in jobs[:BEHIND] if it.created_at]
            if len(jobs) < _PAGE or (oldest and max(oldest) < self._since - _CLOCK_SKEW):
                break
        return found
