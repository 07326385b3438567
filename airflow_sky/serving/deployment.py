"""The steps of a task that applies a version of a service, before and after its wait."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from airflow_sky.airflow_api import settings
from airflow_sky.airflow_api.exposure import secrets_to_refuse
from airflow_sky.airflow_api.record import SERVICE, Ending, TaskRecord
from airflow_sky.client import serve
from airflow_sky.client.masking import Masker
from airflow_sky.client.rest import RestClient, Row
from airflow_sky.client.retry import Log
from airflow_sky.compat import redact
from airflow_sky.connections.connector import Connector
from airflow_sky.connections.gateway import OpenConnection, gateway
from airflow_sky.content.description import describe, pin
from airflow_sky.errors import SkyError
from airflow_sky.jobs.background import background, caller
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.jobs.sensing.condition import SensorResult
from airflow_sky.serving import history
from airflow_sky.serving.checks import RolloutCheck
from airflow_sky.serving.definitions import Definition
from airflow_sky.serving.failures import give_up
from airflow_sky.serving.history_keeper import HistoryKeeper
from airflow_sky.serving.records import Records
from airflow_sky.serving.rollback import EarlierVersions
from airflow_sky.serving.rollout import Rollout
from airflow_sky.serving.served_files import ServedFiles
from airflow_sky.serving.services import NewVersion, apply_service
from airflow_sky.spec import references
from airflow_sky.spec.bundle import Bundle
from airflow_sky.spec.fingerprint import Description
from airflow_sky.spec.model import Document
from airflow_sky.store.planning import as_described, inputs_only

_LAST_LOOK_TIME, _GIVE_UP_TIME = 120.0, 900.0
_MOST_INPUTS = 20  # in the history


@dataclass(frozen=True)
class Planned:
    """A version as a task has asked for it, and as it is sent: with its files pinned, and its inputs' copies."""

    asked: LaunchPlan
    plan: LaunchPlan
    description: Description
    files: ServedFiles

    @property
    def inputs(self) -> dict[str, str]:
        given = self.asked.spec.files.inputs if self.asked.spec.files else {}
        return dict([(path, str(place)) for path, place in given.items() if place][:_MOST_INPUTS])


