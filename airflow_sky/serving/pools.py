"""Applies pools, and takes them down once their jobs have ended."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable
from dataclasses import replace

import anyio

from airflow_sky.client.masking import Masker
from airflow_sky.client.replies import ControllerIdle
from airflow_sky.client.rest import RestClient, Row
from airflow_sky.client.serve import KEPT, MADE_BY, MADE_OF, POOL, is_unlisted
from airflow_sky.errors import SkyConfigError, SkyTimeoutError
from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.backends.managed import ManagedBackend
from airflow_sky.jobs.backends.upload import prepare
from airflow_sky.jobs.cancel import send_cancel
from airflow_sky.jobs.model import CANCELLING, CLEAN_UP_WAIT, JobState
from airflow_sky.serving import common
from airflow_sky.serving.common import BROKEN_STATUSES, RESEND_AFTER, Waiting
from airflow_sky.serving.rollout import Version
from airflow_sky.spec.fingerprint import Description, Parts, key_of
from airflow_sky.spec.model import Spec, marked_yaml
from airflow_sky.spec.references import LIVE, OF_POOL, Reference, references_of

_NEWEST = 200
_IDLE_WAIT = 3600.0  # meanwhile no other run can apply the pool


class _Needed(Exception):
    """Ends a down, because others have these live jobs on the pool."""

    def __init__(self, jobs: list[JobState]) -> None:
        self.jobs = jobs


def check_pool(spec: Spec | None, workers: int | None) -> None:
    """Raise unless a spec and a number of workers describe a pool, or its new size."""
    if spec:
        spec.as_pool(workers)
    elif workers is None:
        raise SkyConfigError("Give yaml_file or spec, or to resize a pool, workers.")


async def apply_pool(
    client: RestClient,
    name: str,
    spec: Spec | None,
    description: Description,
    workers: int | None,
    mode: str,
    airflow_id: str | None = None,
) -> str | None:
    """Create, update, mend or resize a pool, and return the hash of its version if a spec is given."""
    task, config, blob_id, digest, seen = {}, {}, None, None, {}
    if spec:
        ready, blob_id = await prepare(client, spec, f"pool {name}, for each worker")
        task, config = ready.as_pool(workers), ready.config
        workers = task["pool"].get("workers")
        sizeless = {key: value for key, value in task["pool"].items() if key != "workers"}  # no reason for new workers
        hash_with = functools.partial(common.digest_of, task | {"pool": sizeless}, spec, blob_id)
        digest = hash_with(description)
        seen = {"": hash_with(replace(description, contents={}))} | replace(description, own={}).without_doubts().parts

    async def change(pool: Row | None) -> None:
        if pool is None and spec is None:
            raise SkyConfigError(f"There is no pool {name} to resize. Give yaml_file or spec to create it.")
        if pool is None and blob_id:
            client.log.warning("Pool %s has local files. %s", name, common.needs_store(POOL))
        asked = {"sky_config": common.settings_hash(config)} if spec else {}
        kept = common.kept_settings(POOL, name, pool, asked, description.ignored)
        has_failed = pool and (pool["status"] in BROKEN_STATUSES or Version(pool).has_failed_to_start)
        is_unrecorded = common.needs_recording(client.log, POOL, pool, kept)
        if spec and (pool is None or has_failed or is_unrecorded or digest != pool["spec_hash"]):
            if pool and not has_failed and not _has_surely_changed(pool, seen):
                await _await_idle_workers(client, name, description)
            metadata = {KEPT: json.dumps(kept, sort_keys=True), MADE_OF: _made_of(spec, description, kept, seen)}
            metadata |= {POOL.mark: f"1-{digest}", MADE_BY: airflow_id or ""}
            await client.pool_apply(name, marked_yaml(task, metadata), None, mode, blob_id, config)
            client.log.info("Pool %s has been %s.", name, "updated" if pool else "created")
        elif has_failed or (pool and workers not in (None, pool["workers"])):
            await client.pool_apply(name, None, workers, mode)
            client.log.info("Pool %s now asks for %s workers.", name, workers)
        else:
            client.log.info("Pool %s is already as asked.", name)

    await common.apply(client, POOL, name, change)
    return digest


def _made_of(spec: Spec, description: Description, kept: Parts, seen: Parts) -> str:
    """Return what stands for a version in its jobs' cache keys. The pool's size is no part of that.

    What the pool has not looked at may still matter to a job, so each job has to name that for itself.
    """
    parts = {name: it for name, it in description.without_doubts().parts.items() if name != "`pool`"} | kept
    references = [it for it in references_of(spec.hidden(Masker(spec.secrets))) if it.kind in LIVE]
    references += [Reference(OF_POOL, it.name) for it in description.doubts]
    return json.dumps({"key": key_of(parts), "references": references, "seen": seen})


def _has_surely_changed(pool: Row, seen: Parts) -> bool:
    """Return whether a part differs that both the pool's version and this apply have seen."""
    before = pool["seen"] or {"": pool["spec_hash"]}
    return any(before.get(name, now) != now for name, now in seen.items())


