"""What the triggers of one event loop share: connections and a poller for each server and identity, and log rations."""

from __future__ import annotations

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field

from airflow_sky.client.rest import RestClient
from airflow_sky.errors import SkyError
from airflow_sky.jobs.budget import Budget
from airflow_sky.jobs.cluster import ClusterSite
from airflow_sky.jobs.managed import ManagedSite
from airflow_sky.jobs.model import JobState
from airflow_sky.jobs.output import Ration
from airflow_sky.jobs.pace import Pace
from airflow_sky.jobs.poller import Answer, Notes, Poller
from airflow_sky.jobs.site import Site

_POLL_RETRIES = 20.0  # seconds; after that the watchers hear of it, and each decides how long to bear with it
_SOON = 3.0  # the interval for looks that cannot wait, such as the one that confirms a cancel
_FINAL_READS = 3


class _Hub:
    def __init__(self, site: ManagedSite) -> None:
        """Takes ``site`` over."""
        self.site, self.users, notes = site, 0, Notes()
        site.detach(notes, _POLL_RETRIES)
        self.poller = Poller(site.states, notes)


@dataclass
class _Commons:
    hubs: dict[object, _Hub] = field(default_factory=dict)
    ration: Ration | None = None


_commons: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Commons] = weakref.WeakKeyDictionary()


def shared_ration(live_logs: int, backlog: Callable[[], int]) -> Ration:
    """``backlog`` is `Budget`'s."""
    commons = _commons.setdefault(asyncio.get_running_loop(), _Commons())
    if commons.ration is None:
        commons.ration = Ration(Budget(backlog), asyncio.Semaphore(live_logs), asyncio.Semaphore(_FINAL_READS))
    return commons.ration


@contextlib.asynccontextmanager
async def shared(site: Site) -> AsyncIterator[Site]:
    """The same jobs, reached through what this loop already has open. It closes ``site``."""
    if not isinstance(site, ManagedSite | ClusterSite):
        async with contextlib.aclosing(site):
            yield site
        return
    hubs = _commons.setdefault(asyncio.get_running_loop(), _Commons()).hubs
    source = site if isinstance(site, ManagedSite) else ManagedSite(site.client)
    key, own = source.sharing_key, site.client.twin()
    hub = hubs[key] = hubs.get(key) or _Hub(source)
    hub.site.client.link.has_worked |= own.link.has_worked
    own.link = hub.site.client.link
    hub.users += 1
    try:
        yield (
            SharedSite(own, hub.poller) if isinstance(site, ManagedSite) else ClusterSite(own, site.cluster, site.owned)
        )
    finally:
        hub.users -= 1
        if not hub.users:
            del hubs[key]
            await hub.poller.aclose()
            await hub.site.aclose()


class SharedSite(ManagedSite):
    def __init__(self, client: RestClient, poller: Poller) -> None:
        super().__init__(client)
        self._poller = poller
        self._fresh: tuple[Sequence[int], Answer] | None = None

    def pace(self, job_ids: Sequence[int], interval: float) -> Pace:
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
