"""Defines what a sensor waits for, and decides whether jobs have reached it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from airflow_sky.errors import SkyConfigError
from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.model import CANCELLED, FAILED, RUNNING, SUCCEEDED, JobState
from airflow_sky.jobs.stored import Stored
from airflow_sky.jobs.watch.outcome import asks_to_skip, describe

PASSED, SKIPPED, MISSED = "passed", "skipped", "missed"
REPLACED = "replaced"  # someone else has updated the service, or taken it down


@dataclass(frozen=True)
class SensorResult(Stored):
    """The decision of a sensor: it has passed, is skipped, or can never pass."""

    result: str
    message: str
    value: Any = None
    job: JobState | None = None  # as it was at the decision


@dataclass(frozen=True)
class JobCondition(Stored):
    """What a sensor waits for in jobs: statuses to reach, or exit codes to end with."""

    statuses: list[str] | None = None
    allowed_codes: list[int] | None = None
    skip_codes: list[int] | None = None

    def check(self, backend: JobBackend) -> None:
        """Refuse a status that the backend's jobs never have."""
        known = backend.statuses
        if unknown := [status for status in self.statuses or () if status not in known]:
            raise SkyConfigError(f"{backend.job_kind} is never {unknown[0]}. Its statuses are {', '.join(known)}.")

    def decide(self, jobs: Sequence[JobState], settled: Sequence[JobState]) -> SensorResult | None:
        """Return the sensor result, or None while it is too early to say.

        ``settled`` are the jobs whose final status can no longer change.
        """
        if self.statuses is not None:
            return _result_by_status(jobs, settled, self.statuses)
        results = [self._result_by_code(job) for job in settled]
        if missed := [decision for decision in results if decision.result == MISSED]:
            return missed[0]
        if len(settled) < len(jobs):
            return None
        result = SKIPPED if any(decision.result == SKIPPED for decision in results) else PASSED
        return SensorResult(result, " ".join(v.message for v in results), [code for v in results for code in v.value])

    def _result_by_code(self, job: JobState) -> SensorResult:
        codes, allowed = list(job.exit_codes or ()), self.allowed_codes or []
        if job.status not in (SUCCEEDED, FAILED):
            return SensorResult(MISSED, f"{describe(job, codes)}\nIts command has no exit code to judge.")
        if not codes:
            return SensorResult(MISSED, f"{describe(job, None)}\nSkyPilot cannot say what its exit code was.")
        said = f"Job {job} exited with {codes}"
        if asks_to_skip(job.status, codes, self.skip_codes or ()):
            return SensorResult(SKIPPED, f"{said}: skip_on_exit_code.", codes)
        if set(codes) <= set(allowed):
            return SensorResult(PASSED, f"{said}.", codes)
        peers = " SkyPilot records 137 for the nodes that it stops when another fails." if 137 in codes[1:] else ""
        return SensorResult(MISSED, f"{said}, and allowed_exit_codes is {allowed}.{peers}", codes)


def _result_by_status(jobs: Sequence[JobState], settled: Sequence[JobState], targets: list[str]) -> SensorResult | None:
    final = {job.job_id for job in settled}
    reached = [(job, sorted(statuses_reached(job, job.job_id in final) & set(targets))) for job in jobs]
    for job, statuses in reached:
        if not statuses and job.job_id in final:
            why = f"It will never be {' or '.join(targets)}, and nothing shows that it was."
            return SensorResult(MISSED, f"{describe(job, job.exit_codes)}\n{why}")
    if not all(statuses for _, statuses in reached):
        return None
    names = {job.name for job in jobs}
    summary = {
        "job_id": jobs[0].job_id,
        "job_ids": [job.job_id for job in jobs],
        "name": names.pop() if len(names) == 1 else None,
        "status": jobs[0].status,
    }
    return SensorResult(PASSED, " ".join(f"Job {job} has reached {statuses[0]}." for job, statuses in reached), summary)


def statuses_reached(job: JobState, settled: bool) -> set[str]:
    """Return the job's status, and the earlier ones that its record proves. Polling can miss any of them."""
    submitted = job.submitted_at is not None
    proofs = {
        "INIT": True,
        "PENDING": job.handed_over or not submitted,
        "STARTING": submitted,
        RUNNING: job.started,
        "RECOVERING": job.recoveries > 0,
        "SETTING_UP": job.status == "FAILED_SETUP",
        "CANCELLING": job.status == CANCELLED and submitted,
    }
    return {status for status, proved in proofs.items() if proved} | (
        {job.status} if settled or not job.ended else set()
    )