async def _await_idle_workers(client: RestClient, name: str, description: Description) -> None:
    """Wait until no job runs on a pool. An update ends its workers' jobs, which a mere doubt must not do."""
    doubt = description.blind_spots() if description.unseen else "Its version does not show all that it is made of."
    client.log.warning("Pool %s gets new workers. %s", name, doubt)
    wait = Waiting(client.log)
    with anyio.move_on_after(_IDLE_WAIT):
        while pool := await common.find(client, POOL, name):
            jobs = sorted({job for worker in pool["replica_info"] for job in worker["used_by"] or ()})
            if not (jobs or is_unlisted(pool)):
                return
            why = f"job {jobs[0]} still runs there" if jobs else "SkyPilot cannot list its workers"
            await wait.saying(f"Pool {name} is not updated yet: {why}.")
        return
    raise SkyTimeoutError(f"Pool {name} is not updated, as new workers would end jobs that still run there. {doubt}")


async def take_down(client: RestClient, name: str, purge: bool, is_ours: Callable[[JobState], bool]) -> list[JobState]:
    """Take a pool down after our own jobs, unless others have live ones there. Return those, or none if it is gone."""
    backend = ManagedBackend(client)

    async def busy() -> str | None:
        live = await backend.live_on_pool(name)
        if others := [job for job in live if not is_ours(job) and job.status != CANCELLING]:
            raise _Needed(others)
        await _cancel_stranded(backend, live)
        return f"job {live[0]} is still {live[0].status}" if live else None

    try:
        await common.take_down(client, POOL, name, purge, busy)
    except _Needed as needed:
        return needed.jobs
    return []


async def take_down_once(client: RestClient, name: str) -> bool:
    """Send one down, and say whether the pool has gone. A second could hit a new pool of that name."""
    await common.send_down(client, POOL, name, False)
    wait, sent_at = Waiting(client.log), anyio.current_time()
    with anyio.move_on_after(client.retry_timeout):
        while pool := await common.find(client, POOL, name):
            if pool["status"] != "SHUTTING_DOWN" and anyio.current_time() > sent_at + RESEND_AFTER:
                return False
            await wait.saying(f"Taking pool {name} down: it is {pool['status']}.")
        return True
    return False


async def await_own_jobs(client: RestClient, name: str, is_ours: Callable[[JobState], bool]) -> None:
    """Wait until no job of ours is live on a pool, however long that takes, and until their logs have been saved."""
    backend, wait = ManagedBackend(client), Waiting(client.log)
    while live := [job for job in await backend.live_on_pool(name) if is_ours(job)]:
        await _cancel_stranded(backend, live)
        await wait.saying(f"Taking pool {name} down: job {live[0]} is still {live[0].status}.")
    wait = Waiting(backend.log)
    with contextlib.suppress(ControllerIdle), anyio.move_on_after(CLEAN_UP_WAIT):
        while True:  # their tasks have not waited for the clean-up, which fails without its worker
            jobs = await backend.peek(pool_match=name, limit=_NEWEST, page=1)
            if not (ending := [job for job in jobs if is_ours(job) and job.ended and not job.settled]):
                break
            await wait.saying(f"Taking pool {name} down: job {ending[0]} is being cleaned up.")


async def _cancel_stranded(backend: JobBackend, jobs: list[JobState]) -> None:
    """Cancel the jobs that will never be scheduled, since they would keep the pool up for ever."""
    for job in jobs:
        if job.owner and not job.handed_over:
            await backend.launches.await_launches(job.owner.key)
            if await backend.launches.is_stranded(job):
                await send_cancel(backend, [job], "it will never start")
