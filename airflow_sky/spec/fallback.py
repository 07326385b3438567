"""A task's fallbacks: the overrides that its retries get, by how the earlier jobs ended."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from airflow_sky.spec.model import Spec
from airflow_sky.spec.resources import SHOWN, in_words, override

NO_CAPACITY, PREEMPTED = "no_capacity", "preempted"
Cause = int | str  # an exit code, or one of those


@dataclass(frozen=True)
class Fallback:
    """Overrides for every stage, and the causes that bring them into force."""

    on: frozenset[Cause]
    resources: Mapping[str, Any] = field(default_factory=dict)
    envs: Mapping[str, str] = field(default_factory=dict, repr=False)
    num_nodes: int | None = None

    @property
    def settings(self) -> list[str]:
        """The names of what it overrides."""
        return [*self.resources, *(f"env {name}" for name in self.envs), *["num_nodes"] * bool(self.num_nodes)]

    def applied_to(self, spec: Spec) -> Spec:
        tasks = copy.deepcopy(spec.tasks)
        for task in tasks:
            if self.resources:
                override(task.setdefault("resources", {}), self.resources)
            if self.envs:
                task["envs"] = {**task.get("envs", {}), **self.envs}
            if self.num_nodes:
                task["num_nodes"] = self.num_nodes
        return replace(spec, tasks=tasks)


def in_force(fallbacks: Sequence[Fallback], endings: Iterable[Collection[Cause]]) -> dict[int, Cause]:
    """Return the positions of the fallbacks that apply after those tries, in order, and what brought each about.

    A fallback that would undo another for the same ending is kept for the next one, so that a list can be a ladder.
    """
    chosen: dict[int, Cause] = {}
    for causes in endings:
        taken: set[str] = set()
        for position, fallback in enumerate(fallbacks):
            matches = fallback.on.intersection(causes)
            if matches and position not in chosen and taken.isdisjoint(fallback.settings):
                chosen[position] = min(matches, key=str)
                taken.update(fallback.settings)
    return chosen


def describe_fallbacks(applied: Iterable[Fallback]) -> str:
    """Say what fallbacks have set. Only values that cannot be secrets are given."""
    values: dict[str, Any] = {}
    for fallback in applied:
        values |= dict.fromkeys(fallback.settings, "")
        values |= {key: value for key, value in fallback.resources.items() if key in SHOWN}
        if fallback.num_nodes:
            values["num_nodes"] = fallback.num_nodes
    return ", ".join(f"{key} {in_words(value)}".strip() for key, value in values.items())[:300]
