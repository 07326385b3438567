"""Stops everything that a try has started, when nobody will come back for it."""

from __future__ import annotations

from contextlib import suppress

from airflow_sky.errors import SkyError
from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.cancel import cancel_handle
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.launch.launcher import Launcher


async def stop(
    backend: JobBackend,
    handle: JobHandle | None,
    launcher: Launcher | None,
    why: str,
    timeout: float,
    *,
    keep_cluster: bool,
    checked: bool = False,
) -> None:
    """Take down the task's own cluster, or else cancel its jobs and any launch that may yet make one."""
    launching = launcher if handle is None or handle.in_doubt else None
    if not keep_cluster and await backend.machines.release(launching.key if launching else None):
        return
    if handle:
        await cancel_handle(backend, handle, why, timeout, checked=checked)
    if launching:
        await launching.abandon(why)


async def spare_shared_cluster(backend: JobBackend, airflow_id: str | None) -> None:
    """Keep a task from taking down a named cluster on which another Airflow has live jobs."""
    if backend.machines.are_own and airflow_id and f"-{airflow_id}-" not in str(backend.cluster):
        with suppress(SkyError):  # its jobs are out of reach
            if any(it.owner and it.owner.airflow_id not in (None, airflow_id) for it in await backend.live()):
                backend.log.info("Cluster %s is left up for another Airflow's jobs.", backend.cluster)
                backend.machines.are_own = False
