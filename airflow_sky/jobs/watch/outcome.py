"""How a try's jobs ended, in a form that a trigger can hand to its task."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from airflow_sky.jobs.limits import Stop
from airflow_sky.jobs.logs.reader import LogReader
from airflow_sky.jobs.logs.result import Results
from airflow_sky.jobs.model import CANCELLED, FAILED, SUCCEEDED, JobState, own_exit_codes
from airflow_sky.jobs.stored import Stored

LAST_LINES = "Last log lines:"

ADVICE = {
    CANCELLED: "It was cancelled outside this task.",
    "FAILED_SETUP": "Its `setup` failed, so its `run` never started.",
    "FAILED_PRECHECKS": "SkyPilot refused it before starting: check its resources, and the server's credentials.",
    "FAILED_NO_RESOURCE": "SkyPilot found no capacity: allow more clouds, regions or accelerators, or retry later.",
    "FAILED_DRIVER": "The process that ran it on the cluster died: the node may have restarted or run out of memory.",
    "FAILED_CONTROLLER": "SkyPilot's controller failed, not the job's code: check that its cluster is gone, and retry.",
}
_MISSED_DEADLINE = "SkyPilot gave it up at the task's job.wait_for_scheduling_timeout."


@dataclass(frozen=True)
class Outcome(Stored):
    status: str
    exit_codes: list[int] | None
    recoveries: int
    duration: float | None
    message: str
    timed_out: bool = False
    rank_codes: list[list[int]] = field(default_factory=list)  # of the ranks that failed, if there are several
    results: Results = field(default_factory=Results)
    job: JobState | None = None  # the one that decided it
    log_is_left: bool = False  # a trigger has left the log, and so the results, to the task
    transfer_failed: bool = False  # the job failed in moving its inputs or outputs
    limit: str | None = None  # if it has `timed_out` at a `LimitReached`, the name of that
    stop: Stop | None = None  # if that is stop_early
    metrics: dict[str, Any] | None = None  # the `Attempts` in the log of rank 0. In an event, {} if XCom has them.
    has_whole_log: bool = False  # whether that log has been read to its end

    def saying(self, *sentences: str) -> Outcome:
        """Return the outcome with more lines in its message, before those of the job's log."""
        said, title, rest = self.message.partition(f"\n{LAST_LINES}")
        return replace(self, message="\n".join([said, *sentences]) + title + rest)

    def asks_to_skip(self, skip_codes: Collection[int]) -> bool:
        """Return whether the job, and every rank that failed, exited with one of ``skip_codes``."""
        return all(asks_to_skip(self.status, codes, skip_codes) for codes in [self.exit_codes, *self.rank_codes])


def judge(jobs: Sequence[JobState], reader: LogReader, controller_log: list[str], late: str | None) -> Outcome:
    """Build the outcome of a try's jobs. It comes from status alone: the log only adds to what is said about it."""

    def codes_of(job: JobState) -> Sequence[int]:
        return job.exit_codes or (reader.exit_codes(job) if job.status in (FAILED, "FAILED_SETUP") else None) or ()

    job = min(jobs, key=lambda job: (job.status == SUCCEEDED, job.status == CANCELLED, job.status == FAILED))
    codes = codes_of(job)
    parts = [late or describe(job, codes)]
    failed = {rank: it for rank, it in enumerate(jobs) if it.status != SUCCEEDED} if len(jobs) > 1 else {}
    if failed and not late:
        each = [
            f"{rank} (job {it.job_id}, {it.status}{f' {list(c)}' if (c := codes_of(it)) else ''})"
            for rank, it in failed.items()
        ]
        parts.insert(0, f"{len(failed)} of {len(jobs)} ranks did not succeed: {', '.join(each)}.")
    if job.status != SUCCEEDED:
        for title, lines in ((LAST_LINES, reader.tail(job)), ("SkyPilot's own log:", controller_log)):
            parts += [title, *(f"    {line}" for line in lines)] if lines else []
    return Outcome(
        status=job.status,
        exit_codes=list(codes) if codes else None,
        recoveries=sum(job.recoveries for job in jobs),
        duration=max((job.duration for job in jobs if job.duration is not None), default=None),
        message="\n".join(parts),
        timed_out=late is not None,
        rank_codes=[list(codes_of(it)) for it in failed.values()],
        results=reader.results(jobs),
        job=job.with_exit_codes(tuple(codes) or None).for_record(),
        log_is_left=reader.left_to_worker,
        metrics=reader.metrics(jobs[0].job_id).attempts,
        has_whole_log=reader.has_read_all(jobs[0]),
    )


def describe(job: JobState, codes: Sequence[int] | None) -> str:
    """Return a message that says how a job ended, with SkyPilot's reason and our advice."""
    stage = job.deciding
    if job.status == SUCCEEDED:
        return f"Job {job} succeeded."
    where = f" in stage {stage.name} ({stage.index + 1} of {len(job.stages)})" if len(job.stages) > 1 else ""
    if codes:
        how = f" with exit code {codes[0]}" if len(codes) == 1 else f" with exit codes {list(codes)}"
    elif stage.started_at is None:
        # SkyPilot records a start some seconds late, so a job that was cancelled meanwhile has run in part.
        how = " before SkyPilot saw it start" if job.status == CANCELLED else " before it started"
    else:
        how = ""
    reason = f"\nReason: {stage.reason}" if stage.reason else ""
    advice = _MISSED_DEADLINE if job.has_missed_its_deadline else ADVICE.get(job.status, "")
    return f"Job {job} ended {job.status}{where}{how}. {advice}".rstrip() + reason


def asks_to_skip(status: str, codes: Sequence[int] | None, skip_codes: Collection[int]) -> bool:
    """Return whether the job's own command chose one of ``skip_codes``, and no node failed for another reason."""
    if status not in (SUCCEEDED, FAILED) or not codes:
        return False
    return own_exit_codes(codes) <= set(skip_codes)
