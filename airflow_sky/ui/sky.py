"""Everything that the pages ask of SkyPilot."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
import weakref
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

from airflow_sky.airflow_api.secrets import masker_for
from airflow_sky.client.masking import Masker
from airflow_sky.client.rest import Row
from airflow_sky.client.serve import Kind
from airflow_sky.connections.connector import Connector
from airflow_sky.connections.gateway import OpenConnection
from airflow_sky.errors import SkyError, SkyNotFoundError
from airflow_sky.jobs.backends.base import BackendRef
from airflow_sky.jobs.backends.managed import ManagedBackend
from airflow_sky.jobs.cancel import cancel_and_confirm, send_cancel
from airflow_sky.jobs.model import JobState
from airflow_sky.jobs.watch.explanation import Explanation, explain, situation
from airflow_sky.serving.common import replica_log
from airflow_sky.ui.cache import Cache, Reading
from airflow_sky.ui.lines import Line, ended_unseen, of_a_skylet
from airflow_sky.ui.table import DETAILED, MOST_JOBS, Table

T = TypeVar("T")

log = logging.getLogger(__name__)
cache = Cache()
_room: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(4))  # each read is a process on the server

_STATUS_AGE, _LOG_AGE, _MASK_AGE, _EVENTS_AGE = 10.0, 60.0, 300.0, 3600.0
_REASON_AGE = 20.0
_RETRY_TIME = 3.0
_CANCEL_TIME = 120.0
_SLOW = 60.0  # a job that was seen this shortly before a table was read may not be in it


@dataclass(frozen=True)
class Listing:
    """One job table."""

    ref: BackendRef
    read_at: float
    where: str
    jobs: dict[int, JobState]
    url: Callable[[int], str | None]
    workspace: str | None  # the one that names are looked for in
    table: Table | None = field(default=None, repr=False)  # only an API server's managed jobs have one
    is_gone: bool = False  # the cluster is stopped or gone, so its jobs are those that it had before

    @cached_property
    def by_task(self) -> dict[str, list[JobState]]:
        """The jobs by owner key, oldest first. Anyone can write metadata, so the name has to agree."""
        found: dict[str, list[JobState]] = {}
        for _, job in sorted(self.jobs.items()):
            if job.owner and job.name.endswith(key := job.owner.key):
                found.setdefault(key, []).append(job)
        return found

    @cached_property
    def lines(self) -> list[Line]:
        """The jobs that have an owner, as the pages list them."""
        owned = ((job, job.owner) for jobs in self.by_task.values() for job in jobs if job.owner)
        return [Line.of_live(job, owner, self.read_at, self.ref, self.url(job.job_id)) for job, owner in owned]

    def is_before(self, job_id: int) -> bool:
        """Return whether a job is too old to be in the copy."""
        return self.table is not None and len(self.jobs) >= MOST_JOBS and job_id < min(self.jobs)

    def is_too_early_for(self, line: Line) -> bool:
        """Return whether a job may have come since this was read."""
        return not line.job.ended and self.read_at < line.as_of + _SLOW

    def concluded(self, line: Line) -> Line:
        """Return a recorded job of this cluster or skylet as ended, if its table no longer has it."""
        job = self.jobs.get(line.job.job_id)
        is_listed = job and (not job.owner or line.owner.send_id in ("", job.owner.send_id))
        if self.table or is_listed or line.job.ended or self.is_too_early_for(line):
            return line
        return replace(line, job=ended_unseen(line.job))


_tables = weakref.WeakValueDictionary[BackendRef, Table]()  # a cached listing holds its own


def listing(ref: BackendRef) -> Reading[Listing]:
    """Return a backend's job table from the cache."""

    async def read(opened: OpenConnection) -> Listing:
        backend, source = opened.jobs, (ref, time.time(), str(opened.jobs))
        if opened.api and not ref.cluster:
            table = _tables.setdefault(ref, Table())
            found = Listing(
                *source, await table.refresh(ManagedBackend(opened.api)), backend.url, backend.workspace, table
            )
        else:
            jobs, before = await backend.search("", mine=False), last_listing(ref)
            jobs = jobs if opened.api or ref.managed else list(map(of_a_skylet, jobs))
            kept = jobs or map(ended_unseen, before.jobs.values() if before else ())
            found = Listing(*source, {it.job_id: it for it in kept}, backend.url, backend.workspace, is_gone=not jobs)
        await asyncio.to_thread(lambda: found.lines)
        return found

    return ask(ref, "jobs", read, _STATUS_AGE)


