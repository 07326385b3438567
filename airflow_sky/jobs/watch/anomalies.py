"""Notices, while a task waits, what SkyPilot has done to its job without saying so."""

from __future__ import annotations

import time
from collections.abc import Sequence

import anyio

from airflow_sky.errors import SkyTimeoutError
from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.model import JobState

_HAND_OVER_TIME = 120.0  # a separate controller takes a minute or two
_ASK_AGAIN = 120.0


class AnomalyCheck:
    """Checks a try's jobs for a changed name or metadata, and for a failed hand-over."""

    def __init__(self, backend: JobBackend, handle: JobHandle) -> None:
        self._backend, self._handle, self._looked = backend, handle, False
        self._ask_at = anyio.current_time() + _HAND_OVER_TIME - (time.time() - handle.launched_at)

    async def check(self, jobs: Sequence[JobState]) -> None:
        """Warn of a job that has lost its name or metadata, and raise for one that will never be scheduled."""
        if not self._looked:
            self._looked = True
            self._check_name_and_metadata(jobs[0])
        waiting = [job for job in jobs if not job.handed_over and not job.ended]
        if waiting and self._backend.launches.hand_over_later and anyio.current_time() >= self._ask_at:
            self._ask_at = anyio.current_time() + _ASK_AGAIN
            if await self._backend.launches.is_stranded(waiting[0]):
                raise SkyTimeoutError(
                    f"Job {waiting[0]} will never start: SkyPilot accepted it, and then failed to hand it to its "
                    "scheduler. The cause is in the jobs controller's folder sky_logs."
                )
            self._backend.log.warning(
                "Job %s has not reached SkyPilot's scheduler yet. If that lasts, look in the jobs controller's folder "
                "sky_logs. start_timeout limits this wait.",
                waiting[0],
            )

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
