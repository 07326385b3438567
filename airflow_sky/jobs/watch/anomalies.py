"""Notices, while a task waits, what SkyPilot has done to its job without saying so."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import anyio

from airflow_sky.client.transport import Link
from airflow_sky.errors import SkyTimeoutError
from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.model import JobState
from airflow_sky.jobs.watch.waiting import describe_pool

_HAND_OVER_TIME = 120.0  # a separate controller takes a minute or two
_ASK_AGAIN = 120.0
_POOL_QUEUE_TIME = 20.0

# For each pool, when it was last asked about and the answer. A triggerer's many jobs on one pool ask once.
_pools: WeakKeyDictionary[Link, dict[str, tuple[float, asyncio.Task[str | None]]]] = WeakKeyDictionary()


class AnomalyCheck:
    """Checks a try's jobs for a changed name or metadata, a long wait for a pool, and a failed hand-over."""

    def __init__(self, backend: JobBackend, handle: JobHandle) -> None:
        self._backend, self._handle, self._looked = backend, handle, False
        self._ask_at = anyio.current_time() + _HAND_OVER_TIME - (time.time() - handle.launched_at)
        self._explain_at, self._explained = anyio.current_time() + _POOL_QUEUE_TIME, ""

    async def check(self, jobs: Sequence[JobState]) -> None:
        """Warn of a job that has lost its name or metadata, and raise for one that will never be scheduled."""
        if not self._looked:
            self._looked = True
            self._check_name_and_metadata(jobs[0])
        if queued := [job for job in jobs if job.pool and not job.started and not job.ended]:
            await self._explain_wait(queued[0])
        waiting = [job for job in jobs if not job.handed_over and not job.ended]
        if waiting and self._backend.schedules_after_launch and anyio.current_time() >= self._ask_at:
            self._ask_at = anyio.current_time() + _ASK_AGAIN
            if await self._backend.is_stranded(waiting[0]):
                raise SkyTimeoutError(
                    f"Job {waiting[0]} will never start: SkyPilot accepted it, and then failed to hand it to its "
                    "scheduler. The cause is in the jobs controller's folder sky_logs."
                )
            self._backend.log.warning(
                "Job %s has not reached SkyPilot's scheduler yet. If that lasts, look in the jobs controller's folder "
                "sky_logs. start_timeout limits this wait.",
                waiting[0],
            )

    async def _explain_wait(self, job: JobState) -> None:
        """Log why a job waits for a pool's worker. SkyPilot says only that it is in backoff."""
        client, now = self._backend.api_client, anyio.current_time()
        if now < self._explain_at or client is None:
            return
        asked, name = _pools.setdefault(client.link, {}), str(job.pool)
        if name not in asked or now > asked[name][0] + _ASK_AGAIN:
            asked[name] = now, asyncio.create_task(describe_pool(client, name))
        if (answer := asked[name][1]).done() and (state := answer.result()) and state != self._explained:
            self._explained = state
            self._backend.log.info("Job %s is waiting for pool %s, which %s.", job, name, state)

    def _check_name_and_metadata(self, job: JobState) -> None:
        if job.owner:
            lost = None if job.name.endswith(job.owner.key) else "its name"
        else:
            lost = "its _metadata" if self._handle.send_id else None
        if lost:
            self._backend.log.warning(
                "SkyPilot's admin policy has changed %s, so some guarantees are off for job %s: a retry may launch "
                "it again, and the reaper does not see it. Have the policy keep the name's end, and _metadata.",
                *(lost, job),
            )
