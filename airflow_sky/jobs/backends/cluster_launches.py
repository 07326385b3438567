"""Launches a job on a cluster through the API server, which also starts the cluster's machines."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from airflow_sky.client.label import Label
from airflow_sky.client.rest import CLUSTER_DOWN, CLUSTER_LAUNCH, CLUSTER_START, RestClient, Row
from airflow_sky.errors import SkyConfigError, SkyRequestError
from airflow_sky.jobs.backends.api_launches import ApiLaunches, last_launch, launches_in_flight
from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.backends.capacity import free_gpus, kinds_in
from airflow_sky.jobs.backends.cluster_machines import GOES_WITH_TASK, STOPS_WHEN_IDLE, TO_END_THE_BILL, marks_of
from airflow_sky.jobs.backends.upload import prepare
from airflow_sky.jobs.model import JobState
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.spec.model import Spec
from airflow_sky.spec.resources import cloud_of, levels

_CANNOT_STOP = ("kubernetes", "ssh", "slurm", "runpod", "lambda")
_SHORT_OF_GPUS = re.compile(r"✗ Kubernetes .*\(gpus=([\w.-]+):.*\n.*Failed to acquire resources \(GPUs\)")
_AUTOSTOP_REFUSED = re.compile(r"(?i)support.{0,60}(?:auto-?)?(?:stop|down)|(?:auto-?(?:stop|down)).{0,60}support")


class ClusterLaunches(ApiLaunches):
    include_provisioning = True

    def __init__(self, jobs: JobBackend, client: RestClient, name: str) -> None:
        super().__init__(jobs, client)
        self._name = name

    async def submit(self, plan: LaunchPlan, owner: Owner) -> str:
        spec, blob_id = await prepare(
            self._client, plan.spec, f"a job for cluster {self._name}", bool(plan.shared_machine)
        )
        self._client.log.info("Launching on cluster %s. Machines can take minutes to start.", self._name)
        name = owner.job_name(plan.name_prefix)
        marks = {GOES_WITH_TASK: "1"} if self._jobs.machines.are_own else {}
        if not any("autostop" in level for level in levels(spec.tasks[0].get("resources", {}))):
            spec, marks = _without_own_autostop(spec, record := await self._client.cluster(self._name))
            if record is None and not plan.has_a_down_task:
                await self._refuse_what_cannot_stop(spec)
        task = spec.to_cluster_yaml(name, owner.to_metadata(), plan.extra_idle_minutes)
        label = Label(name, owner.to_metadata() | marks)
        return await self._client.submit_cluster_launch(task, label, self._name, blob_id, spec.config)

    async def launched(self, request_id: str) -> list[int]:
        try:
            return await self._client.launched(request_id)
        except SkyRequestError as error:
            if not (advice := await self._advice_on(str(error))):
                raise
            raise SkyRequestError(f"{error}\n{advice}", error.kind) from None

    async def progress(self, request_id: str, name: str) -> str | None:
        progress = await super().progress(request_id, name)
        record = await self._client.cluster(self._name) if progress else None
        is_queued = record and str(record.get("last_event")).startswith("Provisioning on kubernetes")
        free = await free_gpus(self._client, kinds_in(record.get("resources_str"))) if record and is_queued else None
        return f"{progress} {free}." if free else progress

    async def of_any_airflow(self, owner: Owner) -> list[JobState]:
        found, records = await launches_in_flight(self._client), await self._client.clusters_launched_by_us()
        # A task's own cluster has the id in its name. Anyone may have used a named one last.
        named = await self._client.cluster(self._name) if self._name != owner.cluster_name() else None
        has_table = bool(named and named["status"] == "UP")
        found += [job for it in records if not (has_table and it["name"] == self._name) for job in last_launch(it)]
        return found + (await super().of_any_airflow(owner) if has_table else [])

    async def rows_of_launch(self, job_ids: Sequence[int], key: str) -> list[JobState]:
        # After an admin policy, the job's current name may be all that we can know it by.
        return await self._jobs.states(job_ids)

    async def await_launches(self, key: str) -> None:
        kinds = CLUSTER_LAUNCH, CLUSTER_START, CLUSTER_DOWN
        await self._client.await_requests(kinds, lambda name: name.endswith(key), f"change cluster {self._name}")

    async def is_being_cancelled(self, job: JobState) -> bool:
        return job.job_id in await self._client.being_cancelled_on(self._name)

    async def _refuse_what_cannot_stop(self, spec: Spec) -> None:
        """Raise if a new cluster may land where only a down would end its bill, since nothing would send one."""
        named = {cloud_of(level) for level in levels(spec.tasks[0].get("resources", {}))} - {None}
        candidates = named or await self._client.enabled_clouds()
        if clouds := [it for it in _CANNOT_STOP if it in candidates]:
            raise SkyConfigError(
                f"Cluster {self._name} is not launched: on {clouds[0]} it could not be stopped, and would hold its "
                f"machines for ever. {TO_END_THE_BILL}"
            )

    async def _advice_on(self, failure: str) -> str | None:
        if _AUTOSTOP_REFUSED.search(failure):
            return "If this cloud cannot stop a cluster, pass down=True. If it has no autodown, pass idle_minutes=-1."
        return await free_gpus(self._client, {kind.upper() for kind in _SHORT_OF_GPUS.findall(failure)})


def _without_own_autostop(spec: Spec, record: Row | None) -> tuple[Spec, dict[str, str]]:
    """Return the spec and the label's marks for a launch that says nothing of autostop, on a cluster as it is now."""
    if record is None or (record["status"] == "AUTOSTOPPING" and record["to_down"]):
        return spec, {STOPS_WHEN_IDLE: "1"}
    if record["status"] in ("STOPPED", "AUTOSTOPPING") and record["autostop"] >= 0:  # the restart would cancel it
        [task], kept = spec.tasks, {"idle_minutes": record["autostop"], "down": record["to_down"]}
        spec = replace(spec, tasks=[task | {"resources": {**task.get("resources", {}), "autostop": kept}}])
    return spec, {name: value for name, value in marks_of(record).items() if name == STOPS_WHEN_IDLE}
