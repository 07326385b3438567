"""One cluster's jobs, through the API server."""

from __future__ import annotations

import asyncio
import contextlib
import math
import re
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from urllib.parse import quote

from airflow_sky.client.label import Label
from airflow_sky.client.progress import LongWait
from airflow_sky.client.replies import ClusterNotUp, NoSuchCluster
from airflow_sky.client.rest import CLUSTER_DOWN, CLUSTER_LAUNCH, CLUSTER_START, RestClient, Row
from airflow_sky.client.text import one_line
from airflow_sky.errors import SkyConfigError, SkyError, SkyRequestError
from airflow_sky.jobs.backends.base import JobBackend, LostNode
from airflow_sky.jobs.backends.capacity import free_gpus
from airflow_sky.jobs.backends.rows import parse_cluster_job
from airflow_sky.jobs.backends.upload import prepare
from airflow_sky.jobs.model import JobState, Stage
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.jobs.polling.poller import Notes, Poller
from airflow_sky.jobs.polling.schedule import FixedSchedule, PollSchedule
from airflow_sky.jobs.polling.shared import Sharing, for_a_poller
from airflow_sky.jobs.polling.subscription import Subscription
from airflow_sky.spec.model import Spec
from airflow_sky.spec.resources import cloud_of, levels

# In a launch's label. The second is handed on from launch to launch, until one sets an autostop of its own.
_GOES_WITH_TASK, _STOPS_WHEN_IDLE = "down", "idle"
_IDLE_MINUTES = 60
# Of SkyPilot's reasons for INIT, these are the cloud's own word. One such as "ray cluster is unhealthy" is also given
# when the API server cannot reach a cluster that is well.
_LOST_NODE = re.compile(r"Cluster is abnormal because.*(?:nodes terminated|all nodes are stopped|Evicted|OOMKilled)")
# While Ray still counts a lost node, a start assumes that Ray is complete, and never joins the new node to it.
_RAY_NOTICES_WITHIN = 90.0
_STOP_POLL = 5.0
_CANNOT_STOP = ("kubernetes", "ssh", "slurm", "runpod", "lambda")
_TO_END_THE_BILL = (
    'Add a SkyClusterDownOperator to the DAG, or sky_resources={"autostop": {"idle_minutes": 60, "down": True}}. '
    "To keep it up on purpose, pass idle_minutes=-1."
)
_SHORT_OF_GPUS = re.compile(r"✗ Kubernetes .*\((gpus=\S+).*\n.*Failed to acquire resources \(GPUs\)")
_AUTOSTOP_REFUSED = re.compile(r"(?i)support.{0,60}(?:auto-?)?(?:stop|down)|(?:auto-?(?:stop|down)).{0,60}support")


def goes_with_its_task(record: Row) -> bool:
    """Return whether the last launch on a cluster was by a task that was to take it down."""
    return _GOES_WITH_TASK in _marks(record)


def _marks(record: Row) -> Mapping[str, str]:
    """Return the values in the label of a cluster's last launch. There are none if that was not ours."""
    label = Label.parse(record.get("last_use"))
    return label.values if label else {}


def _lost_node(record: Row | None) -> str | None:
    """Return SkyPilot's reason, if a cluster's record says that it has lost a node."""
    if not record or record["status"] != "INIT":
        return None
    reason = str(record.get("init_status_reason") or record.get("last_event"))
    return one_line(reason).rstrip(".") if _LOST_NODE.search(reason) else None


