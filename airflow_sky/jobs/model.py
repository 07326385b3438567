"""A job as its server reports it, and the rules that make one status out of its stages."""

from __future__ import annotations

import hashlib
import re
import string
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.stored import Stored

SUCCEEDED, CANCELLED, FAILED, RUNNING = "SUCCEEDED", "CANCELLED", "FAILED", "RUNNING"
CANCELLING = "CANCELLING"
UNREADABLE = "UNREADABLE"  # not SkyPilot's: the job's row could not be parsed, so it may be in any status
ENDED = "ENDED"  # not SkyPilot's: the job's table has gone with its cluster, and nobody has seen how it ended
KILLED = 137  # the exit code that SkyPilot records for the nodes that it stops when another one fails
OOM_KILLED = "OOMKilled"  # Kubernetes's word for a container that it has killed for its memory, with that code
MANAGED_STATUSES = (
    *("PENDING", "SUBMITTED", "STARTING", RUNNING, "WINDING_DOWN", "RECOVERING", CANCELLING, SUCCEEDED, CANCELLED),
    *(FAILED, "FAILED_SETUP", "FAILED_PRECHECKS", "FAILED_NO_RESOURCE", "FAILED_CONTROLLER"),
)
CLUSTER_STATUSES = (
    *("INIT", "PENDING", "SETTING_UP", RUNNING),
    *(SUCCEEDED, CANCELLED, FAILED, "FAILED_SETUP", "FAILED_DRIVER"),
)
WAITING = ("PENDING", "STARTING", "RECOVERING")
CLEAN_UP_WAIT = 180.0
_LONGEST_STEM = 25
_BASE_36 = string.digits + string.ascii_lowercase
_CANCELLER = re.compile(r"Cancellation requested by user (.{1,100}?) \(request ID")


def is_final(status: str) -> bool:
    return status in (SUCCEEDED, CANCELLED) or status.startswith(FAILED)


def in_order(exit_codes: Iterable[int]) -> tuple[int, ...]:
    """Sort the nodes' exit codes: failures, then `KILLED`, then 0. SkyPilot's own order is not by rank, and varies."""
    return tuple(sorted(exit_codes, key=lambda code: (code == 0, code == KILLED, code)))


def own_exit_codes(exit_codes: Sequence[int] | None) -> set[int]:
    """Return the codes that the job's command chose, without those of the nodes that SkyPilot stopped for it."""
    codes = exit_codes or ()
    return {code for code in codes if code not in (0, KILLED)} or ({max(codes)} if codes else set())


def job_cluster_name(stage_name: str, job_id: int) -> str:
    """Return the name that SkyPilot gives to the cluster of a managed job's stage."""
    stem = re.sub(r"[._]", "-", stage_name).lower()
    if len(stem) > _LONGEST_STEM:
        number = int(hashlib.md5(stage_name.encode(), usedforsecurity=False).hexdigest(), 16)
        while number >= 36**2:
            number //= 36
        stem = f"{stem[: _LONGEST_STEM - 3].rstrip('-')}-{_BASE_36[number // 36]}{_BASE_36[number % 36]}"
    return f"{stem}-{job_id}"


@dataclass(frozen=True)
class Stage(Stored):
    """One task of a job. A pipeline or a job group has several."""

    index: int
    name: str
    status: str
    ended: bool
    primary: bool = False
    reason: str | None = None  # why it failed, or what it waits for
    exit_codes: tuple[int, ...] | None = None  # one for each node, `in_order`; None when the server does not say
    recoveries: int = 0
    submitted_at: float | None = None  # None until SkyPilot begins to launch it. From 0.14.3 on, then its creation.
    started_at: float | None = None
    ended_at: float | None = None
    recovered_at: float | None = None  # when its latest attempt began, if the server says
    resources: str | None = None  # as they were asked for
    ran: float | None = None  # seconds, without recoveries
    worker: str | None = None  # of its pool, the last that it ran on
    id_on_worker: int | None = None  # its id among that worker's jobs
    interrupted: bool | None = None  # it has lost its machines, and has not recovered from that
    launch_began_at: float | None = None  # if that was after `submitted_at`. It is only good enough to be drawn.
    # Only the web UI asks for these.
    infra: str | None = None
    links: tuple[tuple[str, str], ...] = ()  # labels and URLs that SkyPilot found in the log

    @property
    def is_running(self) -> bool:
        return self.status in (RUNNING, "WINDING_DOWN")

    @property
    def has_output(self) -> bool:
        """Whether its log is being written."""
        return self.status in (RUNNING, "SETTING_UP")

    @property
    def run_time(self) -> float:
        """Seconds for which it has run, without its waits for machines."""
        if self.started_at is None:
            return 0.0
        return max(0.0, (self.ended_at or time.time()) - self.started_at if self.ran is None else self.ran)


