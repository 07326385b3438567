"""Sends the provider's metrics through Airflow's Stats. Plain StatsD drops tags, so an outcome is part of a name."""

from __future__ import annotations

import logging
from datetime import timedelta
from typing import Any

from airflow_sky import compat
from airflow_sky.client.retry import best_effort, on_retry
from airflow_sky.jobs.account import Account
from airflow_sky.jobs.model import MANAGED_STATUSES

log = logging.getLogger(__name__)


def count_launches(count: int, task: compat.TaskKey | None) -> None:
    """Count jobs that have just been launched."""
    _send("incr", "jobs.launched", count, task)


def count_endings(account: Account, task: compat.TaskKey | None) -> None:
    """Count how a try's jobs ended, and what they used. What is unknown is left out."""
    for job, sent_at in ((it.job, it.sent_at) for it in account.jobs):
        status = job.status if job.status in (*MANAGED_STATUSES, "FAILED_DRIVER") else "other"
        _send("incr", f"jobs.ended.{status.lower()}", 1, task)
        _send("incr", "jobs.recoveries", job.recoveries, task)
        if (waited := job.queue_time(sent_at)) is not None:
            _send("timing", "jobs.queue_time", timedelta(seconds=waited), task)
        if job.started:
            _send("timing", "jobs.run_time", timedelta(seconds=job.run_time), task)
    _send("incr", "jobs.accelerator_seconds", account.cost.accelerator_seconds, task)
    _send("incr", "jobs.cost", account.cost.dollars, task)


def count_reaped(count: int, task: compat.TaskKey) -> None:
    """Count jobs that the reaper has cancelled."""
    _send("incr", "jobs.reaped", count, task)


def count_retried_calls() -> None:
    """Count each call that this process repeats from now on."""
    on_retry.add(_count_retried_call)


def _count_retried_call() -> None:
    _send("incr", "calls.retried", 1, None)


def _send(method: str, name: str, value: Any, task: compat.TaskKey | None) -> None:
    if method == "incr" and not value:
        return
    tags = {"dag_id": task.dag_id, "task_id": task.task_id} if task else {}
    with best_effort(log, f"The metric skypilot.{name} could not be sent."):  # a metric never decides a task
        getattr(compat.stats(), method)(f"skypilot.{name}", value, tags=tags)
