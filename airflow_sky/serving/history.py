"""The versions that a service has had. SkyPilot shows only the latest, so a Variable keeps them, as a stored format."""

from __future__ import annotations

import base64
import contextlib
import json
import lzma
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from airflow_sky.client.rest import Row
from airflow_sky.compat.state import Database
from airflow_sky.errors import SkyConfigError
from airflow_sky.jobs.stored import Stored, UnreadableValue
from airflow_sky.serving.definitions import Definition
from airflow_sky.serving.rollout import Version
from airflow_sky.spec.fingerprint import hash_of

APPLIED, GOOD, FAILED, ROLLED_BACK = "APPLIED", "GOOD", "FAILED", "ROLLED_BACK"
TRIAL = "TRIAL"  # one replica of a version that scales to zero
REJECTED = "REJECTED"  # its candidate has failed, so it has not become a version
_SERVED = (GOOD, ROLLED_BACK)
KEPT_VERSIONS, _MOST_ENTRIES, _MOST_REJECTED = 5, 100, 20


@dataclass(frozen=True)
class Entry(Stored):
    """One version. It names no task if someone else has applied it."""

    version: int | None
    spec_hash: str
    status: str
    at: float
    task: tuple[str, str, str, int] | None = None  # a `TaskKey`
    execution_id: str | None = None
    inputs: dict[str, str] = field(default_factory=dict)  # their URLs as the task gave them, by path
    previous_version: int | None = None  # the good one that it has replaced
    restores: int | None = None  # the version that it is another of
    replicas_of: str | None = None  # the first such version that had its replicas, if one had new ones
    is_rollback: bool = False  # or else such a one follows a failure
    check: str | None = None  # "passed" or "failed"
    reason: str | None = None  # why it has failed, masked


