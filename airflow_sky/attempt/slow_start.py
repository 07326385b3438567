"""Calls a task's ``on_slow_start_callback``. That happens on the worker, since only it has the task's context."""

from __future__ import annotations

import contextlib
import copy
import inspect
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

import anyio

from airflow_sky.attempt.conclusion import job_dict
from airflow_sky.attempt.retry_state import RetryState
from airflow_sky.attempt.session import Session
from airflow_sky.client.retry import best_effort
from airflow_sky.errors import SkyError
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.watch.explanation import explain_wait
from airflow_sky.jobs.watch.loop import WatchOptions
from airflow_sky.request.context import TaskContext

_PATIENCE = 60.0
_UNKNOWN = "SkyPilot does not say why just now."


class SlowStartAlert:
    """Tells a task's callbacks, at most once, that its job has not started."""

    def __init__(
        self, callbacks: Sequence[Callable[..., object]], task: TaskContext, session: Session, retry_state: RetryState
    ) -> None:
        self._callbacks, self._context, self._log = callbacks, task.context, task.log
        self._session, self._retry_state = session, retry_state
        self._is_done = self._has_looked_at_launch = False

    def updated(self, options: WatchOptions) -> WatchOptions:
        """Return the options without the alert, if that has been given."""
        if not (self._is_done and options.limits):
            return options
        return replace(options, limits=replace(options.limits, slow_start_after=None))

    def check_launch(self, options: WatchOptions) -> None:
        """Give the alert if it is due while SkyPilot still works on the launch, as it does while a cluster starts."""
        if self._is_done or self._has_looked_at_launch or time.time() < options.slow_start_at:
            return
        self._has_looked_at_launch = True
        assert self._session.launcher is not None
        launch = self._session.launcher.state

        async def reason() -> str | None:
            if launch.request_id:
                return await self._session.backend.launches.progress(launch.request_id, launch.name)
            return f"Job {launch.name} waits for its upload, or for earlier requests."

        if text := self._ask(reason, f"Job {launch.name} has not been launched. {_UNKNOWN}"):
            self._call(text, None, launch.send_id)

    def check_job(self, handle: JobHandle) -> None:
        """Give the alert for a launched job, unless that has started meanwhile."""
        backend = self._session.backend

        async def reason() -> str | None:
            waiting = [job for job in await handle.states(backend) if not (job.started or job.ended)]
            return await explain_wait(backend, waiting[0]) if waiting else None

        self._is_done = True
        if text := self._ask(reason, f"Job {handle.job_ids[0]} ({handle.name}) has not started. {_UNKNOWN}"):
            self._call(text, job_dict(handle, backend.url(handle.job_ids[0])), handle.send_id)

    def _ask(self, reason: Callable[[], Awaitable[str | None]], otherwise: str) -> str | None:
        async def ask() -> str | None:
            with anyio.move_on_after(_PATIENCE), contextlib.suppress(SkyError):
                return await reason()
            return otherwise

        return self._session.run(ask)

    def _call(self, reason: str, job: dict[str, Any] | None, send_id: str) -> None:
        self._is_done = True
        if not self._retry_state.is_new("slow_start", send_id):
            return
        self._log.warning("The job has not started within slow_start_after. %s", reason)
        for callback in self._callbacks:
            context: Any = copy.copy(self._context)
            context.update(reason=reason, sky_job=job)
            with best_effort(self._log, "on_slow_start_callback has failed, and the task goes on."):
                _call_with_reason(callback, context, reason)


def _call_with_reason(callback: Callable[..., Any], context: Any, reason: str) -> None:
    """Call a function of the context, or of the context and the reason. A notifier takes only the first."""
    signature = inspect.signature(callback)
    try:
        signature.bind(context)
        more = {"reason": reason} if "reason" in signature.parameters else {}
    except TypeError:
        callback(context, reason)
    else:
        callback(context, **more)
