"""What every sensor has in common: its three modes."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from airflow_sky.compat import (
    AirflowFailException,
    AirflowSensorTimeout,
    AirflowSkipException,
    BaseSensorOperator,
    PokeReturnValue,
    TaskKey,
)
from airflow_sky.errors import SkyError, _MissingConnectionError
from airflow_sky.operators._base import DEFAULT_DEFERRABLE
from airflow_sky.operators._mixins import WhoOperator
from airflow_sky.runtime import arguments
from airflow_sky.runtime.record import keep_for_the_ui

if TYPE_CHECKING:
    from airflow_sky.compat import Context
    from airflow_sky.hooks._connector import BackendRef
    from airflow_sky.jobs.backends.base import JobBackend
    from airflow_sky.jobs.sensing.condition import SensorCondition, SensorResult
    from airflow_sky.jobs.sensing.selection import JobSelection
    from airflow_sky.triggers._sensor import SensorTrigger

# How long one poke may try. One that will give up its worker does not ride out an outage there.
_SHORTEST_POKE, _LONGEST_POKE = 10.0, 120.0


class SensorBase(WhoOperator, BaseSensorOperator):
    """:param deferrable: Wait in the triggerer, and free the worker."""

    ui_color = "#e8f4e5"

    def __init__(self, *, deferrable: bool = DEFAULT_DEFERRABLE, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.deferrable = deferrable
        self._deadline: float | None = None
        self._kept = self._has_poked = False

    def execute(self, context: Context) -> Any:
        self._deadline = time.time() + self.timeout
        with arguments.no_retry_on_bad_input():  # out here, soft_fail cannot turn a mistake into a skip
            return super().execute(context)

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        with arguments.no_retry_on_bad_input():
            return super().resume_execution(next_method, next_kwargs, context)

    def poke(self, context: Context) -> bool | PokeReturnValue:
        from airflow_sky.jobs.sensing.check import sense

        target, selection, condition = self._question()
        if selection.job_ids == []:
            raise AirflowSkipException("job_id is an empty list, so there is nothing to wait for.")
        if selection.pool is None and not self._kept:
            self._keep(context, {})
        deadline = self._deadline or time.time() + self.timeout
        patience = max(_SHORTEST_POKE, deadline - time.time())
        if self.deferrable or self.reschedule:
            patience = min(patience, _LONGEST_POKE)

        async def look(backend: JobBackend) -> SensorResult | None:
            return await sense(backend, selection, condition).wait(self._interval, patience, once=True)

        try:
            verdict = target.run(look, self.log, has_worked=self._has_poked)
        except _MissingConnectionError as error:
            if not self._has_poked:
                raise
            self.log.warning("The connection could not be read just now. %s", error)
            return False
        self._has_poked = True
        if verdict:
            return PokeReturnValue(True, self._conclude(verdict, context))
        if self.deferrable:
            self._defer_until(deadline)
        return False

    def _defer_until(self, deadline: float) -> None:
        from airflow_sky.triggers._handover import backstop

        self.defer(trigger=self._trigger(deadline), method_name="_resume", timeout=backstop(deadline))

    def _trigger(self, deadline: float) -> SensorTrigger:
        from dataclasses import asdict

        from airflow_sky.triggers._sensor import SensorTrigger

        target, selection, condition = map(asdict, self._question())  # type: ignore[arg-type]
        return SensorTrigger(target, selection, condition, self._interval, deadline, self.silent_fail)

    def _resume(self, context: Context, event: Mapping[str, Any]) -> Any:
        from airflow_sky.jobs.sensing.condition import SensorResult
        from airflow_sky.triggers._handover import raise_any_error, restore

        try:
            if event.get("unwatched"):
                verdict = self._wait_here(event["message"], event["deadline"])
            else:
                raise_any_error(event)
                verdict = event["verdict"] and restore(SensorResult, event["verdict"])
        except SkyError as error:
            if self.never_fail:
                raise AirflowSkipException(f"Skipping, as the sensor has never_fail. {error}") from error
            raise
        if verdict is None:
            raise AirflowSensorTimeout(f"The sensor has timed out after {self.timeout:g} s.")
        return self._conclude(verdict, context)

    def _wait_here(self, problem: str, deadline: float) -> SensorResult | None:
        """Go on without the triggerer, unless its trouble with the connection was everyone's."""
        from airflow_sky.runtime.outage import await_connection

        self.log.warning("%s", problem)
        target = self._question()[0]
        if await_connection(target, max(1.0, deadline - time.time()), self.log):
            self._defer_until(deadline)
        self.log.info("The sensor waits on its worker.")
        return target.run(self._trigger(deadline).wait, self.log, has_worked=True)

    @property
    def _interval(self) -> float:
        return max(self.poke_interval, 0.1)

    def _conclude(self, verdict: SensorResult, context: Context) -> Any:
        from airflow_sky.jobs.sensing.condition import PASSED, SKIPPED

        if verdict.job:
            self._keep(context, {"ending": {"job": verdict.job, "message": verdict.message}})
        if verdict.result == SKIPPED:
            raise AirflowSkipException(verdict.message)
        if verdict.result != PASSED:
            if self.soft_fail:  # Airflow's own message about the skip does not say why
                self.log.warning("%s", verdict.message)
            raise AirflowFailException(verdict.message)
        self.log.info("%s", verdict.message)
        return verdict.value

    def _keep(self, context: Context, more: dict[str, Any]) -> None:
        target, selection, _ = self._question()
        record = {"managed": target.managed, "job_ids": selection.job_ids, **more}
        keep_for_the_ui(TaskKey.of(context["ti"]), record, self.log)
        self._kept = True

    def _question(self) -> tuple[BackendRef, JobSelection, SensorCondition]:
        raise NotImplementedError
