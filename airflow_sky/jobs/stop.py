"""Stops everything that a try has started, when nobody will come back for it."""

from __future__ import annotations

from airflow_sky.jobs.cancel import cancel_ticket
from airflow_sky.jobs.cluster import release
from airflow_sky.jobs.launch import Launcher
from airflow_sky.jobs.site import Site, Ticket


async def stop(
    site: Site,
    ticket: Ticket | None,
    launcher: Launcher | None,
    why: str,
    timeout: float,
    *,
    keep_cluster: bool,
    checked: bool = False,
) -> None:
    """Take down the task's own cluster, or else cancel its jobs and any launch that may yet make one."""
    launching = launcher if ticket is None or ticket.in_doubt else None
    if not keep_cluster and await release(site, launching.key if launching else None):
        return
    if ticket:
        await cancel_ticket(site, ticket, why, timeout, checked=checked)
    if launching:
        await launching.abandon(why)
