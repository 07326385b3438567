"""What a task that applies a service does before and after its wait. Nothing that stops it touches the service."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from airflow_sky.airflow_api import arguments, settings
from airflow_sky.airflow_api.record import SERVICE, Ending, TaskRecord, write_record_for_ui
from airflow_sky.client import serve
from airflow_sky.client.masking import Masker
from airflow_sky.client.rest import RestClient
from airflow_sky.client.retry import Log
from airflow_sky.compat import TaskKey, redact
from airflow_sky.connections.connector import Connector
from airflow_sky.connections.gateway import OpenConnection, gateway
from airflow_sky.content.description import describe, pin
from airflow_sky.errors import SkyError, SkyJobFailedError, SkyTimeoutError
from airflow_sky.jobs.background import background
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.jobs.sensing.condition import PASSED, REPLACED, SensorResult
from airflow_sky.serving.checks import RolloutCheck
from airflow_sky.serving.records import Records
from airflow_sky.serving.rollout import Rollout
from airflow_sky.serving.served_inputs import with_served_inputs
from airflow_sky.serving.services import apply_service, give_up
from airflow_sky.store.planning import as_described, inputs_only

_LAST_LOOK_TIME, _GIVE_UP_TIME = 120.0, 900.0


@dataclass(frozen=True)
class Deployment:
    """One try's dealings with its service.

    :param masks: Gives the values to mask in a replica's log, besides the secrets that SkyPilot has stored.
    """

    connector: Connector
    owner: Owner
    masks: Callable[[], Sequence[str]]
    log: Log

    def apply(self, name: str, plan: LaunchPlan, inputs: Mapping[str, object], mode: str, is_tried: bool) -> Rollout:
        """Create or update the service, and return the version to wait for. ``is_tried`` is as for `apply_service`."""
        write_record_for_ui(TaskKey.of(self.owner), TaskRecord(SERVICE), self.log)
        store_url, warn = self.connector.store_url(), functools.partial(self.log.warning, "%s")
        asked = inputs_only(pin(plan), inputs, store_url)
        plan = with_served_inputs(asked, name, store_url, warn)
        description = describe(plan, "service", self.owner.execution_id, self.connector, self.log)

        async def send(client: RestClient) -> Rollout:
            gateway().will_apply(client, asked, self.owner)
            return await apply_service(client, name, as_described(plan, description).spec, description, mode, is_tried)

        rollout = self.connector.call(send, self.log, plan.secrets)
        write_record_for_ui(TaskKey.of(self.owner), TaskRecord.of_version(SERVICE, rollout.spec_hash, plan), self.log)
        return replace(rollout, outage_timeout=settings.outage_timeout())

    def conclude(self, rollout: Rollout, result: SensorResult | None, interval: float) -> dict[str, Any]:
        """Return the task's result after its wait, or give the version up and raise."""
        if (result := result or self._last_look(rollout, interval)) is None:
            problem = f"The new version of service {rollout.service} was not ready in the time allowed."
            raise SkyTimeoutError(self._give_up(rollout, problem))
        if result.result == REPLACED:  # a retry would undo what someone has done since
            raise arguments.without_retry(SkyError(result.message))
        if result.result != PASSED:
            raise SkyJobFailedError(self._give_up(rollout, result.message))
        self.log.info("%s", result.message)
        return dict(result.value)

    def _last_look(self, rollout: Rollout, interval: float) -> SensorResult | None:
        """Read the service when the time is up. A version that serves alone by then passes, however briefly it has."""

        async def look(opened: OpenConnection) -> SensorResult | None:
            check = RolloutCheck(Records(opened.require_api(), serve.SERVICE), replace(rollout, is_new=False))
            return await check.wait(interval, _LAST_LOOK_TIME, once=True)

        return self.connector.run(look, self.log, has_worked=True)

    def _give_up(self, rollout: Rollout, problem: str) -> str:
        client = self.connector.api_client(self.log, Masker(self.masks()))
        try:
            with background(client.aclose) as loop:
                state = loop.run(lambda: give_up(client, rollout), timeout=_GIVE_UP_TIME)
        except (SkyError, TimeoutError) as error:
            state = f"Its replicas may still be up, as their state could not be read. {error}"
        message = str(redact(f"{problem} {state}".strip()))
        record = TaskRecord(SERVICE, ending=Ending(None, message))
        record = replace(record, version=record.mark_of(rollout.spec_hash))
        write_record_for_ui(TaskKey.of(self.owner), record, self.log)
        return message
