"""The endless loop of `SkyJobEventTrigger`, and where it keeps its mark."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import json
from collections.abc import AsyncIterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from airflow_sky.client.masking import Masker
from airflow_sky.client.replies import ControllerIdle
from airflow_sky.compat.triggerer import ask_airflow, asset_stores
from airflow_sky.errors import SkyError
from airflow_sky.hooks._connector import BackendRef
from airflow_sky.jobs.backends.managed import ManagedBackend
from airflow_sky.jobs.model import MANAGED_STATUSES, JobState, is_final
from airflow_sky.jobs.sensing.events import EventCursor, JobEventReader
from airflow_sky.triggers._handover import restore

if TYPE_CHECKING:
    from airflow_sky.triggers.event import SkyJobEventTrigger

_HAND_OVER = 1.25  # a triggerer passes on its events once a second


async def payloads(trigger: SkyJobEventTrigger) -> AsyncIterator[dict[str, Any]]:
    """The mark is saved after the events have been passed on, so that a crash between the two loses none."""
    feed = JobEventReader(
        sorted(trigger.target_statuses, key=MANAGED_STATUSES.index), trigger.name_pattern, trigger.sky_pool
    )
    target, store = BackendRef(trigger.sky_conn_id, workspace=trigger.workspace), _Store(trigger)
    mark = saved = await ask_airflow(store.load)
    while True:
        news: list[tuple[JobState, str]] = []
        try:
            backend = await ask_airflow(target.open, trigger.log, Masker())  # anew, as credentials are rotated
            assert isinstance(backend, ManagedBackend)
            async with contextlib.aclosing(backend):
                news, mark = await feed.look(backend, mark)
        except ControllerIdle:
            pass  # and it is to stay so
        except SkyError as error:
            trigger.log.warning("SkyPilot's jobs could not be read, and will be looked at again. %s", error)
        for job, status in news:
            yield _payload(job, status, backend.url(job.job_id))
        if news:
            await ask_airflow(store.load)  # its answer comes after that to a hand-over which is under way
            await asyncio.sleep(_HAND_OVER)
        if mark and mark != saved:
            await ask_airflow(store.save, mark)
            saved = mark
        await asyncio.sleep(trigger.poll_interval)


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


class _Store:
    """One trigger can serve several assets, and one asset have several triggers."""

    def __init__(self, trigger: SkyJobEventTrigger) -> None:
        question = {name: value for name, value in trigger.serialize()[1].items() if name != "poll_interval"}
        self._key = f"airflow_sky_{hashlib.sha256(json.dumps(question, sort_keys=True).encode()).hexdigest()[:12]}"
        self._stores = asset_stores(trigger)

    def load(self) -> EventCursor | None:
        marks = [restore(EventCursor, stored) for store in self._stores if (stored := store.get(self._key))]
        return max(marks, key=lambda mark: (mark.latest_time, mark.floor), default=None)

    def save(self, mark: EventCursor) -> None:
        for store in self._stores:
            store.set(self._key, json.loads(json.dumps(asdict(mark))))
