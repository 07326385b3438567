"""The trigger that a job operator defers to. Its class path and its arguments are stored formats."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import time
from collections.abc import AsyncIterator
from dataclasses import asdict, replace
from typing import Any

import anyio
from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_sky import _settings
from airflow_sky._policy import CLEARED, reason_to_cancel
from airflow_sky._secrets import masker_for
from airflow_sky.client.masking import Masker, Withholder
from airflow_sky.compat import TRIGGERS_HAVE_ON_KILL, TaskKey, ask_airflow, mask_secret, xcom_get, xcom_set
from airflow_sky.errors import SkyError
from airflow_sky.hooks._target import Target
from airflow_sky.jobs.cancel import cancel_ticket
from airflow_sky.jobs.cluster import release
from airflow_sky.jobs.outcome import Outcome
from airflow_sky.jobs.output import Cursor
from airflow_sky.jobs.shared import shared, shared_ration
from airflow_sky.jobs.site import Site, Ticket
from airflow_sky.jobs.watch import Waiting, beside, see_through
from airflow_sky.triggers._events import error_event, let_the_worker_go, restore

CURSOR_KEY, RESULTS_KEY = "_sky_log_cursor", "_sky_results"

# The jobs whose log this process has begun to show. A triggerer that gets a trigger back overwrites its own log of it.
_begun: set[tuple[str, float]] = set()
_cancelling: set[asyncio.Task[None]] = set()  # a loop holds its tasks only weakly

_SAVE_INTERVAL = 1.0
_KILL_TIME = 25.0  # Airflow gives `on_kill` 30 s
_CANCEL_TIME = 120.0


class JobTrigger(BaseTrigger):
    """Watches a try's jobs to their end.

    :param secrets: Templates that name the job's secrets. None if there is a secret that cannot be named: then
        nothing that the job wrote is shown or reported here, and the resumed task does that.
    :param credentials: The connections whose credentials the job was given, by cloud.
    """

    def __init__(
        self,
        target: dict[str, Any],
        ticket: dict[str, Any],
        waiting: dict[str, Any],
        secrets: list[str] | None,
        credentials: dict[str, str] | None = None,
    ) -> None:
        BaseTrigger.__init__(self)
        self._target, self._ticket = restore(Target, target), restore(Ticket, ticket)
        self._waiting, self._secrets = restore(Waiting, waiting), secrets
        self._credentials, self._fired = credentials or {}, False

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return "airflow_sky.triggers._job.JobTrigger", {
            "target": asdict(self._target),
            "ticket": asdict(self._ticket),
            "waiting": asdict(self._waiting),
            "secrets": self._secrets,
            "credentials": self._credentials,
        }

    async def run(self) -> AsyncIterator[TriggerEvent]:
        began = anyio.current_time()
        try:
            event = await self._watch()
        except SkyError as error:
            event = error_event(error)
        await let_the_worker_go(self, began)
        self._fired = True
        _begun.discard(self._key)
        yield TriggerEvent(event)

    async def on_kill(self) -> None:
        # Airflow cancels this call again every second, sooner than a server answers. So the work is a task of its own.
        work = asyncio.create_task(self._cancel_if_unwanted())
        _cancelling.add(work)
        work.add_done_callback(_cancelling.discard)
        leave_at = anyio.current_time() + _KILL_TIME
        while not work.done() and (left := leave_at - anyio.current_time()) > 0:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([work], timeout=left)
        if work.done() and not work.cancelled() and work.exception():
            self.log.warning("The job may still be running, as its cancel was not confirmed: %r", work.exception())

    async def _cancel_if_unwanted(self) -> None:
        # Airflow also calls this on a triggerer that has lost the trigger to another, so the task's state decides.
        with anyio.move_on_after(_CANCEL_TIME):
            if self._waiting.deadline is not None and time.time() >= self._waiting.deadline:
                why: str | None = "it ran out of time"
            else:
                why = self._task and await ask_airflow(reason_to_cancel, self._task, self.log)
            if why:
                async with self._open(Masker()) as site:
                    if why == CLEARED or not await release(site):  # after a clear, the next try takes the cluster over
                        await cancel_ticket(site, self._ticket, why, _CANCEL_TIME, checked=False)

    async def cleanup(self) -> None:
        if not TRIGGERS_HAVE_ON_KILL and not self._fired:
            await self.on_kill()

    @property
    def _key(self) -> tuple[str, float]:
        return self._ticket.name, self._ticket.launched_at

    @property
    def _task(self) -> TaskKey | None:
        ti = getattr(self, "task_instance", None)  # `airflow dags test` gives none
        return TaskKey.of(ti) if ti else None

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

    def _masker(self) -> Masker | None:
        if self._secrets is None:
            return None
        try:
            mask = masker_for(self._secrets, self._credentials)
        except Exception as error:
            self.log.warning("The job's secrets cannot be read here (%s), so its log comes at the end.", type(error))
            return None
        for value in mask.values:
            mask_secret(value)
        return mask

    @contextlib.asynccontextmanager
    async def _open(self, mask: Masker) -> AsyncIterator[Site]:
        async with shared(await ask_airflow(self._target.open, self.log, mask)) as site:
            yield site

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