@dataclass(frozen=True)
class JobState(Stored):
    """A job as its backend reported it at one moment."""

    job_id: int
    name: str
    stages: tuple[Stage, ...]
    owner: Owner | None = None
    user: str | None = None
    workspace: str | None = None
    pool: str | None = None
    handed_over: bool = True  # False while its launch has not given it to the scheduler, which it may never do
    cleaning_up: bool = False  # its log may not be saved yet, and a failed clean-up still changes its status
    user_name: str | None = None

    @property
    def who(self) -> str | None:
        return self.user_name or self.user

    @property
    def ended(self) -> bool:
        return all(stage.ended for stage in self.stages)

    @property
    def settled(self) -> bool:
        """Whether its final status can no longer change."""
        ended_at = max(stage.ended_at or 0 for stage in self.stages)
        return self.ended and (not self.cleaning_up or time.time() - ended_at > CLEAN_UP_WAIT)

    @property
    def started(self) -> bool:
        return any(stage.started_at is not None for stage in self.stages)

    @property
    def is_running(self) -> bool:
        return any(stage.is_running for stage in self.stages)

    @property
    def deciding(self) -> Stage:
        """The stage whose status is the job's.

        A failure outranks CANCELLED, which is what becomes of the stages after it. A group's other members are
        cancelled when its primary ones end, so only those count.
        """
        judged = [stage for stage in self.stages if stage.primary] or list(self.stages)
        if not self.ended:
            return next(stage for stage in (*judged, *self.stages) if not stage.ended)
        failed = [stage for stage in judged if stage.status not in (SUCCEEDED, CANCELLED)]
        cancelled = [stage for stage in judged if stage.status == CANCELLED]
        return (failed or cancelled or judged[-1:])[0]

    @property
    def status(self) -> str:
        return self.deciding.status

    @property
    def exit_codes(self) -> tuple[int, ...] | None:
        return (0,) if self.status == SUCCEEDED else self.deciding.exit_codes

    @property
    def recoveries(self) -> int:
        return sum(stage.recoveries for stage in self.stages)

    @property
    def cancelled_by(self) -> str | None:
        """Who SkyPilot says has cancelled it."""
        found = _CANCELLER.match(self.deciding.reason or "") if self.status in (CANCELLED, CANCELLING) else None
        return f"SkyPilot's user {found[1]}" if found else None

    @property
    def has_missed_its_deadline(self) -> bool:
        """Whether SkyPilot has cancelled it at its task's ``job.wait_for_scheduling_timeout``."""
        return self.status == CANCELLED and "job.wait_for_scheduling_timeout=" in (self.deciding.reason or "")

    @property
    def interruptions(self) -> int:
        """How often it was preempted or restarted. SkyPilot counts a recovery only when it has succeeded."""
        return self.recoveries + sum(bool(stage.interrupted) for stage in self.stages)

    @property
    def progress(self) -> tuple[int, ...]:
        """A sort key that only rises through a job's life. It orders two states of one job without any clock."""
        if self.ended:
            return (1 if self.status == ENDED else 2 if self.cleaning_up else 3,)
        steps = ((it.ended, it.status == CANCELLING, bool(it.started_at), bool(it.submitted_at)) for it in self.stages)
        return 0, *map(sum, zip(*steps, strict=True)), self.recoveries + self.interruptions

    @property
    def run_time(self) -> float:
        """Seconds for which it has run. A pipeline's stages run in turn, and a group's side by side."""
        times = [stage.run_time for stage in self.stages]
        return max(times) if any(stage.primary for stage in self.stages) else sum(times)

    def queue_time(self, sent_at: float) -> float | None:
        """Return the seconds from its launch to its start, or to its end if it never started. None while it waits."""
        starts = [stage.started_at for stage in self.stages if stage.started_at]
        ends = [stage.ended_at for stage in self.stages if stage.ended_at and self.ended]
        return round(max(0.0, min(starts or ends) - sent_at), 3) if starts or ends else None

    @property
    def submitted_at(self) -> float | None:
        return min((stage.submitted_at for stage in self.stages if stage.submitted_at), default=None)

    @property
    def created_at(self) -> float | None:
        """When we sent its launch request, or for a job with no owner, when it was submitted."""
        return self.owner.sent_at if self.owner else self.submitted_at

    @property
    def duration(self) -> float | None:
        """Seconds from the first stage's start to the last one's end, recoveries included."""
        starts = [stage.started_at for stage in self.stages if stage.started_at]
        ends = [stage.ended_at for stage in self.stages if stage.started_at and stage.ended_at]
        return round(max(0.0, max(ends) - min(starts)), 3) if self.ended and ends else None

    def masked(self, mask: Callable[[str], str]) -> JobState:
        """Return the job without the secrets in its reasons and links, which may come from its own output."""
        if not any(stage.reason or stage.links for stage in self.stages):
            return self
        stages = (
            replace(
                it,
                reason=it.reason and mask(it.reason),
                links=tuple((label, url) for label, url in it.links if mask(url) == url),
            )
            for it in self.stages
        )
        return replace(self, stages=tuple(stages))

    def with_exit_codes(self, codes: tuple[int, ...] | None) -> JobState:
        deciding = self.deciding
        return replace(
            self, stages=tuple(replace(it, exit_codes=codes) if it is deciding else it for it in self.stages)
        )

    def for_record(self) -> JobState:
        """Return the job without what Airflow should not store: its owner, and the links from its log."""
        return replace(self, owner=None, stages=tuple(replace(stage, links=()) for stage in self.stages))

    def __str__(self) -> str:
        return f"{self.job_id} ({self.name})"


def following_on(before: Sequence[JobState], now: list[JobState]) -> list[JobState]:
    """Return the jobs' new states, with what the earlier ones showed of a stage that has since been cancelled.

    If it was waiting for new machines, SkyPilot then counts that wait as run time.
    """
    lost = {(job.job_id, it.index, it.recoveries): it for job in before for it in job.stages if it.interrupted}

    def corrected(job_id: int, stage: Stage) -> Stage:
        was = lost.get((job_id, stage.index, stage.recoveries))
        return (
            replace(stage, interrupted=True, ran=was.ran) if was and stage.status in (CANCELLED, CANCELLING) else stage
        )

    return [replace(job, stages=tuple(corrected(job.job_id, it) for it in job.stages)) for job in now] if lost else now


def waiting_stages(job: JobState) -> list[Stage]:
    """List a managed job's stages for which SkyPilot has begun to look for machines, and that do not run."""
    return [it for it in job.stages if it.status in WAITING and it.submitted_at is not None]
