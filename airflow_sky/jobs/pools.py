"""Pools. SkyPilot reports success for much that it has not done, so each step is read back."""

from __future__ import annotations

import asyncio
import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass

import anyio

from airflow_sky.client.rest import RestClient, Row
from airflow_sky.client.retry import Unclear
from airflow_sky.errors import SkyConfigError, SkyError, SkyRequestError, SkyTimeoutError
from airflow_sky.jobs.goals import MISSED, PASSED, Verdict
from airflow_sky.jobs.lines import lines_of
from airflow_sky.jobs.managed import ManagedSite
from airflow_sky.jobs.model import JobState
from airflow_sky.jobs.pace import Timer
from airflow_sky.jobs.prepare import prepare
from airflow_sky.jobs.watch import Waiting, patiently
from airflow_sky.spec.model import Spec

UPDATE_MODES = ("rolling", "blue_green")
_POLL, _RESEND_AFTER = 3.0, 30.0
_BROKEN = ("CONTROLLER_FAILED", "FAILED_CLEANUP")
_HOPEFUL = ("PENDING", "PROVISIONING", "STARTING", "READY", "NOT_READY")
_SETUP_FAILED = ("FAILED", "FAILED_INITIAL_DELAY")  # a worker that found no machine is tried again; these are not
_LOG_LINES, _LOG_WAIT = 40, 60.0


async def find_pool(client: RestClient, name: str) -> Row | None:
    return next((pool for pool in await client.pool_status([name]) if pool["name"] == name), None)


async def apply_pool(client: RestClient, name: str, spec: Spec | None, workers: int | None, mode: str) -> None:
    """Each apply is a new version, which can restart every worker. So a pool carries a hash of its source."""
    if spec is None and workers is None:
        raise SkyConfigError("Give yaml_file or spec, or to resize a pool, workers.")
    text = blob_id = digest = None
    if spec:
        ready, blob_id = await prepare(client, spec)
        task = ready.as_pool(workers)
        workers = task["pool"].get("workers")
        unsized = task | {"pool": {key: value for key, value in task["pool"].items() if key != "workers"}}
        digest = hashlib.sha256(json.dumps([unsized, blob_id], default=str).encode()).hexdigest()[:16]
        text = ready.to_pool_yaml(task, digest)
    problem = "the server did not answer"
    deadline = anyio.current_time() + client.retry_timeout
    while True:
        try:
            await _apply(client, name, _Wanted(text, blob_id, digest, workers), mode)
            return
        except (Unclear, SkyRequestError) as error:
            if isinstance(error, SkyRequestError) and "still initializing" not in str(error):
                raise
            problem = str(error)
        if anyio.current_time() > deadline:
            raise SkyTimeoutError(f"Pool {name} could not be applied in {client.retry_timeout:g} s: {problem}.")
        client.log.info("Pool %s is not applied yet: %s.", name, problem)
        await asyncio.sleep(2 * _POLL)


@dataclass(frozen=True)
class _Wanted:
    text: str | None
    blob_id: str | None
    digest: str | None
    workers: int | None


async def _apply(client: RestClient, name: str, wanted: _Wanted, mode: str) -> None:
    pool = await find_pool(client, name)
    if pool is None and wanted.text is None:
        raise SkyConfigError(f"There is no pool {name} to resize. Give yaml_file or spec to create it.")
    if pool and pool["status"] in ("SHUTTING_DOWN", "CONTROLLER_INIT"):
        raise Unclear(f"it is {pool['status']}")
    if pool is None or pool["status"] in (*_BROKEN, "FAILED") or wanted.digest not in (None, pool["spec_hash"]):
        await client.pool_apply(name, wanted.text, None if wanted.text else wanted.workers, mode, wanted.blob_id)
        client.log.info("Pool %s has been %s.", name, "updated" if pool else "created")
    elif wanted.workers in (None, pool["workers"]):
        client.log.info("Pool %s is already as asked.", name)
    else:
        await client.pool_apply(name, None, wanted.workers, mode)
        client.log.info("Pool %s now asks for %s workers.", name, wanted.workers)


