"""Reads from the store how old a task's checkpoint is."""

from __future__ import annotations

import asyncio
from dataclasses import replace
from typing import NamedTuple

from airflow_sky.connections.connector import Connector
from airflow_sky.errors import SkyConfigError
from airflow_sky.jobs.backends.base import BackendRef
from airflow_sky.remote.store_urls import checkpoint_folder
from airflow_sky.store.access import StoreAccess, store_errors
from airflow_sky.store.arguments import read_store
from airflow_sky.store.leftovers import newest_save
from airflow_sky.ui import database, sky
from airflow_sky.ui.cache import Reading

_AGE = 15.0
_MOST_STAGES = 50


class LastSave(NamedTuple):
    """What the tab shows of a checkpoint. With no time, there is none."""

    at: float | None = None
    try_number: int = 0
    amount: str = ""


def last_save(ref: BackendRef, task: database.Task, rank: int) -> Reading[LastSave]:
    """Return a rank's last save from the cache. The store is the connection's, and never one that an XCom names."""
    owner, files, given = task.record.owner, task.record.files, task.rendered.get("credentials")
    assert owner is not None
    assert files is not None
    key = replace(owner, **task.key._asdict()).key

    def read() -> LastSave:
        if (url := Connector(ref).store_url()) is None:
            raise SkyConfigError("The connection no longer has a store.")
        folder = checkpoint_folder(store := read_store(url, "The store"), task.key.dag_id, task.key.task_id, key)
        with store_errors("Airflow's API server cannot read the store"):
            transfer = StoreAccess(store, given if isinstance(given, dict) else {}).transfer(folder)
            found = newest_save(transfer, folder, rank, min(files.stages, _MOST_STAGES))
        return LastSave(found[1].at, found[1].try_number, found[1].manifest().amount) if found else LastSave()

    return sky.cache.get(("checkpoint", ref.conn_id, key, rank), lambda: asyncio.to_thread(read), _AGE)
