"""Applies pools and takes them down.

SkyPilot reports success for much that it has not done, so each step is read back.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass

import anyio

from airflow_sky.client.progress import LongWait
from airflow_sky.client.replies import ControllerIdle
from airflow_sky.client.rest import POOL_APPLY, RestClient, Row
from airflow_sky.client.retry import Log, OutcomeUnknown
from airflow_sky.errors import SkyConfigError, SkyError, SkyRequestError, SkyTimeoutError
from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.backends.rows import FIELDS
from airflow_sky.jobs.backends.upload import prepare
from airflow_sky.jobs.cancel import send_cancel
from airflow_sky.jobs.model import CANCELLING, CLEAN_UP_WAIT, JobState
from airflow_sky.spec.model import Document, Spec, secrets_of

UPDATE_MODES = ("rolling", "blue_green")
_POLL, _LONGEST_POLL, _RESEND_AFTER = 3.0, 30.0, 30.0
_NEWEST = 200
_CHANGING = ("SHUTTING_DOWN", "CONTROLLER_INIT")
BROKEN_STATUSES = ("CONTROLLER_FAILED", "FAILED_CLEANUP")
_ROLE_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_NEEDS_STORE = (
    "SkyPilot can update or resize such a pool only through an object store. Without one, take the pool down and "
    "apply it again, or fetch the files in its `setup`."
)


async def find_pool(client: RestClient, name: str, wake: bool = False) -> Row | None:
    """Read a pool's record. A caller that acts when there is none must ``wake`` a stopped controller, to be sure."""
    return next((pool for pool in await client.pool_status([name], wake) if pool["name"] == name), None)


def check_pool(spec: Spec | None, workers: int | None) -> None:
    """Raise unless a spec and a number of workers describe a pool, or its new size."""
    if spec:
        spec.as_pool(workers)
    elif workers is None:
        raise SkyConfigError("Give yaml_file or spec, or to resize a pool, workers.")


async def apply_pool(client: RestClient, name: str, spec: Spec | None, workers: int | None, mode: str) -> str | None:
    """Create, update or resize a pool, and return the hash of its spec if one is given.

    Each apply is a new version, which can restart every worker. So a pool carries that hash, and a spec that has not
    changed is not applied again.
    """
    check_pool(spec, workers)
    text = blob_id = digest = None
    if spec:
        ready, blob_id = await prepare(client, spec, f"pool {name}, for each worker")
        task = ready.as_pool(workers)
        workers = task["pool"].get("workers")
        digest = _digest(task | {"sky_config": spec.config} if spec.config else task, blob_id)
        text = ready.to_pool_yaml(task, digest)
    wanted, deadline = _Wanted(text, blob_id, digest, workers, spec.config if spec else {}), None
    while True:
        try:
            await _apply(client, name, wanted, mode)
            return digest
        except (OutcomeUnknown, SkyRequestError) as error:
            if isinstance(error, SkyRequestError) and "still initializing" not in str(error):
                raise _explained(error, name) from None
            problem = str(error)
        deadline = deadline or anyio.current_time() + client.retry_timeout
        if anyio.current_time() > deadline:
            raise SkyTimeoutError(f"Pool {name} could not be applied in {client.retry_timeout:g} s: {problem}.")
        client.log.info("Pool %s is not applied yet: %s.", name, problem)
        await asyncio.sleep(2 * _POLL)


