"""Finds an earlier success that had the same key, and records a new one. Entries are files in the store."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from typing import Any, NamedTuple

from airflow_sky.airflow_api.record import FilesRecord
from airflow_sky.client.retry import Log
from airflow_sky.compat import redact
from airflow_sky.content.lookup import Lookup
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.owner import Fingerprint, Owner, task_label
from airflow_sky.jobs.plan import contents_hash
from airflow_sky.jobs.stored import Stored, UnreadableValue
from airflow_sky.jobs.watch.outcome import Outcome
from airflow_sky.remote.store_urls import RETURN_VALUE, StoreUrl
from airflow_sky.remote.transfer import TransferError
from airflow_sky.remote.words import some_of
from airflow_sky.spec.fingerprint import Parts, differences, hash_of, key_of
from airflow_sky.spec.references import Reference
from airflow_sky.store.access import StoreAccess, store_errors
from airflow_sky.store.outputs import every_url, folder_of, place_of


@dataclass(frozen=True)
class Entry(Stored):
    """A success, or a trial that ``stop_early`` has stopped. It holds no secret, and its parts are hashes."""

    parts: dict[str, str]  # empty if its job was an earlier try's, of which only the key is known
    owner: Owner
    ended_at: float
    handle: JobHandle
    outcome: Outcome
    url: str | None = None
    outputs: dict[str, str | list[str]] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)  # of the outputs' content, by URL
    stamps: dict[str, str] = field(default_factory=dict)  # of their files in the store, likewise
    metrics: dict[str, Any] | None = None  # an encoded `History`
    siblings: list[tuple[int, str]] = field(default_factory=list)  # those that a stop names, with their arguments' hash

    @property
    def origin(self) -> str:
        """The run that this comes from, in words."""
        owner, ended = self.owner, datetime.fromtimestamp(self.ended_at, timezone.utc)
        task = task_label(owner.task_id, owner.map_index)
        job = f"job {self.handle.job_ids[0]}, {ended:%Y-%m-%d %H:%M} UTC"
        fallback = f", with the fallback {self.handle.fallback}" if self.handle.fallback else ""
        return f"run {owner.run_id} of {owner.dag_id}.{task} ({job}{fallback})"


class Trial(NamedTuple):
    """The last two fields of an `Entry`."""

    metrics: dict[str, Any] | None
    siblings: list[tuple[int, str]]


class Cache:
    """The cache, as one task instance sees it."""

    def __init__(self, store: StoreUrl, access: StoreAccess, owner: Owner, log: Log) -> None:
        self._store, self._access, self._owner, self._log = store, access, owner, log

    def find(self, parts: Parts, holds: Callable[[Entry], bool] | None = None) -> Entry | None:
        """Return the entry for these parts if its outputs are all there, and log why if not.

        With ``holds``, a stop will do too, if its reason still holds.
        """
        with store_errors("Airflow cannot read the cache"):
            entry = self._read(self._entry_file(key := key_of(parts)))
            if entry is None and holds and (stopped := self._read(self._entry_file(key, is_stop=True))):
                if is_hit := holds(stopped):
                    self._log.info("Cache hit: no job is launched. The same trial was stopped in %s.", stopped.origin)
                else:
                    self._log.info("Cache miss: the reason why it was stopped in %s no longer holds.", stopped.origin)
                return stopped if is_hit else None
            if entry is None or (entry.handle.fingerprint or Fingerprint()).cache_key != key:
                self._log.info("Cache miss: %s.", self._what_differs(parts))
                return None
            if gone := self._first_gone(entry):
                self._log.info("Cache miss: %s had the same key, but %s has changed or is gone.", entry.origin, gone)
                return None
        self._log.info("Cache hit: no job is launched. The result and the outputs are those of %s.", entry.origin)
        return entry

    def add(
        self,
        files: FilesRecord,
        handle: JobHandle,
        url: str | None,
        outcome: Outcome,
        outputs: Any,
        lookup: Lookup,
        trial: Trial,
    ) -> None:
        """Record an outcome under the key that its job was launched with, unless that no longer says what has run."""
        launched, used = handle.fingerprint or Fingerprint(), [Reference(*it) for it in files.references or ()]
        if not launched.cache_key:
            reason = "its job was launched without a cache key"
        elif outcome.results.unread:
            reason = "its result is unknown"
        elif redact(outcome.results.texts) != outcome.results.texts:
            reason = "its result holds a secret"
        elif contents_hash(lookup.contents(used)) != launched.contents:
            reason = f"what its job uses has changed, or cannot be read again ({some_of(list(map(str, used)))})"
            reason += ". If the job itself writes to a mount, name that in ignore_changes"
        else:
            parts = files.cache_parts if files.cache_parts and key_of(files.cache_parts) == launched.cache_key else {}
            bare = replace(outcome, message="", job=None, metrics=None)
            values = (str(folder_of(files, handle) / rank / RETURN_VALUE) for rank in range(len(handle.job_ids)))
            texts = " ".join(filter(None, outcome.results.texts))
            urls = every_url(outputs) + [it for it in values if json.dumps(it)[:-1] in texts]
            digests = {it: self._digest(place_of(it)) for it in urls}
            stamps = {it: self._stamp(it, digest) or "" for it, digest in digests.items()}
            entry = Entry(parts, self._owner, time.time(), handle, bare, url, outputs, digests, stamps, *trial)
            content = json.dumps(entry.encode())
            latest = [self._latest_file()] if parts and not outcome.stop else []
            for place in (self._entry_file(launched.cache_key, bool(outcome.stop)), *latest):
                self._access.transfer(place).write(place, content.encode())
            return
        self._log.warning("This %s is not cached, as %s.", "stop" if outcome.stop else "success", reason)

    def _digest(self, output: StoreUrl) -> str:
        return self._access.transfer(output).describe(output).digest

    def _stamp(self, url: str, digest: str) -> str | None:
        return self._access.transfer(output := place_of(url)).stamp(output, digest)

    def _first_gone(self, entry: Entry) -> str | None:
        for url, digest in entry.digests.items():
            try:
                if not (stamp := self._stamp(url, digest)) or stamp != entry.stamps.get(url, stamp):
                    return url
            except TransferError as error:
                if error.may_pass:
                    raise
                return url
        return None

    def _what_differs(self, parts: Parts) -> str:
        if (latest := self._read(self._latest_file())) is None:
            return "this task has no earlier success in the store"
        if not (changed := differences(latest.parts, parts)):
            return f"the entry of {latest.origin} is gone"
        return f"{some_of(changed)} changed since {latest.origin}"

    def _read(self, place: StoreUrl) -> Entry | None:
        content = self._access.transfer(place).read(place)
        try:
            return None if content is None else Entry.decode(json.loads(content))
        except (UnreadableValue, ValueError) as error:
            self._log.warning("%s is ignored: %s", place, error)
            return None

    def _entry_file(self, key: str, is_stop: bool = False) -> StoreUrl:
        return self._store / "cache" / f"{key}{'.stopped' * is_stop}.json"

    def _latest_file(self) -> StoreUrl:
        """The file with the task's last success, which is only used to say what has changed."""
        owner = self._owner
        task = hash_of([owner.deployment, owner.dag_id, owner.task_id, owner.map_index])
        return self._store / "cache" / "latest" / f"{task}.json"