@dataclass(frozen=True)
class History(Stored):
    """A service's versions, oldest first, and what it takes to apply the last few again."""

    entries: list[Entry] = field(default_factory=list)
    packed: str = ""  # `definitions`. Each has the same script in it, so together they take little more than one.
    made: dict[str, float] = field(default_factory=dict)  # the store's copies, and until when each may be a candidate's

    @property
    def definitions(self) -> dict[str, Definition]:
        """Each by its version's hash."""
        try:
            stored = json.loads(lzma.decompress(base64.b64decode(self.packed))) if self.packed else {}
        except (ValueError, lzma.LZMAError):
            raise UnreadableValue("The service's history is damaged.") from None
        return {spec_hash: Definition.decode(it) for spec_hash, it in stored.items()}

    def unneeded(self) -> list[str]:
        """List the copies that no version needs. There are none while it is not known what one needs."""
        needed = [it.copies for it in self.definitions.values()]
        if not needed or None in needed:
            return []
        kept = {url for copies in needed for url in copies or ()}
        return [url for url, until in self.made.items() if url not in kept and until <= time.time()]

    def with_copies(self, urls: Iterable[str], for_seconds: float = 0) -> History:
        """Return the history with copies that a task has made, which stay at least so long."""
        return replace(self, made=self.made | dict.fromkeys(urls, for_seconds and round(time.time() + for_seconds)))

    @property
    def versions(self) -> list[Entry]:
        return [it for it in self.entries if it.version]

    def last_good(self, but: str | None = None) -> Entry | None:
        """Return the latest version that has served, has not been rolled back since, and has not this hash."""
        on_their_way_out = {it.previous_version for it in self.versions if it.is_rollback and it.status == APPLIED}
        seen = {but, *(it.spec_hash for it in self.versions if it.version in on_their_way_out)}
        for entry in (it for it in reversed(self.versions) if it.status in _SERVED):
            if entry.status == GOOD and entry.spec_hash not in seen:
                return entry
            seen.add(entry.spec_hash)
        return None

    def restorable(self) -> list[int]:
        """List the versions that can be brought back."""
        kept = {spec_hash for spec_hash, it in self.definitions.items() if not it.problem}
        return [it.version for it in self.entries if it.version and it.status in _SERVED and it.spec_hash in kept]

    def named(self, version: int) -> Entry:
        """Return a version that a user wants back."""
        good = {it.version: it for it in self.versions if it.status in _SERVED}
        if version not in good:
            kept = ", ".join(map(str, self.restorable())) or "none"
            raise SkyConfigError(f"Version {version} is not known to have served. These can be brought back: {kept}.")
        return good[version]

    def in_step_with(self, record: Row | None) -> History:
        """Return the history without what the service shows to be untrue, and with the version that serves as good."""
        number = record["version"] if record else 0

        def is_untrue(it: Entry) -> bool:
            is_other = record and it.version == number and record["spec_hash"] not in (None, it.spec_hash)
            return bool(is_other) or (it.version or 0) > number

        entries = [it for it in self.entries if not is_untrue(it)]
        if any(is_untrue(it) and it.status != APPLIED for it in self.entries):  # it has been taken down since
            entries = [it for it in entries if not it.version]
        known = replace(self, entries=entries)
        if not record:
            return known
        status, version = next((it.status for it in entries if it.version == number), None), Version(record)
        serves = (status == APPLIED and version.has_taken_over) or (status == FAILED and version.serves_alone)
        return known.as_good(number) if serves else known

    def with_entry(self, entry: Entry, definition: Definition | None = None) -> History:
        """Return the history with one more entry, and without the definitions that are no longer worth keeping."""
        forgotten = [it for it in (*self.entries, entry) if it.status == REJECTED][:-_MOST_REJECTED]
        entries = [it for it in (*self.entries, entry) if it not in forgotten][-_MOST_ENTRIES:]
        served = [it for it in entries if it.status in _SERVED]
        hashes = list(dict.fromkeys(it.spec_hash for it in reversed(served)))[:KEPT_VERSIONS]
        hashes += [it.spec_hash for it in (*History(entries).versions[-1:], History(entries).last_good()) if it]
        every = self.definitions | ({entry.spec_hash: definition} if definition else {})
        kept = json.dumps({it: every[it].encode() for it in hashes if it in every}, default=str)
        return History(entries, base64.b64encode(lzma.compress(kept.encode(), preset=1)).decode(), self.made)

    def as_good(self, version: int) -> History:
        """Return the history once a version serves. One that a rollback has replaced is not gone back to by itself."""
        good = self._changed(version, status=GOOD, reason=None)
        entries = {it.version: it for it in self.versions}
        own = entries.get(version)
        if (
            own
            and own.is_rollback
            and own.previous_version
            and entries.get(own.previous_version, own).spec_hash != own.spec_hash
        ):
            return good._changed(own.previous_version, status=ROLLED_BACK)  # noqa: SLF001
        return good

    def as_failed(self, version: int, reason: str) -> History:
        """Return the history once a wait for a version has failed. One that has served is as good as before."""
        has_served = any(it.version == version and it.status in _SERVED for it in self.entries)
        return self if has_served else self._changed(version, status=FAILED, reason=reason)

    def has_borrowed_secrets(self, spec_hash: str) -> bool:
        """Return whether the latest version is this one brought back, with a secret's value from a later version."""
        is_restored = any(it.restores and it.spec_hash == spec_hash for it in self.versions[-1:])
        return is_restored and bool(self.definitions.get(spec_hash, Definition()).borrowed)

    def _changed(self, version: int, status: str, **more: str | None) -> History:
        entries = [replace(it, status=status, **more) if it.version == version else it for it in self.entries]  # type: ignore[arg-type]
        return replace(self, entries=entries)


def place_name(service: str, server_url: str) -> str:
    """Return what names a service in a Variable and in the store. Two servers can each have one of a name."""
    return f"{service}-{hash_of(server_url)[:8]}"


def read_history(airflow: Database, service: str, server_url: str) -> History:
    """Read a service's history. It raises if Airflow cannot be asked."""
    key = _key(service, server_url)
    with contextlib.suppress(ValueError):
        return History.decode(json.loads(airflow.variable(key) or "{}"))
    raise UnreadableValue(f"The Variable {key} is damaged. Delete it to start the service's history afresh.")


def write_history(airflow: Database, service: str, server_url: str, history: History) -> None:
    about = f"The versions of SkyPilot service {service}. Do not edit it."
    airflow.variables.set(_key(service, server_url), json.dumps(history.encode()), about)


def new_entry(version: int | None, spec_hash: str, status: str, inputs: Mapping[str, str] = {}) -> Entry:
    return Entry(version, spec_hash, status, round(time.time(), 3), inputs=dict(inputs))


def _key(service: str, server_url: str) -> str:
    return f"airflow_sky_service_{place_name(service, server_url)}"
