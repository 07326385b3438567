"""Reads the arguments by which a task controls its job's time and money: limits, the alert, and fallbacks."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol

from airflow_sky.errors import SkyConfigError
from airflow_sky.jobs.limits import Limits
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.runtime import arguments
from airflow_sky.spec import doubts, parse
from airflow_sky.spec.fallback import NO_CAPACITY, PREEMPTED, Cause, Fallback
from airflow_sky.spec.model import Spec, secrets_of
from airflow_sky.spec.resources import bad_accelerator
from airflow_sky.spec.variables import name_problem, variable_text

_LIMITS = ("run_timeout", "no_output_timeout", "max_cost", "max_recoveries", "on_slow_start_callback")
_OVERRIDES = ("sky_resources", "num_nodes", "envs")
_EXAMPLE = '{"on": 137, "sky_resources": {"memory": "64+"}}'


class ControlArguments(Protocol):
    """The attributes of an operator that this module reads."""

    run_timeout: Any
    no_output_timeout: Any
    max_cost: Any
    max_recoveries: Any
    fallbacks: Any
    slow_start_after: Any
    on_slow_start_callback: Any
    start_timeout: Any
    wait_for_completion: Any
    logs: Any
    retries: Any

    @property
    def log(self) -> Any: ...


def read_limits(task: ControlArguments) -> Limits | None:
    """Check and read a task's limits. None if it has none."""
    given = [name for name in (*_LIMITS, "start_timeout") if getattr(task, name) is not None]
    if given and not task.wait_for_completion:
        raise SkyConfigError(
            f"With wait_for_completion=False nothing watches the job, so {' and '.join(given)} would have no effect. "
            f"Wait with deferrable=True, which holds no worker. Or pass {', '.join(f'{it}=None' for it in given)}, "
            "which also overrides default_args."
        )
    if not set(given).intersection(_LIMITS):
        return None
    if task.no_output_timeout is not None and task.logs == "off":
        raise SkyConfigError('no_output_timeout reads the job\'s log, so it does not go with logs="off".')
    if not all(map(callable, callbacks := callbacks_of(task))):
        raise SkyConfigError("on_slow_start_callback must be a function or a notifier, or a list of them.")

    def optional(read: Any, name: str) -> Any:
        return None if (value := getattr(task, name)) is None else read(name, value)

    return Limits(
        run_timeout=optional(arguments.seconds, "run_timeout"),
        no_output_timeout=optional(arguments.seconds, "no_output_timeout"),
        max_cost=optional(arguments.dollars, "max_cost"),
        max_recoveries=optional(arguments.whole_number, "max_recoveries"),
        slow_start_after=arguments.seconds("slow_start_after", task.slow_start_after) if callbacks else None,
        began_at=time.time(),
    )


def callbacks_of(task: ControlArguments) -> list[Any]:
    """Return ``on_slow_start_callback`` as a list."""
    given = task.on_slow_start_callback
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def with_fallbacks(plan: LaunchPlan, task: ControlArguments) -> LaunchPlan:
    """Check a task's fallbacks against its spec, so that no mistake in one waits for a retry, and add them."""
    if task.fallbacks is None:
        return plan
    if not isinstance(task.fallbacks, list | tuple):
        raise SkyConfigError(f"fallbacks must be a list, such as [{_EXAMPLE}].")
    fallbacks = [_fallback(it, f"fallbacks[{at}]", plan.spec, task.log) for at, it in enumerate(task.fallbacks)]
    causes = {cause for fallback in fallbacks for cause in fallback.on}
    if PREEMPTED in causes and task.max_recoveries is None:
        raise SkyConfigError('A fallback on "preempted" needs max_recoveries: without it, SkyPilot recovers for ever.')
    if NO_CAPACITY in causes and task.start_timeout is None:
        task.log.warning('A fallback on "no_capacity" needs start_timeout, or SkyPilot may wait for capacity for ever.')
    if fallbacks and not task.retries:
        task.log.warning("Only a retry applies fallbacks, and the task has retries=0.")
    return replace(plan, fallbacks=fallbacks)


def _fallback(given: Any, where: str, spec: Spec, log: Any) -> Fallback:
    if not isinstance(given, Mapping) or "on" not in given:
        raise SkyConfigError(f"{where} must be a dict with `on`, such as {_EXAMPLE}.")
    if unknown := [key for key in given if key not in ("on", *_OVERRIDES)]:
        raise SkyConfigError(f"{where} has `{unknown[0]}`. A fallback can set {', '.join(_OVERRIDES)}.")
    on, nodes = given["on"], given.get("num_nodes")
    resources = parse.plain(arguments.mapping(f"sky_resources in {where}", given.get("sky_resources")), where)
    fallback = Fallback(
        on=frozenset(_cause(it, where) for it in (on if isinstance(on, list | tuple | set) and on else [on])),
        resources=resources,
        envs=_envs(arguments.mapping(f"envs in {where}", given.get("envs")), where, spec),
        num_nodes=None if nodes is None else arguments.whole_number(f"num_nodes in {where}", nodes, 1),
    )
    if not fallback.settings:
        raise SkyConfigError(f"{where} changes nothing. Give it one of {', '.join(_OVERRIDES)}.")
    for warning in doubts.unknown_overrides(resources):
        log.warning("%s: %s", where, warning)
    for stage in fallback.applied_to(spec).tasks:
        if (bad := bad_accelerator(stage.get("resources", {}))) is not None:
            raise SkyConfigError(f"{where}: an accelerator is a name and a count, as in H100:8, not {bad[:80]!r}.")
    return fallback


def _cause(given: Any, where: str) -> Cause:
    if given in (NO_CAPACITY, PREEMPTED):
        return str(given)
    if not isinstance(given, bool) and str(given).isdecimal() and 0 < int(given) < 256:
        return int(given)
    raise SkyConfigError(
        f'`on` in {where} must be an exit code from 1 to 255, "{NO_CAPACITY}" or "{PREEMPTED}", not {given!r}.'
    )


def _envs(given: Mapping[str, Any], where: str, spec: Spec) -> dict[str, str]:
    for name, value in given.items():
        if problem := name_problem(str(name), f"envs of {where}"):
            raise SkyConfigError(problem)
        if value is None:
            raise SkyConfigError(f'{where}: env {name} is None. Give it a value; "" is empty.')
        if any(name in secrets_of(stage) for stage in spec.tasks):
            raise SkyConfigError(f"{where} cannot set {name}, which is one of the task's secrets.")
    return {str(name): variable_text(name, value) for name, value in given.items()}
