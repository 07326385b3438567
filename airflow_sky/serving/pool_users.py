"""Which DAG runs need a pool, and whose turn it is to change it. SkyPilot keeps neither, so a Variable does.

Airflow can only overwrite a Variable. So a change counts once it has been read back after a pause, and is made again
if another writer has undone it.
"""

from __future__ import annotations

import json
import random
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from airflow_sky.client.retry import Log
from airflow_sky.compat import TaskKey, has_teams
from airflow_sky.compat.state import Database
from airflow_sky.connections.gateway import gateway
from airflow_sky.errors import SkyUnavailableError
from airflow_sky.serving import claims
from airflow_sky.serving.claims import APPLYING, LEAVING, LEFT, USING, Use, Uses

_SETTLE = 2.0  # longer than it takes from reading the Variable to writing it
_MOST_WRITES = 4  # that have no effect


class PoolUsers:
    """Reads and changes one pool's Variable. Its calls block, and raise if Airflow cannot be asked."""

    def __init__(self, airflow: Database, server: str, key: str, log: Log) -> None:
        self._airflow, self._server, self._key, self._log = airflow, server, key, log
        self._pool = claims.pool_of(key)

    def uses(self) -> list[Use]:
        """Read the uses of the pool on this server."""
        return [use for use in self._read() if use.server == self._server]

    def another_team_needs(self) -> bool:
        """Return whether another team's run needs the pool, as the scheduler has last seen it."""
        needed = (
            json.loads(self._airflow.variable(claims.NEEDED_KEY) or "[]") if self._airflow.scope or has_teams() else []
        )
        return any(at == self._server and key != self._key and claims.pool_of(key) == self._pool for at, key in needed)

    def take_turn(self, task: TaskKey, state: str, temporary: bool, **more: Any) -> Use:
        """Join the queue of those who change the pool, and wait until no running task is ahead.

        :param more: The other fields of the task's `Use`.
        """
        own, told = Use(self._server, *task, state, temporary, **more), None
        while True:
            uses = self._change(lambda uses: uses if own in uses else [*(it for it in uses if it.task != task), own])
            changing = (use for use in uses[: uses.index(own)] if use.state in (APPLYING, LEAVING))
            if not (ahead := next((it for it in changing if self._airflow.task_state(it.task) == "running"), None)):
                return own
            if ahead != told:
                told = ahead
                self._log.info(
                    "Waiting while run %s of DAG %s changes pool %s.", ahead.run_id, ahead.dag_id, self._pool
                )
            time.sleep(gateway().settle_time(_SETTLE))

    def needing(self) -> list[Use]:
        """List the uses by runs that have applied the pool, and have neither let go of it nor ended."""
        return claims.needing(self.uses(), self._airflow)

    def applied(self, own: Use, spec_hash: str | None) -> None:
        """End an apply's turn. What runs that have ended wanted of the pool no longer counts."""
        ended = {run for run in {use.run for use in self.uses()} - {own.run} if not self._airflow.run_is_live(*run)}
        now = replace(own, state=USING, spec_hash=spec_hash)

        def is_old(use: Use) -> bool:
            if use.run == own.run:
                return use.task == own.task or use.state in (LEAVING, LEFT)
            return use.run in ended and spec_hash is not None

        self._replace(now, is_old)

    def leave(self, own: Use, pool_is_gone: bool) -> None:
        """End a down's turn, and with it its run's need. If the pool stays, note that it is to go."""
        uses = self.uses()
        if pool_is_gone:
            waiting = {use.task for use in uses if use.state in (APPLYING, LEAVING)} - {own.task}
            self.forget([use for use in uses if use.task not in waiting])
            return
        spec_hash = next((use.spec_hash for use in reversed(uses) if use.spec_hash), None)
        self._replace(replace(own, state=LEFT, spec_hash=spec_hash), lambda use: use.run == own.run)

    def forget(self, old: list[Use]) -> None:
        self._change(lambda uses: [use for use in uses if use not in old])

    def _replace(self, new: Use, is_old: Callable[[Use], bool]) -> None:
        self._change(lambda uses: [it for it in uses if it == new or not is_old(it)] + ([] if new in uses else [new]))

    def _change(self, edit: Callable[[list[Use]], list[Use]]) -> list[Use]:
        """Write until ``edit`` finds nothing more to do."""
        seen: list[list[Use]] = []
        while True:
            seen.append(stored := self._read())
            if seen.count(stored) > _MOST_WRITES:  # before 3.3, Airflow only logs that a write has failed
                raise SkyUnavailableError(f"What is written to the Variable {self._key} does not stay.")
            uses = [use for use in stored if use.server == self._server]
            if (edited := edit(uses)) == uses:
                return uses
            if everyone := [*(use for use in stored if use.server != self._server), *edited]:
                text = json.dumps(Uses(everyone).encode())
                self._airflow.variables.set(self._key, text, f"The DAG runs that need SkyPilot pool {self._pool}.")
            else:
                self._airflow.variables.delete(self._key)
                return []
            time.sleep(gateway().settle_time(_SETTLE * random.uniform(1, 1.5)))

    def _read(self) -> list[Use]:
        return Uses.decode(json.loads(text)).uses if (text := self._airflow.variable(self._key)) else []
