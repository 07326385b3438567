"""Reads the rows of SkyPilot's job tables, which have the same shape over both protocols."""

from __future__ import annotations

import asyncio
import calendar
import re
import time
from collections.abc import Collection, Iterable, Sequence

from airflow_sky.client.label import Label
from airflow_sky.client.masking import Masker
from airflow_sky.client.rest import Row
from airflow_sky.client.text import one_line
from airflow_sky.jobs.model import (
    CANCELLED,
    CANCELLING,
    KILLED,
    MANAGED_STATUSES,
    OOM_KILLED,
    UNREADABLE,
    JobState,
    Stage,
    in_order,
    is_final,
)
from airflow_sky.jobs.owner import Owner

# Asking for no fields, or for the infra, makes the server load every cluster's handle.
FIELDS = (
    *("job_id", "task_id", "job_name", "task_name", "status", "schedule_state", "failure_reason", "details"),
    *("recovery_count", "submitted_at", "start_at", "end_at", "workspace", "user_hash", "pool", "metadata"),
    *("is_primary_in_job_group", "last_recovered_at", "entrypoint", "job_duration", "resources"),
    *("current_cluster_name", "job_id_on_pool_cluster", "run_timestamp"),
)
# Airflow's workers have no `sky`, and the task's log has those details.
_CLI_ADVICE = re.compile(r"\s*(To see the [a-z ]+|For details), run: sky jobs logs (--controller )?\d+")
_RUN_TIMESTAMP = re.compile(r"sky" + r"-(\d+)" * 6 + r"-\d+")
_EXACT = 0.1  # seconds
_EXIT_CODES = re.compile(r"Job exited with exit codes? (-?\d+|\[[-\d, ]+\])")


def parse_managed_jobs(rows: Iterable[Row], mask: Masker, asked: Collection[int] = ()) -> list[JobState]:
    """Group the queue's rows, one for each stage, into jobs by rising id.

    A job whose rows cannot be parsed is `UNREADABLE`, and harms no other. If a row has no id, so is each of the
    ``asked`` ids that has no row.
    """
    groups: dict[int, list[Row]] = {}
    for row in rows:
        if isinstance(row, dict) and isinstance(row.get("job_id"), int):
            groups.setdefault(row["job_id"], []).append(row)
        else:
            groups |= {job_id: [] for job_id in asked if job_id not in groups}
            asked = ()
    return [_managed_job(job_id, groups[job_id], mask) for job_id in sorted(groups)]


async def parse_managed_jobs_async(rows: list[Row], mask: Masker, asked: Collection[int] = ()) -> list[JobState]:
    """Run `parse_managed_jobs`, in a thread if the table is long, so that a triggerer's loop stays free."""
    if len(rows) > 100:
        return await asyncio.to_thread(parse_managed_jobs, rows, mask, asked)
    return parse_managed_jobs(rows, mask, asked)


def parse_cluster_job(row: Row, exit_codes: Sequence[int] | None = None) -> JobState:
    """Turn a row of a cluster's job table into a job with one stage."""
    status = str(row["status"])
    started, ended = (at if (at := row.get(key)) and at > 0 else None for key in ("start_at", "end_at"))
    stage = Stage(
        index=0,
        name=row["job_name"] or "",
        status=status,
        ended=is_final(status) or ended is not None,
        exit_codes=in_order(exit_codes) if exit_codes else None,
        submitted_at=row["submitted_at"],
        started_at=started,
        ended_at=ended,
        resources=row.get("resources"),
        links=_links(row, Masker()),
    )
    return JobState(
        job_id=row["job_id"],
        name=row["job_name"] or "",
        stages=(stage,),
        owner=Owner.from_metadata(row.get("metadata")),
        user=row.get("user_hash") or row.get("username"),
        user_name=row.get("username"),
        # A job that is never queued stays INIT for a minute, and then becomes FAILED_DRIVER.
        handed_over=status != "INIT" and (status != "FAILED_DRIVER" or started is not None),
    )


def _managed_job(job_id: int, rows: list[Row], mask: Masker) -> JobState:
    first = rows[0] if rows else {}
    try:
        stages = tuple(sorted((_stage(row, mask) for row in rows or [first]), key=lambda stage: stage.index))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        reason = f"its row in the job table cannot be read ({type(error).__name__})."
        stages = (Stage(0, "", UNREADABLE, ended=False, reason=reason),)
    label = Label.parse(first.get("entrypoint"))  # it has the owner too, since an admin policy can drop the metadata
    return JobState(
        job_id=job_id,
        name=str(first.get("job_name") or ""),
        stages=stages,
        owner=Owner.from_metadata(first.get("metadata")) or Owner.from_metadata(label.values if label else None),
        user=first.get("user_hash"),
        workspace=first.get("workspace"),
        pool=first.get("pool"),
        handed_over=first.get("schedule_state") != "INACTIVE",
        # A job that is cancelled before a controller takes it may stay INACTIVE or WAITING for ever.
        cleaning_up=first.get("schedule_state") not in (None, "DONE", "INACTIVE", "WAITING"),
        user_name=first.get("user_name"),
    )


