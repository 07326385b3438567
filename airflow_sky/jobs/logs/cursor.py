"""Numbers the attempts of a job's stages. Each attempt starts a new log."""

from __future__ import annotations

from airflow_sky.jobs.model import JobState, Stage

# It is stored in XCom. For each "<job id>/<stage index>": [the attempt, the job's own lines shown, other lines shown
# since then]. Noise from a broken link appears in one read and not in the next. Counted apart, it cannot hide a line
# of the job's. For the same key with "@" added: [recoveries, when the attempt began or 0, uncounted recoveries].
# For "#": [the characters shown].
LogCursor = dict[str, list[float]]


def stage_key(job: JobState, stage: Stage) -> str:
    """Return the key of a job's stage in a `LogCursor`."""
    return f"{job.job_id}/{stage.index}"


def recoveries_in(cursor: LogCursor) -> float:
    """Count the recoveries that `attempt_of` has noted."""
    return sum(noted[0] + noted[2] for key, noted in cursor.items() if key.endswith("@"))


def attempt_of(job: JobState, stage: Stage, cursor: LogCursor) -> int:
    """Return the number of the stage's latest attempt, and note in ``cursor`` what that rests on.

    SkyPilot does not count a recovery that its own trouble has caused. Then only the attempt's start time changes,
    which a controller's skylet does not report.
    """
    key = f"{stage_key(job, stage)}@"
    recoveries, began, uncounted = cursor.get(key) or (stage.recoveries, 0, 0)
    if stage.recoveries > recoveries:
        recoveries, began = stage.recoveries, 0
    if stage.recoveries == recoveries and stage.recovered_at and stage.recovered_at > began:
        began, uncounted = stage.recovered_at, uncounted + bool(began)
    cursor[key] = [recoveries, began, uncounted]
    return int(stage.recoveries + uncounted)
