"""A task's checkpoints in the store. Their layout and their JSON are stored formats.

Each rank has a folder, with ``starts/<stage>`` for its turns and ``kept/<stage>`` for the rest. There a file's content
is under a random name in ``files/<node>``, and never changes. A save is one file in ``saves``, which is written last.
"""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any, Iterable, Iterator, Mapping, NamedTuple, Sequence

from .folders import make_folder
from .store_urls import StoreUrl
from .transfer import Damaged, File, Hold, Manifest, Transfer, TransferError
from .words import some_of

_FORMAT = 1
_KEPT = 2


class Kept(NamedTuple):
    """A file, a symlink or an empty folder of a save."""

    size: int = 0
    mtime: int = 0
    is_executable: bool = False
    link: str | None = None
    content: str = ""  # where it is, from `files`
    sha256: str = ""
    sample: str = ""  # a hash of a little of it, which shows most changes without reading the rest


class Part(NamedTuple):
    """What one node has written."""

    entries: dict[str, Kept]
    habits: list[dict[str, int]]

    @classmethod
    def decode(cls, stored: Any) -> Part:
        return cls({name: Kept(*fields[:7]) for name, fields in stored[0].items()}, list(stored[1]))


class Origin(NamedTuple):
    """What a job is made of, as far as that decides whether it may go on from another's checkpoint."""

    execution: str
    arguments: str  # a hash. Within an execution, only these count.
    parts: Mapping[str, str]  # hashes, by the words for what they are of
    ignored: Sequence[str] = ()  # the task's `ignore_changes`
    unseen: Sequence[str] = ()  # the parts whose content is unknown

    def why_not_from(self, earlier: Origin) -> str | None:
        """Return why a job of this origin does not resume from a save of an earlier one, if it does not."""
        if self[:2] == earlier[:2]:
            return None
        names = [it for it in {**self.parts, **earlier.parts} if self.parts.get(it) != earlier.parts.get(it)]
        names = [it for it in names if not any(_is_named(it, name) for name in self.ignored)]
        changed, unseen = [it for it in names if it not in self.unseen], [it for it in names if it in self.unseen]
        causes = [f"{some_of(changed)} changed"] if changed else []
        causes += [f"Airflow cannot see whether {some_of(unseen)} changed"] if unseen else []
        words = json.dumps(list(dict.fromkeys(map(_name_of, names))))
        return f"{', and '.join(causes)}. If that cannot matter, pass ignore_changes={words}" if causes else None


def _name_of(part: str) -> str:
    """Return what `ignore_changes` calls a part, such as "the workdir" or "env RATE": the last of its words.

    A path alone stands for a mount's content, so to give the mount another source is a change of "mount PATH".
    """
    words = part.partition(" of stage ")[0].strip("`")
    return words[len("the ") :] if words.startswith("the mount ") else words.rpartition(" ")[2]


def _is_named(part: str, name: str) -> bool:
    return name == _name_of(part) or (" " in name and part.endswith(f" {name}"))  # a path can have spaces


class Save(NamedTuple):
    """A checkpoint. Those of one ``line`` have each gone on from the one before."""

    at: float  # when the program had written it
    try_number: int
    line: str
    origin: Origin
    parts: list[Part]  # by node

    def entries(self, node: int = 0) -> dict[str, Kept]:
        """Return what a node gets: what all nodes have written, and of two files with one name its own."""
        merged: dict[str, Kept] = {}
        for part in (*reversed(self.parts), *self.parts[node : node + 1]):
            merged.update(part.entries)
        return merged

    def manifest(self, node: int = 0) -> Manifest:
        entries = self.entries(node)
        files = {name: File(it.size, it.sha256, it.is_executable) for name, it in entries.items() if it.content}
        return Manifest(files, ["", *(name[:-1] for name in entries if name.endswith("/"))], self.try_number)


