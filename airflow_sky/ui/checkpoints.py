"""Reads from the store how old a task's checkpoint is."""

from __future__ import annotations

import asyncio
from typing import NamedTuple

from airflow_sky.jobs.backends.base import BackendRef
from airflow_sky.remote.store_urls import checkpoint_folder
from airflow_sky.store.leftovers import newest_save
from airflow_sky.ui import database, sky
from airflow_sky.ui.cache import Reading
from airflow_sky.ui.store import opened_store, owner_of

_AGE = 15.0
_MOST_STAGES = 50


class LastSave(NamedTuple):
    """What the tab shows of a checkpoint. With no time, there is none."""

    at: float | None = None
    try_number: int = 0
    amount: str = ""


def last_save(ref: BackendRef, task: database.Task, rank: int) -> Reading[LastSave]:
    """Return a rank's last save from the cache."""
    key, files = owner_of(task).key, task.record.files
    assert files is not None

    def read() -> LastSave:
        with opened_store(ref, task) as (store, transfer):
            folder = checkpoint_folder(store, task.key.dag_id, task.key.task_id, key)
            found = newest_save(transfer, folder, rank, min(files.stages, _MOST_STAGES))
        return LastSave(found[1].at, found[1].try_number, found[1].manifest().amount) if found else LastSave()

    return sky.cache.get(("checkpoint", ref.conn_id, key, rank), lambda: asyncio.to_thread(read), _AGE)
