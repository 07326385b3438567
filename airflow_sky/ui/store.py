"""Opens a task's store for the pages. It is the connection's, and never one that an XCom names."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from airflow_sky.connections.connector import Connector
from airflow_sky.errors import SkyConfigError
from airflow_sky.jobs.backends.base import BackendRef
from airflow_sky.jobs.owner import Owner
from airflow_sky.remote.store_urls import StoreUrl
from airflow_sky.remote.transfer import Transfer
from airflow_sky.store.access import StoreAccess, store_errors
from airflow_sky.store.arguments import read_store
from airflow_sky.ui import database


@contextmanager
def opened_store(ref: BackendRef, task: database.Task) -> Iterator[tuple[StoreUrl, Transfer]]:
    """Give the store and its calls for a block, which is not for a request's own thread."""
    if (url := Connector(ref).store_url()) is None:
        raise SkyConfigError("The connection no longer has a store.")
    store, given = read_store(url, "The store"), task.rendered.get("credentials")
    with store_errors("Airflow's API server cannot read the store"):
        yield store, StoreAccess(store, given if isinstance(given, dict) else {}).transfer(store)


def owner_of(task: database.Task) -> Owner:
    """Return the owner in a task's record, which can stand for no other task."""
    assert task.record.owner is not None
    return replace(task.record.owner, **task.key._asdict())