class Deployment:
    """One try's dealings with its service. Nothing that stops the try touches the service.

    :param masks: Gives the values to mask in a replica's log, besides the secrets that SkyPilot has stored.
    """

    def __init__(
        self, name: str, connector: Connector, owner: Owner, masks: Callable[[], Sequence[str]], log: Log
    ) -> None:
        self.name, self.connector, self.owner, self.masks, self.log = name, connector, owner, masks, log
        self.keeper = HistoryKeeper(name, connector, owner, log)

    def plan(self, plan: LaunchPlan, inputs: Mapping[str, object]) -> Planned:
        """Pin a version's files and describe it."""
        asked, files = inputs_only(pin(plan), inputs, self.connector.store_url()), self.keeper.files(plan.credentials)
        description = describe(
            plan := files.with_inputs(asked), "service", self.owner.execution_id, self.connector, self.log
        )
        return Planned(asked, as_described(plan, description), description, files)

    async def prepare(self, client: RestClient, planned: Planned) -> NewVersion:
        """Upload a version's local files, and return it as it is sent."""
        gateway().will_apply(client, planned.asked, self.owner)
        return await NewVersion.prepare(client, self.name, planned.plan.spec, planned.description)

    def apply(self, planned: Planned, mode: str, is_tried: bool, checked: str | None = None) -> Rollout:
        """Create or update the service, and return the version to wait for.

        :param is_tried: As for `apply_service`.
        :param checked: The mark of the version that has passed its check.
        """

        async def send(client: RestClient) -> Rollout:
            new, ask = await self.prepare(client, planned), caller()
            if checked not in (None, new.mark):
                raise SkyError(
                    f"Service {self.name} is left as it is, as what it is made of has changed during its check. If a "
                    "mount is meant to change all the time, name it in ignore_changes."
                )

            async def record(found: Row | None, task: Document, rollout: Rollout, is_sent: bool) -> None:
                known = await self.keeper.in_step(client, found, None if is_sent else rollout.spec_hash)
                if is_sent or not any(it.version == rollout.version for it in known.versions):
                    status = history.TRIAL if rollout.is_trial else history.APPLIED
                    entry = self.keeper.entry(known, rollout, status, planned.inputs, check=checked and "passed")
                    await ask(
                        lambda: self.keeper.add(known, entry, self._definition(task, new, planned), planned.files)
                    )

            differs = (await ask(self.keeper.read)).has_borrowed_secrets(new.spec_hash)
            return await apply_service(client, self.name, new, mode, is_tried, record, differs)

        rollout = self.connector.call(send, self.log, planned.plan.secrets)
        self.keeper.note(TaskRecord.of_version(SERVICE, rollout.spec_hash, planned.plan))
        return replace(rollout, outage_timeout=settings.outage_timeout())

    def succeed(self, rollout: Rollout, result: SensorResult) -> dict[str, Any]:
        """Record that a version serves, and return the task's result."""
        self.log.info("%s", result.message)
        return dict(result.value) | {"previous_version": self.keeper.succeed(result.value["version"], rollout.is_trial)}

    def last_look(self, rollout: Rollout, interval: float) -> SensorResult | None:
        """Read the service when the time is up. A version that serves alone by then passes, however briefly it has."""

        async def look(opened: OpenConnection) -> SensorResult | None:
            check = RolloutCheck(Records(opened.require_api(), serve.SERVICE), replace(rollout, is_new=False))
            return await check.wait(interval, _LAST_LOOK_TIME, once=True)

        return self.connector.run(look, self.log, has_worked=True)

    def give_up(self, rollout: Rollout, problem: str, may_restore: bool) -> tuple[str, Rollout | None]:
        """Deal with a version that has failed. Return what to say, and the last good one if that is applied again."""
        earlier, restoring = EarlierVersions(self.keeper), None

        async def restore() -> tuple[bool, str]:
            nonlocal restoring
            restoring, remark = await caller()(lambda: earlier.after_failure(rollout, problem, may_restore))
            return restoring is not None, remark

        client = self.connector.api_client(self.log, Masker(self.masks()))
        try:
            with background(client.aclose) as loop:
                state = loop.run(lambda: give_up(client, rollout, restore), timeout=_GIVE_UP_TIME)
        except (SkyError, TimeoutError) as error:
            state = f"Its replicas may still be up, as their state could not be read. {error}"
        return str(redact(f"{problem} {state}".strip())), restoring

    def note_failure(self, spec_hash: str, message: str) -> None:
        record = TaskRecord(SERVICE, ending=Ending(None, message))
        self.keeper.note(replace(record, version=record.mark_of(spec_hash)))

    def _definition(self, task: Document, new: NewVersion, planned: Planned) -> Definition:
        """Make a version's definition. A TLS key is not kept, and SkyPilot does not need it again."""
        spec, seen = planned.plan.spec, planned.description.without_doubts().contents
        sources = [it for it in spec.sources if not it.is_key]
        if "tls" in task["service"]:
            names = {it.name for it in sources}
            task = task | {"service": {key: it for key, it in task["service"].items() if key != "tls"}}
            task["file_mounts_mapping"] = {
                at: it for at, it in task.get("file_mounts_mapping", {}).items() if it in names
            }
        bundle = spec.bundle if sources == spec.sources else Bundle(sources)
        upload, problem = None, None
        if bundle and sources:
            if path := bundle.first_with(secrets_to_refuse(planned.plan).is_in):
                problem = f"its local files are not kept, since {path} holds a secret"
            elif not (upload := planned.files.keep(bundle)):
                problem = "there was no store for its local files"
        contents = [(*it, content) for it, content in seen.items() if it.kind != references.GIT]  # that has its commit
        own = Definition(problem=problem) if problem else Definition.of(task, new.config, planned.plan)
        if own.problem:
            self.log.warning("This version cannot be brought back later: %s.", own.problem)
        return replace(own, upload=upload, contents=contents, copies=planned.files.copies)
