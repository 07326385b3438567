"""Moves files to and from a store. An output counts only once it has a manifest, which is written last, and once."""

from __future__ import annotations

import contextlib
import gzip
import hashlib
import json
import os
import re
import shutil
import threading
import time
import zlib
from bisect import bisect_left
from pathlib import Path
from typing import Any, BinaryIO, Callable, Mapping, NamedTuple, Sequence, TypeVar

from .folders import make_folder, remove
from .parts import BLOCK, each
from .store_urls import StoreUrl, enclosing_output, manifest_file
from .stores import GZIPPED, Item, Store, Taken
from .words import files_in_words

T = TypeVar("T")
Hold = Callable[[], None]  # is called before each try of a call that changes the store, and raises to stop it

_MANIFEST_FORMAT = 1
_LONGEST_PAUSE = 30.0
_LISTING_LAG = 90.0  # a network disk can take a minute to show what another node has written
_MOST_FETCHES = 3  # of an input that keeps changing
_MOST_INDEXED = 500_000  # names, of all the manifests that are kept in memory


class TransferError(Exception):
    """A file could not be moved, or is not as it should be. ``may_pass`` says whether trying later can help."""

    def __init__(self, message: str, may_pass: bool = False) -> None:
        super().__init__(message)
        self.may_pass = may_pass


class NothingThere(TransferError):
    """The store has answered, and does not have the input."""


class Damaged(TransferError):
    """The store does not have what was saved."""


class _Changed(TransferError):
    """A file is no longer the one that was listed."""


class File(NamedTuple):
    size: int
    checksum: str  # an output's SHA-256, or the version that the store gives any other file
    executable: bool = False


class Manifest(NamedTuple):
    """What a file or a folder holds. Its own name is ""."""

    files: dict[str, File]
    folders: list[str]  # the empty ones
    try_number: int = 0  # of the launch that has saved it. It is 0 for what is no output.
    notes: Sequence[str] = ()  # about what has been left out of an output

    @classmethod
    def decode(cls, stored: Any) -> Manifest:
        files, notes = {name: File(*fields[:3]) for name, fields in stored["files"].items()}, stored.get("notes", ())
        return cls(files, list(map(str, stored["folders"])), max(1, stored["try_number"]), tuple(map(str, notes)))

    def encode(self) -> dict[str, Any]:
        return {"format": _MANIFEST_FORMAT, **self._asdict()}

    @property
    def digest(self) -> str:
        """A hash of the names and the content."""
        return hashlib.sha256(json.dumps([sorted(self.files.items()), sorted(self.folders)]).encode()).hexdigest()

    @property
    def amount(self) -> str:
        return files_in_words(len(self.files), sum(it.size for it in self.files.values()))


class _Index:
    """Finds a part of a manifest without going through all of it."""

    def __init__(self, whole: Manifest, item: Item) -> None:
        self._whole, self.item = whole, item
        self.names = sorted(f"{name}/" for name in (*whole.files, *whole.folders))

    def within(self, name: str) -> Manifest:
        """Return the part that is this file, or is in this folder."""
        start, end = (bisect_left(self.names, name + it) for it in "/0")  # "0" is the character after "/"
        found = {it[len(name) + 1 : -1]: self._whole.files.get(it[:-1]) for it in self.names[start:end]}
        files = {it: file for it, file in found.items() if file}
        return Manifest(files, [it for it in found if it not in files], self._whole.try_number)


class _HashingSink:
    """Hashes a file as it is written, which saves reading it again."""

    def __init__(self, file: BinaryIO, advance: Callable[[int], None]) -> None:
        self._file, self._advance, self.digest = file, advance, hashlib.sha256()

    def write(self, block: bytes) -> int:
        self.digest.update(block)
        self._advance(len(block))
        return self._file.write(block)


