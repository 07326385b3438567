"""Reads from the store what a task's jobs have reported. One listing serves all the trials of a mapped task."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from airflow_sky.remote.curves import History
from airflow_sky.remote.parts import each
from airflow_sky.remote.reporting import Report
from airflow_sky.remote.store_urls import StoreUrl
from airflow_sky.remote.stores import Item
from airflow_sky.remote.transfer import Transfer

T = TypeVar("T")

_FILE = re.compile(r"(-?\d{1,9})/\w+\.json")
_LARGEST = 4_000_000  # bytes. The most points of the most metrics take less.


def joined(reports: Iterable[Report]) -> Report | None:
    """Return a task instance's latest report, with the history that leads to it.

    What came before a clear counts only if the job has resumed from its checkpoint.
    """
    ordered, history = sorted((it for it in reports if it.history), key=lambda it: it.start), History()
    for before, report in itertools.pairwise([*ordered[:1], *ordered]):
        if before.start.generation != report.start.generation and not report.start.has_resumed:
            history = History()
        history.extend(report.history, has_recovered=bool(history) and report.start.stage <= before.start.stage)
    return ordered[-1]._replace(history=history) if ordered else None


def read_report(transfer: Transfer, folder: StoreUrl, map_index: int) -> Report | None:
    """Read one task instance's report."""
    listed = {f"{map_index}/{name}": item for name, item in transfer.list(folder / map_index).items()}
    return _read(transfer, folder, _by_index(listed).get(map_index, {}))


class Trials(Generic[T]):
    """Follows the reports of all of a task's instances in one run. It keeps what ``keep`` makes of each.

    :param only: The one metric to read.
    """

    def __init__(self, folder: StoreUrl, keep: Callable[[Report], T], only: str | None = None) -> None:
        self._folder, self._keep, self._only = folder, keep, only
        self._known: dict[int, tuple[dict[str, Item], T | None]] = {}

    def refresh(self, transfer: Transfer) -> dict[int, T]:
        """Read the files that have changed, and return all by map index."""
        listed = _by_index(transfer.list(self._folder))

        def read(index: int) -> None:
            report = _read(transfer, self._folder, listed[index], self._only)
            self._known[index] = listed[index], self._keep(report) if report else None

        each(read, [index for index, files in listed.items() if self._known.get(index, ({},))[0] != files])
        return {index: kept for index in listed if (kept := self._known[index][1]) is not None}


def _by_index(listed: dict[str, Item]) -> dict[int, dict[str, Item]]:
    files = defaultdict[int, dict[str, Item]](dict)
    for name, item in listed.items():
        if (found := _FILE.fullmatch(name)) and item.size <= _LARGEST:
            files[int(found[1])][name] = item
    return files


def _read(transfer: Transfer, folder: StoreUrl, names: Iterable[str], only: str | None = None) -> Report | None:
    return joined(filter(None, (Report.decode(transfer.read(folder / name) or b"", only) for name in names)))
