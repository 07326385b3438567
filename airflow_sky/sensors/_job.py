"""The sensors that wait for a job."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from airflow_sky.compat import (
    AirflowFailException,
    AirflowSensorTimeout,
    AirflowSkipException,
    BaseSensorOperator,
    PokeReturnValue,
)
from airflow_sky.errors import SkyConfigError
from airflow_sky.operators import _arguments as arguments
from airflow_sky.operators._base import DEFAULT_DEFERRABLE

if TYPE_CHECKING:
    from airflow_sky.compat import Context
    from airflow_sky.jobs.goals import Goal, Verdict

# How long one poke may try. One that will give up its worker does not ride out an outage there.
_SHORTEST_POKE, _LONGEST_POKE = 10.0, 120.0
_BACKSTOP = timedelta(minutes=5)  # Airflow's own timeout on the trigger, after the one that the trigger keeps


class JobSensorBase(BaseSensorOperator):
    template_fields: Sequence[str] = (
        *("job_id", "job_name", "submitted_after", "cluster"),
        *("user_id", "user_name", "workspace", "sky_conn_id"),
    )
    ui_color = "#e8f4e5"

    def __init__(
        self,
        *,
        job_id: Any = None,
        job_name: str | None = None,
        submitted_after: datetime | str | None = None,
        cluster: str | None = None,
        managed: bool = False,
        user_id: str | None = None,
        user_name: str | None = None,
        workspace: str | None = None,
        sky_conn_id: str = "skypilot_default",
        deferrable: bool = DEFAULT_DEFERRABLE,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.job_id = job_id
        self.job_name = job_name
        self.submitted_after = submitted_after
        self.cluster = cluster
        self.managed = managed
        self.user_id = user_id
        self.user_name = user_name
        self.workspace = workspace
        self.sky_conn_id = sky_conn_id
        self.deferrable = deferrable
        self._deadline: float | None = None

    def execute(self, context: Context) -> Any:
        self._deadline = time.time() + self.timeout
        with arguments.no_retry_on_bad_input():  # out here, soft_fail cannot turn a mistake into a skip
            return super().execute(context)

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        with arguments.no_retry_on_bad_input():
            return super().resume_execution(next_method, next_kwargs, context)

    def poke(self, context: Context) -> bool | PokeReturnValue:
        from dataclasses import asdict

        from airflow_sky.client.masking import Masker
        from airflow_sky.jobs.background import background
        from airflow_sky.jobs.sense import Sense
        from airflow_sky.operators._which import selection_of, target_of
        from airflow_sky.triggers._sensor import SensorTrigger

        target, goal = target_of(self), self._goal()
        selection = selection_of(self.job_id, self.job_name, self.submitted_after)
        if selection.job_ids == []:
            raise AirflowSkipException("job_id is an empty list, so there is nothing to wait for.")
        deadline, interval = self._deadline or time.time() + self.timeout, max(self.poke_interval, 0.1)
        patience = max(_SHORTEST_POKE, deadline - time.time())
        if self.deferrable or self.reschedule:
            patience = min(patience, _LONGEST_POKE)
        site = target.open(self.log, Masker())
        with background(site.aclose) as loop:
            verdict = loop.run(lambda: Sense(site, selection, goal).wait(interval, patience, once=True))
        if verdict:
            return PokeReturnValue(True, self._conclude(verdict))
        if self.deferrable:
            trigger = SensorTrigger(asdict(target), asdict(selection), asdict(goal), interval, deadline)
            timeout = timedelta(seconds=max(0, deadline - time.time())) + _BACKSTOP
            self.defer(trigger=trigger, method_name="_resume", timeout=timeout)
        return False

    def _resume(self, context: Context, event: Mapping[str, Any]) -> Any:
        from airflow_sky.jobs.goals import Verdict
        from airflow_sky.triggers._events import raise_any_error, restore

        raise_any_error(event)
        if event["verdict"] is None:
            raise AirflowSensorTimeout(f"The sensor has timed out after {self.timeout:g} s. The job is left as it is.")
        return self._conclude(restore(Verdict, event["verdict"]))

    def _conclude(self, verdict: Verdict) -> Any:
        from airflow_sky.jobs.goals import PASSED, SKIPPED

        if verdict.result == SKIPPED:
            raise AirflowSkipException(verdict.message)
        if verdict.result != PASSED:
            if self.soft_fail:  # Airflow's own message about the skip does not say why
                self.log.warning("%s", verdict.message)
            raise AirflowFailException(verdict.message)
        self.log.info("%s", verdict.message)
        return verdict.value

    def _goal(self) -> Goal:
        raise NotImplementedError


class SkyJobStatusSensor(JobSensorBase):
    """Passes when a job is in a target status, or its record shows that it was. It never cancels a job.

    It fails at once, without retries, when the job has ended so that it never can. It returns a dict of ``job_id``,
    ``job_ids``, ``name`` and ``status``, which another sensor takes as its ``job_id``.

    :param target_statuses: Any of these passes. With several jobs, each must reach one.
    :param job_id: An id, a list of ids, or the dict that a job operator returned.
    :param job_name: In place of ``job_id``: the newest job with exactly this name, which need not exist yet.
    :param submitted_after: With ``job_name``, ignore jobs from before this time. Without a zone it is UTC.
    :param cluster: On a ``skypilot`` connection, means this cluster's job in place of a managed job.
    :param managed: On a ``skylet`` connection, means a managed job in place of its cluster's.
    :param user_id: Whom to act as. The user and the workspace default to the connection's.
    :param user_name: That user's name.
    :param workspace: Where a name is looked for. With none, every workspace that the user may see.
    :param sky_conn_id: A connection of type ``skypilot`` or ``skylet``.
    :param deferrable: Wait in the triggerer, and free the worker.
    """

    template_fields: Sequence[str] = (*JobSensorBase.template_fields, "target_statuses")

    def __init__(self, *, target_statuses: str | Collection[str] = "SUCCEEDED", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.target_statuses = target_statuses

    def _goal(self) -> Goal:
        from airflow_sky.jobs.goals import Goal

        return Goal(statuses=arguments.statuses("target_statuses", self.target_statuses))


class SkyJobExitCodeSensor(JobSensorBase):
    """Waits for a job to end, judges every node's exit code, and returns the codes as a list. It never cancels a job.

    It fails, without retries, on a code that is not allowed, and on a job whose command has none: one that was
    cancelled, that failed in its setup, or whose code SkyPilot cannot tell. Its other arguments are those of
    `SkyJobStatusSensor`.

    :param allowed_exit_codes: The codes that pass.
    :param skip_on_exit_code: The codes that skip the task. They outrank ``allowed_exit_codes``.
    """

    def __init__(
        self,
        *,
        allowed_exit_codes: int | Collection[int] = (0,),
        skip_on_exit_code: int | Collection[int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.allowed_exit_codes = allowed_exit_codes
        self.skip_on_exit_code = skip_on_exit_code

    def _goal(self) -> Goal:
        from airflow_sky.jobs.goals import Goal

        allowed = sorted(arguments.exit_codes("allowed_exit_codes", self.allowed_exit_codes))
        if not allowed:
            raise SkyConfigError("allowed_exit_codes is empty, so the sensor could never pass.")
        skip = sorted(arguments.exit_codes("skip_on_exit_code", self.skip_on_exit_code))
        return Goal(allowed_codes=allowed, skip_codes=skip)