async def take_down(site: ManagedSite, name: str, purge: bool, is_ours: Callable[[JobState], bool]) -> list[JobState]:
    """Return others' live jobs, for whose sake the pool was left up, or nothing once it has gone."""
    client, resend_at, waiting_for = site.client, 0.0, "the server did not answer"
    with anyio.move_on_after(2 * client.retry_timeout):
        while pool := await find_pool(client, name):
            if pool["status"] in _BROKEN and not purge:
                raise SkyError(
                    f"Pool {name} is {pool['status']}. Check the cloud for its workers, then use purge=True."
                )
            live = [] if pool["status"] == "SHUTTING_DOWN" else await site.live(name)
            if others := [job for job in live if not is_ours(job) and job.status != "CANCELLING"]:
                return others
            state = f"job {live[0]} is still {live[0].status}" if live else f"it is {pool['status']}"
            if state != waiting_for:
                site.log.info("Taking pool %s down: %s.", name, waiting_for := state)
            # A purge of a pool that is shutting down would forget its workers half way.
            if not live and anyio.current_time() >= resend_at and (pool["status"] != "SHUTTING_DOWN" or not resend_at):
                await client.pool_down(name, purge)
                resend_at = anyio.current_time() + _RESEND_AFTER
            await asyncio.sleep(_POLL)
        site.log.info("Pool %s is gone.", name)
        return []
    raise SkyTimeoutError(f"Pool {name} is still there after {2 * client.retry_timeout:g} s: {waiting_for}.")


class PoolSense:
    """Waits until enough workers of a pool's latest version are READY."""

    def __init__(self, site: ManagedSite, name: str, min_workers: int) -> None:
        self._client, self._log, self._name, self._min = site.client, site.log, name, min_workers
        self._said = ""

    async def wait(self, interval: float, timeout: float, *, once: bool = False) -> Verdict | None:
        waiting, pace, verdict = Waiting(interval, outage_timeout=float("inf")), Timer(interval), None
        with anyio.move_on_after(timeout):
            while verdict is None:
                await pace(False)
                verdict = await patiently(self._look, waiting, self._log, pace)
                if once:
                    break
        return verdict

    async def _look(self) -> Verdict | None:
        pool = await find_pool(self._client, self._name)
        workers = [it for it in pool["replica_info"] if it["version"] == pool["version"]] if pool else []
        statuses = [worker["status"] for worker in workers]
        said = f"Pool {self._name} " + (f"is {pool['status']}, with workers {statuses}." if pool else "does not exist.")
        if said != self._said:
            self._log.info("%s", said)
            self._said = said
        if pool and pool["status"] in (*_BROKEN, "SHUTTING_DOWN"):
            return Verdict(MISSED, said)
        if (ready := statuses.count("READY")) >= self._min:
            return Verdict(PASSED, f"Pool {self._name} has enough workers: {ready}.", ready)
        failed = [worker for worker in workers if worker["status"] in _SETUP_FAILED]
        if failed and sum(status in _HOPEFUL for status in statuses) < self._min:
            return Verdict(MISSED, f"{said} It cannot reach {self._min}.\n{await self._setup_log(failed[-1])}")
        return None

    async def _setup_log(self, worker: Row) -> str:
        with anyio.move_on_after(_LOG_WAIT):
            try:
                mask = self._client.mask.including(await self._client.pool_secrets(self._name))
                lines = [
                    mask(line) async for line in lines_of(self._client.pool_logs(self._name, worker["replica_id"]))
                ]
                own = [line for line in lines if line.startswith(("(setup", "ERROR"))]
                return "\n    ".join([f"The log of worker {worker['replica_id']}:", *(own or lines)[-_LOG_LINES:]])
            except SkyError as error:
                return f"The worker's log could not be read: {error}"
        return "The worker's log did not come in time."
