"""Finds what a job that has not succeeded has left in the store: partial outputs, and a checkpoint."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Iterator

from airflow_sky.airflow_api.record import FilesRecord
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.remote.checkpoints import Checkpoints, Save, age
from airflow_sky.remote.store_urls import StoreUrl, partial_folder
from airflow_sky.remote.transfer import Transfer
from airflow_sky.store.access import StoreAccess
from airflow_sky.store.outputs import folder_of, place_of

_MOST_RANKS = 8


def newest_save(transfer: Transfer, folder: StoreUrl, rank: int, stages: int) -> tuple[Checkpoints, Save] | None:
    """Return a rank's last save, of whichever stage, and where it is kept."""
    stores = (Checkpoints(transfer, folder, rank, stage) for stage in range(stages))
    return max(((it, save) for it in stores if (save := it.newest())), key=lambda it: it[1].at, default=None)


def what_is_left(files: FilesRecord, handle: JobHandle, access: StoreAccess) -> list[str]:
    """Return sentences for a task's error. The worker need not reach the store, and then says only where to look."""
    ranks = range(min(len(handle.job_ids), _MOST_RANKS))
    partial = [partial_folder(folder_of(files, handle), rank) for rank in ranks] if files.outputs else []
    with contextlib.suppress(Exception):
        return list(itertools.chain(_partial(partial, access), _checkpoint(files, access)))
    return [f"If it could save anything of its outputs, that is at {it}." for it in partial[:1]]


def _partial(folders: list[StoreUrl], access: StoreAccess) -> Iterator[str]:
    if found := [str(it) for it in folders if access.transfer(it).list(it)]:
        yield f"What there is of its outputs is at {', '.join(found)}. `airflow-sky get` downloads it."


def _checkpoint(files: FilesRecord, access: StoreAccess) -> Iterator[str]:
    if files.checkpoint:
        folder = place_of(files.checkpoint[1])
        found = newest_save(access.transfer(folder), folder, 0, files.stages)
        yield f"Its last checkpoint is from {age(time.time() - found[1].at)}." if found else "It has no checkpoint."
