"""What one node has at an output's path, and its upload. Nothing that is wrong with one file costs another."""

from __future__ import annotations

import contextlib
import hashlib
import os
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Callable

from .folders import walk
from .parts import BLOCK, PART, each
from .store_urls import StoreUrl
from .stores import Taken
from .transfer import File, Hold, Transfer, TransferError

_MOST_ROUNDS = 3
_MOST_FLAWS = 100  # so many are no longer the files' own fault


class Made:
    """An output on this node's disk. ``since`` is when the job's program started."""

    def __init__(self, path: Path, since: float) -> None:
        self._notes: list[str] = []  # about what is left out, and is nothing that the job has made
        self._flaws: list[str] = []  # about what keeps the output from being whole
        self._checksums: dict[tuple[object, ...], str] = {}
        found = list(walk(path, self._leave_out, since))
        self._paths = {name: file for name, file, is_file in found if is_file}
        self._folders, self._root = [name for name, _, is_file in found if not is_file], path
        if not self._paths:  # what is left out is all that there is
            self._flaws += self._notes

    def offer(self, with_checksums: bool) -> tuple[dict[str, str], list[str]]:
        """Return the files, each with what tells it from another node's, and the empty folders."""
        files = dict.fromkeys(self._paths, uuid.uuid4().hex)

        def note(name: str) -> None:
            with contextlib.suppress(OSError):  # the upload says what is wrong
                files[name] = self._sha256(self._paths[name])

        each(note, files if with_checksums else ())
        return files, self._folders

    def sizes(self) -> dict[str, int]:
        return {name: path.stat().st_size for name, path in self._paths.items() if path.exists()}

    def send(self, transfer: Transfer, output: StoreUrl, names: list[str], hold: Hold) -> dict[str, Any]:
        """Upload these files until the store lists them all. Return the files that it has, the notes and the flaws."""
        sent: dict[str, File] = {}
        flaws: dict[str, str] = {}

        def upload(name: str) -> None:
            path = self._paths[name]
            try:
                try:
                    sent[name] = upload_file(transfer, path, output / name, hold, self._sha256)
                except Taken:  # by a round before this one, or by the last call of a start that has lost its turn
                    transfer.remove(output / name, hold)
                    sent[name] = upload_file(transfer, path, output / name, hold, self._sha256)
            except (OSError, Taken, TransferError) as error:
                if isinstance(error, FileNotFoundError) and not os.path.lexists(path) and os.path.isdir(self._root):
                    self._notes.append(f"{path} is left out, as it was removed during the save")
                    return transfer.remove(output / name, hold)
                flaws[name] = str(error)
                if getattr(error, "may_pass", False) or len(flaws) > _MOST_FLAWS:
                    raise TransferError(str(error)) from None

        try:
            for _ in range(_MOST_ROUNDS):
                flaws.clear()
                each(upload, names)
                for name in transfer.lacks(output, {name: file.size for name, file in sent.items()}):
                    del sent[name]
                    flaws[name] = f"{output / name} is not in the store after its upload"
                if not (names := list(flaws)):
                    break
        except TransferError as error:
            flaws["/"] = str(error)
        return {"files": sent, "notes": sorted(set(self._notes)), "flaws": [*self._flaws, *flaws.values()]}

    def _sha256(self, path: Path) -> str:
        if (key := (path, _version(path.stat()))) not in self._checksums:
            self._checksums[key] = sha256_of(path)
        return self._checksums[key]

    def _leave_out(self, problem: str, is_lost: bool) -> None:
        (self._flaws if is_lost else self._notes).append(problem)


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        for block in iter(lambda: file.read(BLOCK), b""):
            digest.update(block)
    return digest.hexdigest()


def upload_file(
    transfer: Transfer, path: Path, place: StoreUrl, hold: Hold, sha256: Callable[[Path], str] = sha256_of
) -> File:
    """Create a file in the store, or raise `Taken`."""
    with path.open("rb") as file:
        before = os.fstat(file.fileno())
        content = file.read() if before.st_size <= PART else None
    is_executable = bool(before.st_mode & 0o100)
    if content is not None:  # in one piece, so that a log that is still growing is saved as far as it goes
        transfer.write(place, content, once=True, hold=hold)
        return File(len(content), hashlib.sha256(content).hexdigest(), is_executable)
    with ThreadPoolExecutor(1) as beside:
        checksum = beside.submit(sha256, path)
        transfer.upload(path, place, hold)
    if _version(before) != _version(path.stat()):
        raise TransferError(f"{path} changed while it was being saved")
    return File(before.st_size, checksum.result(), is_executable)


def _version(stat: os.stat_result) -> tuple[int, int, int]:
    return stat.st_ino, stat.st_size, stat.st_mtime_ns
