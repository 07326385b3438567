"""Takes a try that deploys a service through its waits: for a candidate, a new version, and the last good one."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from airflow_sky.airflow_api import arguments
from airflow_sky.airflow_api.identity import await_identity
from airflow_sky.airflow_api.kill import KillSwitch
from airflow_sky.airflow_api.record import SERVICE, TaskRecord
from airflow_sky.attempt.goal_wait import await_goal
from airflow_sky.client.masking import Masker
from airflow_sky.compat import AirflowFailException, AirflowSkipException, is_resuming, redact
from airflow_sky.connections.connector import Connector
from airflow_sky.errors import SkyError, SkyJobFailedError, SkyTimeoutError
from airflow_sky.jobs.sensing.condition import PASSED, REPLACED, SensorResult
from airflow_sky.jobs.stored import Stored
from airflow_sky.request.context import TaskContext
from airflow_sky.request.serving import Rollback, ServiceRequest, ServiceVersion
from airflow_sky.serving.candidates import Candidate
from airflow_sky.serving.deployment import Deployment, Planned
from airflow_sky.serving.rollback import EarlierVersions
from airflow_sky.serving.rollout import Rollout
from airflow_sky.serving.services import is_loopback
from airflow_sky.triggers._candidate import CandidateTrigger
from airflow_sky.waiting.events import Event
from airflow_sky.waiting.goal import Goal
from airflow_sky.waiting.waiter import Defer, Finished

_RESTORE_TIME = 3600.0
_LOOPBACK = "\nIts endpoint can be reached only on the machine of SkyPilot's API server."


@dataclass(frozen=True)
class Failure(Stored):
    """What a try raises once the last good version is back. It is masked."""

    message: str
    spec_hash: str
    timed_out: bool


@dataclass(frozen=True)
class Wait:
    """A version that a try waits for. A deferred task stores the fields as the arguments of its resume."""

    rollout: Rollout
    deadline: float | None
    failure: Failure | None = None

    def encode(self) -> dict[str, Any]:
        failure = {"failure": self.failure.encode()} if self.failure else {}
        return {"rollout": self.rollout.encode(), "deadline": self.deadline, **failure}

    @classmethod
    def decode(cls, rollout: Any, deadline: float | None, failure: Any = None) -> Wait:
        return cls(Rollout.decode(rollout), deadline, failure and Failure.decode(failure))


class Deploy:
    """One process's part of such a try."""

    def __init__(self, request: ServiceRequest, task: TaskContext, connector: Connector, wait: Wait | None) -> None:
        self._request, self._task, self._connector, self._log = request, task, connector, task.log
        name = (wait.rollout.candidate_of or wait.rollout.service) if wait else request.version.get().name
        self._service = Deployment(name, connector, task.owner(), functools.partial(request.masks, task), task.log)
        self.wait = wait

    def run(self, event: Event | None) -> Finished[dict[str, Any]] | Defer:
        """Start the try, or go on after its trigger's event. If it defers, `wait` says what for."""
        step: Wait | Finished[dict[str, Any]] = self.wait or self._start()
        while isinstance(step, Wait):
            self.wait = wait = step
            with self._leaving_no_candidate(bool(wait.rollout.candidate_of)):
                if isinstance(seen := self._await(wait, event), Defer):
                    return seen
                result, event = seen.value or self._service.last_look(wait.rollout, self._request.poll_interval), None
                if wait.rollout.candidate_of:
                    self._judge_candidate(wait.rollout, result)
            step = self._after(wait, result)
        return step

    def _start(self) -> Wait:
        asked, limit = self._request.version.get(), self._request.time_limit
        deadline = None if limit is None else time.time() + limit
        if isinstance(asked, Rollback):
            earlier = EarlierVersions(self._service.keeper)
            return Wait(earlier.roll_back(asked.to_version, asked.update_mode, asked.ignore_changes), deadline)
        if asked.check:
            self._candidate.announce()
            with self._leaving_no_candidate(True):
                if rollout := self._candidate.apply(self._planned):
                    return Wait(replace(rollout, candidate_of=asked.name), deadline)
        self._service.keeper.note(TaskRecord(SERVICE))
        return Wait(self._service.apply(self._planned, asked.update_mode, is_tried=bool(asked.check)), deadline)

    def _await(self, wait: Wait, event: Event | None) -> Finished[SensorResult | None] | Defer:
        rollout, request = wait.rollout, self._request
        goal, may_defer = Goal.of_rollout(rollout, request.poll_interval), request.deferrable and rollout.is_new
        kill = self._task.kill if rollout.candidate_of else KillSwitch()
        step = await_goal(self._connector, goal, wait.deadline, may_defer, self._log, event, kill)
        if isinstance(step, Defer) and rollout.candidate_of:
            own = self._connector, rollout, request.poll_interval, wait.deadline, self._candidate.owner.airflow_id
            return replace(step, trigger=CandidateTrigger.of(*own))
        return step

    def _after(self, wait: Wait, result: SensorResult | None) -> Wait | Finished[dict[str, Any]]:
        rollout, service = wait.rollout, self._service
        if rollout.candidate_of:
            if wait.deadline is not None and time.time() >= wait.deadline:
                said = f"The check has used up the time allowed, so service {service.name} is untouched."
                raise self._failed(Failure(said, rollout.spec_hash, timed_out=True))
            mark = rollout.spec_hash.partition(".")[0]
            return Wait(service.apply(self._planned, self._version.update_mode, True, checked=mark), wait.deadline)
        if wait.failure:
            raise self._failed(self._after_restore(wait.failure, rollout, result))
        if result and result.result == REPLACED:  # a retry would undo what someone has done since
            raise arguments.without_retry(SkyError(result.message))
        if result and result.result == PASSED:
            value = service.succeed(rollout, result)
            if rollout.is_trial:
                return Wait(service.apply(self._planned, self._version.update_mode, is_tried=True), wait.deadline)
            return Finished(value)
        message, restoring = service.give_up(rollout, _problem(rollout, result), may_restore=True)
        failure = Failure(message, rollout.spec_hash, timed_out=result is None)
        if restoring is None:
            raise self._failed(failure)
        self._log.warning("%s", message)
        service.note_failure(rollout.spec_hash, message)
        return Wait(restoring, time.time() + _RESTORE_TIME, failure)

    def _after_restore(self, failure: Failure, rollout: Rollout, result: SensorResult | None) -> Failure:
        """Add to a failure what has become of the last good version."""
        if result and result.result == PASSED:
            number = self._service.succeed(rollout, result)["version"]
            said = f"The service is as it was: version {rollout.restores} serves again, as version {number}."
        elif result and result.result == REPLACED:
            said = result.message
        else:
            state = self._service.give_up(rollout, _problem(rollout, result), may_restore=False)[0]
            said = f"Version {rollout.restores} was applied again, and has failed too: {state}"
        first, _, log = failure.message.partition("\n")
        return replace(failure, message=f"{first.strip()} {said}\n{log}".strip())

    def _judge_candidate(self, rollout: Rollout, result: SensorResult | None) -> None:
        """Check the candidate and take it down. Raises unless it has passed."""
        candidate, cause, check = self._candidate, None, self._version.check
        problem = "" if result and result.result == PASSED else _problem(rollout, result)
        try:
            if result and check and not problem:
                candidate.check(check, result.value["endpoint"])
        except AirflowSkipException:
            raise
        except Exception as error:
            cause, problem = error, f"The new version has failed its check. {type(error).__name__}: {error}"
            problem += (
                _LOOPBACK
                if result and is_loopback(result.value["endpoint"]) and "onnect" in type(error).__name__
                else ""
            )
        log = candidate.read_log() if problem else ""
        self._task.kill.check()
        if not problem:
            self._log.info("The new version has passed its check.")
            return candidate.take_down()
        said = f"Service {self._service.name} is untouched."
        problem = str(
            redact(Masker([*self._request.masks(self._task), *self._version.plan(self._task).secrets])(problem))
        )
        self._service.keeper.reject(rollout, problem, "failed" if cause else None, self._request.credentials)
        try:
            candidate.take_down()
        except SkyError as error:  # the record stays open for the reaper
            raise SkyJobFailedError(f"{problem}\n{said} {candidate.name} may still be up. {error}\n{log}") from cause
        failed = self._failed(Failure(f"{problem}\n{said}\n{log}".strip(), rollout.spec_hash, result is None))
        raise (arguments.without_retry(failed) if isinstance(cause, AirflowFailException) else failed) from cause

    def _failed(self, failure: Failure) -> SkyError:
        self._service.note_failure(failure.spec_hash, failure.message)
        return (SkyTimeoutError if failure.timed_out else SkyJobFailedError)(failure.message)

    @contextlib.contextmanager
    def _leaving_no_candidate(self, has_one: bool) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if has_one and not self._candidate.has_gone:
                self._candidate.abandon()
            raise

    @property
    def _version(self) -> ServiceVersion:
        version = self._request.version.get()
        assert isinstance(version, ServiceVersion), "a rollback has no candidate and no trial"
        return version

    @functools.cached_property
    def _planned(self) -> Planned:
        return self._service.plan(self._version.plan(self._task), self._version.inputs)

    @functools.cached_property
    def _candidate(self) -> Candidate:
        this = await_identity(self._log, is_resuming(self._task.context["ti"]), self._task.kill)
        return Candidate(self._service, self._task.owner(this.id))


def _problem(rollout: Rollout, result: SensorResult | None) -> str:
    return (
        result.message if result else f"The new version of service {rollout.service} was not ready in the time allowed."
    )