def last_listing(ref: BackendRef) -> Listing | None:
    """Return a backend's job table as it was last read, and ask nothing."""
    found: Listing | None = cache.last((ref, "jobs"))
    return found


def old_jobs(ref: BackendRef, job_ids: Sequence[int]) -> Reading[list[JobState]]:
    """Return, from the cache, jobs that are too old to be in the listing."""
    return ask(
        ref, tuple(job_ids), lambda it: ManagedBackend(it.require_api()).peek(DETAILED, job_ids=job_ids), _STATUS_AGE
    )


def served(ref: BackendRef, kind: Kind) -> Reading[dict[str, Row]]:
    """Return a server's pools or services from the cache, by name."""
    return ask(ref, kind, lambda it: it.require_api().serve_status(kind, None), _STATUS_AGE)


def failed_log(ref: BackendRef, kind: Kind, record: Row, replica: Row, mask: Masker) -> Reading[str]:
    """Return from the cache the end of a replica's log, masked with ``mask`` and with its version's secrets."""

    async def read(opened: OpenConnection) -> str:
        client = opened.require_api()
        client.mask = client.mask.including(mask.secrets)
        return await replica_log(client, kind, record["name"], replica)

    key = "log", kind, record["name"], record["spec_hash"], replica["replica_id"], replica["status"], mask.secrets
    return ask(ref, key, read, _LOG_AGE)


def events(ref: BackendRef, job: JobState) -> Reading[list[Row]]:
    """Return a job's events from the cache. They are read again when a stage changes, or after an hour."""
    key = "events", job.job_id, job.name, tuple((stage.status, stage.recoveries) for stage in job.stages)
    return ask(ref, key, lambda it: it.require_api().events(job.job_id), _EVENTS_AGE)


def explanation(ref: BackendRef, job: JobState) -> Reading[Explanation]:
    """Return from the cache why a job waits. Its reasons are not masked yet."""
    return ask(ref, ("why", situation(job)), lambda it: explain(it.jobs, job), _REASON_AGE)


def masker(references: Sequence[str], credentials: dict[str, str], launch: str) -> Reading[Masker]:
    """Return the masker for a launch's secrets. Each launch has its own, as it may have been given newer values."""
    key = "masks", launch, tuple(references), tuple(credentials.items())
    return cache.get(key, lambda: asyncio.to_thread(masker_for, references, credentials), _MASK_AGE)


async def cancel(ref: BackendRef, job_id: int, is_meant: Callable[[JobState], bool], why: str) -> JobState:
    """Cancel a job, and return its state before that.

    It is read again first, since a job table that was rebuilt uses its ids again.
    """

    async def work() -> JobState:
        async with _open(ref) as opened:
            backend, table = opened.jobs, ManagedBackend(opened.api) if opened.api and not ref.cluster else None
            found = await (table.peek(job_ids=[job_id]) if table else backend.states([job_id]))
            jobs = [job for job in found if is_meant(job)]
            if not jobs:
                raise SkyNotFoundError(f"This DAG has no job {job_id} of that name.")
            await send_cancel(backend, [job for job in jobs if not job.ended], why)
        cache.expire((ref, "jobs"))
        cache.start(_confirm_cancel(ref, jobs, why))
        return jobs[0]

    return await asyncio.wrap_future(cache.start(work()))


async def _confirm_cancel(ref: BackendRef, jobs: list[JobState], why: str) -> None:
    """Repeat a cancel that SkyPilot has dropped. The page does not wait for that."""
    try:
        async with _open(ref) as opened:
            await cancel_and_confirm(opened.jobs, jobs, why, _CANCEL_TIME, strict=True, sent=True)
    except SkyError as error:
        log.warning("The job may still be running, as its cancel was not confirmed: %s", error)


def ask(ref: BackendRef, what: Hashable, read: Callable[[OpenConnection], Awaitable[T]], max_age: float) -> Reading[T]:
    """Return from the cache what ``read`` gives for a backend."""

    async def work() -> T:
        async with _room[ref.conn_id], _open(ref) as opened:
            return await read(opened)

    return cache.get((ref, what), work, max_age)


@contextlib.asynccontextmanager
async def _open(ref: BackendRef) -> AsyncIterator[OpenConnection]:
    opened = await asyncio.to_thread(Connector(ref, retry_timeout=_RETRY_TIME).open, log, Masker())
    async with contextlib.aclosing(opened):
        yield opened
