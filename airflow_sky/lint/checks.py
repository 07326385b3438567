"""Runs a task's own checks on a copy of it whose templates are filled in."""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from airflow_sky.airflow_api import arguments
from airflow_sky.client.masking import Masker
from airflow_sky.errors import SkyConfigError
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.lint.findings import ERROR, NOTE, WARNING, Finding
from airflow_sky.lint.mistakes import mistaken_arguments
from airflow_sky.lint.unknown import UNKNOWN, UNKNOWN_SECRET, Placeholders, sample_context
from airflow_sky.spec.bundle import Bundle, Source

# What a valid value is like, for the arguments of which nothing is known.
_IF_UNKNOWN = {
    **dict.fromkeys(("credentials", "env_file", "envs", "inputs", "outputs", "requirements", "sky_config")),
    **dict.fromkeys(("idle_minutes", "job_id", "max_cost", "max_run_cost", "num_jobs", "num_nodes"), 1),
    **dict.fromkeys(("min_replicas", "min_workers", "to_version", "workers"), 1),
    "checkpoint": None,
    "fallbacks": None,
    "ignore_changes": None,
    "sky_resources": None,
    "stop_early": None,
}
_MOST_EXPANSIONS = 100
_NO_VALUE = re.compile(r"env (\w+) has no value")
_MAY_BE_GIVEN_LATER = re.compile("Give either|Give yaml_file|cannot be called with|missing .*argument")


class _Log:
    """Takes the place of a task's logger."""

    def __init__(self) -> None:
        self.warnings: list[str] = []

    def info(self, message: str, /, *args: Any) -> None:
        pass

    def warning(self, message: str, /, *args: Any) -> None:
        self.warnings.append(message % args)


class Checker:
    """Checks tasks. It reads a folder that several of them upload only once."""

    def __init__(self) -> None:
        self.plans: list[tuple[LaunchPlan, Any, Finding]] = []  # of the tasks that have passed
        self._flaws: dict[tuple[Path, bool], str | None] = {}
        self._environment = functools.cache(lambda dag: dag.get_template_env(force_sandboxed=True))

    def check(self, task: Any, place: Finding) -> set[Finding]:
        """Check a task, or each of a mapped task's expansions that the DAG spells out."""
        said = list(mistaken_arguments(task, _expansions(task)))
        for expansion in _expansions(task) if ERROR not in dict(said) else ():
            log = _Log()
            try:
                said += self._check(task, expansion, log, place)
            except Exception as error:
                said.append(_judged(error, is_complete=expansion != {}))
            said += [(WARNING, warning) for warning in log.warnings if UNKNOWN not in warning]
        return {place.saying(severity, message) for severity, message in said}

    def _check(self, task: Any, expansion: dict[str, Any] | None, log: _Log, place: Finding) -> list[tuple[str, str]]:
        placeholders = Placeholders(task, self._environment(task.dag))
        if expansion is None:
            own = copy.copy(task)
        else:
            expansion = placeholders.fill(expansion, "a mapped argument")
            own = task.unmap({"op_kwargs": expansion} if hasattr(task, "op_kwargs_expand_input") else expansion)
        filled = {name: placeholders.fill(getattr(own, name), name) for name in own.template_fields}
        log.warnings += placeholders.warnings
        if placeholders.errors:
            return [(ERROR, error) for error in placeholders.errors]
        vars(own).update(filled, **_without_lookups(filled), _log=log, _cached_logger=log)  # by Airflow's version
        if _is_unknown(filled.get("spec")):
            raise SkyConfigError(f"spec is {UNKNOWN}")
        may_get_envs = expansion == {} or any(_is_unknown(filled.get(name)) for name in ("envs", "env_file"))
        if not (plan := _plan(own, may_get_envs)):
            return []
        self.plans.append((plan, own, place))
        known = [it for it in plan.spec.sources if UNKNOWN not in str(it.path)]
        return [(ERROR, Masker(plan.secrets)(f"{it.where}: {flaw}")) for it in known if (flaw := self._flaw_of(it))]

    def _flaw_of(self, upload: Source) -> str | None:
        if (key := (upload.path, upload.must_be_folder)) not in self._flaws:
            self._flaws[key] = None
            try:
                Bundle([replace(upload, where="")])
            except SkyConfigError as error:
                self._flaws[key] = str(error).removeprefix(": ")
        return self._flaws[key]


def _plan(task: Any, may_get_envs: bool) -> LaunchPlan | None:
    context = sample_context(task)
    while True:
        try:
            plan: LaunchPlan | None = task.check_arguments(context)
            return plan
        except SkyConfigError as error:
            if not (may_get_envs and (found := _NO_VALUE.search(str(error)))) or found[1] in (task.envs or ()):
                raise
            task.envs = {**(task.envs or {}), found[1]: UNKNOWN}


def _expansions(task: Any) -> list[dict[str, Any] | None]:
    """Return mapped arguments in which each value comes up once. None is an ordinary task, and {} any arguments."""
    if not hasattr(task, "partial_kwargs"):
        return [None]
    given = getattr(task, "op_kwargs_expand_input", task.expand_input).value
    if not isinstance(given, Mapping):
        return (
            [it if isinstance(it, dict) else {} for it in given[:_MOST_EXPANSIONS]] if isinstance(given, list) else [{}]
        )
    choices = {name: list(it.items()) if isinstance(it, dict) else it for name, it in given.items()}
    lists = {name: it if isinstance(it, list | tuple) and it else [UNKNOWN] for name, it in choices.items()}
    count = min(max(map(len, lists.values()), default=1), _MOST_EXPANSIONS)
    return [{name: values[at % len(values)] for name, values in lists.items()} for at in range(count)]


def _without_lookups(filled: Mapping[str, Any]) -> dict[str, Any]:
    """Return valid values for the arguments that are unknown, or whose check would read a connection."""
    found = {name: value for name, value in _IF_UNKNOWN.items() if _is_unknown(filled.get(name))}
    if isinstance(clouds := filled.get("credentials"), dict):
        found["credentials"] = {cloud: it for cloud, it in clouds.items() if cloud not in ("aws", "gcp")}
    if isinstance(inputs := filled.get("inputs"), dict):
        found["inputs"] = {path: f"file:///{UNKNOWN}" if _may_be_url(it) else it for path, it in inputs.items()}
    if isinstance(resources := filled.get("sky_resources"), dict):
        found["sky_resources"] = {key: None if UNKNOWN in str(it) else it for key, it in resources.items()}
    found |= {name: None for name in ("requirements", "stop_early") if UNKNOWN in str(filled.get(name))}
    return found | ({"index_urls_from_connection_ids": None} if "requirements" in filled else {})


def _may_be_url(value: object) -> bool:
    before, is_unknown, _ = str(value).partition(UNKNOWN)
    return bool(is_unknown) and ("/" not in before or "://" in before)


def _is_unknown(value: object) -> bool:
    return isinstance(value, str) and UNKNOWN in value and "\n" not in value


def _judged(error: Exception, is_complete: bool) -> tuple[str, str]:
    """Return an error as a finding. One that a run's own values may mend only says that the check has stopped."""
    text = str(error).partition("\n")[0]
    is_unknown = UNKNOWN in text.lower() or UNKNOWN_SECRET in text.lower()
    if is_unknown or (not is_complete and _MAY_BE_GIVEN_LATER.search(text)):
        return NOTE, "A part of the task is known only when it runs, so the rest was not checked."
    if arguments.is_bad_input(error) or isinstance(error, TypeError):
        return ERROR, text
    return NOTE, f"The task could not be checked to its end. {type(error).__name__}: {text}"
