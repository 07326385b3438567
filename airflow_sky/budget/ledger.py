"""Shares what a run has spent between processes, in one Variable for each DAG. Its value is a stored format.

It spares each task a reading of its own, and remembers what SkyPilot forgets: the jobs of a cluster that has gone. No
amount ever falls. So copies can be merged in any order, and a write that another has replaced is made again.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import NamedTuple

from airflow_sky.client.retry import describe_error
from airflow_sky.compat.state import as_dict, from_a_task
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.stored import Stored, UnreadableValue
from airflow_sky.spec.fingerprint import hash_of

_MOST_RUNS = 64


class Spent(NamedTuple):
    """What some jobs have cost, as it was read at one time."""

    dollars: float
    hourly: float
    read_at: float


@dataclass(frozen=True)
class RunCosts(Stored):
    """One run's entry."""

    sources: dict[str, Spent] = field(default_factory=dict)  # a workspace's managed jobs, or one launch on a cluster
    priced: list[str] = field(default_factory=list)  # hashes of the kinds of launch that are known to have a price

    @property
    def dollars(self) -> float:
        return sum(it.dollars for it in self.sources.values())

    @property
    def read_at(self) -> float:
        return max((it.read_at for it in self.sources.values()), default=0.0)

    def merged(self, other: RunCosts) -> RunCosts:
        """Return what the two know together."""
        sources = dict(self.sources)
        for name, new in other.sources.items():
            old = sources.get(name, new)
            sources[name] = max(old, new, key=lambda it: it.read_at)._replace(dollars=max(old.dollars, new.dollars))
        return RunCosts(sources, sorted({*self.priced, *other.priced}))


class Unwritable(Exception):
    """The ledger has been read, and cannot be written. Its arguments are what all know, and the problem."""


def run_key(owner: Owner) -> str:
    """Return what names a run, until it is cleared after its end."""
    return hash_of([owner.deployment, owner.dag_id, owner.run_id, owner.run_started])[:16]


def exchange(owner: Owner, known: RunCosts) -> RunCosts:
    """Add what this process knows to the ledger, and return what all know. It calls Airflow."""
    airflow, name, key = from_a_task(), f"airflow_sky_run_cost_{hash_of(owner.dag_id)[:12]}", run_key(owner)
    runs = {run: _decoded(stored) for run, stored in as_dict(airflow.variable(name)).items()}
    stored = runs.get(key, RunCosts())
    if (merged := stored.merged(known)) != stored:
        others = sorted((it for it in runs if it != key), key=lambda it: -runs[it].read_at)[: _MOST_RUNS - 1]
        text = json.dumps({key: merged.encode(), **{it: runs[it].encode() for it in others}})
        try:
            airflow.variables.set(
                name, text, f"What the latest runs of DAG {owner.dag_id} have cost, for max_run_cost."
            )
        except Exception as error:
            raise Unwritable(merged, describe_error(error)) from None
    return merged


def _decoded(stored: object) -> RunCosts:
    try:
        return RunCosts.decode(stored)
    except UnreadableValue:
        return RunCosts()
