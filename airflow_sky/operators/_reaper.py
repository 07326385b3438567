"""One pass of the reaper, for its operator and for the command."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from airflow_sky import _settings
from airflow_sky.client.masking import Masker
from airflow_sky.client.retry import Log
from airflow_sky.compat import TaskKey
from airflow_sky.errors import SkyConfigError, SkyRequestError
from airflow_sky.hooks._target import Target
from airflow_sky.jobs.background import background
from airflow_sky.jobs.cancel import cancel_and_confirm
from airflow_sky.jobs.cluster import ClusterSite, our_clusters
from airflow_sky.jobs.managed import ManagedSite
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.reap import orphans
from airflow_sky.jobs.site import Site


def reap(target: Target, cancel: bool, task_state: Callable[[TaskKey], str | None], log: Log) -> list[dict[str, Any]]:
    deployment, timeout = _settings.deployment(), _settings.retry_timeout()
    if cancel and not deployment:
        raise SkyConfigError(
            "The reaper cancels nothing while [skypilot] deployment is unset, as it could not tell this Airflow's jobs "
            "from another's. Set it, for example with AIRFLOW__SKYPILOT__DEPLOYMENT=production."
        )

    def state_of(owner: Owner) -> str | None:
        try:
            return task_state(TaskKey(owner.dag_id, owner.run_id, owner.task_id, owner.map_index))
        except Exception as error:
            log.warning("Airflow could not give the state of %s.%s: %r", owner.dag_id, owner.task_id, error)
            return None

    def sweep(site: Site) -> list[dict[str, Any]]:
        live = [job for job in loop.run(site.live) if site.workspace in (None, job.workspace)]
        found = orphans(live, deployment, state_of)
        for orphan in found:
            log.warning("%s", orphan)
        doomed = [orphan.job for orphan in found if cancel and orphan.task_state]
        loop.run(lambda: cancel_and_confirm(site, doomed, "its task has ended", timeout))
        log.info("Live jobs on %s: %d. Without a task: %d. Cancelled: %d.", site, len(live), len(found), len(doomed))
        where = {"cluster": site.cluster if isinstance(site, ClusterSite) else None}
        return [orphan.summary(cancel and orphan.task_state is not None) | where for orphan in found]

    server = target.open(log, Masker())
    with background(server.aclose) as loop:
        found = sweep(server)
        for cluster in loop.run(lambda: our_clusters(server.client)) if isinstance(server, ManagedSite) else ():
            try:
                found += sweep(cluster)
            except SkyRequestError as error:  # one that is on its way up or down
                log.warning("%s", error)
    return found
