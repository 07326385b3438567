"""Cancels jobs. SkyPilot reports success for a cancel that did nothing, so only the job table confirms one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import anyio

from airflow_sky.client.progress import LongWait
from airflow_sky.errors import SkyError, SkyRequestError, SkyTimeoutError
from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.model import CANCELLING, UNREADABLE, JobState

_CONFIRM_POLL = 2.0
# A controller looks for cancels every 15 s, and now and then drops one. A server that restarts forgets queued ones.
_RESEND_AFTER = 30.0


async def send_cancel(backend: JobBackend, jobs: Sequence[JobState], why: str) -> None:
    """Send a cancel for the jobs, without waiting until they have stopped."""
    if jobs:
        backend.log.info("Cancelling job %s: %s.", ", ".join(map(str, jobs)), why)
    for workspace in {job.workspace for job in jobs}:  # a cancel reaches only the workspace that it names
        await backend.cancel([job.job_id for job in jobs if job.workspace == workspace], workspace)


async def cancel_and_confirm(
    backend: JobBackend, jobs: Sequence[JobState], why: str, timeout: float, *, strict: bool = False, sent: bool = False
) -> None:
    """Cancel jobs, and wait until they have stopped. Unless ``strict``, time spent CANCELLING does not count.

    If the caller has just ``sent`` the cancel, it goes out again only if it does not show.
    """
    names = {job.job_id: job.name for job in jobs}
    live, ended = [job for job in jobs if not job.ended], [job for job in jobs if job.ended]
    with anyio.move_on_after(timeout) as limit:
        resend_at = anyio.current_time() + (_RESEND_AFTER if sent else 0)
        wait = LongWait(_CONFIRM_POLL, _RESEND_AFTER / 2)
        while live:
            unaware = [job for job in live if job.status != CANCELLING]
            if not (unaware or strict):
                limit.deadline = anyio.current_time() + timeout
            if unaware and anyio.current_time() >= resend_at:
                with _sent_again_if_it_fails(backend):
                    await send_cancel(backend, unaware, why)
                resend_at = anyio.current_time() + _RESEND_AFTER
            if not unaware and wait.should_log(len(live)):
                backend.log.info("Job %s is CANCELLING (%s so far).", ", ".join(map(str, live)), wait.age)
            await wait.pause()
            found = await backend.states([job.job_id for job in live])
            now = [job for job in found if job.name == names[job.job_id] or job.status == UNREADABLE]
            for job in now:
                if job.ended:
                    backend.log.info("Job %s has stopped: %s.", job, job.status)
                    ended.append(job)
            live = [job for job in now if not job.ended]
    if live:
        raise SkyTimeoutError(
            f"Job {', '.join(map(str, live))} has not stopped {timeout:g} s after it was cancelled. "
            "Check it in SkyPilot."
        )
    try:
        await backend.launches.lost(ended, stop=True, fresh=True)
    except SkyError as error:
        backend.log.warning("The reaper will have to check that no launch has outlived its job. %s", error)


async def cancel_handle(backend: JobBackend, handle: JobHandle, why: str, timeout: float, *, checked: bool) -> None:
    """Cancel a try's jobs. If their names have been ``checked``, the cancel goes out before anything is read."""
    if checked:
        backend.log.info(
            "Asking SkyPilot to cancel job %s (%s): %s.", ", ".join(map(str, handle.job_ids)), handle.name, why
        )
        with _sent_again_if_it_fails(backend):
            await backend.cancel(handle.job_ids, handle.workspace)
    await cancel_and_confirm(backend, await handle.states(backend), why, timeout)


@contextmanager
def _sent_again_if_it_fails(backend: JobBackend) -> Iterator[None]:
    """Log a cancel that fails on its way to the job, so that the caller can send it again.

    One that is refused, with `SkyAuthError`, is not worth repeating, and raises.
    """
    try:
        yield
    except SkyRequestError as error:
        backend.log.warning("The cancel will be sent again. %s", error)
