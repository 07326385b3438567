"""The listener's process: it stops the jobs of those tasks on its input that have ended."""

from __future__ import annotations

import asyncio
import json
import sys
from dataclasses import replace

import anyio

from airflow_sky.cli._console import Stderr, with_airflow

_AT_ONCE = 8
_TIME_FOR_EACH = 3 * 3600.0  # a launch's job can be cancelled only when it exists, after its machines have come


async def _stop_leftovers(address: list[str | int], log: Stderr) -> None:
    """Stop the jobs of one task, if it has ended.

    Users can write XComs. So the record says only where to look, and a job must itself name the task as owner.
    """
    from airflow_sky.client.masking import HideAll
    from airflow_sky.compat import TaskKey
    from airflow_sky.compat.state import Database
    from airflow_sky.hooks._connector import Connector
    from airflow_sky.jobs.launch.launcher import Launcher
    from airflow_sky.jobs.launch.stop import stop
    from airflow_sky.jobs.orphans import ENDED_STATES
    from airflow_sky.runtime import metrics, settings
    from airflow_sky.runtime.accounting import count_stopped, count_uncancelled
    from airflow_sky.runtime.record import read_record_in_database

    task = TaskKey._make(address)
    # The record is read before the state. The other order could take the record of a try after a clear.
    record = read_record_in_database(task)
    if (state := Database().task_state(task)) not in ENDED_STATES or not (record and record.owner and record.backend):
        return
    owner = replace(record.owner, deployment=settings.deployment(), **task._asdict())
    backend, patience = Connector(record.backend).open(log, HideAll(), True), settings.retry_timeout()
    log.info("Looking for SkyPilot jobs that %s.%s has left in run %s.", task.dag_id, task.task_id, task.run_id)
    try:
        down, left = await backend.belongs_to(owner), await count_uncancelled(backend, record.handle)
        await stop(
            backend, None, Launcher(backend, owner, patience), f"its task is {state}", patience, keep_cluster=not down
        )
        if left and record.handle:  # or else whoever has cancelled them counts them
            metrics.count_reaped(left, task)
            await count_stopped(backend, record.handle, task)
    finally:
        await backend.aclose()


async def _stop_all(addresses: list[list[str | int]]) -> None:
    from airflow_sky.client.retry import describe_error

    room, log = asyncio.Semaphore(_AT_ONCE), Stderr()

    async def stop_one(address: list[str | int]) -> None:
        async with room:
            try:
                with anyio.fail_after(_TIME_FOR_EACH):
                    await _stop_leftovers(address, log)
            except Exception as error:
                log.warning("The SkyPilot job of task %s is left to the reaper. %s", address, describe_error(error))

    await asyncio.gather(*map(stop_one, addresses))


if __name__ == "__main__":
    with with_airflow():
        asyncio.run(_stop_all(json.load(sys.stdin)))
