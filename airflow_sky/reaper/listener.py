"""A listener for the start of Airflow's services. It publishes the deployment's id, and starts the scheduler's sweep.

Every task's process loads this module too, so it imports the rest only in a service.
"""

from __future__ import annotations

import contextlib
import importlib
import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from airflow.listeners import hookimpl

log = logging.getLogger(__name__)

INTERVAL = 30.0


@hookimpl
def on_starting(component: Any) -> None:
    if not hasattr(component, "latest_heartbeat"):  # a task
        return
    # The threads' imports are made here: the scheduler forks, and a child would inherit a lock on half a module.
    from airflow_sky.airflow_api import identity, settings
    from airflow_sky.compat import has_teams
    from airflow_sky.reaper import leftovers
    from airflow_sky.serving import claims

    _load_what_tasks_need()

    def publish() -> None:
        identity.of_database(publish=True)
        if has_teams():
            claims.publish_needs()

    # Not in a thread: in a copy of the database, no task and no trigger may see the original's id.
    _safely(lambda: identity.of_database(publish=True, started=time.time()))
    sweep = leftovers.Leftovers()
    for step in [publish, lambda: sweep.check(component.id)] if settings.cancel_leftovers() else [publish]:
        threading.Thread(target=_repeat, args=(component, step), name="airflow-sky", daemon=True).start()


def _load_what_tasks_need() -> None:
    """Spare each process that the service forks, such as a task of the LocalExecutor, 0.4 s of imports and schemas."""
    from airflow_sky.airflow_api.record import TaskRecord
    from airflow_sky.jobs.stored import schema_of
    from airflow_sky.waiting.events import Ended

    importlib.import_module("airflow_sky.attempt.machine")
    with contextlib.suppress(ImportError):  # anyio loads it at its first use, and does not promise this name
        importlib.import_module("anyio._backends._asyncio")
    for stored in (TaskRecord, Ended):
        schema_of(stored)


def _repeat(job: Any, step: Callable[[], object]) -> None:
    """Take a step at intervals, if the service is a scheduler. It says what it is only after it has started."""
    while True:
        time.sleep(INTERVAL)
        if job.job_type not in (None, "SchedulerJob"):
            return
        _safely(step)


def _safely(step: Callable[[], object]) -> None:
    try:
        step()
    except Exception as error:
        log.warning("airflow-sky could not use Airflow's database, and will try again: %r", error)
