"""The states of a try that runs a job. `machine.py` leads from one to the next."""

from __future__ import annotations

from dataclasses import dataclass

from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.launch.launcher import Launcher, LaunchState
from airflow_sky.jobs.logs.cursor import LogCursor
from airflow_sky.jobs.watch.loop import WatchOptions
from airflow_sky.jobs.watch.outcome import Outcome
from airflow_sky.waiting.events import Event


@dataclass(frozen=True)
class New:
    """Nothing has been read yet. An earlier try may have left a job."""


@dataclass(frozen=True)
class Launching:
    """The try is connected, and has to launch its job or to attach to an earlier one."""

    options: WatchOptions
    launcher: Launcher


@dataclass(frozen=True)
class AwaitedLaunch:
    """A trigger has waited while SkyPilot worked on the launch."""

    options: WatchOptions
    launch: LaunchState
    event: Event


@dataclass(frozen=True)
class HasJobs:
    """The try knows its jobs, and has yet to record them."""

    options: WatchOptions
    handle: JobHandle


@dataclass(frozen=True)
class Watching:
    """The jobs have to be watched, on the worker or by a trigger."""

    options: WatchOptions
    handle: JobHandle
    cursor: LogCursor
    is_slow: bool = False  # the alert for a slow start is due first


@dataclass(frozen=True)
class AwaitedJobs:
    """A trigger has watched the jobs."""

    options: WatchOptions
    handle: JobHandle
    event: Event


@dataclass(frozen=True)
class WindingUp:
    """The jobs have ended, or the task does not wait for them and so has no outcome."""

    handle: JobHandle
    outcome: Outcome | None


State = New | Launching | AwaitedLaunch | HasJobs | Watching | AwaitedJobs | WindingUp
