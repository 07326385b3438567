"""Gives a cached job its key, and keeps from it whatever of its run is not in that key."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection
from dataclasses import replace

from airflow_sky.client.retry import Log
from airflow_sky.content.description import without_variables
from airflow_sky.jobs.plan import CacheKey, LaunchPlan
from airflow_sky.spec import references
from airflow_sky.spec.fingerprint import Description, hash_of, key_of
from airflow_sky.spec.model import Spec
from airflow_sky.spec.variables import EXECUTION_ID, run_variables_in


def with_cache_key(
    plan: LaunchPlan, describe: Callable[[LaunchPlan], Description], was_cleared: bool, log: Log
) -> LaunchPlan:
    """Return a pinned plan with its key. If a part of it cannot be seen, it has none, and runs as without a cache."""
    spec, files = plan.spec, plan.spec.files
    assert files is not None
    mentioned, ignored = _mentioned_run_variables(spec), plan.ignore_changes
    description = describe(replace(plan, spec=_with_run_variables(spec, mentioned - ignored)))
    if description.unseen:
        log.warning("The job runs, and its result is not cached. %s", description.blind_spots())
        return plan
    values = {
        "the cache version": plan.cache_version,
        "the declared outputs": dict(sorted(files.outputs.items())),
        "the number of jobs": [plan.ranks, files.by_rank],
        "whether a result is read": [files.keeps_result, spec.expects_result],
    }
    parts = description.parts | {name: hash_of(value) for name, value in values.items()}
    if plan.pool and plan.pool not in ignored:  # one that each run makes under a name of its own is the same pool
        parts["the pool"] = parts.pop(f"{references.POOL} {plan.pool}")
    given = _with_run_variables(spec, mentioned | ignored)
    if EXECUTION_ID in spec.run_envs - mentioned - ignored:
        # Code that we cannot read may build a checkpoint's path from it, which without it every job would share.
        own = hash_of([key_of(parts), was_cleared and spec.tasks[0]["envs"][EXECUTION_ID]])[:16]
        given = replace(given, tasks=[task | {"envs": task["envs"] | {EXECUTION_ID: own}} for task in given.tasks])
    may_move = {it: content for it, content in description.contents.items() if it.kind != references.GIT}
    key = CacheKey(parts, {it: content for it, content in may_move.items() if it.name not in ignored})
    return replace(plan, spec=given, cache_key=key)


def _mentioned_run_variables(spec: Spec) -> set[str]:
    """Return the run's variables that the task, its uploads or its function name, also by the start of their name."""
    texts = [_with_run_variables(spec, ()).tasks, spec.function and spec.function.parts]
    starts = run_variables_in(json.dumps(texts, default=str).encode())
    starts |= spec.bundle.contents.run_variables if spec.bundle else set()
    return {name for name in spec.run_envs if name.startswith(tuple(starts))}


def _with_run_variables(spec: Spec, kept: Collection[str]) -> Spec:
    return without_variables(spec, spec.run_envs.difference(kept))
