"""What the triggers of a job operator have in common: the connection, the secrets, and stopping with the task."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import anyio
from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_sky.airflow_api import identity, settings
from airflow_sky.airflow_api.arguments import is_bad_input
from airflow_sky.airflow_api.cancel_policy import CLEARED, OUT_OF_TIME, reason_for_a_trigger
from airflow_sky.airflow_api.identity import Identity
from airflow_sky.airflow_api.secrets import masker_for
from airflow_sky.client.masking import Masker
from airflow_sky.compat import TRIGGERS_HAVE_ON_KILL, TaskKey, mask_secret
from airflow_sky.compat.triggerer import ask_airflow, log_backlog
from airflow_sky.connections.connector import Connector
from airflow_sky.connections.gateway import OpenConnection
from airflow_sky.errors import SkyError
from airflow_sky.jobs.backends.base import BackendRef
from airflow_sky.jobs.launch.stop import spare_shared_cluster
from airflow_sky.jobs.logs.budget import LogLimits, shared_log_limits
from airflow_sky.jobs.watch.loop import WatchOptions
from airflow_sky.triggers._handover import await_worker_exit, connect
from airflow_sky.waiting.events import Failed, Sent

_cancelling: set[asyncio.Task[None]] = set()  # a loop holds its tasks only weakly
_ours: set[str | None] = set()  # the ids that this process has found to be its Airflow's

_OWNERSHIP_POLL = 30.0
_KILL_TIME = 25.0  # Airflow gives `on_kill` 30 s
_SECRETS_TIME = 65.0  # after that, the job is watched without its log


class AttemptTrigger(BaseTrigger):
    """Waits on behalf of one try of a task. The names of its arguments are a stored format.

    :param target: An encoded `BackendRef`.
    :param waiting: Encoded `WatchOptions`.
    :param secrets: Templates that name the job's secrets. None if there is a secret that cannot be named: then
        nothing that the job wrote is shown or reported here, and the resumed task does that.
    :param credentials: The connections whose credentials the job was given, by cloud.
    :param hook: The import path of the operator's hook class, if that is the user's own.
    """

    _cancel_time = 120.0
    _airflow_id: str | None  # under which the job was launched

    def __init__(
        self,
        target: dict[str, Any],
        waiting: dict[str, Any],
        secrets: list[str] | None,
        credentials: dict[str, str] | None = None,
        hook: str | None = None,
    ) -> None:
        BaseTrigger.__init__(self)
        self._connector = Connector(BackendRef.decode(target), hook_path=hook)
        self._options = WatchOptions.decode(waiting)
        self._secrets, self._credentials, self._fired = secrets, credentials or {}, False
        self._mask = Masker()  # for what SkyPilot says while the job's secrets are not known
        self._failing_since = 0.0

    async def run(self) -> AsyncIterator[TriggerEvent]:
        began = anyio.current_time()
        try:
            await self._await_ownership()
            opened, mask = await connect(self._connect, self.log)
            async with opened.shared() as opened:
                event = await self._watch(opened, mask)
        except SkyError as error:
            event = Failed.of(error)
        await await_worker_exit(self, began)
        await self._limits.budget.drain()
        self._firing()
        yield TriggerEvent(event.encode())

    async def on_kill(self) -> None:
        # Airflow cancels this call again every second, sooner than a server answers. So the work is a task of its own.
        work = self._start_cancelling()
        leave_at = anyio.current_time() + _KILL_TIME
        while not work.done() and (left := leave_at - anyio.current_time()) > 0.01:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([work], timeout=left)
        if work.done() and not work.cancelled() and work.exception():
            self.log.warning("The job may still be running, as its cancel was not confirmed: %r", work.exception())

    async def cleanup(self) -> None:
        if not TRIGGERS_HAVE_ON_KILL and not self._fired:
            await self.on_kill()

    async def _watch(self, opened: OpenConnection, mask: Masker | None) -> Sent:
        """Wait, and return the event. With no ``mask``, the job's secrets are not known here."""
        raise NotImplementedError

    async def _stop(self, opened: OpenConnection, why: str, keep_cluster: bool) -> None:
        """Stop what the try has started."""
        raise NotImplementedError

    def _firing(self) -> None:
        self._fired = True

    def _arguments(self) -> dict[str, Any]:
        return {
            **self._connector.trigger_arguments(),
            "waiting": self._options.encode(),
            "secrets": self._secrets,
            "credentials": self._credentials,
        }

    @property
    def _deadline(self) -> float:
        return self._options.deadline or math.inf

    @property
    def _limits(self) -> LogLimits:
        return shared_log_limits(settings.live_logs(), log_backlog)

    @property
    def _task(self) -> TaskKey | None:
        ti = getattr(self, "task_instance", None)  # `airflow dags test` gives none
        return TaskKey.of(ti) if ti else None

    async def _await_ownership(self) -> None:
        """Wait while the job may be another Airflow's, as this trigger has come with a copy of that one's database."""
        give_up_at = anyio.current_time() + self._options.outage_timeout
        while self._task:
            try:
                return await self._check_ownership(lambda read: connect(read, self.log))
            except identity.OtherAirflow as error:
                if anyio.current_time() >= give_up_at:
                    raise
                self.log.warning("%s", error)
            await anyio.sleep(_OWNERSHIP_POLL)

    async def _check_ownership(self, ask: Callable[[Callable[[], Identity]], Awaitable[Identity]]) -> None:
        if self._airflow_id not in _ours:
            (await ask(identity.read)).check(self._airflow_id)
            _ours.add(self._airflow_id)

    def _start_cancelling(self) -> asyncio.Task[None]:
        """Run `_cancel_if_unwanted` in a task that outlives the trigger."""
        work = asyncio.create_task(self._cancel_if_unwanted())
        _cancelling.add(work)
        work.add_done_callback(_cancelling.discard)
        return work

    async def _cancel_if_unwanted(self) -> None:
        # Airflow also calls this on a triggerer that has lost the trigger to another, so the task's state decides.
        with anyio.move_on_after(self._cancel_time):
            if time.time() >= self._deadline:
                why: str | None = OUT_OF_TIME
            else:
                why = self._task and await ask_airflow(reason_for_a_trigger, self._task, self.log)
            if not why:
                return
            with contextlib.suppress(identity.OtherAirflow):
                if self._task:
                    await self._check_ownership(ask_airflow)
                opened = await ask_airflow(self._connector.open, self.log, self._mask, True)
                async with opened.shared() as opened:
                    await spare_shared_cluster(opened.jobs, self._airflow_id)
                    await self._stop(opened, why, keep_cluster=why == CLEARED)  # the next try takes the cluster over

    def _connect(self) -> tuple[OpenConnection, Masker | None]:
        mask, problem = None, None
        try:
            mask = None if self._secrets is None else masker_for(self._secrets, self._credentials)
        except Exception as error:
            self._failing_since = self._failing_since or time.time()
            if time.time() < self._failing_since + _SECRETS_TIME and not is_bad_input(error):
                raise
            problem = type(error).__name__
        opened = self._connector.open(self.log, mask or self._mask, True)
        if problem:
            self.log.warning("The job's secrets cannot be read here (%s), so its log comes at the end.", problem)
        for value in mask.values if mask else ():
            mask_secret(value)
        return opened, mask
