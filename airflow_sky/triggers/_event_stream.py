"""The endless loop of `SkyJobEventTrigger`, and the place where it keeps its cursor."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import json
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from airflow_sky.client.masking import Masker
from airflow_sky.client.replies import ControllerIdle
from airflow_sky.client.retry import Log
from airflow_sky.compat.triggerer import ask_airflow
from airflow_sky.connections.connector import Connector
from airflow_sky.errors import SkyError
from airflow_sky.jobs.backends.base import BackendRef
from airflow_sky.jobs.backends.managed import ManagedBackend
from airflow_sky.jobs.model import MANAGED_STATUSES, JobState, is_final
from airflow_sky.jobs.sensing.events import EventCursor, JobEventReader

_HAND_OVER = 1.25  # a triggerer passes on its events once a second


async def payloads(arguments: Mapping[str, Any], stores: Sequence[Any], log: Log) -> AsyncIterator[dict[str, Any]]:
    """Yield an event's payload whenever a job reaches a target status. ``arguments`` are the trigger's.

    The cursor is saved after the events have been passed on, so that a crash between the two loses none.
    """
    statuses = sorted(arguments["target_statuses"], key=MANAGED_STATUSES.index)
    reader = JobEventReader(statuses, arguments["name_pattern"], arguments["sky_pool"])
    connector = Connector(BackendRef(arguments["sky_conn_id"], workspace=arguments["workspace"]))
    store = SavedCursor(arguments, stores)
    cursor = saved = await ask_airflow(store.load)
    while True:
        events: list[tuple[JobState, str]] = []
        try:
            # The connection is read each time, because credentials are rotated.
            backend = ManagedBackend(await ask_airflow(connector.api_client, log, Masker()))
            async with contextlib.aclosing(backend):
                events, cursor = await reader.read(backend, cursor)
        except ControllerIdle:
            pass  # a watcher must not restart it
        except SkyError as error:
            log.warning("SkyPilot's jobs could not be read, and will be looked at again. %s", error)
        for job, status in events:
            yield _payload(job, status, backend.url(job.job_id))
        if events:
            await ask_airflow(store.load)  # Airflow answers this after it has taken the events that are on their way
            await asyncio.sleep(_HAND_OVER)
        if cursor and cursor != saved:
            await ask_airflow(store.save, cursor)
            saved = cursor
        await asyncio.sleep(arguments["poll_interval"])


def _payload(job: JobState, status: str, url: str | None) -> dict[str, Any]:
    return {
        "job_id": job.job_id,
        "name": job.name,
        "status": status,
        "exit_codes": list(job.exit_codes) if job.exit_codes and is_final(status) else None,
        "recoveries": job.recoveries,
        "duration": job.duration,
        "url": url,
        "user_id": job.user,
        "workspace": job.workspace,
        "sky_pool": job.pool,
    }


class SavedCursor:
    """Keeps a trigger's cursor in its assets' state. A trigger can serve several assets, and an asset have several."""

    def __init__(self, arguments: Mapping[str, Any], stores: Sequence[Any]) -> None:
        question = {name: value for name, value in arguments.items() if name != "poll_interval"}
        self._key = f"airflow_sky_{hashlib.sha256(json.dumps(question, sort_keys=True).encode()).hexdigest()[:12]}"
        self._stores = stores

    def load(self) -> EventCursor | None:
        cursors = [EventCursor.decode(stored) for store in self._stores if (stored := store.get(self._key))]
        return max(cursors, key=lambda cursor: (cursor.latest_time, cursor.floor), default=None)

    def save(self, cursor: EventCursor) -> None:
        for store in self._stores:
            store.set(self._key, cursor.encode())
