"""Pushes the XComs that a job's task has for its users, so that the lists of a mapped task stay in step."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from airflow_sky.airflow_api.exposure import is_in_value, known_secrets
from airflow_sky.airflow_api.kill import KillSwitch
from airflow_sky.airflow_api.xcom_keys import SUMMARY_KEY
from airflow_sky.client.retry import best_effort
from airflow_sky.compat import (
    XCOMS_TAKE_NONE,
    AirflowSkipException,
    BaseOperator,
    TaskDeferred,
    TaskKey,
    mapping,
    redact,
    serde,
)
from airflow_sky.jobs.launch.launcher import Superseded
from airflow_sky.jobs.limits import Stop
from airflow_sky.jobs.model import FAILED, SUCCEEDED
from airflow_sky.jobs.owner import task_label
from airflow_sky.remote.values import flaw
from airflow_sky.request.job import as_text
from airflow_sky.runtime.placeholders import Nothing, UnknownResult
from airflow_sky.runtime.xcom_value import passed_on

RETURN_VALUE, RESULT_KEYS = "return_value", ("result", "results")
SKIPPED = "SKIPPED"
_NOT_STORED = "The task's summary could not be stored."
_LARGEST_ARGUMENT = 65_536  # characters


class TaskXComs:
    """The XComs of one try.

    :param carry: Gives a value that is not JSON a form that XCom can store.
    """

    def __init__(self, task: BaseOperator, context: Mapping[str, Any], carry: Callable[[Any], Any]) -> None:
        self._task, self._context, self._carry = task, context, carry
        self._map_index = TaskKey.of(context["ti"]).map_index
        self._of_the_trial: dict[str, Any] = {"metrics": {}, "stopped": None}

    @functools.cached_property
    def read_later(self) -> set[str]:
        """The keys that the DAG's other tasks take as arguments."""
        return mapping.keys_read(self._task)

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        """What the task was mapped over, without secrets."""
        with passed_on():
            given = mapping.mapped_arguments(self._task, self._context) if self._map_index >= 0 else {}
        return {name: self._argument(value) for name, value in _without_secrets(dict(given)).items()}

    def reserve(self) -> None:
        """Push a summary, and take a mapped task's place in each list that is read. They stand if the try is killed."""
        with best_effort(self._task.log, _NOT_STORED):
            self.push(dict.fromkeys(sorted(self.read_later - {SUMMARY_KEY})) if self._map_index >= 0 else {})
            self.summarize(None, {"result": None})

    def push(self, values: Mapping[str, Any]) -> None:
        """Push each value under its key. Where None cannot be stored, only a list would miss it."""
        for key, value in values.items() if self._task.do_xcom_push else ():
            if value is not None or XCOMS_TAKE_NONE:
                self._context["ti"].xcom_push(key=key, value=value)
            elif self._map_index >= 0:
                self._context["ti"].xcom_push(key=key, value=Nothing())

    def note_trial(self, metrics: Mapping[str, float | None], stop: Stop | None) -> None:
        """Have the summary give the job's last metrics, and why ``stop_early`` has stopped it."""
        stopped = stop and {"step": stop.step, "value": stop.value, "median": stop.median, "reason": str(stop)}
        self._of_the_trial = {"metrics": dict(metrics), "stopped": stopped}

    def succeed(self, job: Mapping[str, Any], returned: Any, fallback: str | None) -> None:
        """Push what Airflow does not, for a task that is about to return. ``job`` is the dict of its job."""
        self.push({f"outputs.{name}": urls for name, urls in job["outputs"].items()})
        if "result" not in job:
            self.push(dict.fromkeys(RESULT_KEYS, UnknownResult(task_label(self._task.task_id, self._map_index))))
        if returned is None and self._map_index >= 0:
            self.push({RETURN_VALUE: None})
        self.summarize(job["status"], job, fallback)

    @contextmanager
    def summarizing_failure(self, kill: KillSwitch, fallback: Callable[[], str | None]) -> Iterator[None]:
        """Push the summary of a task that raises, unless the XComs may by now be those of its next try."""
        try:
            yield
        except (TaskDeferred, Superseded):
            raise
        except BaseException as error:
            job = {**(getattr(error, "job", None) or {}), "result": None, "outputs": {}}
            status = FAILED if job.get("status") in (None, SUCCEEDED) else job["status"]
            if not kill.is_set:
                with best_effort(self._task.log, _NOT_STORED):
                    self.summarize(SKIPPED if isinstance(error, AirflowSkipException) else status, job, fallback())
            raise

    def summarize(self, status: str | None, job: Mapping[str, Any], fallback: str | None = None) -> None:
        """Push the summary. A result that is unknown is left out, since None would say that there was none."""
        summary = {"map_index": self._map_index, "arguments": self.arguments, "status": status}
        summary |= {"result": job["result"]} if "result" in job else {}
        summary |= {"outputs": job.get("outputs", {}), "cost": job.get("cost"), "cached": job.get("cached", False)}
        summary |= {"cost_is_estimate": job.get("cost_is_estimate", False), "fallback": fallback}
        self.push({SUMMARY_KEY: summary | self._of_the_trial})

    def _argument(self, value: Any) -> Any:
        carried = self._carry(value) if flaw(value, "") else value
        if len(text := as_text(carried)) > _LARGEST_ARGUMENT:
            return f"<a large {type(value).__name__}>"
        # Airflow masks nothing in a key, a set, a dataclass or a table.
        return "***" if is_in_value(known_secrets(), [json.loads(text), serde().serialize(carried)]) else carried


def as_json(value: Any) -> Any:
    """Return a value as JSON, with text in place of what that lacks."""
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    return ascii(str(value))[1:-1] if flaw(value, "") else value


def _without_secrets(value: Any, name: str = "") -> Any:
    if name == "secrets" or (name == "spec" and type(value) is str and "secrets" in value):
        return "***"
    if type(value) is dict:
        return {key: _without_secrets(item, str(key)) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_without_secrets(item, name) for item in value)
    # Airflow takes each name that has "token" in it for a secret's, also "tokenizer".
    return redact(value, re.sub("(?i)token(?=[a-z])", "", name)) if type(value) is str else value
