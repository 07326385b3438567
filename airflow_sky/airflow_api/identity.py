"""Which Airflow this is. Its id is a hash of where its database is, so a copy of the database has another.

A database that has moved looks like a copy too. So the jobs from before are neither touched nor launched again, until
a person has said which of the two it is. On Airflow 3, tasks and triggers read the id from a Variable.
"""

from __future__ import annotations

import functools
import hashlib
import json
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from airflow_sky.airflow_api import settings
from airflow_sky.airflow_api.kill import KillSwitch
from airflow_sky.compat import AIRFLOW_3, TaskKey
from airflow_sky.compat.state import Database, from_a_task
from airflow_sky.errors import SkyError, SkyUnavailableError
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.stored import Stored, UnreadableValue

if TYPE_CHECKING:
    from airflow_sky.client.retry import Log

KEY = "airflow_sky_id"
_SERVER_REREADS = 30.0


class OtherAirflow(SkyError):
    """Raised when a task's job was launched before Airflow's database was copied or moved."""


@dataclass(frozen=True)
class Identity(Stored):
    """An Airflow's id, and those that its database had before. There is no id where no Airflow runs the code."""

    id: str | None = None
    first: str | None = None  # the database's first, which has the jobs from before there were ids
    former: dict[str, float] = field(default_factory=dict)  # when each was replaced
    adopted: list[str] = field(default_factory=list)  # a person has said that these were this Airflow's
    started: float = 0.0  # when it last started. Until then, its database may have been restored.

    def has(self, airflow_id: str | None) -> bool:
        """Return whether an id is this Airflow's."""
        return (airflow_id or self.first) in (self.id, *self.adopted)

    def owns(self, owner: Owner | None) -> bool:
        """Return whether a job is this Airflow's. If it has no id, that goes by ``[skypilot] deployment``."""
        if owner is None or not self.has(owner.airflow_id):
            return False
        return owner.airflow_id is not None or owner.deployment == settings.deployment()

    def keys_of(self, task: TaskKey) -> set[str]:
        """Return each `Owner.key` that a task instance's jobs may have."""
        ids = [it for it in (None, self.id, *self.adopted) if self.has(it)]
        return {Owner.of_any_try(settings.deployment(), task, it).key for it in ids}

    def check(self, airflow_id: str | None, what: str | None = None) -> None:
        """Raise `OtherAirflow` unless the id that ``what`` has is this Airflow's. That is by default the task's job."""
        if not self.has(airflow_id):
            other = airflow_id or self.first
            raise OtherAirflow(
                f"{what or 'The job of this task'} is left alone: it belongs to the Airflow with the id {other}, and "
                f"this one's database was copied or moved from there. If it has only moved, set the Variable "
                f"{KEY}_{self.id}_was to {other}."
                + ("" if what else " If this Airflow is a copy, clear the task, which then launches a job of its own.")
            )


def read(airflow: Database | None = None) -> Identity:
    """Read this Airflow's identity, by default from within a task or a trigger. Raises if it is unknown."""
    airflow = airflow or from_a_task()
    if airflow.has_database:
        return of_database(publish=not AIRFLOW_3)
    if not airflow.has_api:
        return Identity()
    if not (found := _decode(airflow.variables.get(KEY, None))).id:
        raise SkyUnavailableError(
            f"The Variable {KEY} cannot be read, so this task cannot tell its own jobs from another Airflow's. The "
            "scheduler writes it. Check that it has this release of airflow-sky, and has been restarted since."
        )
    return found


def await_identity(log: Log, is_resuming: bool = False, kill: KillSwitch | None = None) -> Identity:
    """Read this Airflow's identity in a task. While that is unknown, the task waits as it does through an outage."""
    from airflow_sky.airflow_api.outage import retry_blocking  # which the scheduler does not need

    patience = settings.outage_timeout() if is_resuming else settings.retry_timeout()
    return retry_blocking(read, "read this Airflow's id", patience, log, (kill or KillSwitch()).check)


def of_database(publish: bool = False, started: float = 0.0) -> Identity:
    """Work out the identity from the database. With ``publish``, also store it if it has changed."""
    from airflow_sky.compat import database

    own = hashlib.sha256(json.dumps([settings.deployment(), *database.whereabouts()]).encode()).hexdigest()[:6]
    values = {key: it.value for key, it in database.variables_from(KEY).items() if it.team is None}
    stored, ids = _decode(values.get(KEY)), [own]
    for known in ids:  # which grows, as a database can move more than once
        ids += [it for it in values.get(f"{KEY}_{known}_was", "").replace(",", " ").split() if it not in ids]
    former = {it: at for it, at in (stored.former | {stored.id or own: time.time()}).items() if it != own}
    found = replace(stored, id=own, first=stored.first or own, former=former, adopted=ids[1:])
    found = replace(found, started=max(stored.started, started, database.last_scheduler_start()))
    if publish and found != stored:
        database.set_variable(KEY, json.dumps(found.encode()), "Marks this Airflow's SkyPilot jobs. Do not edit it.")
    return found


def of_server() -> Identity:
    """Return the identity in a process that has the database and asks often, such as the API server."""
    return _of_period(time.monotonic() // _SERVER_REREADS)


@functools.lru_cache(maxsize=1)
def _of_period(period: float) -> Identity:
    return of_database()


def _decode(text: str | None) -> Identity:
    with suppress(UnreadableValue, ValueError):
        return Identity.decode(json.loads(text or "{}"))
    return Identity()
