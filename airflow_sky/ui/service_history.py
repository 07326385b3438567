"""Reads a service's versions for its task's tab, as far as a viewer may see them."""

from __future__ import annotations

import asyncio
import logging
from dataclasses import replace
from typing import NamedTuple

from airflow_sky.client.masking import Masker
from airflow_sky.compat import TaskKey
from airflow_sky.compat.state import Database
from airflow_sky.connections.connector import Connector
from airflow_sky.jobs.backends.base import BackendRef
from airflow_sky.serving.history import Entry, read_history
from airflow_sky.ui import sky
from airflow_sky.ui.access import Viewer
from airflow_sky.ui.cache import Reading

log = logging.getLogger(__name__)

_AGE, _MOST_SHOWN = 5.0, 30


class PastVersion(NamedTuple):
    entry: Entry
    task: TaskKey | None
    is_kept: bool  # whether it can be brought back


def past_versions(ref: BackendRef, service: str, viewer: Viewer) -> Reading[list[PastVersion]]:
    """Return from the cache a service's versions, newest first. Of another DAG's, only the status may be shown."""

    def read() -> list[PastVersion]:
        known = read_history(Database(), service, Connector(ref).api_client(log, Masker()).server.url)
        kept, newest = known.restorable(), known.entries[: -_MOST_SHOWN - 1 : -1]
        return [PastVersion(it, TaskKey(*it.task) if it.task else None, it.version in kept) for it in newest]

    def visible(it: PastVersion) -> PastVersion:
        task = it.task if it.task and viewer.sees_tasks(it.task.dag_id) else None
        inputs = it.entry.inputs if task and viewer.sees_xcoms(task.dag_id) else {}
        reason = it.entry.reason if task and viewer.sees_logs(task.dag_id) else None
        return PastVersion(replace(it.entry, inputs=inputs, reason=reason), task, it.is_kept)

    reading = sky.cache.get(("history", ref.conn_id, service), lambda: asyncio.to_thread(read), _AGE)
    return replace(reading, value=list(map(visible, reading.value or ())))
