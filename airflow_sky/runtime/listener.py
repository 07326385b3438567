"""A listener for tasks that end while none of our code runs: a killed last try, or a task marked between two tries.

It is called in the scheduler and the API server, which must not wait, and which fork. So it only takes note. Later a
thread looks for jobs that have not been seen to end, and leaves them to a process of its own.
"""

from __future__ import annotations

import json
import logging
import os
import subprocess
import sys
import threading
import time
from typing import Any

from airflow.listeners import hookimpl

from airflow_sky.compat import TaskKey
from airflow_sky.compat.state import Database, as_dict
from airflow_sky.runtime import settings
from airflow_sky.runtime.xcom_keys import RECORD_KEY

log = logging.getLogger(__name__)

_GRACE = 30.0  # for Airflow to store the state, and for a task that is still alive to cancel its own job
_UNDER_WAY = ("running", "deferred", "scheduled", "queued", "up_for_retry")
_LONGEST_RUN = 4 * 3600.0
_runs: set[tuple[str, str]] = set()
_lock = threading.Lock()


@hookimpl
def on_task_instance_failed(task_instance: Any) -> None:
    _note(task_instance)


@hookimpl
def on_task_instance_success(task_instance: Any) -> None:
    _note(task_instance)


@hookimpl(optionalhook=True)
def on_task_instance_skipped(task_instance: Any) -> None:
    _note(task_instance)


@hookimpl
def on_dag_run_failed(dag_run: Any) -> None:
    _note(dag_run)


@hookimpl
def on_dag_run_success(dag_run: Any, msg: str) -> None:
    if msg != "success":  # which is the scheduler's word, and not a person's
        _note(dag_run)


def _note(row: Any) -> None:
    if not hasattr(row, "__table__"):  # in a task's own process, which has dealt with its job
        return
    if settings.cancel_leftovers():
        with _lock:
            if not _runs:
                timer = threading.Timer(_GRACE, _sweep)
                timer.daemon = True
                timer.start()
            _runs.add((row.dag_id, row.run_id))


def _sweep() -> None:
    with _lock:
        runs = sorted(_runs)
        _runs.clear()
    time.sleep(_GRACE / 3)  # the latest has only just been noted
    try:
        if tasks := [task for run in runs for task in _unconcluded(*run)]:
            command = [sys.executable, "-m", "airflow_sky.cli._leftovers"]
            text = json.dumps(tasks)
            subprocess.run(command, input=text, text=True, timeout=_LONGEST_RUN, check=True, start_new_session=True)
    except Exception as error:
        log.warning("SkyPilot jobs of tasks that have ended may be left to the reaper: %r", error)


def _unconcluded(dag_id: str, run_id: str) -> list[TaskKey]:
    """List a run's tasks that are over, and have a record of a launch but none of its end.

    The records are not decoded, because that would load the whole provider into the scheduler.
    """
    from airflow.models.xcom import XComModel
    from airflow.utils.session import create_session

    with create_session() as session:
        columns = XComModel.task_id, XComModel.map_index, XComModel.value
        rows = session.query(*columns).filter_by(dag_id=dag_id, run_id=run_id, key=RECORD_KEY).all()
    records = {TaskKey(dag_id, run_id, task_id, index): as_dict(value) for task_id, index, value in rows}
    tasks = [task for task, it in records.items() if as_dict(it.get("owner")).get("waited") and "ending" not in it]
    return [task for task in tasks if Database().task_state(task) not in _UNDER_WAY]


def _forget() -> None:
    global _lock
    _lock = threading.Lock()
    _runs.clear()


os.register_at_fork(after_in_child=_forget)