class Transfer:
    """Moves files to and from one store. A call that fails is repeated for ``patience`` seconds, if that can help.

    Once that time has run out, later calls wait only briefly, or each output would wait as long again.
    Threads may share one, and inputs that are parts of one output should, as it keeps that output's manifest.
    """

    def __init__(self, store: Store, patience: float, warn: Callable[[str], None]) -> None:
        self._store, self._patience, self._warn = store, patience, warn
        self.on_download: Callable[[int], None] = lambda size: None
        self._given_up: set[str] = set()  # the kinds of call that have run out of time, until one succeeds again
        self._indexes: dict[str, _Index] = {}
        self._indexed = 0
        self._locks: dict[str, threading.Lock] = {}

    def read(self, place: StoreUrl) -> bytes | None:
        return self._call(place, lambda: self._store.read(place.key))

    def write(self, place: StoreUrl, content: bytes, once: bool = False, hold: Hold | None = None) -> None:
        """Write a small file. With ``once``, raise `Taken` if it exists."""
        self._call(place, lambda: self._store.write(place.key, content, once), hold)

    def upload(self, path: Path, place: StoreUrl, hold: Hold | None = None) -> None:
        """Create a large file, or raise `Taken`. Each part has the whole patience."""
        self._store.upload(path, place.key, lambda call: self._call(place, call, hold))

    def remove(self, place: StoreUrl, hold: Hold | None = None) -> None:
        """Remove a file or a folder, if it is there."""
        each(lambda name: self.remove_file(place / name, hold), filter(None, self.list(place)))
        self.remove_file(place, hold)

    def remove_file(self, place: StoreUrl, hold: Hold | None = None) -> None:
        self._call(place, lambda: self._store.remove(place.key), hold)

    def list(self, place: StoreUrl) -> dict[str, Item]:
        """List a folder's files by their names in it, or a file under the name ""."""
        return self._call(place, lambda: self._store.list(place.key))

    def listing(self, place: StoreUrl) -> Manifest:
        """Return what a file or a folder holds, by the store's own listing."""
        return Manifest({name: File(*item) for name, item in self.list(place).items()}, [])

    def lacks(self, folder: StoreUrl, sizes: Mapping[str, int]) -> Sequence[str]:
        """Return those of a folder's files that the store does not list at these sizes."""
        listed = {name: item.size for name, item in self.list(folder).items()}
        return [name for name, size in sizes.items() if listed.get(name) != size]

    def publish(self, output: StoreUrl, manifest: Manifest) -> None:
        """Write an output's manifest, if it has none, once the store has each of its files and no other."""
        if self.read(manifest_file(output)) is not None:
            return
        for name in self.list(output).keys() - {"", *manifest.files}:  # left by a call that was cut off
            self.remove(output / name)
        give_up_at = time.monotonic() + min(self._patience, _LISTING_LAG)
        while lacking := self.lacks(output, {name: file.size for name, file in manifest.files.items()}):
            if time.monotonic() >= give_up_at:
                raise TransferError(f"{output / lacking[0]} is no longer in the store")
            time.sleep(1)
        with contextlib.suppress(Taken):
            self.write(manifest_file(output), json.dumps(manifest.encode()).encode(), once=True)

    def copy(self, source: StoreUrl, place: StoreUrl) -> None:
        self._call(place, lambda: self._store.copy(source.key, place.key))

    def expiry(self, place: StoreUrl) -> str:
        return self._call(place, lambda: self._store.expiry(place.key))

    def manifest(self, output: StoreUrl) -> Manifest | None:
        """Return an output's manifest, or None if it has none."""
        content = self.read(manifest_file(output))
        if content is None:
            return None
        try:
            stored = json.loads(content)
            if stored["format"] != _MANIFEST_FORMAT:
                raise TransferError(f"{output} was saved by a later release. Upgrade airflow-sky")
            return Manifest.decode(stored)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise TransferError(f"{manifest_file(output)} is damaged") from None

    def describe(self, place: StoreUrl, digest: str | None = None) -> Manifest:
        """Return what an input holds: by its manifest if it is an output, and otherwise by the store's listing."""
        return self._find(place, digest)[1]

    def stamp(self, output: StoreUrl, digest: str) -> str | None:
        """Return what changes with any of an output's files, or None unless it has this digest and all of them."""
        manifest, listed = self.manifest(output), self.list(output)
        if manifest is None or manifest.digest != digest:
            return None
        if any(name not in listed or listed[name].size != file.size for name, file in manifest.files.items()):
            return None
        versions = [listed[name].version.split()[0] for name in sorted(manifest.files)]  # a chown is no change
        return hashlib.sha256(json.dumps(versions).encode()).hexdigest()

    def fetch(self, place: StoreUrl, path: Path, digest: str | None = None) -> Manifest:
        """Put an input at a path where nothing is yet, and check each of its files, and any ``digest``."""
        if os.path.lexists(path):
            raise TransferError(f"there is already something at {path}")
        for _ in range(_MOST_FETCHES - 1):
            try:
                return self._fetch(*self._find(place, digest), path)
            except _Changed as error:
                self._warn(f"{error}. Starting again.")
                remove(path)
        return self._fetch(*self._find(place, digest), path)

    def _find(self, place: StoreUrl, digest: str | None) -> tuple[StoreUrl, Manifest]:
        """Describe an input. Spaces at the end of its URL are part of its name only if something has that name."""
        for key in dict.fromkeys((place.key, (StoreUrl.parse(str(place).rstrip()) or place).key)):
            source = place._replace(key=key)
            manifest = self._holdings(source)
            if manifest.files or manifest.folders:
                if digest not in (None, manifest.digest):
                    raise TransferError(f"{source} no longer has the content that it had when this task was launched")
                return source, manifest
        raise NothingThere(f"there is nothing at {place}")

    def _holdings(self, place: StoreUrl) -> Manifest:
        output, name = enclosing_output(place) or (None, "")
        if output is None:
            return self.listing(place)
        manifest = self._part(output, name) if name else self.manifest(output)
        if manifest is None:
            raise NothingThere(f"{output} is incomplete or has expired: it has no manifest")
        return manifest

    def _part(self, output: StoreUrl, name: str) -> Manifest | None:
        """Return a part of an output's manifest, which is read again only if the store has another by now."""
        file = manifest_file(output)
        item = self._call(file, lambda: self._store.item(file.key))
        with self._locks.setdefault(output.key, threading.Lock()):
            index = self._indexes.get(output.key)
            if index is None or index.item != item:
                whole = self.manifest(output)
                if whole is None or item is None:
                    return None
                if self._indexed > _MOST_INDEXED:
                    self._indexes, self._indexed = {}, 0
                index = self._indexes[output.key] = _Index(whole, item)
                self._indexed += len(index.names)
        return index.within(name)

    def _fetch(self, place: StoreUrl, manifest: Manifest, path: Path) -> Manifest:
        return self.fetch_files(manifest, path, place.__truediv__)

    def fetch_files(self, manifest: Manifest, path: Path, source_of: Callable[[str], StoreUrl]) -> Manifest:
        """Download and check a manifest's files, each from the place that ``source_of`` gives for its name."""
        for name in (*manifest.files, *manifest.folders):
            if name and (name.startswith("/") or ".." in name.split("/")):
                raise Damaged(f"what is fetched to {path} holds the name {name!r}, which leads out of its folder")
        for folder in {*(path / name for name in manifest.folders), *((path / name).parent for name in manifest.files)}:
            make_folder(folder)

        def download(name: str) -> None:
            source, target, file = source_of(name), path / name, manifest.files[name]
            version = None if manifest.try_number else file.checksum
            checksum = self._call(source, lambda: self._download(source, target, file.size, version))
            if checksum is None:
                raise _Changed(f"{source} changed while it was being fetched")
            if target.stat().st_size != file.size or (manifest.try_number and checksum != file.checksum):
                raise Damaged(f"{source} is damaged: its content is not what was saved")
            if file.checksum.endswith(GZIPPED):
                _unpack(source, target)
            if file.executable:
                target.chmod(0o755)

        each(download, manifest.files)
        return manifest

    def _download(self, source: StoreUrl, target: Path, size: int, version: str | None) -> str | None:
        """Download a file. Return its SHA-256, or None if it is not of this version."""
        with target.open("wb") as file:
            sink = _HashingSink(file, self.on_download)
            return sink.digest.hexdigest() if self._store.download(source.key, sink, size, version) else None

    def _call(self, place: StoreUrl, call: Callable[[], T], hold: Hold | None = None) -> T:
        kind, failing_since, pause = "with a hold" if hold else "plain", None, 1.0
        while True:
            if hold:
                hold()
            try:
                answer = call()
                self._given_up.discard(kind)
                return answer
            except Taken:
                raise
            except Exception as error:
                said = re.sub(r"upload_id=[\w%-]+", "upload_id=***", str(error))  # with it, anyone could go on
                problem, may_pass = f"{place}: {said}".rstrip("."), self._store.may_pass(error)
            if not may_pass:
                raise TransferError(problem)
            failing_since = failing_since or time.monotonic()  # a slow call that fails still gets its turn
            patience = min(self._patience, _LONGEST_PAUSE) if kind in self._given_up else self._patience
            if time.monotonic() + pause > failing_since + patience:
                self._given_up.add(kind)
                raise TransferError(problem, may_pass)
            self._warn(f"{problem}. Trying again in {pause:g} s.")
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)


def _unpack(source: StoreUrl, path: Path) -> None:
    try:
        with gzip.open(path) as packed:
            path.unlink()
            with path.open("wb") as file:
                shutil.copyfileobj(packed, file, BLOCK)
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise TransferError(f"{source} is damaged: its Content-Encoding is gzip, and it cannot be unpacked") from None
