"""Packs a job's local files into the one zip that SkyPilot takes. The same content always gives the same bytes."""

from __future__ import annotations

import copy
import functools
import hashlib
import os
import shutil
import stat
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, NamedTuple

from airflow_sky.errors import SkyConfigError, SkyError
from airflow_sky.remote.words import files_in_words
from airflow_sky.spec.ignore import Ignored, ignore_rules
from airflow_sky.spec.reading import in_zip
from airflow_sky.spec.sensitive import Sensitive
from airflow_sky.spec.variables import run_variables_in

MOST_BYTES = 20_000_000_000
MOST_FILES = 200_000  # and as many folders
DEEPEST_FOLDER = 500
BYTECODE = "__pycache__"  # Python makes it wherever it imports a module, which changes nothing
_BLOCK = 1 << 20
_SKYIGNORE = ".skyignore"
_HOW_TO_IGNORE = "Move that out of the folder, or list it in a .skyignore there, which replaces any .gitignore."
_LONGEST_NAME = 100  # of a variable that is found although it lies across two blocks


@dataclass(frozen=True)
class Source:
    path: Path
    name: str  # its place in the zip
    where: str  # the file and line that ask for it
    must_be_folder: bool = False
    is_key: bool = False  # a service's TLS key, which is meant to be uploaded


class _Entry(NamedTuple):
    name: str
    kind: int  # stat.S_IFREG, S_IFDIR or S_IFLNK
    content: str  # a file's path, or a link's target
    size: int = 0


class Contents(NamedTuple):
    """What reading all of an upload has shown."""

    digest: str  # of the names and the content
    digests: dict[str, str]  # likewise for each source, by its name
    run_variables: set[str]  # those that the files mention
    checksums: dict[str, str]  # the SHA-256 of each plain file and each link to one, by its name


