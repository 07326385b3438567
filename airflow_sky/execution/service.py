"""Drives a task that applies a service: sends its version, waits for that, and says what has become of it."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from airflow_sky.client.masking import Masker
from airflow_sky.client.retry import Log
from airflow_sky.compat import TaskDeferred, TaskKey, redact
from airflow_sky.errors import SkyError, SkyJobFailedError, SkyTimeoutError
from airflow_sky.execution.files import as_described, inputs_only
from airflow_sky.execution.served_inputs import with_served_inputs
from airflow_sky.hooks._connector import Connector
from airflow_sky.hooks.api_server import SkyHook
from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.backends.upload import pinned
from airflow_sky.jobs.background import background
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.jobs.sensing.check import check_for
from airflow_sky.jobs.sensing.condition import PASSED, REPLACED, SensorCondition, SensorResult
from airflow_sky.jobs.sensing.selection import JobSelection
from airflow_sky.jobs.serve.rollout import Rollout
from airflow_sky.jobs.serve.services import apply_service, give_up
from airflow_sky.runtime import arguments, settings
from airflow_sky.runtime.record import SERVICE, Ending, TaskRecord, write_record_for_ui
from airflow_sky.triggers._handover import TriggerResult, trigger_timeout
from airflow_sky.triggers._sensor import SensorTrigger

_NO_LIMIT = 10 * 365 * 86400.0  # a trigger's deadline is a number in JSON
_LAST_LOOK_TIME, _GIVE_UP_TIME = 120.0, 900.0


@dataclass(frozen=True)
class ServiceTask:
    """One process's part of a try. Nothing that stops the task touches the service.

    :param masks: Gives the values to mask in a replica's log, besides the secrets that SkyPilot has stored.
    """

    hook: SkyHook
    owner: Owner
    poll_interval: float
    masks: Callable[[], Sequence[str]]
    log: Log
    is_tried: bool = False  # as for `apply_service`

    def apply(self, name: str, plan: LaunchPlan, inputs: Any, mode: str) -> Rollout:
        """Create or update the service, and return the version to wait for."""
        write_record_for_ui(TaskKey.of(self.owner), TaskRecord(SERVICE), self.log)
        plan = inputs_only(replace(plan, spec=pinned(plan.spec)), inputs, self.hook.store_url())
        warn = functools.partial(self.log.warning, "%s")
        plan = with_served_inputs(plan, name, self.hook.store_url(), warn)
        description = self.hook.describe(plan, "service", self.owner.execution_id, warn)
        spec = as_described(plan, description).spec
        rollout = self.hook.run_with_client(
            lambda client: apply_service(client, name, spec, description, mode, self.is_tried), plan.secrets, self.log
        )
        write_record_for_ui(TaskKey.of(self.owner), TaskRecord.of_version(SERVICE, rollout.spec_hash, plan), self.log)
        return replace(rollout, outage_timeout=settings.outage_timeout())

    def wait(self, rollout: Rollout, deadline: float | None) -> dict[str, Any]:
        """Wait on the worker until the version serves alone, and return the task's result."""

        async def check(backend: JobBackend) -> SensorResult | None:
            left = math.inf if deadline is None else max(deadline - time.time(), self.poll_interval)
            return await check_for(backend, *_goal(rollout)).wait(self.poll_interval, left)

        return self._conclude(rollout, Connector.through(self.hook).run(check, self.log, has_worked=True))

    def defer(self, rollout: Rollout, deadline: float | None) -> NoReturn:
        """Wait in the triggerer. The task goes on in its method ``_resume``, which calls `resume`."""
        selection, condition = _goal(rollout)
        trigger = SensorTrigger(
            **Connector.through(self.hook).trigger_arguments(),
            selection=selection.encode(),
            goal=condition.encode(),
            interval=self.poll_interval,
            deadline=deadline or time.time() + _NO_LIMIT,
        )
        raise TaskDeferred(
            trigger=trigger,
            method_name="_resume",
            kwargs={"rollout": rollout.encode(), "deadline": deadline},
            timeout=None if deadline is None else trigger_timeout(deadline),
        )

    def resume(self, event: Mapping[str, Any], rollout: Mapping[str, Any], deadline: float | None) -> dict[str, Any]:
        """Go on after the trigger has fired, and return the task's result."""
        reported, version = TriggerResult.decode(event), Rollout.decode(rollout)
        if reported.connection_unreadable:
            self.log.warning("%s The task waits on its worker.", reported.message)
            return self.wait(version, deadline)
        reported.raise_error()
        return self._conclude(version, reported.sensor_result)

    def _conclude(self, rollout: Rollout, result: SensorResult | None) -> dict[str, Any]:
        if (result := result or self._last_look(rollout)) is None:
            problem = f"The new version of service {rollout.service} was not ready in the time allowed."
            raise SkyTimeoutError(self._give_up(rollout, problem))
        if result.result == REPLACED:  # a retry would undo what someone has done since
            raise arguments.without_retry(SkyError(result.message))
        if result.result != PASSED:
            raise SkyJobFailedError(self._give_up(rollout, result.message))
        self.log.info("%s", result.message)
        return dict(result.value)

    def _last_look(self, rollout: Rollout) -> SensorResult | None:
        """Read the service when the time is up. A version that serves alone by then passes, however briefly it has."""

        async def check(backend: JobBackend) -> SensorResult | None:
            goal = _goal(replace(rollout, is_new=False))
            return await check_for(backend, *goal).wait(self.poll_interval, _LAST_LOOK_TIME, once=True)

        return Connector.through(self.hook).run(check, self.log, has_worked=True)

    def _give_up(self, rollout: Rollout, problem: str) -> str:
        client = self.hook.create_client(self.log, Masker(self.masks()))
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


def _goal(rollout: Rollout) -> tuple[JobSelection, SensorCondition]:
    return JobSelection(service=rollout.service), SensorCondition(rollout=rollout)
