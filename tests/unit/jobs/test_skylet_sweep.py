"""When a skylet is asked to look for jobs whose programs have died."""

import asyncio
from unittest.mock import AsyncMock, Mock

import pytest

from airflow_sky.jobs.backends import skylet
from airflow_sky.jobs.backends.skylet import SkyletBackend

CALLS = {
    "states": lambda backend: backend.states([1]),
    "search": lambda backend: backend.search("ours", mine=True),
    "live": lambda backend: backend.live(),
}


def row(status, pid=7, name="another task's"):
    return {"job_id": 2, "job_name": name, "status": status, "pid": pid, "submitted_at": 1.0}


def client_with(*rows):
    return AsyncMock(**{"job_queue.return_value": list(rows)}, log=Mock())


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(("status", "sweeps"), [("PENDING", 0), ("RUNNING", 1)])
def test_a_job_that_is_just_starting_meets_no_sweep(call, status, sweeps):
    client = client_with(row(status))
    asyncio.run(CALLS[call](SkyletBackend(client)))
    assert client.update_status.await_count == sweeps


@pytest.mark.parametrize(("first_pid", "sweeps"), [(7, 1), (0, 0)])
def test_a_pending_job_is_swept_once_its_program_has_had_time_to_start(monkeypatch, first_pid, sweeps):
    monkeypatch.setattr(skylet, "_DRIVER_START", 0.0)
    backend = SkyletBackend(client := client_with(row("PENDING", first_pid)))
    asyncio.run(backend.live())
    client.job_queue.return_value = [row("PENDING", 7)]
    asyncio.run(backend.live())
    assert client.update_status.await_count == sweeps


@pytest.mark.parametrize(("name", "sweeps"), [("train-key", 1), ("another task's", 0)])
def test_only_a_launch_that_was_cut_off_is_swept_for(monkeypatch, name, sweeps):
    monkeypatch.setattr(skylet, "_LOG_POLL", 0.0)
    client = client_with(row("INIT", 0, name))
    client.update_status.side_effect = client.job_queue.return_value.clear
    asyncio.run(SkyletBackend(client).launches.await_launches("key"))
    assert client.update_status.await_count == sweeps
