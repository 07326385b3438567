"""When a skylet is asked to look for jobs whose programs have died."""

import asyncio
from unittest.mock import AsyncMock

import pytest

from airflow_sky.jobs.backends.skylet import SkyletBackend


@pytest.mark.parametrize(("status", "sweeps"), [("PENDING", 0), ("RUNNING", 1)])
def test_a_job_that_is_just_starting_meets_no_sweep(status, sweeps):
    client = AsyncMock(**{"job_statuses.return_value": {1: status}, "job_queue.return_value": []})
    asyncio.run(SkyletBackend(client).states([1]))
    assert client.update_status.await_count == sweeps
