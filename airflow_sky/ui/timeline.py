"""When each stage of a job was pending, starting, running and recovering."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timezone

from airflow_sky.client.rest import Row
from airflow_sky.jobs.model import RUNNING, JobState, Stage
from airflow_sky.jobs.snapshot import JobSnapshot

PHASES = PENDING, STARTING, RUNS, RECOVERING = "pending", "starting", "running", "recovering"


@dataclass(frozen=True)
class Span:
    """A stretch of time that a stage spent in one phase."""

    phase: str
    start: float
    end: float


@dataclass(frozen=True)
class Lane:
    """One stage's row in the timeline."""

    stage: Stage
    spans: list[Span]
    lumped: bool  # the server kept no times for its recoveries, so they are drawn as one

    @property
    def totals(self) -> dict[str, float]:
        """The seconds spent in each phase."""
        drawn = [phase for phase in PHASES if any(span.phase == phase for span in self.spans)]
        return {phase: sum(it.end - it.start for it in self.spans if it.phase == phase) for phase in drawn}


@dataclass(frozen=True)
class Timeline:
    """The lanes of a job's stages, on one time axis."""

    lanes: list[Lane]
    start: float
    end: float

    def percent(self, moment: float) -> float:
        """Return where a moment lies on the time axis, from 0 to 100."""
        return 100 * (moment - self.start) / (self.end - self.start)


def timeline(job: JobState, created: float | None, events: Sequence[Row], now: float) -> Timeline | None:
    """Build a job's timeline, or return None if there is nothing to draw."""
    lanes = [_lane(stage, created, events, now) for stage in job.stages]
    spans = [span for lane in lanes for span in lane.spans]
    return Timeline(lanes, min(it.start for it in spans), max(it.end for it in spans)) if spans else None


def recorded_events(seen: JobSnapshot | None) -> list[Row]:
    """Return the events that a task has recorded of its job, as SkyPilot gives them."""
    return [dict(zip(("task_id", "new_status", "timestamp"), it, strict=True)) for it in (seen.events if seen else ())]


def _lane(stage: Stage, created: float | None, events: Sequence[Row], now: float) -> Lane:
    end = stage.ended_at or (None if stage.ended else now)
    changes = _recoveries(stage, events)
    lumped = not changes and stage.ran is not None and bool(stage.recoveries or stage.interrupted)
    if lumped and stage.started_at:
        changes = [(stage.started_at + stage.run_time, RECOVERING)]
        if stage.recovered_at and end and not stage.interrupted:  # the last run's start is known
            waited = max(0.0, end - stage.started_at - stage.run_time)
            changes = [(max(stage.started_at, stage.recovered_at - waited), RECOVERING), (stage.recovered_at, RUNS)]
        lumped = stage.recoveries + bool(stage.interrupted) > 1 or not (stage.recovered_at or stage.interrupted)
    launched = stage.launch_began_at or stage.submitted_at
    marks = [(created, PENDING), (launched, STARTING), (stage.started_at, RUNS), *changes, (end, "")]
    known = [(moment, phase) for moment, phase in marks if moment]
    spans = [Span(phase, start, stop) for (start, phase), (stop, _) in itertools.pairwise(known) if stop > start]
    return Lane(stage, spans, lumped)


def _recoveries(stage: Stage, events: Sequence[Row]) -> list[tuple[float, str]]:
    """Return when a stage began and ended each recovery.

    An event's time may lack its zone, so the first RUNNING is laid on the stage's start and the rest follow.
    """
    phases = {RUNNING: RUNS, "RECOVERING": RECOVERING}
    own = (it for it in events if it.get("task_id") in (None, stage.index) and it.get("new_status") in phases)
    timed = sorted((moment, phases[it["new_status"]]) for it in own if (moment := _seconds(it.get("timestamp"))))
    changes = [next(same) for _, same in itertools.groupby(timed, key=lambda change: change[1])]
    changes = list(itertools.dropwhile(lambda change: change[1] != RUNS, changes))
    if not changes or not stage.started_at:
        return []
    shifted = [(moment - changes[0][0] + stage.started_at, phase) for moment, phase in changes[1:]]
    return [change for change in shifted if not stage.ended_at or change[0] < stage.ended_at]


def _seconds(text: object) -> float | None:
    try:
        moment = datetime.fromisoformat(str(text).replace("Z", "+00:00"))
    except ValueError:
        return None
    return (moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)).timestamp()
