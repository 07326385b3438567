"""One pass of the reaper, for its operator and for the command."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from airflow_sky.client.masking import Masker
from airflow_sky.client.rest import Row
from airflow_sky.client.retry import Log, describe_error
from airflow_sky.compat import TaskKey
from airflow_sky.compat.state import Database
from airflow_sky.errors import SkyConfigError, SkyRequestError, SkyTimeoutError
from airflow_sky.execution.pool_users import APPLYING, LEFT, PoolUsers
from airflow_sky.hooks._connector import Connector
from airflow_sky.jobs.backends.base import JobBackend, LostNode
from airflow_sky.jobs.backends.cluster import ClusterBackend, goes_with_its_task
from airflow_sky.jobs.backends.managed import ManagedBackend
from airflow_sky.jobs.background import BackgroundLoop, background
from airflow_sky.jobs.cancel import cancel_and_confirm
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.model import CANCELLING, JobState
from airflow_sky.jobs.orphans import Orphan, last_launch, orphans
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.serve.pools import take_down_once
from airflow_sky.runtime import metrics, settings
from airflow_sky.runtime.accounting import count_stopped


def reap(connector: Connector, cancel: bool, airflow: Database, log: Log) -> list[dict[str, Any]]:
    """List the jobs, clusters and pools that have outlived their tasks, and with ``cancel`` also stop them."""
    if cancel and not settings.deployment():
        raise SkyConfigError(
            "The reaper cancels nothing while [skypilot] deployment is unset, as it could not tell this Airflow's jobs "
            "from another's. Set it, for example with AIRFLOW__SKYPILOT__DEPLOYMENT=production."
        )
    server = connector.open(log, Masker())
    with background(server.aclose) as loop:
        reaper = _Reaper(loop, cancel, airflow, log)
        found = reaper.sweep(server)
        if client := server.api_client:
            for record in loop.run(client.clusters_launched_by_us):
                found += reaper.sweep_cluster(ClusterBackend(client, record["name"]), record)
            for pool in loop.run(lambda: client.pool_status(None)):
                found += reaper.sweep_pool(ManagedBackend(client), pool) if pool["spec_hash"] else []
    if reaper.unconfirmed:
        raise reaper.unconfirmed
    return found


@dataclass
class _Reaper:
    loop: BackgroundLoop
    cancel: bool
    airflow: Database
    log: Log
    unconfirmed: SkyTimeoutError | None = None

    def sweep(self, backend: JobBackend, cluster: str | None = None) -> list[dict[str, Any]]:
        """Find a backend's orphaned jobs, cancel them if asked to, and return their entries in the report."""
        live = [job for job in self.loop.run(backend.live) if backend.workspace in (None, job.workspace)]
        found = self._orphans(live)
        to_cancel = [orphan.job for orphan in found if self._should_cancel(orphan)]
        timeout = settings.retry_timeout()
        try:
            self.loop.run(lambda: cancel_and_confirm(backend, to_cancel, "its task has ended", timeout, strict=True))
        except SkyTimeoutError as error:  # one job that is slow to stop must not shield the others
            self.unconfirmed = error
        for orphan in filter(self._should_cancel, found):
            if orphan.job.status != CANCELLING:  # or else whoever has cancelled it counts it
                self._count(backend, orphan)
        counts = len(live), len(found), len(to_cancel)
        self.log.info("Live jobs on %s: %d. Without a task: %d. Cancelled: %d.", backend, *counts)
        return [orphan.summary(self._should_cancel(orphan)) | {"cluster": cluster} for orphan in found]

    def sweep_cluster(self, backend: ClusterBackend, record: Row) -> list[dict[str, Any]]:
        """Sweep a cluster's jobs, and then the cluster if they are out of reach or it has no autodown."""
        try:
            if record["status"] == "UP" or record.get("cluster_ever_up"):
                found = self.sweep(backend, backend.cluster)
                lingers = goes_with_its_task(record) and record.get("autostop") == -1
                return found + (
                    self._sweep_machines(backend, "UP") if lingers and not self.loop.run(backend.live) else []
                )
        except (LostNode, SkyRequestError) as error:
            self.log.warning("%s", error)
        return self._sweep_machines(backend, "INIT")

    def sweep_pool(self, backend: ManagedBackend, pool: Row) -> list[dict[str, Any]]:
        """Find a pool that was to be taken down by a run that has failed, timed out or been deleted."""
        name, users = pool["name"], PoolUsers(self.airflow, str(backend), pool["name"], self.log)
        try:
            uses = users.uses()
            is_ours = any(use.spec_hash == pool["spec_hash"] or use.state == APPLYING for use in uses)
            if not (is_ours and any(use.temporary for use in uses)):
                return []
            if any(self.airflow.run_is_live(*use.run) for use in uses if use.state != LEFT):
                return []
            # The Variable is read last: an apply that it does not show yet comes seconds later, after our down.
            if self.loop.run(lambda: backend.live_on_pool(name)) or users.uses() != uses:
                return []
            self.log.warning("Pool %s is %s, and no run needs it any more.", name, pool["status"])
            if down := self.cancel and self.loop.run(lambda: take_down_once(backend.client, name)):
                users.forget(uses)
        except Exception as error:
            self.log.warning("Pool %s is left as it is. %s", name, describe_error(error))
            return []
        last = uses[-1].task._asdict() | {"task_state": None, "cancelled": down, "cluster": None, "sky_pool": name}
        return [{"job_id": None, "name": name, "status": pool["status"], **last}]

    def _sweep_machines(self, backend: ClusterBackend, status: str) -> list[dict[str, Any]]:
        now = self.loop.run(lambda: backend.client.cluster(backend.cluster))
        if not (now and now["status"] == status and (found := self._orphans(last_launch(now)))):
            return []
        if down := self._should_cancel(found[0]) and goes_with_its_task(now):
            self.loop.run(backend.take_down)
            metrics.count_reaped(1, TaskKey.of(found[0].owner))
        else:
            self.log.warning("Cluster %s is left as it is. It goes on billing.", backend.cluster)
        return [found[0].summary(down) | {"cluster": backend.cluster}]

    def _count(self, backend: JobBackend, orphan: Orphan) -> None:
        job, task = orphan.job, TaskKey.of(orphan.owner)
        metrics.count_reaped(1, task)
        self.loop.run(lambda: count_stopped(backend, JobHandle([job.job_id], job.name, orphan.owner.sent_at), task))

    def _orphans(self, jobs: list[JobState]) -> list[Orphan]:
        found = orphans(jobs, settings.deployment(), self._state_of)
        for orphan in found:
            self.log.warning("%s", orphan)
        return found

    def _should_cancel(self, orphan: Orphan) -> bool:
        return self.cancel and orphan.task_state is not None

    def _state_of(self, owner: Owner) -> str | None:
        try:
            return self.airflow.task_state(TaskKey(owner.dag_id, owner.run_id, owner.task_id, owner.map_index))
        except Exception as error:
            self.log.warning("Airflow could not give the state of %s.%s: %r", owner.dag_id, owner.task_id, error)
            return None