class Bundle:
    """The files of a job's upload. Creating it lists them, checks the limits, and refuses keys and credentials."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._entries: list[_Entry] = []
        self._extracted: list[tempfile.TemporaryDirectory[str]] = []  # they are removed with this object
        self.size = self.files = 0
        self._sizes: dict[Source, dict[str, int]] = {}  # by the end of each file's path
        self.added: dict[str, bytes] = {}  # files of our own, by name
        sensitive = Sensitive()
        for source in sources:
            first = len(self._entries)
            with _reading(source.where):
                for entry in _scan(self._on_disk(source)):
                    self._add(entry, source)
            files = [it for it in self._entries[first:] if it.kind != stat.S_IFDIR and it.content != os.devnull]
            self._sizes[source] = {it.name.removeprefix(source.name): it.size for it in files}
            is_folder = "" not in self._sizes[source]
            advice = _HOW_TO_IGNORE if is_folder else "Remove the mount."
            plain = {it.content: it.size for it in files if it.kind == stat.S_IFREG}
            sensitive.check(plain, source.where, advice, source.is_key, is_folder)

    def describe(self) -> list[str]:
        """Return a line for each source, with its path, its number of files and its size."""
        return [
            f"{source.path} ({files_in_words(len(sizes), sum(sizes.values()))})"
            for source, sizes in self._sizes.items()
        ]

    def paths(self) -> list[str]:
        return [f"{source.path}{name}" for source, sizes in self._sizes.items() for name in sorted(sizes)]

    @functools.cached_property
    def contents(self) -> Contents:
        """The files as they were when this was first asked for."""
        return self._read(None)

    @property
    def blob_id(self) -> str:
        """The name that the server keeps the zip under."""
        added = repr(self.added).encode()
        return hashlib.sha256(self.contents.digest.encode() + added).hexdigest() if self.added else self.contents.digest

    def checksums(self, source: str) -> dict[str, str]:
        """Return the SHA-256 of each file of the source with this name, by the end of the file's path."""
        own = ((name, it) for name, it in self.contents.checksums.items() if f"{name}/".startswith(f"{source}/"))
        return {name.removeprefix(source): it for name, it in own}

    def first_with(self, is_in: Callable[[str], bool]) -> str | None:
        """Return the path of a file of up to 1 MB whose text passes a test."""
        with _reading("The upload"):
            small = (it.content for it in self._entries if it.kind == stat.S_IFREG and it.size <= _BLOCK)
            return next((it for it in small if is_in(Path(it).read_text(errors="replace"))), None)

    def adding(self, name: str, content: bytes) -> Bundle:
        """Return the bundle with a file of our own in its zip. That is no part of `contents`."""
        more = copy.copy(self)
        more.added = self.added | {name: content}
        return more

    def write(self, file: IO[bytes]) -> None:
        """Write the zip, and raise if the files no longer match `contents`.

        The server keeps an upload under its digest unchecked, so other content must never be sent with it.
        """
        with zipfile.ZipFile(file, "w") as archive:
            if self.contents.digest != self._read(archive).digest:
                raise SkyError("The job's local files changed while they were being packed. Nothing was launched.")
            for name, content in self.added.items():
                with _member(archive, _Entry(name, stat.S_IFREG, "", len(content))) as write:
                    write(content)

    def copy(self, source: str, target: Path) -> None:
        """Put the source of this name at a path on this machine, as SkyPilot would on a node."""
        for entry in (it for it in self._entries if f"{it.name}/".startswith(f"{source}/")):
            (path := target / entry.name[len(source) + 1 :]).parent.mkdir(parents=True, exist_ok=True)
            if entry.kind == stat.S_IFDIR:
                path.mkdir(exist_ok=True)
            elif entry.kind == stat.S_IFLNK:
                path.symlink_to(entry.content)
            elif entry.content != os.devnull:
                shutil.copyfile(entry.content, path).chmod(0o755)

    def _on_disk(self, source: Source) -> Source:
        """Return the source itself, or if it is in a zipped DAG, a temporary copy."""
        if not (found := in_zip(source.path, or_itself=source.must_be_folder)):
            return source
        with zipfile.ZipFile(found[0]) as archive:
            members = [it for it in archive.infolist() if Path(it.filename).is_relative_to(found[1])]
            if not members:
                raise SkyConfigError(f"{source.where}: {found[0]} does not hold {found[1]}.")
            above = {str(it / ".gitignore") for it in Path(found[1]).parents}
            members += [it for it in archive.infolist() if it.filename in above]
            if sum(it.file_size for it in members) > MOST_BYTES or len(members) > 2 * MOST_FILES:
                raise _past_the_limit(source)
            self._extracted.append(tempfile.TemporaryDirectory())
            archive.extractall(self._extracted[-1].name, members)
        return replace(source, path=Path(self._extracted[-1].name, found[1]))

    def _add(self, entry: _Entry, source: Source) -> None:
        try:
            entry.name.encode(), entry.kind == stat.S_IFLNK and entry.content.encode()
        except UnicodeEncodeError:
            raise SkyConfigError(
                f"{source.where}: the name {entry.name!a} is not UTF-8. Rename or ignore it."
            ) from None
        self._entries.append(entry)
        self.size, self.files = self.size + entry.size, self.files + (entry.kind != stat.S_IFDIR)
        if self.size > MOST_BYTES or max(self.files, len(self._entries) - self.files) > MOST_FILES:
            raise _past_the_limit(source)

    def _read(self, archive: zipfile.ZipFile | None) -> Contents:
        whole, mentioned, checksums = hashlib.sha256(), set[str](), {}
        sources = {source.name.partition("/")[0]: (source.name, hashlib.sha256()) for source in self._sizes}
        for entry in self._entries:
            own, last = hashlib.sha256(), b""
            with _reading("The upload"), _member(archive, entry) as write:
                for block in _blocks(entry):
                    own.update(block)
                    write(block)
                    if archive is None:
                        mentioned |= run_variables_in(last + block)
                        last = block[-_LONGEST_NAME:]
            for digest in (whole, sources[entry.name.partition("/")[0]][1]):
                digest.update(f"{entry.kind} {entry.name}\0".encode() + own.digest())
            if entry.kind == stat.S_IFREG:
                checksums[entry.name] = own.hexdigest()
        for link in (it for it in self._entries if it.kind == stat.S_IFLNK):
            if checksum := checksums.get(os.path.normpath(os.path.join(os.path.dirname(link.name), link.content))):
                checksums[link.name] = checksum
        digests = {name: it.hexdigest() for name, it in sources.values()}
        return Contents(whole.hexdigest(), digests, mentioned, checksums)


def _past_the_limit(source: Source) -> SkyConfigError:
    return SkyConfigError(
        f"{source.where}: with {source.path}, the upload is past the limit of {MOST_BYTES // 10**9} GB, or of "
        f"{MOST_FILES:,} files or folders. List what the job does not need in a .skyignore, or put data in a bucket."
    )