def _stage(row: Row, mask: Masker) -> Stage:
    status = row["status"].strip()
    # A status that a newer server has added counts as live until the scheduler is done with the job.
    ended = is_final(status) or (status not in MANAGED_STATUSES and row.get("schedule_state") == "DONE")
    reason = (row.get("failure_reason") if ended else None) or row.get("details")
    reason = reason and _CLI_ADVICE.sub("", reason)
    codes = _EXIT_CODES.match(row.get("failure_reason") or "") if status in ("FAILED", "FAILED_SETUP") else None
    is_killed = status == "FAILED_SETUP" and f"terminated: {OOM_KILLED}" in (reason or "")  # in SkyPilot's own set-up
    recovered_at = row.get("last_recovered_at") or 0  # -1 before the start, and the end's time after a failed recovery
    interrupted = _is_interrupted(row, status)
    return Stage(
        index=row.get("task_id") or 0,
        name=row.get("task_name") or "",
        status=status,
        ended=ended,
        primary=bool(row.get("is_primary_in_job_group")),
        reason=one_line(mask(reason), 2000) if reason else None,
        exit_codes=in_order(map(int, re.findall(r"-?\d+", codes[1]))) if codes else (KILLED,) if is_killed else None,
        recoveries=row.get("recovery_count") or 0,
        submitted_at=row.get("submitted_at") if _launch_has_begun(row, status) else None,
        started_at=row.get("start_at"),
        ended_at=row.get("end_at"),
        recovered_at=recovered_at if row.get("start_at") and 0 < recovered_at != row.get("end_at") else None,
        infra=None if row.get("infra") == "-" else row.get("infra"),
        resources=row.get("resources"),
        ran=_run_time(row, interrupted),
        worker=row.get("current_cluster_name"),
        id_on_worker=row.get("job_id_on_pool_cluster"),
        interrupted=interrupted or None,
        launch_began_at=_launch_began_at(row),
        links=_links(row, mask),
    )


def _launch_has_begun(row: Row, status: str) -> bool:
    """Return whether a controller has taken a stage up. A skylet does not send ``run_timestamp``, which proves it."""
    if row.get("start_at") or status not in ("PENDING", CANCELLING, CANCELLED):
        return True
    return row.get("schedule_state") not in ("INACTIVE", "WAITING") and row.get("run_timestamp", "") is not None


def _launch_began_at(row: Row) -> float | None:
    """Read ``run_timestamp``, which has no zone, if as UTC it falls between a stage's submission and its start."""
    if not (found := _RUN_TIMESTAMP.fullmatch(row.get("run_timestamp") or "")) or not row.get("submitted_at"):
        return None
    began = calendar.timegm(tuple(map(int, found.groups())))
    return began if row["submitted_at"] < began < (row.get("start_at") or row.get("end_at") or time.time()) else None


def _is_interrupted(row: Row, status: str) -> bool:
    """Return whether a stage has lost its machines, and has not got new ones.

    Between two attempts to recover, it is PENDING. If it is cancelled meanwhile, the only trace is that its last run
    is counted twice, so that it can seem to have run for longer than it has existed.
    """
    if not (start := row.get("start_at")):
        return False
    if status == CANCELLED:
        return bool((row.get("job_duration") or 0) > (row.get("end_at") or start) - start + _EXACT)
    return status in ("PENDING", "STARTING", "RECOVERING")


def _run_time(row: Row, interrupted: bool) -> float | None:
    """Return a stage's ``job_duration``. Unless it is RECOVERING, the server adds the time since its latest start."""
    ran: float | None = row.get("job_duration")
    if ran is None or not interrupted or row["status"] == "RECOVERING":
        return ran
    began = max(row.get("last_recovered_at") or 0, row["start_at"])
    return max(0.0, float(ran - ((row.get("end_at") or time.time()) - began)))


def _links(row: Row, mask: Masker) -> tuple[tuple[str, str], ...]:
    links = row["links"].items() if isinstance(row.get("links"), dict) else ()
    return tuple((str(label), url) for label, url in links if isinstance(url, str) and mask(url) == url)
