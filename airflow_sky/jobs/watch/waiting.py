"""Says why a job has not started. SkyPilot's own table seldom says more than that it is in backoff."""

from __future__ import annotations

import contextlib
import re

import anyio

from airflow_sky.client.rest import RestClient
from airflow_sky.client.text import one_line
from airflow_sky.errors import SkyError
from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.model import JobState

_PATIENCE = 15.0
_PROBLEM = re.compile(r"Failed to (?:acquire|provision|launch)\b")


async def explain_wait(backend: JobBackend, job: JobState) -> str:
    """Return the job's status with SkyPilot's reason, and what its pool or its controller adds to that."""
    stage, more = job.deciding, None
    if job.pool and backend.api_client:
        state = await describe_pool(backend.api_client, job.pool)
        more = state and f"Pool {job.pool} {state}"
    elif stage.submitted_at is not None:
        with anyio.move_on_after(_PATIENCE), contextlib.suppress(SkyError):
            problems = [line for line in await backend.controller_log(job) if _PROBLEM.search(line)]
            more = one_line(problems[-1]) if problems else None
    parts = [f"Job {job} is {stage.status}" + (f": {stage.reason}" if stage.reason else ""), more]
    return " ".join(f"{part.rstrip('.')}." for part in parts if part)


async def describe_pool(client: RestClient, name: str) -> str | None:
    """Say why a pool takes no job, as the end of a sentence about it. None if it cannot be read."""
    with anyio.move_on_after(_PATIENCE), contextlib.suppress(SkyError):
        pools = [pool for pool in await client.pool_status([name]) if pool["name"] == name]
        statuses = sorted(str(worker["status"]) for pool in pools for worker in pool["replica_info"])
        if "READY" in statuses:
            return f"has no free worker that fits it ({statuses.count('READY')} READY)"
        return f"has no READY worker ({', '.join(statuses) or 'it has none at all'})" if pools else "does not exist"
    return None
