"""Checks and reads the argument ``fallbacks``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from airflow_sky.airflow_api import arguments
from airflow_sky.client.retry import Log
from airflow_sky.errors import SkyConfigError
from airflow_sky.spec import parse
from airflow_sky.spec.fallback import NO_CAPACITY, PREEMPTED, Cause, Fallback
from airflow_sky.spec.model import Spec, secrets_of
from airflow_sky.spec.resources import bad_accelerator
from airflow_sky.spec.variables import name_problem, variable_text
from airflow_sky.spec.warnings import unknown_overrides

_OVERRIDES = ("sky_resources", "num_nodes", "envs")
_EXAMPLE = '{"on": 137, "sky_resources": {"memory": "64+"}}'


@dataclass(frozen=True)
class Fallbacks:
    """A task's fallbacks, and what is doubtful in them."""

    items: Sequence[Fallback] = ()
    warnings: Sequence[str] = ()

    def checked_against(self, spec: Spec, log: Log) -> Sequence[Fallback]:
        """Return the fallbacks. They are checked at the first launch, so that no mistake in one waits for a retry."""
        for at, fallback in enumerate(self.items):
            if secrets := [name for name in fallback.envs if any(name in secrets_of(stage) for stage in spec.tasks)]:
                raise SkyConfigError(f"fallbacks[{at}] cannot set {secrets[0]}, which is one of the task's secrets.")
            for stage in fallback.applied_to(spec).tasks:
                if (bad := bad_accelerator(stage.get("resources", {}))) is not None:
                    problem = f"an accelerator is a name and a count, as in H100:8, not {bad[:80]!r}"
                    raise SkyConfigError(f"fallbacks[{at}]: {problem}.")
        for warning in self.warnings:
            log.warning("%s", warning)
        return self.items


def read_fallbacks(given: object, limits_recoveries: bool, limits_start: bool, retries: bool) -> Fallbacks:
    """Check and read the argument ``fallbacks``."""
    if given is None:
        return Fallbacks()
    if not isinstance(given, list | tuple):
        raise SkyConfigError(f"fallbacks must be a list, such as [{_EXAMPLE}].")
    items = [_fallback(it, f"fallbacks[{at}]") for at, it in enumerate(given)]
    causes = {cause for fallback in items for cause in fallback.on}
    if PREEMPTED in causes and not limits_recoveries:
        raise SkyConfigError('A fallback on "preempted" needs max_recoveries: without it, SkyPilot recovers for ever.')
    said = [f"fallbacks[{at}]: {text}" for at, it in enumerate(items) for text in unknown_overrides(it.resources)]
    if NO_CAPACITY in causes and not limits_start:
        said.append('A fallback on "no_capacity" needs start_timeout, or SkyPilot may wait for capacity for ever.')
    if items and not retries:
        said.append("Only a retry applies fallbacks, and the task has retries=0.")
    return Fallbacks(items, said)


def _fallback(given: object, where: str) -> Fallback:
    if not isinstance(given, Mapping) or "on" not in given:
        raise SkyConfigError(f"{where} must be a dict with `on`, such as {_EXAMPLE}.")
    if unknown := [key for key in given if key not in ("on", *_OVERRIDES)]:
        raise SkyConfigError(f"{where} has `{unknown[0]}`. A fallback can set {', '.join(_OVERRIDES)}.")
    on, nodes = given["on"], given.get("num_nodes")
    resources = parse.plain(arguments.mapping(f"sky_resources in {where}", given.get("sky_resources")), where)
    fallback = Fallback(
        on=frozenset(_cause(it, where) for it in (on if isinstance(on, list | tuple | set) and on else [on])),
        resources=resources,
        envs=_envs(arguments.mapping(f"envs in {where}", given.get("envs")), where),
        num_nodes=None if nodes is None else arguments.whole_number(f"num_nodes in {where}", nodes, 1),
    )
    if not fallback.settings:
        raise SkyConfigError(f"{where} changes nothing. Give it one of {', '.join(_OVERRIDES)}.")
    return fallback


def _cause(given: object, where: str) -> Cause:
    if given in (NO_CAPACITY, PREEMPTED):
        return str(given)
    if not isinstance(given, bool) and str(given).isdecimal() and 0 < int(str(given)) < 256:
        return int(str(given))
    raise SkyConfigError(
        f'`on` in {where} must be an exit code from 1 to 255, "{NO_CAPACITY}" or "{PREEMPTED}", not {given!r}.'
    )


def _envs(given: Mapping[str, Any], where: str) -> dict[str, str]:
    for name, value in given.items():
        if problem := name_problem(str(name), f"envs of {where}"):
            raise SkyConfigError(problem)
        if value is None:
            raise SkyConfigError(f'{where}: env {name} is None. Give it a value; "" is empty.')
    return {str(name): variable_text(name, value) for name, value in given.items()}
