"""Stops everything that a try has started, when nobody will come back for it."""

from __future__ import annotations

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
    if not keep_cluster and await backend.release(launching.key if launching else None):
        return
    if handle:
        await cancel_handle(backend, handle, why, timeout, checked=checked)
    if launching:
        await launching.abandon(why)
