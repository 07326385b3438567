"""The trigger that a job operator defers to. Its class path and its arguments are stored formats."""

from __future__ import annotations

import asyncio
import contextlib
import copy
from dataclasses import asdict, replace
from typing import Any

from airflow_sky import _settings
from airflow_sky.client.masking import Masker, Withholder
from airflow_sky.compat import ask_airflow, xcom_get, xcom_set
from airflow_sky.jobs.attempts import Cursor
from airflow_sky.jobs.outcome import Outcome
from airflow_sky.jobs.shared import shared_ration
from airflow_sky.jobs.site import Site, Ticket
from airflow_sky.jobs.stop import stop
from airflow_sky.jobs.watch import beside, see_through
from airflow_sky.triggers._base import TryTrigger
from airflow_sky.triggers._events import restore

CURSOR_KEY, RESULTS_KEY = "_sky_log_cursor", "_sky_results"

# The jobs whose log this process has begun to show. A triggerer that gets a trigger back overwrites its own log of it.
_begun: set[tuple[str, float]] = set()

_SAVE_INTERVAL = 1.0


class JobTrigger(TryTrigger):
    """Watches a try's jobs to their end. The other arguments are `TryTrigger`'s."""

    def __init__(
        self,
        target: dict[str, Any],
        ticket: dict[str, Any],
        waiting: dict[str, Any],
        secrets: list[str] | None,
        credentials: dict[str, str] | None = None,
    ) -> None:
        super().__init__(target, waiting, secrets, credentials)
        self._ticket = restore(Ticket, ticket)

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return "airflow_sky.triggers._job.JobTrigger", self._arguments() | {"ticket": asdict(self._ticket)}

    def _firing(self) -> None:
        super()._firing()
        _begun.discard(self._key)

    async def _stop(self, site: Site, why: str, keep_cluster: bool) -> None:
        await stop(site, self._ticket, None, why, self._cancel_time, keep_cluster=keep_cluster)

    @property
    def _key(self) -> tuple[str, float]:
        return self._ticket.name, self._ticket.launched_at

    async def _watch(self) -> dict[str, Any]:
        mask = await ask_airflow(self._masker)
        async with self._open(mask or Masker()) as site:
            if mask is None:
                site.mask, quiet = Withholder(), replace(self._waiting, logs="off")
                return {"outcome": asdict(await see_through(site, self._ticket, quiet, {})), "unread": True}
            live = self._waiting.logs == "live"
            cursor = await self._load_cursor() if live else {}
            ration = None if self._target.conn_type == "skylet" else shared_ration(_settings.live_logs())
            async with beside(self._keep(cursor) if live else None, self.log):
                return await self._event(await see_through(site, self._ticket, self._waiting, cursor, ration))

    async def _event(self, outcome: Outcome) -> dict[str, Any]:
        """Airflow writes an event into the task's log, so results go by XCom."""
        if self._task and any(outcome.results.texts):
            key = f"{RESULTS_KEY}_{self._ticket.send_id}"  # the trigger of a cleared try may still be running
            with contextlib.suppress(Exception):
                await ask_airflow(xcom_set, self._task, key, outcome.results.texts)
                bare = replace(outcome, results=replace(outcome.results, texts=[]))
                return {"outcome": asdict(bare), "results_key": key}
        return {"outcome": asdict(outcome)}

    async def _load_cursor(self) -> Cursor:
        if self._key in _begun:
            return {}
        _begun.add(self._key)
        try:
            return dict((self._task and await ask_airflow(xcom_get, self._task, CURSOR_KEY)) or {})
        except Exception as error:
            self.log.warning("Lines of the job's log may repeat, as our place in it could not be read: %r", error)
            return {}

    async def _keep(self, cursor: Cursor) -> None:
        """Save our place in the log for the trigger that takes over. It trails the log, so no line is lost."""
        saved = copy.deepcopy(cursor)
        while self._task:
            await asyncio.sleep(_SAVE_INTERVAL)
            if cursor != saved:
                with contextlib.suppress(Exception):  # the worst that follows is that lines repeat
                    place = copy.deepcopy(cursor)
                    await ask_airflow(xcom_set, self._task, CURSOR_KEY, place)
                    saved = place