class Checkpoints:
    """The saves of one stage of one rank."""

    def __init__(self, transfer: Transfer, folder: StoreUrl, rank: int | str, stage: int) -> None:
        self.transfer, self.starts = transfer, folder / rank / "starts" / stage
        self.kept = folder / rank / "kept" / stage
        self._read: dict[str, Save | None] = {}

    def saves(self) -> dict[str, Save | None]:
        """Read the saves by name, newest first. One that is damaged is None."""
        names = sorted((it for it in self.transfer.list(self.kept / "saves") if it.endswith(".json")), reverse=True)
        self._read = {name: self._read.get(name) or self._load(name) for name in names}
        return self._read

    def newest(self) -> Save | None:
        return next(filter(None, self.saves().values()), None)

    def choose(self, origin: Origin) -> tuple[dict[str, Save], str]:
        """Return the saves that a job may resume from, newest first, and why it starts afresh without them."""
        saves = {name: it for name, it in self.saves().items() if it}
        line = next((it.line for it in saves.values() if not origin.why_not_from(it.origin)), None)
        if line:
            return {name: it for name, it in saves.items() if it.line == line}, "no save is whole"
        for save in saves.values():
            return {}, f"since the checkpoint of try {save.try_number}, {origin.why_not_from(save.origin)}"
        return {}, "no save is whole" if self._read else "there is no checkpoint"

    def fetch(self, save: Save, node: int, path: Path) -> None:
        """Put a save at a path where nothing is yet. Raises `Damaged` unless the store has it whole."""
        entries, files = save.entries(node), self.kept / "files"
        self._require(entries.values())
        try:
            self.transfer.fetch_files(save.manifest(node), path, lambda name: files / entries[name].content)
        except TransferError:
            self._require(entries.values())
            raise
        # Programs find their latest checkpoint by its time, or by a link.
        times: dict[Path, int] = {}
        for name, it in entries.items():
            if it.link is not None:
                make_folder(_inside(path, name).parent)
                os.symlink(it.link, path / name)
            for inner in (Path(name), *Path(name).parents) if it.content else ():
                times[inner] = max(it.mtime, times.get(inner, 0))
        for inner, mtime in times.items():
            os.utime(path / inner, ns=(mtime, mtime))

    def add(self, start: int, save: Save, hold: Hold) -> None:
        """Write a save, and remove the older ones of its line. Any of a job's nodes may, and they choose one name."""
        name, content = f"{start:06}.{save.at * 1000:015.0f}.json", {"format": _FORMAT, **save._asdict()}
        self.transfer.write(self.kept / "saves" / name, json.dumps(content).encode(), hold=hold)
        self._read[name] = save
        same_line = [name for name, it in self.saves().items() if it and it.line == save.line]
        for name in (*same_line[_KEPT:], *(name for name, it in self._read.items() if it is None)):
            self.remove(name, hold)

    def remove(self, name: str, hold: Hold | None = None) -> None:
        self.transfer.remove(self.kept / "saves" / name, hold)

    def contents_in_use(self) -> Iterator[str]:
        for save in filter(None, self.saves().values()):
            yield from (it.content for part in save.parts for it in part.entries.values())

    def _require(self, entries: Iterable[Kept]) -> None:
        sizes = {it.content: it.size for it in entries if it.content}
        for name in self.transfer.lacks(self.kept / "files", sizes):
            raise Damaged(f"{self.kept / 'files' / name} is missing, or has another size")

    def _load(self, name: str) -> Save | None:
        content = self.transfer.read(self.kept / "saves" / name)
        with contextlib.suppress(AttributeError, IndexError, KeyError, TypeError, ValueError):
            it = json.loads(content or b"")
            if it["format"] != _FORMAT:
                raise TransferError(f"{self.kept} was saved by a later release. Upgrade airflow-sky")
            parts = list(map(Part.decode, it["parts"]))
            return Save(float(it["at"]), int(it["try_number"]), str(it["line"]), Origin(*it["origin"][:5]), parts)
        return None


def remove_all(transfer: Transfer, folder: StoreUrl) -> int:
    """Remove a task's or a rank's checkpoints, and return their size. Saves go first, so none is left in part."""
    listed = transfer.list(folder)
    for name in (it for it in listed if it.split("/")[-2:-1] == ["saves"]):
        transfer.remove(folder / name)
    transfer.remove(folder)
    return sum(it.size for it in listed.values())


def age(seconds: float) -> str:
    """Say in round figures how long ago something was."""
    unit, length = ("s", 1) if seconds < 120 else ("min", 60) if seconds < 7200 else ("h", 3600)
    return f"{max(0.0, seconds) / length:.0f} {unit} ago"


def _inside(folder: Path, name: str) -> Path:
    if not f"{os.path.realpath((folder / name).parent)}/".startswith(f"{os.path.realpath(folder)}/"):
        raise Damaged(f"the name {name!r} leads out of its folder")
    return folder / name
