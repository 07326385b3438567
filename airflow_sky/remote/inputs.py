"""Puts an input at its path, where something may be already, on a disk that other nodes and jobs may share.

An input is fetched aside and then moved in, under a lock. A receipt says what was put there, and for which job.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import tempfile
import time
import uuid
from pathlib import Path
from typing import Any, Callable, Iterator

from .access import open_store
from .folders import DESK, NOT_CONTENT, entries_in, is_folder, make_folder, remove
from .store_urls import StoreUrl
from .stores import GCS, S3, Disk, Store
from .transfer import TransferError

IN_USE_FOR = 60.0  # after a job has last said so
_ABANDONED = 24 * 3600  # the age of a draft that a killed job must have left


def open_source(bucket: StoreUrl, say: Callable[[str], None]) -> Store:
    """Open the bucket or the disk that inputs come from. A node without an identity can still read a public bucket."""
    try:
        store = open_store(bucket)
        if not (isinstance(store, S3) and store.do_without_keys()):
            return store
    except Exception as error:
        if type(error).__name__ != "DefaultCredentialsError":  # whose library may be absent
            raise
        store = GCS(None, bucket.bucket, is_anonymous=True)
    say(f"this node has no credentials for {bucket}, so it can read only what is public there.")
    return store


class Spot:
    """The path of one input. A symlink there is something that is in the way, and is not followed.

    :param writer: Names the task whose jobs change what is put there, as they do a checkpoint. What they have left is
        not kept, and no other task gets the path while it is in use.
    """

    def __init__(self, path: Path, writer: object = None) -> None:
        self.path, self._writer = Path(os.path.realpath(path.parent), path.name), _hash(writer) if writer else None

    def provide(
        self, job: object, describe: Callable[[], object], fetch: Callable[[Path], object], say: Callable[[str], None]
    ) -> tuple[str, str]:
        """See to it that the path has the input and nothing else. Return the arguments for `was_replaced`.

        :param job: Is the same for the nodes of one job. The first of them fetches the input for those on its disk.
        :param describe: Says what the input holds now.
        :param fetch: Puts the input at a new path, and says likewise what it held.
        """
        make_folder(self.path.parent)
        desk, node = self._desk(), os.environ.get("SKYPILOT_NODE_RANK", "0")
        file = desk / "receipt.json"

        def is_fetched_by_a_peer(receipt: dict[str, Any]) -> bool:  # whose program may be writing there by now
            return receipt.get("job") == _hash(job) and node not in receipt["nodes"] and os.path.lexists(self.path)

        with _locked(desk):
            receipt = _read(file)
            if receipt.get("writer") not in (None, self._writer) and time.time() < file.stat().st_mtime + IN_USE_FOR:
                raise TransferError(f"another task's job keeps its checkpoint at {self.path}. Give each its own path")
            if is_fetched_by_a_peer(receipt) or (self._is_as_left(receipt) and receipt["content"] == _hash(describe())):
                say(f"the input at {self.path} is there already.")
            else:
                with _draft(desk) as draft:
                    content = _hash(fetch(draft / "new"))
                    receipt = _read(file)  # on some network disks, a lock holds only for its own machine
                    if not is_fetched_by_a_peer(receipt):
                        is_own = self._writer is not None and receipt.get("writer") == self._writer
                        self._move_in(draft, is_own or self._is_as_left(receipt), say)
                        serial = receipt["serial"] if receipt.get("content") == content else uuid.uuid4().hex
                        receipt = {"content": content, "serial": serial, "stamp": _stamp(self.path)}
            peers = receipt["nodes"] if is_fetched_by_a_peer(receipt) else []
            receipt = {**receipt, "job": _hash(job), "nodes": [*peers, node], "writer": self._writer}
            Disk().write(str(file), json.dumps(receipt).encode())
        return str(file), receipt["serial"]

    def note_use(self, at: float) -> None:
        """Note when the writer has last used the path. 0 gives it up."""
        with contextlib.suppress(OSError):  # a home of the job's own needs no receipt
            os.utime(self._desk() / "receipt.json", (at, at))

    @staticmethod
    def was_replaced(file: str, serial: str) -> bool:
        """Return whether other content has been provided at a path since."""
        return bool(_read(Path(file)).get("serial", serial) != serial)

    @property
    def _is_fixed(self) -> bool:
        """Whether the path is a folder that cannot be moved, so that an input has to go into it."""
        if not is_folder(self.path):
            return False
        is_in_use = f"{os.getcwd()}/".startswith(f"{self.path}/")
        return is_in_use or os.path.ismount(self.path) or not os.access(self.path.parent, os.W_OK)

    def _desk(self) -> Path:
        """Return the folder to work in: on the path's disk, seen by all who see the path, and out of their way."""
        near, home = self.path if self._is_fixed else self.path.parent, Path.home().resolve()
        while home in near.parents and not os.path.ismount(near):
            near = near.parent
        return near / DESK / _hash(str(self.path.relative_to(near)))

    def _is_as_left(self, receipt: dict[str, Any]) -> bool:
        return bool(receipt.get("stamp")) and receipt["stamp"] == _stamp(self.path)

    def _move_in(self, draft: Path, is_ours: bool, say: Callable[[str], None]) -> None:
        """Move the new input to the path. What is there goes with the draft if we put it there, and else is kept."""
        new, held = draft / "new", _content(self.path) if is_folder(self.path) else None
        if self._is_fixed:
            if not new.is_dir() or (held and not is_ours):
                raise TransferError(f"{self.path} is a folder that cannot be replaced. Use a path inside it")
            (draft / "old").mkdir()
            for name in held or ():
                shutil.move(str(self.path / name), draft / "old" / name)
            for name in os.listdir(new):
                shutil.move(str(new / name), self.path / name)
            return
        if (is_ours and os.path.lexists(self.path)) or (held is not None and not os.listdir(self.path)):
            shutil.move(str(self.path), draft / "old")
        elif os.path.lexists(self.path):
            aside = Path(tempfile.mkdtemp(prefix="set-aside-", dir=draft.parent), self.path.name)
            os.rename(self.path, aside)
            say(f"what was at {self.path} is no part of the input, and is now at {aside}.")
        try:
            os.rename(new, self.path)
        except OSError:
            if os.path.lexists(self.path):  # another node has been faster, on a disk without locks
                raise
            shutil.move(str(new), self.path)  # a mounted bucket may not rename folders


