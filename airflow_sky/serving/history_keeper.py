"""Keeps a service's history up to date for one try, with the files that its versions need."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from airflow_sky.airflow_api import settings
from airflow_sky.airflow_api.outage import retry_blocking
from airflow_sky.airflow_api.record import TaskRecord, write_record_for_ui
from airflow_sky.client import serve
from airflow_sky.client.masking import Masker
from airflow_sky.client.rest import RestClient, Row
from airflow_sky.client.retry import Log, best_effort
from airflow_sky.compat import TaskKey, redact
from airflow_sky.compat.state import from_a_task
from airflow_sky.connections.connector import Connector
from airflow_sky.jobs.background import caller
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.stored import UnreadableValue
from airflow_sky.serving import history
from airflow_sky.serving.definitions import Definition
from airflow_sky.serving.history import Entry, History, new_entry
from airflow_sky.serving.rollout import Rollout, Version
from airflow_sky.serving.served_files import ServedFiles

_LONGEST_REASON = 300
_LONGEST_CHECK = 7 * 86400.0  # then the copies of a candidate whose task was killed can go


@dataclass(frozen=True)
class HistoryKeeper:
    """One try's way to its service's history. Its methods call Airflow, and wait out an outage of that."""

    name: str
    connector: Connector
    owner: Owner
    log: Log

    def read(self) -> History:
        read = functools.partial(history.read_history, from_a_task(), self.name, self._server_url)
        return retry_blocking(read, "read the service's history", settings.retry_timeout(), self.log, _unless_damaged)

    def write(self, known: History) -> None:
        write = functools.partial(history.write_history, from_a_task(), self.name, self._server_url, known)
        retry_blocking(write, "store the service's history", settings.retry_timeout(), self.log)

    async def in_step(self, client: RestClient, record: Row | None, own: str | None = None) -> History:
        """Read the history, and add the version that serves if it lacks that. One with the hash ``own`` is left out."""
        known = (stored := await caller()(self.read)).in_step_with(record)
        is_unknown = record and not any(it.version == record["version"] for it in known.versions)
        if record and is_unknown and not (own and own == record["spec_hash"]) and Version(record).has_taken_over:
            sent = serve.as_sent(await client.serve_definition(serve.SERVICE, self.name))
            spec_hash, definition = Definition.adopted(sent)
            known = known.with_entry(
                new_entry(record["version"], record["spec_hash"] or spec_hash, history.GOOD), definition
            )
        if known != stored:
            await caller()(lambda: self.write(known))
        return known

    def entry(self, known: History, rollout: Rollout, status: str, inputs: Mapping[str, str], **more: Any) -> Entry:
        """Make the entry of a version that this task applies."""
        entry, good = new_entry(rollout.version, rollout.spec_hash, status, inputs), known.last_good()
        entry = replace(entry, task=TaskKey.of(self.owner), execution_id=self.owner.execution_id)
        return replace(entry, previous_version=good.version if good else None, **more)

    def add(self, known: History, entry: Entry, definition: Definition, files: ServedFiles) -> None:
        """Add a version to the history, and remove the files of those that it no longer keeps."""
        self._write_and_tidy(known.with_copies(files.copies).with_entry(entry, definition), files)

    def hold(self, copies: list[str]) -> None:
        """Record a candidate's copies, so that they go in the end even if its task is killed."""
        if copies:
            self.write(self.read().with_copies(copies, _LONGEST_CHECK))

    def succeed(self, version: int, is_trial: bool) -> int | None:
        """Record that a version serves, and return the good one that it has replaced."""
        previous = None
        with best_effort(self.log, "The service's history lacks this version's success until the next apply."):
            known = self.read()
            previous = next((it.previous_version for it in known.versions if it.version == version), None)
            if not is_trial and (now := known.as_good(version)) != known:
                self.write(now)
        return previous

    def fail(self, failed: Rollout, problem: str) -> History:
        """Record that a version has failed, and return the history."""
        known = self.read()
        if failed.version:
            self.write(known := known.as_failed(failed.version, _short(problem)))
        return known

    def note(self, record: TaskRecord) -> None:
        """Store the task's own record."""
        write_record_for_ui(TaskKey.of(self.owner), record, self.log)

    def reject(self, candidate: Rollout, reason: str, check: str | None, credentials: Mapping[str, str]) -> None:
        """Record that a candidate has failed, and remove the copies of its inputs."""
        with best_effort(self.log, "The service's history lacks this failure."):
            known = self.read()
            entry = self.entry(
                known, replace(candidate, version=None), history.REJECTED, candidate.inputs or {}, check=check
            )
            known = known.with_copies(candidate.copies or ()).with_entry(replace(entry, reason=_short(reason)))
            self._write_and_tidy(known, self.files(credentials))

    def files(self, credentials: Mapping[str, str]) -> ServedFiles:
        name = history.place_name(self.name, self._server_url)
        return ServedFiles(name, self.connector.store_url(), credentials, self.warn)

    def warn(self, message: str) -> None:
        self.log.warning("%s", message)

    def _write_and_tidy(self, known: History, files: ServedFiles) -> None:
        self.write(known)
        if removed := files.remove(known.unneeded()):
            self.write(replace(known, made={url: it for url, it in known.made.items() if url not in removed}))

    @functools.cached_property
    def _server_url(self) -> str:
        return self.connector.api_client(self.log, Masker()).server.url


def _unless_damaged(error: BaseException) -> None:
    if isinstance(error, UnreadableValue):
        raise error


def _short(message: str) -> str:
    return str(redact(message)).partition("\n")[0][:_LONGEST_REASON]
