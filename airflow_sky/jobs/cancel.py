"""Cancels jobs. SkyPilot reports success for a cancel that did nothing, so only the job table confirms one."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

import anyio

from airflow_sky.errors import SkyTimeoutError
from airflow_sky.jobs.model import JobState
from airflow_sky.jobs.site import Site, Ticket

_CONFIRM_POLL = 2.0
_RESEND_AFTER = 30.0  # a controller looks for cancels every 15 s, and a server that restarts forgets queued ones


async def send_cancel(site: Site, jobs: Sequence[JobState], why: str) -> None:
    if jobs:
        site.log.info("Cancelling job %s: %s.", ", ".join(map(str, jobs)), why)
    for workspace in {job.workspace for job in jobs}:  # a cancel reaches only the workspace that it names
        await site.cancel([job.job_id for job in jobs if job.workspace == workspace], workspace)


async def cancel_and_confirm(site: Site, jobs: Sequence[JobState], why: str, timeout: float) -> None:
    live = [job for job in jobs if not job.ended]
    if not live:
        return
    with anyio.move_on_after(timeout):
        resend_at = anyio.current_time()
        while live:
            if anyio.current_time() >= resend_at:
                await send_cancel(site, live, why)
                resend_at = anyio.current_time() + _RESEND_AFTER
            await asyncio.sleep(_CONFIRM_POLL)
            names = {job.job_id: job.name for job in live}
            now = [job for job in await site.states(list(names)) if job.name == names[job.job_id]]
            for job in now:
                if job.ended:
                    site.log.info("Job %s has stopped: %s.", job, job.status)
            live = [job for job in now if not job.ended]
        return
    raise SkyTimeoutError(
        f"Job {', '.join(map(str, live))} has not stopped {timeout:g} s after it was cancelled. Check it in SkyPilot."
    )


async def cancel_ticket(site: Site, ticket: Ticket, why: str, timeout: float, *, checked: bool) -> None:
    """Cancel a try's jobs. If their names have been ``checked``, the cancel goes out before anything is read."""
    if checked:
        await site.cancel(ticket.job_ids, ticket.workspace)
        site.log.info(
            "Asked SkyPilot to cancel job %s (%s): %s.", ", ".join(map(str, ticket.job_ids)), ticket.name, why
        )
    await cancel_and_confirm(site, await ticket.look(site), why, timeout)