@contextlib.contextmanager
def _locked(desk: Path) -> Iterator[None]:
    with contextlib.suppress(FileExistsError):
        desk.parent.mkdir()
        with contextlib.suppress(OSError):
            shutil.copymode(desk.parent.parent, desk.parent)  # all who may write beside it need it too, as in /tmp
    make_folder(desk)
    with open(desk / "lock", "a") as lock:
        with contextlib.suppress(OSError):  # the disk has no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def _draft(desk: Path) -> Iterator[Path]:
    for entry in entries_in(desk):
        with contextlib.suppress(OSError):
            if entry.name.startswith("draft-") and entry.stat().st_mtime < time.time() - _ABANDONED:
                remove(Path(entry.path))
    draft = Path(tempfile.mkdtemp(prefix="draft-", dir=desk))
    try:
        yield draft
    finally:
        with contextlib.suppress(OSError):  # on NFS, a file stays for as long as it is open
            remove(draft)


def _read(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_text()))
    except (FileNotFoundError, ValueError):
        return {}


def _content(folder: str | Path) -> list[str]:
    return [name for name in os.listdir(folder) if name not in NOT_CONTENT]


def _stamp(path: Path) -> str | None:
    """Return what changes when anything at a path does, or None if there is nothing that can be read."""
    found: list[tuple[object, ...]] = []
    left = [str(path)]
    try:
        while left:
            name = left.pop()
            inner, stat = name[len(str(path)) :], os.lstat(name)
            if is_folder(name):
                found.append((inner,))
                left += [f"{name}/{it}" for it in _content(name)]
            else:
                found.append((inner, stat.st_mode, stat.st_size, stat.st_mtime_ns))
    except OSError:
        return None
    return _hash(sorted(found))


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]