def _scan(source: Source) -> Iterator[_Entry]:
    path = Path(os.path.realpath(source.path))
    if path.is_dir():
        ignored = ignore_rules(path)
        _check_not_all_ignored(source, path, ignored)
        yield _Entry(f"{source.name}/", stat.S_IFDIR, "")
        yield from _unfiltered(source, _walk(source, path, ignored))
    elif path.is_file() and not source.must_be_folder:
        yield _Entry(source.name, stat.S_IFREG, str(path), path.stat().st_size)
    else:
        problem = "does not exist" if not path.exists() else "is no folder" if path.is_file() else "is no plain file"
        raise SkyConfigError(
            f"{source.where}: {source.path} {problem}. A relative path starts at base_dir, or else the file's folder."
        )


def _check_not_all_ignored(source: Source, folder: Path, ignored: Ignored) -> None:
    """Refuse a folder of data that is kept out of git, since the job would find it empty."""
    names = {*os.listdir(folder)} - {".gitignore", ".gitkeep", BYTECODE}
    if names and not (folder / _SKYIGNORE).exists() and all(ignored((it,), (folder / it).is_dir()) for it in names):
        raise SkyConfigError(
            f"{source.where}: git's rules ignore all of {source.path}. To upload it, add an empty .skyignore."
        )


def _unfiltered(source: Source, entries: Iterator[_Entry]) -> Iterator[_Entry]:
    """Keep SkyPilot from dropping any of these files on their way from the server to the node.

    It filters them again, and reads ignore files by rsync's rules, which leave out more. If the folder has a
    .skyignore, it reads only those, at every depth. So each goes up empty, and one is added where git's would count.
    """
    top, has_top, needs_top = f"{source.name}/{_SKYIGNORE}", False, False
    for entry in entries:
        is_rules = entry.name.endswith(f"/{_SKYIGNORE}") and entry.kind != stat.S_IFDIR
        has_top |= entry.name == top
        needs_top |= entry.name.endswith(("/.gitignore", "/.git/info/exclude"))
        yield _Entry(entry.name, stat.S_IFREG, os.devnull) if is_rules else entry
    if needs_top and not has_top:
        yield _Entry(top, stat.S_IFREG, os.devnull)


def _walk(source: Source, root: Path, ignored: Ignored) -> Iterator[_Entry]:
    folders: list[tuple[str, ...]] = [()]
    while folders:
        parts = folders.pop()
        if len(parts) > DEEPEST_FOLDER:
            raise SkyConfigError(f"{source.where}: {root / parts[0]} is past the limit of {DEEPEST_FOLDER} levels.")
        folder = root.joinpath(*parts)
        with os.scandir(folder) as listing:
            items = sorted(listing, key=lambda item: item.name)
        for item in items:
            inner = (*parts, item.name)
            if item.name == BYTECODE or ignored(inner, os.path.isdir(item) if item.is_symlink() else item.is_dir()):
                continue
            name = "/".join((source.name, *inner))
            if item.is_symlink():
                target = Path(os.path.realpath(item))
                if not target.is_relative_to(root) or target.is_symlink():
                    raise SkyConfigError(
                        f"{source.where}: the symlink {item.path} leads to {target}, not to something in {root}. "
                        "List it in a .skyignore, or mount its target under file_mounts."
                    )
                yield _Entry(name, stat.S_IFLNK, os.path.relpath(target, folder))
            elif item.is_dir():
                yield _Entry(f"{name}/", stat.S_IFDIR, "")
                folders.append(inner)
            elif item.is_file():
                yield _Entry(name, stat.S_IFREG, item.path, item.stat().st_size)


def _blocks(entry: _Entry) -> Iterator[bytes]:
    if entry.kind == stat.S_IFREG:
        with open(entry.content, "rb") as file:
            yield from iter(lambda: file.read(_BLOCK), b"")
    elif entry.kind == stat.S_IFLNK:
        yield entry.content.encode()


@contextmanager
def _member(archive: zipfile.ZipFile | None, entry: _Entry) -> Iterator[Callable[[bytes], object]]:
    """Open an entry of the zip, and give the function that writes to it.

    It is uncompressed and undated: workers that upload at once have their chunks mixed, so their zips must be the same.
    """
    if archive is None:
        yield len
        return
    info = zipfile.ZipInfo(entry.name)
    info.external_attr, info.file_size = (entry.kind | 0o755) << 16, entry.size
    with archive.open(info, "w") as member:
        yield member.write


@contextmanager
def _reading(where: str) -> Iterator[None]:
    try:
        yield
    except zipfile.BadZipFile as error:
        raise SkyConfigError(f"{where}: a zip cannot be read: {error}.") from None
    except OSError as error:
        kind = SkyConfigError if isinstance(error, PermissionError) else SkyError
        raise kind(f"{where}: {error.filename or 'a temporary file'} failed: {error.strerror}.") from None
