"""Brings an earlier version of a service back: for a rollback, and after a version that has failed."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping
from dataclasses import replace

from airflow_sky.airflow_api import arguments, settings
from airflow_sky.airflow_api.record import SERVICE, TaskRecord
from airflow_sky.client import serve
from airflow_sky.client.rest import RestClient, Row
from airflow_sky.compat import TaskKey
from airflow_sky.content.lookup import Lookup, Unseen
from airflow_sky.errors import SkyConfigError, SkyError
from airflow_sky.jobs.backends.upload import send_zip
from airflow_sky.jobs.background import caller
from airflow_sky.serving import common, history
from airflow_sky.serving.definitions import Definition
from airflow_sky.serving.history import Entry, History
from airflow_sky.serving.history_keeper import HistoryKeeper
from airflow_sky.serving.rollout import Rollout
from airflow_sky.serving.services import AGAIN, apply_again, with_replicas_of
from airflow_sky.spec import references
from airflow_sky.spec.model import Document, secrets_of


class EarlierVersions:
    """The versions in a service's history."""

    def __init__(self, keeper: HistoryKeeper) -> None:
        self._keeper, self._name, self._connector, self._log = keeper, keeper.name, keeper.connector, keeper.log

    def roll_back(self, to_version: int | None, mode: str, ignored: Collection[str]) -> Rollout:
        """Apply an earlier version again, and return the version to wait for."""
        self._keeper.note(TaskRecord(SERVICE))

        async def look(client: RestClient) -> tuple[Row, History]:
            await client.await_requests(serve.SERVICE.applies, self._name.__eq__, f"apply service {self._name}")
            if not (record := await common.find(client, serve.SERVICE, self._name, wake=True)):
                raise SkyConfigError(f"Service {self._name} does not exist, so it cannot be rolled back.")
            return record, await self._keeper.in_step(client, record)

        record, known = self._connector.call(look, self._log)
        target = known.named(to_version) if to_version else self._version_before(known, record)
        try:
            if changed := [it for it in self._changes(self._definition_of(known, target)) if it.name not in ignored]:
                raise SkyConfigError(
                    f"{', '.join(map(str, changed))} has changed since. To use it as it is now, pass "
                    f"ignore_changes={[it.name for it in changed]}"
                )
            return self._apply_again(known, target, mode, over=None)
        except SkyConfigError as error:
            raise SkyConfigError(
                f"Version {target.version} cannot be brought back: {str(error).rstrip('.')}."
            ) from None

    def after_failure(self, failed: Rollout, problem: str, may_restore: bool) -> tuple[Rollout | None, str]:
        """Record a failure, and apply the last good version again if there is one. Return that, and any remark."""
        title = "The last good version"
        try:
            known = self._keeper.fail(failed, problem)
            if not may_restore:
                return None, ""
            if not (good := known.last_good()):
                return None, "The service's history has no good version to apply again."
            if good.spec_hash == failed.spec_hash:
                return None, ""
            title = f"Version {good.version}"
            doubt = self._doubt_about_new_replicas(good, self._definition_of(known, good))
            return self._apply_again(known, good, "rolling", failed.spec_hash, keeps_replicas=bool(doubt)), doubt
        except SkyError as error:
            return None, f"{title} cannot be applied again: {str(error).rstrip('.')}."

    def _doubt_about_new_replicas(self, good: Entry, definition: Definition) -> str:
        """Say why new replicas of a version might not be what its present ones are."""
        try:
            changed = ", ".join(map(str, self._changes(definition)))
        except SkyError as error:
            return f"New replicas of version {good.version} may fail. {error}"
        return changed and f"New replicas of version {good.version} get {changed} as it is now, which has changed."

    def _version_before(self, known: History, record: Row) -> Entry:
        """Choose where a rollback goes. The task's earlier try has chosen for good."""
        own = [it for it in known.versions if it.is_rollback and it.task == TaskKey.of(self._keeper.owner)]
        since = [it for it in known.versions if own and it.at > own[-1].at and it.task != own[-1].task]
        if own and own[-1].restores and not since:
            return known.named(own[-1].restores)
        if own and own[-1].execution_id == self._keeper.owner.execution_id:
            problem = f"Service {self._name} has got version {since[-1].version} since this task rolled it back."
            raise arguments.without_retry(SkyError(problem))
        latest = next((it for it in known.versions if it.version == record["version"]), None)
        if latest and latest.is_rollback and latest.restores and latest.status != history.GOOD:
            return known.named(latest.restores)  # another task's rollback has not finished
        if not (before := known.last_good(but=latest.spec_hash if latest else record["spec_hash"])):
            raise SkyConfigError(
                f"Service {self._name} is not known to have had a good version before {record['version']}."
            )
        return before

    def _apply_again(
        self, known: History, target: Entry, mode: str, over: str | None, keeps_replicas: bool = False
    ) -> Rollout:
        """Apply a version again. With ``over``, do that only in place of the version that has this hash."""
        definition = self._definition_of(known, target)
        latest = self._connector.call(lambda client: client.serve_definition(serve.SERVICE, self._name), self._log)
        (task, secrets), upload = definition.with_secrets(latest), definition.upload
        task = with_replicas_of(task, target.replicas_of) if target.replicas_of else task

        async def record(found: Row | None, task: Document, rollout: Rollout, is_sent: bool) -> None:
            if is_sent:
                entry = self._keeper.entry(known, rollout, history.APPLIED, target.inputs, restores=target.version)
                entry = replace(entry, is_rollback=over is None, replicas_of=task.get("_metadata", {}).get(AGAIN))
                await caller()(lambda: self._keeper.write(known.with_entry(entry)))

        async def send(client: RestClient) -> Rollout:
            if upload and not await client.has_blob(upload.blob_id):
                with contextlib.ExitStack() as held:
                    fetch = self._keeper.files(definition.credentials).fetched(upload)
                    with (await caller()(lambda: held.enter_context(fetch))).open("rb") as file:
                        await send_zip(client, upload.blob_id, file)
            sent = task, definition.config, upload.blob_id if upload else None
            rollout = Rollout(self._name, target.spec_hash)
            return await apply_again(client, rollout, *sent, mode, over, keeps_replicas, record)

        if definition.borrowed:
            self._log.warning(
                "%s keeps the latest version's value: it has no reference.", ", ".join(definition.borrowed)
            )
        self._log.info("Applying version %d of service %s again.", target.version, self._name)
        rollout = self._connector.call(send, self._log, secrets)
        own = TaskRecord(SERVICE, secret_references=definition.references, credentials=definition.credentials)
        self._keeper.note(replace(own, version=own.mark_of(rollout.spec_hash)))
        return replace(rollout, outage_timeout=settings.outage_timeout(), restores=target.version)

    def _definition_of(self, known: History, entry: Entry) -> Definition:
        gone = Definition(problem=f"only the last {history.KEPT_VERSIONS} good versions are kept")
        if (definition := known.definitions.get(entry.spec_hash, gone)).problem:
            raise SkyConfigError(definition.problem)
        return definition

    def _changes(self, definition: Definition) -> list[references.Reference]:
        """List the inputs, buckets and images of a version that are no longer what they were."""

        def variables() -> Mapping[str, str]:
            task = definition.with_secrets({})[0] if definition.references is not None else definition.task
            return {name: it for name, it in {**task.get("envs", {}), **secrets_of(task)}.items() if it}

        before = {references.Reference(*it[:3]): it[3] for it in definition.contents}
        now = Lookup(self._connector, definition.credentials, variables, self._log, self._keeper.warn).contents(before)
        return [it for it, content in now.items() if content != before[it] and not isinstance(content, Unseen)]