class ClusterBackend(JobBackend):
    """The jobs of one cluster, through the API server."""

    provisions_in_launch = limits_log_streams = True
    client: RestClient
    cluster: str

    def __init__(self, client: RestClient, cluster: str, owns_cluster: bool = False) -> None:
        self.client = self.api_client = client
        self.log, self.mask, self.cluster, self.owns_cluster = client.log, client.mask, cluster, owns_cluster

    async def states(self, job_ids: Sequence[int]) -> list[JobState]:
        try:
            return [job for job in await self._everyones() if job.job_id in job_ids]
        except SkyRequestError as error:
            # One job of a user whom the server does not know, added through the skylet, fails the whole list.
            own = await self._queue(all_users=False) if error.kind == "ValidationError" else []
            if {job.job_id for job in own}.issuperset(job_ids):
                return [job for job in own if job.job_id in job_ids]
            raise

    async def search(self, text: str, *, mine: bool) -> list[JobState]:
        # An admin policy can rename a job, so our own are also found by their owner's key.
        is_own = await self.client.own_users() if mine else None
        jobs = await self._queue(all_users=bool(is_own) or not mine)
        jobs = [job for job in jobs if not is_own or is_own(job.user, job.user_name)]
        return [job for job in jobs if text in job.name or (mine and job.owner and job.owner.key == text)]

    async def live(self) -> list[JobState]:
        return [job for job in await self._queue(all_users=True) if not job.ended]

    async def submit(self, plan: LaunchPlan, owner: Owner) -> str:
        spec, blob_id = await prepare(
            self.client, plan.spec, f"a job for cluster {self.cluster}", bool(plan.shared_machine)
        )
        self.log.info("Launching on cluster %s. Machines can take minutes to start.", self.cluster)
        name = owner.job_name(plan.name_prefix)
        marks = {_GOES_WITH_TASK: "1"} if self.owns_cluster else {}
        if not any("autostop" in level for level in levels(spec.tasks[0].get("resources", {}))):
            spec, marks = _without_own_autostop(spec, record := await self.client.cluster(self.cluster))
            if record is None and not plan.has_a_down_task:
                await self._refuse_what_cannot_stop(spec)
        task = spec.to_cluster_yaml(name, owner.to_metadata(), plan.extra_idle_minutes)
        label = Label(name, owner.to_metadata() | marks)
        return await self.client.submit_cluster_launch(task, label, self.cluster, blob_id, spec.config)

    async def launched(self, request_id: str) -> list[int]:
        try:
            return await self.client.launched(request_id)
        except SkyRequestError as error:
            if not (advice := await self._advice_on(str(error))):
                raise
            raise SkyRequestError(f"{error}\n{advice}", error.kind) from None

    async def withdraw(self, request_id: str) -> None:
        await self.client.withdraw(request_id)

    async def rows_of_launch(self, job_ids: Sequence[int], key: str) -> list[JobState]:
        # After an admin policy, the job's current name may be all that we can know it by.
        return await self.states(job_ids)

    async def await_launches(self, key: str) -> None:
        kinds = CLUSTER_LAUNCH, CLUSTER_START, CLUSTER_DOWN
        await self.client.await_requests(kinds, lambda name: name.endswith(key), f"change cluster {self.cluster}")

    async def wake(self, name: str) -> str | None:
        # A cluster that was up and is now INIT or stopped still has its jobs, which only a start makes readable.
        wait, record = LongWait(_STOP_POLL, 6 * _STOP_POLL), await self.client.cluster(self.cluster)
        if record and (record["status"] != "UP" or record.get("autostop", -1) >= 0):  # it may have stopped unseen
            while (record := await self.client.cluster(self.cluster, True)) and record["status"] == "AUTOSTOPPING":
                await wait.pause()
        if not (record and (_hides_jobs(record) or record["status"] == "STOPPED")):
            return None
        self.log.info(
            "Cluster %s is %s. Starting it, to learn what has become of its jobs.", self.cluster, record["status"]
        )
        self.had_lost_nodes = bool(_lost_node(record)) or record["status"] == "STOPPED"
        if _lost_node(record):
            await asyncio.sleep(_RAY_NOTICES_WITHIN)
        # A start replaces the label, and the reaper goes by it.
        return await self.client.submit_cluster_start(self.cluster, Label(name, _marks(record)))

    async def woken(self, request_id: str) -> None:
        with contextlib.suppress(NoSuchCluster):  # its jobs have gone with it
            await self.client.result(request_id, f"start cluster {self.cluster}")

    async def stop_when_idle(self) -> None:
        # In the launch, an autostop would rule out Kubernetes, and be taken where it cannot work, as on AWS spot.
        record = None if self.owns_cluster else await self.client.cluster(self.cluster)
        if not record or _STOPS_WHEN_IDLE not in _marks(record) or record["autostop"] >= 0:
            return
        try:
            await self.client.cluster_autostop(self.cluster, _IDLE_MINUTES)
            self.log.info("Cluster %s stops after %d idle minutes, and keeps its disk.", self.cluster, _IDLE_MINUTES)
        except SkyRequestError as error:
            if error.kind != "NotSupportedError":
                raise
            self.log.warning(
                "Cluster %s cannot be stopped, so it keeps its files and bills until it is taken down. %s",
                *(self.cluster, _TO_END_THE_BILL),
            )

    async def is_stranded(self, job: JobState) -> bool:
        return True

    async def cancel(self, job_ids: Sequence[int], workspace: str | None) -> None:
        await self.client.cluster_cancel(self.cluster, job_ids)

    async def is_being_cancelled(self, job: JobState) -> bool:
        return job.job_id in await self.client.being_cancelled_on(self.cluster)

    def output(self, job: JobState, stage: Stage, *, follow: bool) -> AsyncGenerator[str, None]:
        return self.client.cluster_logs(self.cluster, job.job_id, follow=follow)

    def output_so_far(self, job: JobState, stage: Stage, tail: int | None) -> AsyncGenerator[str, None]:
        return self.client.cluster_logs(self.cluster, job.job_id, follow=False, tail=tail or 0)

    async def release(self, key: str | None = None) -> bool:
        if not self.owns_cluster:
            return False
        try:
            await self.take_down(key=key)
        except SkyError as error:
            self.log.warning("Cluster %s is left to its autodown, or to the reaper. %s", self.cluster, error)
            return False
        return True

    async def take_down(self, purge: bool = False, key: str | None = None) -> None:
        """Take the cluster down. That ends its launches too, but not one of owner ``key`` that is still queued."""
        existed = await self.client.cluster_down(self.cluster, purge)
        requests = await self.client.in_flight(CLUSTER_LAUNCH) if key and not existed else []
        if queued := [request.request_id for request in requests if key and request.name.endswith(key)]:
            await self.client.cancel_requests(queued)
            existed = await self.client.cluster_down(self.cluster, purge)
        self.log.info("Cluster %s %s.", self.cluster, "has been taken down" if existed else "does not exist")

    def url(self, job_id: int) -> str | None:
        return self.client.server.dashboard(f"clusters/{quote(self.cluster, safe='')}/{job_id}")

    def shared(self) -> contextlib.AbstractAsyncContextManager[JobBackend]:
        polled = partial(_PolledCluster, self.cluster, self.owns_cluster)
        return Sharing(self.client, ("cluster", self.cluster), partial(_Queue, self.cluster), polled)

    def __str__(self) -> str:
        return f"cluster {self.cluster} of {self.client.server.url}"

    async def _refuse_what_cannot_stop(self, spec: Spec) -> None:
        """Raise if a new cluster may land where only a down would end its bill, since nothing would send one."""
        named = {cloud_of(level) for level in levels(spec.tasks[0].get("resources", {}))} - {None}
        candidates = named or await self.client.enabled_clouds()
        if clouds := [it for it in _CANNOT_STOP if it in candidates]:
            raise SkyConfigError(
                f"Cluster {self.cluster} is not launched: on {clouds[0]} it could not be stopped, and would hold its "
                f"machines for ever. {_TO_END_THE_BILL}"
            )

    async def _advice_on(self, failure: str) -> str | None:
        """Return what there is to add to the error of a launch."""
        if _AUTOSTOP_REFUSED.search(failure):
            return "If this cloud cannot stop a cluster, pass down=True. If it has no autodown, pass idle_minutes=-1."
        return await free_gpus(self.client, " ".join(_SHORT_OF_GPUS.findall(failure)))

    async def _everyones(self) -> list[JobState]:
        return await self._queue(all_users=True)

    async def _queue(self, all_users: bool) -> list[JobState]:
        try:
            rows = await self.client.cluster_queue(self.cluster, all_users)
        except ClusterNotUp:
            record = await self.client.cluster(self.cluster, refresh=True)  # this also brings a healthy one back UP
            if record and record["status"] == "INIT" and not _hides_jobs(record):
                return []
            if reason := _lost_node(record):
                raise LostNode(f"Cluster {self.cluster} has lost a node. SkyPilot says: {reason}.") from None
            rows = await self.client.cluster_queue(self.cluster, all_users)
        return [parse_cluster_job(row) for row in sorted(rows, key=lambda row: row["job_id"])]


