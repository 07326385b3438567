"""Finds an earlier success that had the same key, and records a new one. Entries are files in the store."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from typing import Any

from airflow_sky.client.masking import Masker
from airflow_sky.client.retry import Log
from airflow_sky.compat import redact
from airflow_sky.execution.files import every_url, place_of, store_errors
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.plan import LaunchPlan, cache_tag
from airflow_sky.jobs.stored import Stored, UnreadableValue
from airflow_sky.jobs.watch.outcome import Outcome
from airflow_sky.remote.places import RETURN_VALUE, Place
from airflow_sky.remote.stores import FILES_AT_ONCE
from airflow_sky.remote.transfer import TransferError
from airflow_sky.runtime.record import FilesRecord
from airflow_sky.runtime.store import StoreAccess
from airflow_sky.spec.fingerprint import Parts, differences, hash_of, key_of, spec_values, unhashable
from airflow_sky.spec.model import masked

_MOST_NAMED = 12


@dataclass(frozen=True)
class Entry(Stored):
    """A success. Its parts are hashes, and its results have been checked for secrets."""

    parts: dict[str, str]
    owner: Owner
    ended_at: float
    handle: JobHandle
    outcome: Outcome
    url: str | None = None
    outputs: dict[str, str | list[str]] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)  # of the outputs' content, by URL

    @property
    def origin(self) -> str:
        """The run that this comes from, in words."""
        owner, ended = self.owner, datetime.fromtimestamp(self.ended_at, timezone.utc)
        task = owner.task_id + (f"[{owner.map_index}]" if owner.map_index >= 0 else "")
        job = f"job {self.handle.job_ids[0]}, {ended:%Y-%m-%d %H:%M} UTC"
        return f"run {owner.run_id} of {owner.dag_id}.{task} ({job})"


class Cache:
    """The cache, as one task instance sees it."""

    def __init__(self, store: Place, access: StoreAccess, owner: Owner, log: Log) -> None:
        self._store, self._access, self._owner, self._log = store, access, owner, log

    def parts_of(self, plan: LaunchPlan) -> Parts:
        """Hash all that decides a job's result, and warn of what cannot be hashed.

        Secrets are masked first, since a short one could be guessed from its hash.
        """
        files, masker = plan.spec.files, Masker(plan.secrets)
        assert files is not None

        def mask(text: str) -> str:
            return str(redact(masker(text) if masker.is_in(text) else text))

        with store_errors("Airflow cannot read an input, so the cache key is unknown"):
            inputs = self._input_parts(files.inputs)
        values = spec_values(plan.spec) | {
            "the cache version": plan.cache_version,
            "the declared outputs": dict(sorted(files.outputs.items())),
            "the number of jobs": [plan.ranks, files.by_rank],
            "the pool or cluster": plan.shared_machine,
            "whether a result is read": [files.keeps_result, plan.spec.expects_result],
        }
        if plan.fallbacks:  # a success that needed one is cached too
            values["the fallbacks"] = [
                [sorted(map(str, it.on)), dict(it.resources), dict(it.envs), it.num_nodes] for it in plan.fallbacks
            ]
        safe = {name: masked(value, mask) for name, value in values.items()}
        unseen = unhashable(plan.spec) + [f"the secret in {name}" for name in values if safe[name] != values[name]]
        unseen += [f"what is installed on {plan.shared_machine}"] if plan.shared_machine else []
        if unseen:
            self._log.warning(
                "The cache cannot see a change in %s. After one, change the task's cache version.",
                mask(", ".join(unseen)),
            )
        return {name: hash_of(value) for name, value in safe.items()} | inputs

    def find(self, parts: Parts) -> Entry | None:
        """Return the entry for these parts if its outputs are all there, and log why if not."""
        with store_errors("Airflow cannot read the cache"):
            entry = self._read(self._entry_file(parts))
            if entry is None or entry.parts != parts:
                self._log.info("Cache miss: %s.", self._what_differs(parts))
                return None
            if gone := self._first_gone(entry):
                self._log.info("Cache miss: %s had the same key, but its output %s is gone.", entry.origin, gone)
                return None
        self._log.info("Cache hit: no job is launched. The result and the outputs are those of %s.", entry.origin)
        return entry

    def add(self, files: FilesRecord, handle: JobHandle, url: str | None, outcome: Outcome, outputs: Any) -> None:
        """Record a success, unless its job may have run something other than what the key stands for."""
        parts = files.cache_parts or {}
        inputs = {path: place_of(url) for path, url in files.inputs.items()}
        if cache_tag(parts) not in handle.spec_hash:
            reason = "its job was launched before the task changed"
        elif outcome.results.unread:
            reason = "its result is unknown"
        elif redact(outcome.results.texts) != outcome.results.texts:
            reason = "its result holds a secret"
        elif not self._input_parts(inputs).items() <= parts.items():
            reason = "an input changed while its job ran"
        else:
            bare = replace(outcome, message="", job=None)
            values = (str(place_of(files.folder) / rank / RETURN_VALUE) for rank in range(len(handle.job_ids)))
            texts = " ".join(filter(None, outcome.results.texts))
            urls = every_url(outputs) + [it for it in values if json.dumps(it)[:-1] in texts]
            digests = {it: self._digest(place_of(it)) for it in urls}
            content = json.dumps(Entry(parts, self._owner, time.time(), handle, bare, url, outputs, digests).encode())
            for place in (self._entry_file(parts), self._latest_file()):
                self._access.transfer(place).write(place, content.encode())
            return
        self._log.warning("This success is not cached, as %s.", reason)

    def _input_parts(self, inputs: Mapping[str, Place | None]) -> Parts:
        places = {path: (self._access.transfer(place), place) for path, place in inputs.items() if place}
        with ThreadPoolExecutor(FILES_AT_ONCE) as threads:
            digests = dict(
                zip(places, threads.map(lambda it: it[0].describe(it[1]).digest, places.values()), strict=True)
            )
        return {f"input {path}": digests.get(path, "")[:32] for path in inputs}

    def _digest(self, output: Place) -> str:
        return self._access.transfer(output).describe(output).digest

    def _first_gone(self, entry: Entry) -> str | None:
        for url, digest in entry.digests.items():
            try:
                if not self._access.transfer(output := place_of(url)).is_intact(output, digest):
                    return url
            except TransferError as error:
                if error.may_pass:
                    raise
                return f"{url} is damaged or"
        return None

    def _what_differs(self, parts: Parts) -> str:
        if (latest := self._read(self._latest_file())) is None:
            return "this task has no earlier success in the store"
        if not (changed := differences(latest.parts, parts)):
            return f"the entry of {latest.origin} is gone"
        more = f" and {len(changed) - _MOST_NAMED} more" if len(changed) > _MOST_NAMED else ""
        return f"{', '.join(changed[:_MOST_NAMED])}{more} changed since {latest.origin}"

    def _read(self, place: Place) -> Entry | None:
        content = self._access.transfer(place).read(place)
        try:
            return None if content is None else Entry.decode(json.loads(content))
        except (UnreadableValue, ValueError) as error:
            self._log.warning("%s is ignored: %s", place, error)
            return None

    def _entry_file(self, parts: Parts) -> Place:
        return self._store / "cache" / f"{key_of(parts)}.json"

    def _latest_file(self) -> Place:
        """The file with the task's last success, which is only used to say what has changed."""
        owner = self._owner
        task = hash_of([owner.deployment, owner.dag_id, owner.task_id, owner.map_index])
        return self._store / "cache" / "latest" / f"{task}.json"
