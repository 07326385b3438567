"""Says why a job does not run, in place of the job table's reason, which is seldom more than "in backoff"."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace

from airflow_sky.client.text import one_line
from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.backends.history import History
from airflow_sky.jobs.model import JobState, Stage, waiting_stages

JUST_NOW = 10.0
_SEE_THE_LOG = "Its last launch has failed, and the job's controller log in SkyPilot's dashboard says why"


@dataclass(frozen=True)
class Explanation:
    """What SkyPilot has said of a job's stages, by their index. None of it is masked yet."""

    about: Hashable = None  # the job's `situation` at the time
    histories: Mapping[int, History] = field(default_factory=dict)
    remarks: Mapping[int, str | None] = field(default_factory=dict)  # on its pool, or on the GPUs that are free

    def applied_to(self, job: JobState, mask: Callable[[str], str]) -> JobState:
        """Return the job with the real reasons for its waits. If it has moved on, only the failures still hold."""
        reasons = {}
        for stage in waiting_stages(job):
            history, remark = self.histories.get(stage.index, History()), self.remarks.get(stage.index)
            if job.pool:
                parts = [stage.reason, f"It is waiting for pool {job.pool}" + (f", which {remark}" if remark else "")]
            elif self.about == situation(job):
                parts = [*_wait_for_machines(stage, history), remark]
            else:
                parts = _wait_for_machines(stage, replace(history, progress=None))
            said = (one_line(mask(it)).rstrip(".") for it in parts if it)
            reasons[stage.index] = ". ".join(filter(None, said)) or None
        stages = (replace(it, reason=reasons.get(it.index, it.reason)) for it in job.stages)
        return replace(job, stages=tuple(stages)) if reasons else job


def situation(job: JobState) -> Hashable:
    """Return what must be the same for an explanation still to hold."""
    return job.job_id, job.name, job.interruptions, tuple((it.status, it.reason) for it in job.stages)


async def explain(backend: JobBackend, job: JobState, max_age: float = JUST_NOW) -> Explanation:
    """Ask why a job waits, and what has interrupted it. What cannot be read soon is left out.

    ``max_age`` is that of an answer on pools or GPUs that another job has got.
    """
    return Explanation(situation(job), *await backend.diagnosis.why_it_waits(job, max_age))


async def explain_wait(backend: JobBackend, job: JobState) -> str:
    """Return the job's status and the reason for it, as sentences."""
    stage = (await explain(backend, job)).applied_to(job, backend.mask).deciding
    return f"Job {job} is {stage.status}" + (f": {stage.reason.rstrip('.')}." if stage.reason else ".")


def _wait_for_machines(stage: Stage, history: History) -> list[str | None]:
    """Return what SkyPilot does about a stage, and why its last attempt has failed."""
    failure = str(history.failure or "")
    if stage.status == "PENDING":
        is_in_backoff = history.failure or "backoff" in (stage.reason or "")
        return [stage.reason, failure or (_SEE_THE_LOG if is_in_backoff else None)]
    earlier = f"The last attempt has failed: {failure}" if failure and not history.has_machines else None
    if stage.status == "RECOVERING":
        return [stage.reason, history.progress, earlier]
    return [history.progress or stage.reason, earlier]
