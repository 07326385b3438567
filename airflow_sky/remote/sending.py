"""Uploads one node's part of a save, while the program goes on and may write the next one."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import uuid
from pathlib import Path
from typing import Callable, Iterable

from .checkpoints import Kept
from .folders import make_folder, remove
from .made import sha256_of, upload_file
from .parts import BLOCK, PART, each
from .resuming import Start
from .settling import Entry, State, scan, writers_of
from .store_urls import StoreUrl
from .transfer import Hold, Transfer, TransferError

_COPY = ".copy"
_SAMPLE = 1 << 16
_WRITTEN_BY_LINE = (".jsonl", ".csv", ".tsv")


class Overwritten(Exception):
    """The program has begun its next save before this one was safe."""


class Sender:
    """Sends the files that the store does not have yet.

    A large file is held by a hard link, which outlasts a rename and a removal. Once the program has overwritten such a
    file during its upload, files are copied aside first, if the disk has room.
    """

    def __init__(
        self, transfer: Transfer, files: StoreUrl, node: int, root: Path, aside: Path, start: Start, hold: Hold
    ) -> None:
        self._transfer, self._files, self._node, self._hold = transfer, files, node, hold
        self._root, self._aside, self._copies = root, aside, False
        self._borrowed = {name: it for name, it in start.state.items() if name not in start.own}  # from other nodes
        self._sent = {start.state[name]: it for name, it in start.own.items() if it.content and name in start.state}

    def send(self, state: State, is_log: Callable[[str], bool]) -> tuple[dict[str, Kept], int]:
        """Return this node's entries for a state that the folder has now, and how many bytes that has taken."""
        own = {name: it for name, it in state.items() if self._borrowed.get(name) != it}
        files = {name: it for name, it in own.items() if it.inode}
        new = {it: name for name, it in files.items() if it not in self._sent}
        amounts: list[int] = []

        def upload(entry: Entry) -> None:
            path = held[entry]
            try:
                size, sample = path.stat().st_size, _sample_of(path)
                alike = known.get((size, sample))
                if alike is None or alike.sha256 != sha256_of(path):
                    content = f"{self._node}/{uuid.uuid4().hex}"
                    file = upload_file(self._transfer, path, self._files / content, self._hold)
                    alike = Kept(file.size, content=content, sha256=file.checksum, sample=sample)
                    amounts.append(file.size)
            finally:
                if path.suffix != _COPY or path.parent != self._aside:
                    self._check(entry, path)
            self._sent[entry] = alike

        try:
            held = self._hold_on_to(new, state, is_log)
            self._forget_what_is_gone()
            known = {(it.size, it.sample): it for it in self._sent.values()}
            each(upload, held)
        finally:
            remove(self._aside)
        if not all(it in self._sent for it in files.values()):
            raise TransferError("a file of the last save has gone from the store, and has to be sent again")
        self._sent = {entry: self._sent[entry] for entry in files.values()}
        return {name: _marked(self._sent.get(it, Kept()), it) for name, it in own.items()}, sum(amounts)

    def sweep(self, in_use: Iterable[str]) -> None:
        """Remove what this node, or its forerunner in an earlier start, has uploaded and nothing needs."""
        wanted = {*in_use, *(it.content for it in self._sent.values())}
        unused = [it for it in self._transfer.list(self._files / self._node) if f"{self._node}/{it}" not in wanted]
        each(lambda name: self._transfer.remove_file(self._files / self._node / name, self._hold), unused)

    def _forget_what_is_gone(self) -> None:
        """An expiry rule can take a file that has not changed for long."""
        own = f"{self._node}/"
        sizes = {it.content[len(own) :]: it.size for it in self._sent.values() if it.content.startswith(own)}
        gone = {own + it for it in self._transfer.lacks(self._files / self._node, sizes)} if sizes else set()
        self._sent = {entry: it for entry, it in self._sent.items() if it.content not in gone}

    def _hold_on_to(self, new: dict[Entry, str], state: State, is_log: Callable[[str], bool]) -> dict[Entry, Path]:
        """Return a path for each file that the program will not take away, if the folder is still in this state."""
        make_folder(self._aside)
        room, held = shutil.disk_usage(self._aside).free // 4, {}
        for at, (entry, name) in enumerate(sorted(new.items(), key=lambda it: it[0].size)):
            source, copy = self._root / name, self._aside / f"{at}{_COPY}"
            try:
                if is_log(name):
                    held[entry] = _copy_log(self._root, name, copy, entry.size)
                elif (self._copies or entry.size <= PART) and entry.size <= room:
                    held[entry], room = shutil.copyfile(source, copy), room - entry.size
                else:
                    held[entry] = _linked(source, self._aside / str(at))
            except FileNotFoundError:
                raise Overwritten from None
        if not all(is_log(name) for name, _ in state.items() ^ scan(self._root).items()):
            raise Overwritten
        return held

    def _check(self, entry: Entry, path: Path) -> None:
        status = path.stat() if path.exists() else None
        if status is None or (status.st_size, status.st_mtime_ns) != entry[:2]:
            self._copies = True
            raise Overwritten


def _marked(kept: Kept, entry: Entry) -> Kept:
    return kept._replace(mtime=entry.mtime, is_executable=entry.is_executable, link=entry.link)


def _linked(source: Path, link: Path) -> Path:
    with contextlib.suppress(OSError):  # it is on another disk
        os.link(source, link)
        return link
    return source


def _copy_log(root: Path, name: str, target: Path, size: int) -> Path:
    """Copy as much of a log as it had. One that is read by lines goes without a line that is still being written."""
    with (root / name).open("rb") as file, target.open("wb") as copy:
        end = 0
        for block in iter(lambda: file.read(min(BLOCK, size - copy.tell())), b""):
            end = copy.tell() + block.rfind(b"\n") + 1 if b"\n" in block else end
            copy.write(block)
        may_go_on = end < size and name.endswith(_WRITTEN_BY_LINE)
        if may_go_on and (writers_of(root, {name}) or os.fstat(file.fileno()).st_size != size):
            copy.truncate(end)
    return target


def _sample_of(path: Path) -> str:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        blocks = [os.pread(file.fileno(), _SAMPLE, size * at // 8) for at in range(8 if size > _SAMPLE else 1)]
    return hashlib.sha256(b"".join(blocks)).hexdigest()[:16]
