"""One pass of the reaper: for the scheduler's sweep, for the operator and for the command."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from airflow_sky.airflow_api import identity, metrics, settings
from airflow_sky.airflow_api.xcom_keys import RECORD_KEY
from airflow_sky.client.masking import Masker
from airflow_sky.client.replies import ControllerIdle
from airflow_sky.client.rest import RestClient, Row
from airflow_sky.client.retry import Log, describe_error
from airflow_sky.client.serve import SERVICE
from airflow_sky.compat import ENDED_STATES, TaskKey
from airflow_sky.compat.state import Database, as_dict
from airflow_sky.connections.connector import Connector
from airflow_sky.connections.gateway import OpenConnection
from airflow_sky.errors import SkyError, SkyRequestError, SkyTimeoutError
from airflow_sky.jobs.account import read_stopped
from airflow_sky.jobs.backends.api_launches import last_launch, launches_in_flight
from airflow_sky.jobs.backends.base import JobBackend, LostNode
from airflow_sky.jobs.backends.cluster import ClusterBackend
from airflow_sky.jobs.backends.cluster_machines import goes_with_its_task
from airflow_sky.jobs.backends.managed import ManagedBackend
from airflow_sky.jobs.background import background, waiting_thread
from airflow_sky.jobs.cancel import cancel_and_confirm
from airflow_sky.jobs.cost.meter import Meter
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.model import CANCELLED, CANCELLING, JobState, Stage
from airflow_sky.jobs.owner import Owner
from airflow_sky.reaper.orphans import Orphan
from airflow_sky.serving import claims
from airflow_sky.serving.pool_users import PoolUsers
from airflow_sky.serving.pools import take_down_once

if TYPE_CHECKING:
    from airflow_sky.reaper.leftovers import Sweep

T = TypeVar("T")

_AT_ONCE = 8
_LATEST_CANCELLED = 200


def reap(connector: Connector, cancel: bool, airflow: Database, log: Log) -> list[dict[str, Any]]:
    """List the jobs, clusters, pools and candidates that have outlived their tasks. With ``cancel``, stop them too."""
    return Reaper(cancel, airflow, log).run(connector)


class Reaper:
    """Makes one pass over a connection.

    :param only: The tasks and pools to look for. The scheduler has seen those tasks, so one that is gone was deleted.
    """

    def __init__(self, cancel: bool, airflow: Database, log: Log, only: Sweep | None = None) -> None:
        self._cancel, self._airflow, self._log, self._only = cancel, airflow, log, only
        self._tasks, self._this = set(only.tasks if only else ()), identity.read(airflow)
        self._failure: SkyError | None = None
        self.is_finished = True  # whether another pass would have nothing to do

    def run(self, connector: Connector) -> list[dict[str, Any]]:
        """Return the report. What fails or is slow does not shield the rest, and raises at the end."""
        server = connector.open(self._log, Masker())
        with background(server.aclose) as loop:
            found = loop.run(lambda: self._sweep_server(server))
        if self._failure:
            raise self._failure
        return found

    async def _sweep_server(self, server: OpenConnection) -> list[dict[str, Any]]:
        steps: list[Callable[[], Awaitable[list[dict[str, Any]]]]] = []
        client, room = server.api, asyncio.Semaphore(_AT_ONCE)
        if self._tasks or not self._only:
            if client and self._only:  # first, or a launch that ends meanwhile would be in neither list
                launches = await launches_in_flight(client)
                self.is_finished = not any(self._is_meant(it.owner) for it in launches)
            steps.append(partial(self._sweep_jobs, server.jobs, server.meter))
            steps += [partial(self._sweep_lost_launches, client)] if client else ()
            steps += await self._cluster_steps(server.meter) if server.meter else ()
        if client and (not self._only or self._only.candidates):
            steps.append(partial(self._sweep_candidates, client))
        if client and (not self._only or self._only.pools):
            steps.append(partial(self._sweep_pools, client))

        async def take(step: Callable[[], Awaitable[list[dict[str, Any]]]]) -> list[dict[str, Any]]:
            async with room:
                try:
                    return await step()
                except SkyError as error:
                    self._failure = error
                    return []

        return [entry for entries in await asyncio.gather(*map(take, steps)) for entry in entries]

    async def _cluster_steps(self, meter: Meter) -> list[Callable[[], Awaitable[list[dict[str, Any]]]]]:
        return [
            partial(self._sweep_cluster, meter, record)
            for record in await meter.client.clusters_launched_by_us()
            if not self._only
            or record["name"] in self._only.clusters
            or any(self._is_meant(it.owner) for it in last_launch(record))
        ]

    async def _sweep_jobs(self, backend: JobBackend, meter: Meter | None) -> list[dict[str, Any]]:
        live = [job for job in await backend.live() if backend.workspace in (None, job.workspace)]
        found = await self._orphans(live)
        doomed = [orphan for orphan in found if self._cancel and orphan.is_certain]
        fresh = [it for it in doomed if it.job.status != CANCELLING]  # whoever has cancelled a job counts it
        try:
            jobs, timeout = [it.job for it in doomed], settings.retry_timeout()
            await cancel_and_confirm(backend, jobs, "its task has ended", timeout, strict=True)
        except SkyTimeoutError as error:  # its cluster can still be taken down
            self._failure = error
        for orphan in fresh:
            metrics.count_reaped(1, TaskKey.of(orphan.owner))
            handle = JobHandle([orphan.job.job_id], orphan.job.name, orphan.owner.sent_at)
            metrics.count_endings(await read_stopped(backend, meter, handle), TaskKey.of(orphan.owner))
        self._log.info(
            "Live jobs on %s: %d. Without a task: %d. Cancelled: %d.", backend, len(live), len(found), len(doomed)
        )
        return [orphan.summary(orphan in doomed) | {"cluster": backend.cluster} for orphan in found]

    async def _sweep_lost_launches(self, client: RestClient) -> list[dict[str, Any]]:
        """Find what the latest cancelled jobs have left running. No try attaches to such a job."""
        backend, jobs = ManagedBackend(client), list[JobState]()
        with suppress(ControllerIdle):
            jobs = await backend.peek(statuses=[CANCELLED], limit=_LATEST_CANCELLED, page=1)
        ours = [job for job in jobs if self._is_meant(job.owner) and backend.workspace in (None, job.workspace)]
        return [
            Orphan(job, job.owner, None, True).summary(self._cancel) | {"cluster": cluster}
            for job, cluster in await backend.launches.lost(ours, stop=self._cancel)
            if job.owner
        ]

    async def _sweep_cluster(self, meter: Meter, record: Row) -> list[dict[str, Any]]:
        """Sweep a cluster's jobs, and then the cluster if it was to go with its task or its jobs are out of reach."""
        backend = ClusterBackend(meter.client, record["name"])
        try:
            if record["status"] == "UP" or record.get("cluster_ever_up"):
                found = await self._sweep_jobs(backend, replace(meter, jobs=backend))
                cancelled = {it["job_id"] for it in found if it["cancelled"]}
                if goes_with_its_task(record) and all(job.job_id in cancelled for job in await backend.live()):
                    found += await self._sweep_machines(meter.client, backend, "UP")
                elif cancelled:  # its task may have died before it could see to that
                    await backend.machines.stop_when_idle()
                return found
        except (LostNode, SkyRequestError) as error:
            self._log.warning("%s", error)
            self.is_finished = False
        return await self._sweep_machines(meter.client, backend, "INIT")

    async def _sweep_machines(self, client: RestClient, backend: ClusterBackend, status: str) -> list[dict[str, Any]]:
        now = await client.cluster(backend.cluster)
        if now and now["status"] != status:
            self.is_finished = False
        if not (now and now["status"] == status and (found := await self._orphans(last_launch(now)))):
            return []
        if status == "UP" and now["to_down"] and await _ask(lambda: self._is_kept(found[0].owner)):
            return []
        if down := self._cancel and found[0].is_certain and goes_with_its_task(now):
            await backend.machines.take_down()
            if status != "UP":  # or else its job has been counted
                metrics.count_reaped(1, TaskKey.of(found[0].owner))
        else:
            self._log.warning("Cluster %s is left as it is. It goes on billing.", backend.cluster)
        return [found[0].summary(down) | {"cluster": backend.cluster}]

    async def _sweep_candidates(self, client: RestClient) -> list[dict[str, Any]]:
        """Find the services that were made only for a check. No other service has an owner."""
        services = (await client.serve_status(SERVICE, None)).values()
        stages = ((it, Stage(0, "", it["status"], ended=False)) for it in services)
        standing_in = [JobState(0, it["name"], (stage,), Owner.from_metadata(it["metadata"])) for it, stage in stages]
        found = await self._orphans(standing_in, "Service")
        for orphan in (it for it in found if self._cancel and it.is_certain):
            self.is_finished = False  # until it has gone
            if orphan.job.status != "SHUTTING_DOWN":
                await client.serve_down(SERVICE, orphan.job.name, purge=False)
        return [it.summary(self._cancel and it.is_certain) | {"cluster": None, "service": it.job.name} for it in found]

    async def _sweep_pools(self, client: RestClient) -> list[dict[str, Any]]:
        pools, found = {it["name"]: it for it in await client.pool_status(None) if it["spec_hash"]}, []
        for key in self._only.pools if self._only else [claims.key_of(it, self._airflow.scope) for it in pools]:
            try:
                if pool := pools.get(claims.pool_of(key)):
                    users = PoolUsers(self._airflow, client.server.url, key, self._log)
                    found += await self._sweep_pool(client, pool, users)
            except Exception as error:
                self._log.warning("Pool %s is left as it is. %s", claims.pool_of(key), describe_error(error))
                self.is_finished = False
        return found

    async def _sweep_pool(self, client: RestClient, pool: Row, users: PoolUsers) -> list[dict[str, Any]]:
        """Find a pool that was to be taken down by a run that has failed, timed out or been deleted."""
        name, uses = pool["name"], await _ask(users.uses)
        ours = [it for it in uses if self._this.has(it.airflow_id)]
        if not any(it.spec_hash == pool["spec_hash"] or it.state == claims.APPLYING for it in ours):
            return []
        if pool["airflow_id"] and not self._this.has(pool["airflow_id"]):
            return []
        if not await _ask(lambda: claims.is_abandoned(uses, self._airflow)):
            return []
        # The Variable is read last: an apply that it does not show yet comes seconds later, after our down.
        is_busy = bool(await ManagedBackend(client).live_on_pool(name))
        if is_busy or await _ask(lambda: users.another_team_needs() or users.uses() != uses):
            self.is_finished = False
            return []
        self._log.warning("Pool %s is %s, and no run needs it any more.", name, pool["status"])
        if down := self._cancel and await take_down_once(client, name):
            await _ask(lambda: users.forget(uses))
        self.is_finished &= down
        last = uses[-1].task._asdict() | {"task_state": None, "cancelled": down, "cluster": None, "sky_pool": name}
        return [{"job_id": None, "name": name, "status": pool["status"], **last}]

    def _is_kept(self, owner: Owner) -> bool:
        """Return whether a task has failed with ``keep_on_failure``, and that time has yet to pass."""
        until = as_dict(self._airflow.xcom(TaskKey.of(owner), RECORD_KEY)).get("kept_until")
        return isinstance(until, float) and time.time() < until

    def _is_meant(self, owner: Owner | None) -> bool:
        if not (owner and owner.waited and self._this.owns(owner)):
            return False
        return not self._only or TaskKey.of(owner) in self._tasks

    async def _orphans(self, jobs: list[JobState], kind: str = "The cluster of job") -> list[Orphan]:
        """Return those of the live jobs whose tasks have ended or cannot be found.

        The jobs must have been listed before the states are read. The other order could take a new try's job.
        One with the id 0 stands for a thing of that ``kind``.
        """
        ours = [
            (it, it.owner) for it in jobs if it.owner and self._is_meant(it.owner) and it.name.endswith(it.owner.key)
        ]
        found = await _ask(lambda: [orphan for pair in ours if (orphan := self._judge(*pair))]) if ours else []
        for orphan in found:
            self._log.warning("%s", orphan.describe(kind))
        return found

    def _judge(self, job: JobState, owner: Owner) -> Orphan | None:
        task = TaskKey.of(owner)
        try:
            if (state := self._airflow.task_state(task)) is not None and state not in ENDED_STATES:
                return None
            is_certain = state is not None or task in self._tasks
            if not (owner.airflow_id or owner.deployment):  # any Airflow with no name may have launched it
                recorded = as_dict(as_dict(self._airflow.xcom(task, RECORD_KEY)).get("owner"))
                is_certain &= recorded.get("run_started") == owner.run_started
        except Exception as error:
            self._log.warning("Airflow could not give the state of %s.%s: %r", owner.dag_id, owner.task_id, error)
            state, is_certain, self.is_finished = None, False, False
        return Orphan(job, owner, state, is_certain)


async def _ask(call: Callable[[], T]) -> T:
    """Make a blocking call to Airflow, on the thread that may."""
    return await ask(call) if (ask := waiting_thread.get()) else call()
