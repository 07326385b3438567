"""Downloads a try's outputs, its partial outputs or its checkpoint, and removes its checkpoints."""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn, TransferSpeedColumn

from airflow_sky.client.retry import Log
from airflow_sky.compat import ENDED_STATES
from airflow_sky.debug.past_try import PastTry
from airflow_sky.errors import SkyConfigError, SkyNotFoundError
from airflow_sky.remote.checkpoints import Checkpoints, Save, remove_all
from airflow_sky.remote.folders import remove
from airflow_sky.remote.store_urls import StoreUrl, partial_folder
from airflow_sky.remote.transfer import Damaged, Manifest, Transfer, TransferError
from airflow_sky.store.access import StoreAccess
from airflow_sky.store.leftovers import newest_save
from airflow_sky.store.outputs import folder_of, place_of

CHECKPOINT = "checkpoint"


class Download(NamedTuple):
    """A file or a folder in the store."""

    name: str
    transfer: Transfer
    manifest: Manifest
    fetch: Callable[[Path], object]

    @classmethod
    def of(cls, name: str, place: StoreUrl, access: StoreAccess, digest: str | None = None) -> Download:
        transfer = access.transfer(place)
        return cls(name, transfer, transfer.describe(place, digest), lambda path: transfer.fetch(place, path, digest))

    @classmethod
    def of_saves(cls, store: Checkpoints, saves: list[Save], log: Log) -> Download:
        """Stands for the first of the saves that is whole."""

        def fetch(path: Path) -> None:
            for save in saves[:-1]:
                try:
                    return store.fetch(save, 0, path)
                except Damaged as error:
                    log.warning("A checkpoint is passed over for the one before it, as %s.", error)
                    remove(path)
            store.fetch(saves[-1], 0, path)

        return cls(CHECKPOINT, store.transfer, saves[0].manifest(), fetch)

    def to(self, path: Path) -> None:
        """Download it with a progress bar. Nothing is at the path until it is whole."""
        if os.path.lexists(path):
            raise SkyConfigError(f"There is already something at {path}.")
        path.parent.mkdir(parents=True, exist_ok=True)
        title = TextColumn("{task.description}", markup=False)
        columns = title, BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
        with (
            Progress(*columns, console=Console(stderr=True)) as bar,
            tempfile.TemporaryDirectory(dir=path.parent) as draft,
        ):
            line = bar.add_task(self.name, total=sum(it.size for it in self.manifest.files.values()))
            self.transfer.on_download = functools.partial(bar.advance, line)
            self.fetch(Path(draft, "whole"))
            Path(draft, "whole").rename(path)


def downloads_of(past: PastTry, name: str | None, rank: int | None, log: Log) -> list[Download]:
    """List what a name stands for: an output, else the checkpoint, else a partial output. No name means all of them."""
    files, access = past.record.files, past.access(log)
    names = list(dict.fromkeys([*files.outputs, *([CHECKPOINT] if files.checkpoint else ())])) if files else []
    if not names or (name is not None and name not in names):
        has = f"It has: {', '.join(names)}." if names else "It declares no `outputs` and no `checkpoint`."
        raise SkyNotFoundError(f"Task {past} has {f'no output {name}' if name else 'no files'}. {has}")
    found = [it for one in ([name] if name else names) for it in _downloads_named(past, one, rank, access, log)]
    if not found:
        raise SkyNotFoundError(f"The store has nothing of {name or 'the files'} of {past}, which is {past.state}.")
    return found


def forget_checkpoints(past: PastTry, log: Log) -> int:
    """Remove the checkpoints of a task that has ended, and return their size."""
    if not (past.record.files and past.record.files.checkpoint):
        raise SkyConfigError(f"Task {past} has no `checkpoint`.")
    if past.state not in ENDED_STATES:
        raise SkyConfigError(f"Task {past} is {past.state}, and its job may be saving. Mark it failed first.")
    folder = place_of(past.record.files.checkpoint[1])
    if not folder.key.rpartition("/")[2].startswith("checkpoints-"):
        raise TransferError(f"{folder} is no folder of checkpoints")
    return remove_all(past.access(log).transfer(folder), folder)


def _downloads_named(past: PastTry, name: str, chosen: int | None, access: StoreAccess, log: Log) -> Iterator[Download]:
    files, handle = past.record.files, past.record.handle
    assert files is not None
    if files.cached_from:
        urls = past.airflow.xcom(past.key, f"outputs.{name}") or []
        for rank, url in enumerate([urls] if isinstance(urls, str) else urls):
            if chosen in (None, rank):
                yield Download.of(f"{rank}/{name}" if files.by_rank else name, place_of(url), access)
        return
    launch = folder_of(files, handle) if handle else None  # a try that could not launch has its checkpoint all the same
    saves = place_of(files.checkpoint[1]) if files.checkpoint and name == CHECKPOINT else None
    if not (place := launch or saves):
        return
    for rank in range(len(handle.job_ids) if handle else 1) if chosen is None else [past.rank(chosen)]:
        transfer, top = access.transfer(place), f"{rank}/" if files.by_rank else ""
        if launch and name in files.outputs and transfer.manifest(launch / rank / name):
            yield Download.of(top + name, launch / rank / name, access)
        elif saves and (found := newest_save(transfer, saves, rank, files.stages)):
            line = [it for it in found[0].saves().values() if it and it.line == found[1].line]
            yield Download.of_saves(found[0], line, log)._replace(name=top + name)
        elif launch:
            partial = partial_folder(launch, rank)
            for one in sorted({it.partition("/")[0] for it in transfer.list(partial)}):
                if one.partition(".")[0] == name:
                    yield Download.of(f"{top}{one}.partial", partial / one, access)
            # An output that could not be saved whole has its other files where it would have been.
            if name in files.outputs and (rest := transfer.listing(launch / rank / name)).files:
                fetch = functools.partial(transfer.fetch_files, rest, source_of=(launch / rank / name).__truediv__)
                yield Download(f"{top}{name}.partial", transfer, rest, fetch)