def _digest(task: Document, blob_id: str | None) -> str:
    """Hash a pool's task and its upload.

    Leave out what is no reason for new workers: their number, and a role's keys, which differ at each apply.
    """
    lasting = task | {"pool": {key: value for key, value in task["pool"].items() if key != "workers"}}
    if _ROLE_KEYS[-1] in (secrets := secrets_of(task)):
        lasting["secrets"] = {name: None if name in _ROLE_KEYS else value for name, value in secrets.items()}
    return hashlib.sha256(json.dumps([lasting, blob_id], default=str).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class _Wanted:
    text: str | None
    blob_id: str | None
    digest: str | None
    workers: int | None
    config: Document


async def _apply(client: RestClient, name: str, wanted: _Wanted, mode: str) -> None:
    await client.await_requests([POOL_APPLY], name.__eq__, f"apply pool {name}")
    wait = LongWait(_POLL, _LONGEST_POLL)
    while (pool := await find_pool(client, name, wake=True)) and pool["status"] in _CHANGING:
        await _log_and_pause(wait, client.log, f"Pool {name} is not applied yet: it is {pool['status']}.")
    if pool is None and wanted.text is None:
        raise SkyConfigError(f"There is no pool {name} to resize. Give yaml_file or spec to create it.")
    if pool is None and wanted.blob_id:
        client.log.warning("Pool %s has local files. %s", name, _NEEDS_STORE)
    if pool is None or pool["status"] in (*BROKEN_STATUSES, "FAILED") or wanted.digest not in (None, pool["spec_hash"]):
        workers = None if wanted.text else wanted.workers
        await client.pool_apply(name, wanted.text, workers, mode, wanted.blob_id, wanted.config)
        client.log.info("Pool %s has been %s.", name, "updated" if pool else "created")
    elif wanted.workers in (None, pool["workers"]):
        client.log.info("Pool %s is already as asked.", name)
    else:
        await client.pool_apply(name, None, wanted.workers, mode)
        client.log.info("Pool %s now asks for %s workers.", name, wanted.workers)


def _explained(error: SkyRequestError, name: str) -> SkyError:
    if "no cloud with object store" in str(error):
        return SkyConfigError(f"Pool {name} has local files, and this server has no object store. {_NEEDS_STORE}")
    return error


async def take_down(backend: JobBackend, name: str, purge: bool, is_ours: Callable[[JobState], bool]) -> list[JobState]:
    """Take a pool down, unless others have live jobs on it. Return those jobs, or nothing once it has gone.

    Our own jobs and the shutdown may take any time. Only downs that have no effect are given up on.
    """
    client, wait, sent = backend.api_client, LongWait(_POLL, _LONGEST_POLL), list[float]()
    assert client is not None
    while pool := await find_pool(client, name, wake=True):
        if pool["status"] in BROKEN_STATUSES and not purge:
            raise SkyError(f"Pool {name} is {pool['status']}. Check the cloud for its workers, then use purge=True.")
        going = pool["status"] == "SHUTTING_DOWN"
        live = [] if going else await backend.live_on_pool(name)
        if others := [job for job in live if not is_ours(job) and job.status != CANCELLING]:
            return others
        if live:
            sent.clear()
            await _cancel_stranded(backend, live)
        elif not sent or (not going and anyio.current_time() - sent[-1] >= _RESEND_AFTER):
            # Not again while it is going: a purge would then forget its workers half way.
            if sent and sent[-1] - sent[0] > client.retry_timeout:
                raise SkyTimeoutError(f"Pool {name} is still {pool['status']}, after {len(sent)} downs.")
            await client.pool_down(name, purge)
            sent.append(anyio.current_time())
        state = f"job {live[0]} is still {live[0].status}" if live else f"it is {pool['status']}"
        await _log_and_pause(wait, backend.log, f"Taking pool {name} down: {state}.")
    backend.log.info("Pool %s is gone.", name)
    return []


async def take_down_once(client: RestClient, name: str) -> bool:
    """Send one down, and say whether the pool has gone. A second could hit a new pool of that name."""
    await client.pool_down(name, False)
    wait, sent_at = LongWait(_POLL, _LONGEST_POLL), anyio.current_time()
    with anyio.move_on_after(client.retry_timeout):
        while pool := await find_pool(client, name):
            if pool["status"] != "SHUTTING_DOWN" and anyio.current_time() > sent_at + _RESEND_AFTER:
                return False
            await _log_and_pause(wait, client.log, f"Taking pool {name} down: it is {pool['status']}.")
        return True
    return False


async def await_own_jobs(backend: JobBackend, name: str, is_ours: Callable[[JobState], bool]) -> None:
    """Wait until no job of ours is live on a pool, however long that takes, and until their logs have been saved."""
    wait = LongWait(_POLL, _LONGEST_POLL)
    while live := [job for job in await backend.live_on_pool(name) if is_ours(job)]:
        await _cancel_stranded(backend, live)
        await _log_and_pause(wait, backend.log, f"Taking pool {name} down: job {live[0]} is still {live[0].status}.")
    wait = LongWait(_POLL, _LONGEST_POLL)
    with contextlib.suppress(ControllerIdle), anyio.move_on_after(CLEAN_UP_WAIT):
        while backend.pages_jobs:  # their tasks have not waited for the clean-up, which fails without its worker
            jobs = await backend.peek(FIELDS, pool_match=name, limit=_NEWEST, page=1)
            if not (ending := [job for job in jobs if is_ours(job) and job.ended and not job.settled]):
                break
            await _log_and_pause(wait, backend.log, f"Taking pool {name} down: job {ending[0]} is being cleaned up.")


async def _cancel_stranded(backend: JobBackend, jobs: list[JobState]) -> None:
    """Cancel the jobs that will never be scheduled, since they would keep the pool up for ever."""
    for job in jobs:
        if job.owner and not job.handed_over:
            await backend.await_launches(job.owner.key)
            if await backend.is_stranded(job):
                await send_cancel(backend, [job], "it will never start")


async def _log_and_pause(wait: LongWait, log: Log, message: str) -> None:
    if wait.should_log(message):
        log.info("%s", message)
    await wait.pause()
