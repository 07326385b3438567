"""What a task's earlier tries mean for this one's launch: its fallbacks, and the money that is left.

All of it is read from SkyPilot, since Airflow forgets a try's state when the next one starts.
"""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from dataclasses import replace

import anyio

from airflow_sky.errors import SkyConfigError, SkyError
from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.cost.budget import read_spent, require_price
from airflow_sky.jobs.cost.charges import Cost, in_dollars
from airflow_sky.jobs.cost.lookup import read_costs
from airflow_sky.jobs.cost.meter import Meter
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.launch.submissions import Submission, submissions_of
from airflow_sky.jobs.limits import Limits
from airflow_sky.jobs.logs.reader import LogReader
from airflow_sky.jobs.model import CANCELLED, CANCELLING, FAILED, KILLED, JobState, own_exit_codes
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.jobs.snapshot import JobSnapshot
from airflow_sky.spec.fallback import NO_CAPACITY, PREEMPTED, Cause, describe_fallbacks, in_force

_CLOCKS_AGREE = 0.9  # the launch's time is Airflow's, and the job's end is SkyPilot's
_CANCEL_TAKES = 600.0  # a job can start just after our cancel, and its teardown counts as run time
_PATIENCE, _QUICK_LOOK = 120.0, 30.0
_MOST_SNAPSHOTS, _LATEST_EVENTS = 200, 20


class EarlierTries:
    """The tries since the task was last cleared, as SkyPilot's job table shows them."""

    def __init__(
        self, backend: JobBackend, meter: Meter | None, owner: Owner, limits: Limits, start_timeout: float | None
    ) -> None:
        self._backend, self._meter, self._owner = backend, meter, owner
        self._limits, self._start_timeout = limits, start_timeout

    async def adjust(self, plan: LaunchPlan) -> LaunchPlan:
        """Return the plan with the fallbacks that are in force. Raises if max_cost is used up, or has no price."""
        is_retry, limit = self._owner.try_number > 1, self._limits.max_cost
        if is_retry and limit and (spent := await read_spent(self._meter, self._owner)) >= limit:
            raise SkyConfigError(
                f"The task's earlier tries have cost {in_dollars(spent)}, which reaches max_cost "
                f"({in_dollars(limit)}), so no job is launched. Clear the task to start again."
            )
        if is_retry and plan.fallbacks:
            plan = await self._with_fallbacks(plan, await self._submissions())
        if limit:
            assert self._meter is not None, "max_cost is refused where there are no prices"
            await require_price(self._meter, plan, self._owner)
        return plan

    async def spent(self, handle: JobHandle) -> float:
        """Return what the tries have cost, apart from this one's jobs. If that is unknown, the watch asks again."""
        if self._owner.try_number > 1 and self._limits.max_cost:
            with anyio.move_on_after(_PATIENCE), contextlib.suppress(SkyError):  # nothing watches the job yet
                return await read_spent(self._meter, self._owner, handle.job_ids, math.floor(handle.waited_since))
        return 0.0

    async def snapshots(self, handle: JobHandle) -> list[JobSnapshot]:
        """List the task's other jobs for its record, also those from before a clear, as far as SkyPilot says soon."""
        found: list[tuple[JobState, Owner]] = []
        costs: dict[int, Cost] = {}
        if self._owner.try_number > 1 and not self._backend.machines.are_own:
            with anyio.move_on_after(_QUICK_LOOK), contextlib.suppress(SkyError):
                others = (it for it in await self._all_submissions() if it.owner.send_id != handle.send_id)
                found = [(job, it.owner) for it in others for job in it.jobs][-_MOST_SNAPSHOTS:]
                since = min((owner.sent_at for _, owner in found), default=0.0)
                costs = await read_costs(self._meter, [job for job, _ in found], since)
        return [JobSnapshot.of(job, owner, costs.get(job.job_id)) for job, owner in found]

    async def _submissions(self) -> list[Submission]:
        owner, found = self._owner, await self._all_submissions()
        return [it for it in found if it.owner.generation == owner.generation and it.owner.turn < owner.turn]

    async def _all_submissions(self) -> list[Submission]:
        return submissions_of(self._owner, await self._backend.search(self._owner.key, mine=True))

    async def _with_fallbacks(self, plan: LaunchPlan, submissions: list[Submission]) -> LaunchPlan:
        wants_codes = any(isinstance(cause, int) for fallback in plan.fallbacks for cause in fallback.on)
        endings: dict[int, set[Cause]] = defaultdict(set)
        for submission in submissions:
            for job in submission.jobs:
                endings[submission.owner.try_number] |= await self._causes(job, submission.owner, wants_codes)
        spec, chosen = plan.spec, in_force(plan.fallbacks, (endings[number] for number in sorted(endings)))
        for position, cause in chosen.items():
            fallback = plan.fallbacks[position]
            self._backend.log.info(
                "Fallback %d of %d sets %s, as an earlier job ended with %s.",
                *(position + 1, len(plan.fallbacks), ", ".join(fallback.settings)),
                f"exit code {cause}" if isinstance(cause, int) else cause,
            )
            spec = fallback.applied_to(spec)
        if endings and not chosen:
            self._backend.log.info("No fallback matches how the earlier jobs ended.")
        applied = [plan.fallbacks[position] for position in chosen]
        return replace(plan, spec=spec, fallback=describe_fallbacks(applied) or None)

    async def _causes(self, job: JobState, owner: Owner, wants_codes: bool) -> set[Cause]:
        if job.status in (FAILED, "FAILED_SETUP") and wants_codes:
            return set(own_exit_codes(job.exit_codes or await LogReader(self._backend, None).read_exit_codes(job)))
        if job.status == "FAILED_NO_RESOURCE" or job.has_missed_its_deadline:
            return {NO_CAPACITY}
        if job.status != CANCELLED:
            return set()
        was_over_the_limit = await self._was_preempted_too_often(job)
        if wants_codes or was_over_the_limit:
            killed = (it for it in (await self._backend.diagnosis.histories(job)).values() if it.was_out_of_memory)
            if any(was_over_the_limit or it.oom_kills > 1 or not it.has_run_since for it in killed):
                return {KILLED}
        if self._missed_its_start(job, owner):
            return {NO_CAPACITY}
        return {PREEMPTED} if was_over_the_limit else set()

    def _missed_its_start(self, job: JobState, owner: Owner) -> bool:
        """Return whether a job was cancelled at ``start_timeout``. SkyPilot does not record why it was."""
        if self._start_timeout is None or not job.handed_over or job.interruptions:
            return False
        least = self._start_timeout * (1 if job.started else _CLOCKS_AGREE)
        return (job.queue_time(owner.sent_at) or 0) >= least and job.run_time < _CANCEL_TAKES

    async def _was_preempted_too_often(self, job: JobState) -> bool:
        if (limit := self._limits.max_recoveries) is None or not job.started:
            return False
        return job.interruptions > limit or (job.recoveries == limit and await self._was_recovering(job))

    async def _was_recovering(self, job: JobState) -> bool:
        """Return whether SkyPilot's events show that a cancelled job had lost its machines at the time."""
        statuses = (event.get("new_status") for event in await self._backend.diagnosis.events(job, _LATEST_EVENTS))
        return next((it for it in statuses if it not in (CANCELLED, CANCELLING)), None) in ("RECOVERING", "PENDING")
