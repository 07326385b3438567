"""The Variables in which DAG runs claim a pool. Their keys and their values are stored formats.

A team cannot read another's Variables, so each has its own. The scheduler lists those that hold a live claim in one
more, which every team can read.
"""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from airflow_sky.compat import TaskKey
from airflow_sky.compat.state import Database
from airflow_sky.jobs.stored import Stored, UnreadableValue

APPLYING, USING, LEAVING, LEFT = "applying", "using", "leaving", "left"
NEEDED_KEY = "airflow_sky_pools_needed"  # a list of [server, key]
_PREFIX = "airflow_sky_pool_"


@dataclass(frozen=True)
class Use(Stored):
    """What one task is doing with the pool on one server."""

    server: str
    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    state: str
    temporary: bool = False  # whether the pool is to go when no run needs it
    spec_hash: str | None = None
    airflow_id: str | None = None
    target: dict[str, Any] | None = None  # an encoded `BackendRef`, by which the sweep reaches the server

    @property
    def task(self) -> TaskKey:
        return TaskKey(self.dag_id, self.run_id, self.task_id, self.map_index)

    @property
    def run(self) -> tuple[str, str]:
        return self.dag_id, self.run_id


@dataclass(frozen=True)
class Uses(Stored):
    """A Variable's value."""

    uses: list[Use]


class Claims(NamedTuple):
    """One Variable's uses of a pool on one server."""

    key: str
    team: str | None
    uses: list[Use]


def key_of(pool: str, scope: str | None) -> str:
    """Return the key of the Variable that a team has for a pool."""
    return _PREFIX + pool + (f":{scope}" if scope else "")


def pool_of(key: str) -> str:
    return key.removeprefix(_PREFIX).partition(":")[0]


def needing(uses: list[Use], airflow: Database) -> list[Use]:
    """List the uses by runs that have applied the pool, and have neither let go of it nor ended."""
    gone = {use.run for use in uses if use.state == LEAVING}
    wanting = [use for use in uses if use.state in (APPLYING, USING) and use.run not in gone]
    return [use for use in wanting if airflow.run_is_live(*use.run)]


def is_abandoned(uses: list[Use], airflow: Database) -> bool:
    """Return whether a pool was meant to go, and no run that has claimed it can still take it down."""
    is_temporary = any(use.temporary for use in uses)
    return is_temporary and not any(airflow.run_is_live(*use.run) for use in uses if use.state != LEFT)


def all_claims() -> list[Claims]:
    """Read every team's claims from the database. A Variable that is damaged has none."""
    from airflow_sky.compat import database

    found = []
    for key, (value, team) in database.variables_from(_PREFIX).items():
        with suppress(UnreadableValue, ValueError):
            uses = Uses.decode(json.loads(value)).uses
            found += [Claims(key, team, [it for it in uses if it.server == at]) for at in {it.server for it in uses}]
    return found


def publish_needs() -> None:
    """Tell every team which Variables hold a live claim."""
    from airflow_sky.compat import database

    needed = json.dumps(sorted([it.uses[0].server, it.key] for it in all_claims() if needing(it.uses, Database())))
    if database.variables_from(NEEDED_KEY).get(NEEDED_KEY) != (needed, None):
        database.set_variable(NEEDED_KEY, needed, "The SkyPilot pools that a team's DAG runs need. Do not edit it.")
