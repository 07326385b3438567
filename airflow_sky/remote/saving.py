"""Saves what all of a job's nodes have made, once.

Each launch has a folder of its own, so only the starts of one job can meet there. A start uploads while it has the
turn, and then writes the stage's record, which cannot be replaced. Manifests and the result follow from that record,
so they are all of one start, and a later start has nothing left to change.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
import uuid
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, NamedTuple

from .made import Made
from .store_urls import StoreUrl, manifest_file, of_node
from .stores import Taken
from .transfer import Manifest, Transfer, TransferError
from .turns import Node, Turn, TurnLost

_MOST_NAMED = 20
_LONGEST_ROLL_CALL = 900  # seconds, in which the node of rank 0 may first have to install a library


class Record(NamedTuple):
    """How a stage's save has ended."""

    outputs: dict[str, Any]  # the manifest of each that is whole, also those of earlier stages
    failed: dict[str, list[str]]  # what is wrong with each that is not
    missing: list[str]
    result: list[str | None]  # its text, or None if none was printed. It is empty if the store may not have it.
    start: str


class Stage(NamedTuple):
    folder: StoreUrl  # that of its launch and its rank
    try_number: int
    number: int = 0
    is_last: bool = True


class Saving:
    """One node's part in saving a stage's outputs."""

    def __init__(self, transfer: Transfer, stage: Stage, node: Node) -> None:
        self._transfer, self._stage, self._folder, self._node = transfer, stage, stage.folder, node
        self.start = uuid.uuid4().hex

    def rehearse(self, small_file: Path) -> None:
        """Make each kind of call that a save makes, and raise if the store refuses one."""
        folder, transfer = self._folder / f"check.{self.start}", self._transfer
        try:
            with _trying("writing a file"):
                transfer.write(folder / "whole", b"1", once=True)
            with _trying("uploading a file in parts"):
                transfer.upload(small_file, folder / "parts")
            with _trying("listing and reading files"):
                if transfer.lacks(folder, {"whole": 1, "parts": small_file.stat().st_size}):
                    raise TransferError(f"{folder} does not list what was written to it")
                transfer.read(folder / "whole")
        except TransferError as error:
            with contextlib.suppress(TransferError):
                if not error.may_pass:
                    transfer.remove(folder)
            raise
        with _trying("deleting a file"):
            transfer.remove(folder)
        if self._node.of > 1:
            self._call_the_roll()

    def _call_the_roll(self) -> None:
        """Make sure that this node sees what the node of rank 0 writes. At the save they would wait for ever."""
        sign, give_up_at = self._folder / f"nodes.{self._node.start}", time.monotonic() + _LONGEST_ROLL_CALL
        if not self._node.rank:
            self._transfer.write(sign, b"")
        while self._transfer.read(sign) is None:
            if time.monotonic() > give_up_at:
                raise TransferError(f"this node does not see {sign}. All nodes must have the same store")
            time.sleep(0.5)

    def record(self, stage: int | None = None) -> Record | None:
        """Return the record that some start of this stage, or of another, has written."""
        content = self._transfer.read(self._record_file(stage))
        return Record(*json.loads(content)) if content else None

    def save(self, paths: Mapping[str, Path], since: float, result: list[str | None]) -> Record | None:
        """Save the outputs, unless another start has. Only the node of rank 0 gets a record.

        :param paths: By name. Those that count are the ones that the node of rank 0 names.
        :param since: When the program started.
        """

        def in_a_turn() -> Record | None:
            turn = Turn(self._transfer, self._folder / f"saving.{self._stage.number}", self._node, self.record)
            with turn.taken():
                return self._save(turn, paths, since, result)

        if self._node.rank:
            self._take_part(in_a_turn)
            return None
        record = None
        while not record:
            with contextlib.suppress(TurnLost):
                record = self.record() or in_a_turn()
        return self._published(record) if self._stage.is_last or record.failed else record

    def _take_part(self, in_a_turn: Callable[[], object]) -> None:
        """Follow the node of rank 0. Waiting for it outlasts an outage, so that comes before a look at the record."""
        while True:
            try:
                in_a_turn()
                return
            except TurnLost:
                if self.record():
                    return

    def _save(self, turn: Turn, paths: Mapping[str, Path], since: float, result: list[str | None]) -> Record | None:
        others = [None] * (self._node.of - 1)
        # Until all programs have ended, one may still write to another's disk.
        names = turn.meet(None, lambda nodes: [list(paths)] * len(nodes))
        there = {name for name, path in paths.items() if os.path.isfile(path) or os.path.isdir(path)}
        made = {name: Made(paths[name], since) for name in names if name in there}
        offer = {name: it.offer(with_checksums=bool(others)) for name, it in made.items()}
        share = turn.meet(offer, lambda offers: self._make_room(turn, share_out(offers)))
        sent = {
            name: {**made[source].send(self._transfer, self._folder / name, files, turn.hold), "folders": folders}
            for name, (source, files, folders) in share.items()
        }
        record: Record | None = turn.meet(sent, lambda each: [self._conclude(turn, names, each, result), *others])
        return record

    def _make_room(self, turn: Turn, shares: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Remove what an interrupted start or an earlier stage has left where outputs are about to go."""
        for name in {name for share in shares for name in share}:
            if self._transfer.read(manifest_file(self._folder / name)) is not None:
                raise TransferError(f"{self._folder / name} has been published, and is never replaced")
            self._transfer.remove(self._folder / name, turn.hold)
        return shares

    def _conclude(self, turn: Turn, names: list[str], sent: list[dict[str, Any]], result: list[str | None]) -> Record:
        remade = {name.partition(".")[0] for node in sent for name in node}
        earlier = filter(None, map(self.record, reversed(range(self._stage.number))))
        kept = next((it.outputs for it in earlier), {})
        outputs, failed = {name: it for name, it in kept.items() if name.partition(".")[0] not in remade}, {}
        for name in dict.fromkeys(name for node in sent for name in node):
            parts = [node[name] for node in sent if name in node]
            flaws, notes, folders = (
                [it for part in parts for it in part[key]] for key in ("flaws", "notes", "folders")
            )
            for rank, node in enumerate(sent):
                if clashing := node.get(of_node(name, rank), {}).get("files"):
                    which, there = ", ".join(_some([it or "it" for it in clashing])), self._folder / of_node(name, rank)
                    notes.append(f"node {rank} has other content for {which}. That is saved to {there}")
            files = {it: file for part in parts for it, file in part["files"].items()}
            if flaws:
                failed[name] = _some(flaws)
            else:
                outputs[name] = Manifest(files, folders, self._stage.try_number, _some(notes)).encode()
        missing = [it for it in names if self._stage.is_last and it not in outputs and it not in failed]
        record = Record(outputs, failed, missing, result, self.start)
        if outputs:  # otherwise there is nothing that another start could spoil
            with contextlib.suppress(Taken):
                self._transfer.write(self._record_file(), json.dumps(record).encode(), once=True, hold=turn.hold)
            if getattr(self.record(), "start", None) != self.start:
                raise TransferError(f"another start of this job has written to {self._folder} at the same time")
        return record

    def _published(self, record: Record) -> Record:
        outputs, failed = dict(record.outputs), dict(record.failed)
        for name, manifest in record.outputs.items():
            try:
                self._transfer.publish(self._folder / name, Manifest.decode(manifest))
            except TransferError as error:
                if error.may_pass:
                    raise
                failed[name] = [str(error)]
                del outputs[name]
        return record._replace(outputs=outputs, failed=failed)

    def _record_file(self, stage: int | None = None) -> StoreUrl:
        return self._folder / f"saved.{self._stage.number if stage is None else stage}.json"


def save_alone(transfer: Transfer, folder: StoreUrl, paths: Mapping[str, Path], try_number: int = 1) -> None:
    """Save outputs as a job with one node and one stage does, and raise unless all are saved."""
    record = Saving(transfer, Stage(folder, try_number), Node()).save(paths, 0, [None])
    if record and (record.failed or record.missing):
        raise TransferError(f"not every output could be saved: {record.failed or record.missing}")


def share_out(offers: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Decide which node uploads what. For each, return its source, its files and its empty folders, by output.

    Nodes that have the same file take turns. If they have other content under one name, the lowest rank's gets that
    name, and each other one goes to an output of that node's own.
    """
    shares: list[dict[str, Any]] = [{name: (name, [], []) for name in offer} for offer in offers]
    for name in {name for offer in offers for name in offer}:
        nodes = {rank: offer[name] for rank, offer in enumerate(offers) if name in offer}
        holders: dict[str, list[int]] = {}
        folders: set[str] = set()
        for rank, (files, _) in nodes.items():
            for file, checksum in files.items():
                if file in holders and nodes[holders[file][0]][0][file] == checksum:
                    holders[file].append(rank)
                elif file in holders or file in folders or any(it in holders for it in _parents(file)):
                    shares[rank].setdefault(of_node(name, rank), (name, [], []))[1].append(file)
                else:
                    holders[file] = [rank]
                    folders.update(_parents(file))
        for at, (file, ranks) in enumerate(holders.items()):
            shares[ranks[at % len(ranks)]][name][1].append(file)
        empty = {it for _, own in nodes.values() for it in own if holders.keys().isdisjoint((it, *_parents(it)))}
        shares[min(nodes)][name][2].extend(sorted(empty - folders - {it for one in empty for it in _parents(one)}))
    return shares


def _parents(name: str) -> list[str]:
    return ["", *(name[:at] for at, letter in enumerate(name) if letter == "/")] if name else []


def _some(texts: list[str]) -> list[str]:
    texts = sorted(set(texts))
    return texts[:_MOST_NAMED] + [f"and {len(texts) - _MOST_NAMED:,} more"] * (len(texts) > _MOST_NAMED)


@contextlib.contextmanager
def _trying(what: str) -> Iterator[None]:
    try:
        yield
    except TransferError as error:
        raise TransferError(f"{what} has failed: {error}", error.may_pass) from None
