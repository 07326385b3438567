"""The base class of the sensors, with their three modes: poke, reschedule and deferred."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from airflow_sky.airflow_api import arguments
from airflow_sky.compat import (
    AirflowFailException,
    AirflowSensorTimeout,
    AirflowSkipException,
    BaseSensorOperator,
    PokeReturnValue,
    TaskKey,
)
from airflow_sky.errors import SkyError, _MissingConnectionError
from airflow_sky.operators._base import DEFAULT_DEFERRABLE, SkyUserOperator

if TYPE_CHECKING:
    from airflow_sky.compat import Context
    from airflow_sky.jobs.sensing.condition import SensorResult
    from airflow_sky.jobs.sensing.selection import JobSelection
    from airflow_sky.waiting.events import Event
    from airflow_sky.waiting.goal import Goal, SensorCondition

# How long one poke may try. A sensor that can give up its worker does not wait out an outage there.
_SHORTEST_POKE, _LONGEST_POKE = 10.0, 120.0


class SkyBaseSensor(SkyUserOperator, BaseSensorOperator):
    """Waits until what a subclass selects meets the subclass's condition.

    :param deferrable: Wait in the triggerer, and free the worker.
    """

    ui_color = "#e8f4e5"

    cluster: str | None = None
    managed: bool = False

    def __init__(self, *, deferrable: bool = DEFAULT_DEFERRABLE, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.deferrable = deferrable
        self._deadline: float | None = None
        self._has_poked = self._has_record = False

    def execute(self, context: Context) -> Any:
        self._deadline = time.time() + self.timeout
        with arguments.no_retry_on_bad_input():  # out here, soft_fail cannot turn a mistake into a skip
            return super().execute(context)

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        with arguments.no_retry_on_bad_input():
            return super().resume_execution(next_method, next_kwargs, context)

    def poke(self, context: Context) -> bool | PokeReturnValue:
        goal = self._goal(context)
        if goal.selection.job_ids == []:
            raise AirflowSkipException("job_id is an empty list, so there is nothing to wait for.")
        if not self._has_record:
            self._write_record(context)
        deadline = self._deadline or time.time() + self.timeout
        patience = max(_SHORTEST_POKE, deadline - time.time())
        if self.deferrable or self.reschedule:
            patience = min(patience, _LONGEST_POKE)
        try:
            connector = self._connector(self.cluster, self.managed)
            result = connector.run(lambda opened: goal.look(opened, patience), self.log, has_worked=self._has_poked)
        except _MissingConnectionError as error:
            if not self._has_poked:
                raise
            self.log.warning("The connection could not be read just now. %s", error)
            return False
        self._has_poked = True
        if result:
            return PokeReturnValue(True, self._conclude(result, context))
        if self.deferrable:
            self._await(goal, deadline, None)
        return False

    def check_arguments(self, context: Context) -> None:
        self._condition()
        self._selection()

    def _selection(self) -> JobSelection:
        """Read the arguments that say which jobs, pool or service the sensor is about."""
        raise NotImplementedError

    def _selection_in(self, context: Context) -> JobSelection:
        """Return the selection as it is in this run."""
        return self._selection()

    def _condition(self) -> SensorCondition:
        """Read the arguments that say what the sensor waits for."""
        raise NotImplementedError

    def _goal(self, context: Context) -> Goal:
        from airflow_sky.waiting.goal import Goal

        return Goal(self._selection_in(context), self._condition(), max(self.poke_interval, 0.1), self.silent_fail)

    def _await(self, goal: Goal, deadline: float, event: Event | None) -> SensorResult | None:
        """Defer the task, or go on after its trigger's event."""
        from airflow_sky.attempt.goal_wait import await_goal
        from airflow_sky.waiting.waiter import value_of

        step = await_goal(self._connector(self.cluster, self.managed), goal, deadline, True, self.log, event)
        return value_of(step, "_resume", deadline=deadline)

    def _resume(self, context: Context, event: Mapping[str, Any], deadline: float | None = None) -> Any:
        """Go on after the trigger has fired. Deferred tasks have stored this method's name and its arguments."""
        from airflow_sky.waiting.events import decode_event

        goal, until = self._goal(context), deadline or event.get("deadline") or time.time() + self.timeout
        try:
            result = self._await(goal, until, decode_event(event))
        except SkyError as error:
            if self.never_fail:
                raise AirflowSkipException(f"Skipping, as the sensor has never_fail. {error}") from error
            raise
        if result is None:
            raise AirflowSensorTimeout(f"The sensor has timed out after {self.timeout:g} s.")
        if deadline and result.job and goal.selection.has_used(result.job):  # by a run that waited at the same time
            self._await(goal, deadline, None)
        return self._conclude(result, context)

    def _conclude(self, result: SensorResult, context: Context) -> Any:
        from airflow_sky.jobs.sensing.condition import PASSED, SKIPPED

        if result.job or result.result != PASSED:
            self._write_record(context, result)
        if result.result == SKIPPED:
            raise AirflowSkipException(result.message)
        if result.result != PASSED:
            if self.soft_fail:  # Airflow's own message about the skip does not say why
                self.log.warning("%s", result.message)
            raise AirflowFailException(result.message)
        self.log.info("%s", result.message)
        return result.value

    def _write_record(self, context: Context, result: SensorResult | None = None) -> None:
        from airflow_sky.airflow_api.record import JOB_SENSOR, POOL, SERVICE, Ending, TaskRecord, write_record_for_ui

        selection, ending = self._selection(), Ending(result.job, result.message) if result else None
        kind = SERVICE if selection.service else POOL if selection.pool else JOB_SENSOR
        record = TaskRecord(kind, managed=bool(self.managed), job_ids=selection.job_ids, ending=ending)
        if "ti" in context:
            write_record_for_ui(TaskKey.of(context["ti"]), record, self.log)
        self._has_record = True