class _Queue(Poller[str, list[JobState]]):
    """Reads a cluster's whole job table, for all the triggers of an event loop that watch a job there."""

    def __init__(self, cluster: str, client: RestClient) -> None:
        notes = Notes()
        backend = ClusterBackend(for_a_poller(client, notes), cluster)

        async def read(clusters: list[str]) -> dict[str, list[JobState]]:
            return {cluster: await backend.search("", mine=False)}

        super().__init__(read, notes)


class _PolledCluster(ClusterBackend):
    """A cluster's jobs, whose states come from a shared `_Queue`."""

    def __init__(
        self, cluster: str, owns_cluster: bool, client: RestClient, queue: _Queue, may_hurry: Callable[[], bool]
    ) -> None:
        super().__init__(client, cluster, owns_cluster)
        self._table, self._may_hurry = Subscription(queue, self.log), may_hurry

    def poll_schedule(self, job_ids: Sequence[int], interval: float) -> PollSchedule:
        hints = FixedSchedule(math.inf)
        return self._table.schedule([self.cluster], interval, lambda: hints if self._may_hurry() else None)

    def name_schedule(self, name: str, interval: float) -> PollSchedule:
        return self._table.schedule([self.cluster], interval)

    async def named(self, name: str) -> list[JobState]:
        return [job for job in await self._everyones() if job.name == name]

    async def _everyones(self) -> list[JobState]:
        if not self._table.has_answer:  # such as the read before a cancel, which must not wait for anyone else's
            return await super()._everyones()
        return (await self._table.read([self.cluster]))[self.cluster]


def _without_own_autostop(spec: Spec, record: Row | None) -> tuple[Spec, dict[str, str]]:
    """Return the spec and the label's marks for a launch that says nothing of autostop, on a cluster as it is now."""
    if record is None or (record["status"] == "AUTOSTOPPING" and record["to_down"]):
        return spec, {_STOPS_WHEN_IDLE: "1"}
    if record["status"] in ("STOPPED", "AUTOSTOPPING") and record["autostop"] >= 0:  # the restart would cancel it
        [task], kept = spec.tasks, {"idle_minutes": record["autostop"], "down": record["to_down"]}
        spec = replace(spec, tasks=[task | {"resources": {**task.get("resources", {}), "autostop": kept}}])
    return spec, {name: value for name, value in _marks(record).items() if name == _STOPS_WHEN_IDLE}


def _hides_jobs(record: Row | None) -> bool:
    """Return whether a cluster is INIT and may have jobs that cannot be read. One that was never up has none."""
    return record is not None and record["status"] == "INIT" and bool(record.get("cluster_ever_up"))
