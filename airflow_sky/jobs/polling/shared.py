"""What the triggers of one event loop share: connections and a poller for each server and identity, and log rations."""

from __future__ import annotations

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field

from airflow_sky.client.rest import RestClient
from airflow_sky.errors import SkyError
from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.backends.cluster import ClusterBackend
from airflow_sky.jobs.backends.managed import ManagedBackend
from airflow_sky.jobs.logs.budget import LogBudget
from airflow_sky.jobs.logs.reader import LogLimits
from airflow_sky.jobs.model import JobState
from airflow_sky.jobs.polling.poller import Answer, Notes, StatusPoller
from airflow_sky.jobs.polling.schedule import PollSchedule

_POLL_RETRIES = 20.0  # seconds; after that the watchers hear of it, and each decides how long to bear with it
_SOON = 3.0  # the interval for looks that cannot wait, such as the one that confirms a cancel
_FINAL_READS = 3


class _Hub:
    def __init__(self, backend: ManagedBackend) -> None:
        """Takes ``site`` over."""
        self.backend, self.users, notes = backend, 0, Notes()
        backend.detach(notes, _POLL_RETRIES)
        self.poller = StatusPoller(backend.states, notes)


@dataclass
class _Commons:
    hubs: dict[object, _Hub] = field(default_factory=dict)
    limits: LogLimits | None = None


_commons: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Commons] = weakref.WeakKeyDictionary()


def shared_log_limits(live_logs: int, backlog: Callable[[], int]) -> LogLimits:
    """``backlog`` is `LogBudget`'s."""
    commons = _commons.setdefault(asyncio.get_running_loop(), _Commons())
    if commons.limits is None:
        commons.limits = LogLimits(LogBudget(backlog), asyncio.Semaphore(live_logs), asyncio.Semaphore(_FINAL_READS))
    return commons.limits


@contextlib.asynccontextmanager
async def shared(backend: JobBackend) -> AsyncIterator[JobBackend]:
    """The same jobs, reached through what this loop already has open. It closes ``site``."""
    if not isinstance(backend, ManagedBackend | ClusterBackend):
        async with contextlib.aclosing(backend):
            yield backend
        return
    hubs = _commons.setdefault(asyncio.get_running_loop(), _Commons()).hubs
    source = backend if isinstance(backend, ManagedBackend) else ManagedBackend(backend.client)
    key, own = source.sharing_key, backend.client.twin()
    hub = hubs[key] = hubs.get(key) or _Hub(source)
    hub.backend.client.link.has_worked |= own.link.has_worked
    own.link = hub.backend.client.link
    hub.users += 1
    try:
        yield (
            PolledBackend(own, hub.poller)
            if isinstance(backend, ManagedBackend)
            else ClusterBackend(own, backend.cluster, backend.owned)
        )
    finally:
        hub.users -= 1
        if not hub.users:
            del hubs[key]
            await hub.poller.aclose()
            await hub.backend.aclose()


class PolledBackend(ManagedBackend):
    def __init__(self, client: RestClient, poller: StatusPoller) -> None:
        super().__init__(client)
        self._poller = poller
        self._fresh: tuple[Sequence[int], Answer] | None = None

    def schedule(self, job_ids: Sequence[int], interval: float) -> PollSchedule:
        async def next_poll(hurry: bool) -> None:  # among many jobs one is always ending, so nobody hurries
            self._fresh = job_ids, await self._poller.ask(job_ids, interval)

        return next_poll

    async def states(self, job_ids: Sequence[int]) -> list[JobState]:
        fresh, self._fresh = self._fresh, None
        answer = fresh[1] if fresh and list(fresh[0]) == list(job_ids) else await self._poller.ask(job_ids, _SOON)
        for note in answer.notes:
            self.log.warning("%s", note)
        if isinstance(answer.error, SkyError):  # a copy, since each watcher adds to its traceback
            raise type(answer.error)(str(answer.error))
        if answer.error:
            raise RuntimeError("The jobs' status could not be read.") from answer.error
        return [answer.jobs[job_id].masked(self.mask) for job_id in sorted(set(job_ids)) if job_id in answer.jobs]
