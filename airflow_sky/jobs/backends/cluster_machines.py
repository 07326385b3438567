"""Starts a cluster again, gives it an autostop, and takes it down."""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import Mapping

from airflow_sky.client.label import Label
from airflow_sky.client.progress import LongWait
from airflow_sky.client.replies import NoSuchCluster
from airflow_sky.client.rest import CLUSTER_LAUNCH, RestClient, Row
from airflow_sky.client.text import one_line
from airflow_sky.errors import SkyError, SkyRequestError
from airflow_sky.jobs.backends.base import Machines

# In a launch's label. The second is handed on from launch to launch, until one sets an autostop of its own.
GOES_WITH_TASK, STOPS_WHEN_IDLE = "down", "idle"
_IDLE_MINUTES = 60
# Of SkyPilot's reasons for INIT, these are the cloud's own word. One such as "ray cluster is unhealthy" is also given
# when the API server cannot reach a cluster that is well.
_LOST_NODE = re.compile(r"Cluster is abnormal because.*(?:nodes terminated|all nodes are stopped|Evicted|OOMKilled)")
# While Ray still counts a lost node, a start assumes that Ray is complete, and never joins the new node to it.
_RAY_NOTICES_WITHIN = 90.0
_STOP_POLL = 5.0
TO_END_THE_BILL = (
    'Add a SkyClusterDownOperator to the DAG, or sky_resources={"autostop": {"idle_minutes": 60, "down": True}}. '
    "To keep it up on purpose, pass idle_minutes=-1."
)


def goes_with_its_task(record: Row) -> bool:
    """Return whether the last launch on a cluster was by a task that was to take it down."""
    return GOES_WITH_TASK in marks_of(record)


def shell_line(cluster: str) -> str:
    """Return the command that opens a shell on a cluster. Its first half writes the settings for SSH."""
    return f"sky status {cluster} && ssh {cluster}"


def marks_of(record: Row) -> Mapping[str, str]:
    """Return the values in the label of a cluster's last launch. There are none if that was not ours."""
    label = Label.parse(record.get("last_use"))
    return label.values if label else {}


def lost_node(record: Row | None) -> str | None:
    """Return SkyPilot's reason, if a cluster's record says that it has lost a node."""
    if not record or record["status"] != "INIT":
        return None
    reason = str(record.get("init_status_reason") or record.get("last_event"))
    return one_line(reason).rstrip(".") if _LOST_NODE.search(reason) else None


def hides_jobs(record: Row | None) -> bool:
    """Return whether a cluster is INIT and may have jobs that cannot be read. One that was never up has none."""
    return record is not None and record["status"] == "INIT" and bool(record.get("cluster_ever_up"))


class ClusterMachines(Machines):
    def __init__(self, client: RestClient, name: str, are_own: bool) -> None:
        self._client, self._name, self.are_own = client, name, are_own

    async def wake(self, name: str) -> str | None:
        # A cluster that was up and is now INIT or stopped still has its jobs, which only a start makes readable.
        wait, record = LongWait(_STOP_POLL, 6 * _STOP_POLL), await self._client.cluster(self._name)
        if record and (record["status"] != "UP" or record.get("autostop", -1) >= 0):  # it may have stopped unseen
            while (record := await self._client.cluster(self._name, True)) and record["status"] == "AUTOSTOPPING":
                await wait.pause()
        if not (record and (hides_jobs(record) or record["status"] == "STOPPED")):
            return None
        self._client.log.info(
            "Cluster %s is %s. Starting it, to learn what has become of its jobs.", self._name, record["status"]
        )
        self.had_lost_nodes = bool(lost_node(record)) or record["status"] == "STOPPED"
        if lost_node(record):
            await asyncio.sleep(_RAY_NOTICES_WITHIN)
        # A start replaces the label, and the reaper goes by it.
        return await self._client.submit_cluster_start(self._name, Label(name, marks_of(record)))

    async def woken(self, request_id: str) -> None:
        with contextlib.suppress(NoSuchCluster):  # its jobs have gone with it
            await self._client.result(request_id, f"start cluster {self._name}")

    async def stop_when_idle(self) -> None:
        # In the launch, an autostop would rule out Kubernetes, and be taken where it cannot work, as on AWS spot.
        record = None if self.are_own else await self._client.cluster(self._name)
        if not record or STOPS_WHEN_IDLE not in marks_of(record) or record["autostop"] >= 0:
            return
        try:
            await self._client.cluster_autostop(self._name, _IDLE_MINUTES)
            self._client.log.info(
                "Cluster %s stops after %d idle minutes, and keeps its disk.", self._name, _IDLE_MINUTES
            )
        except SkyRequestError as error:
            if error.kind != "NotSupportedError":
                raise
            self._client.log.warning(
                "Cluster %s cannot be stopped, so it keeps its files and bills until it is taken down. %s",
                *(self._name, TO_END_THE_BILL),
            )

    async def keep_for(self, minutes: int) -> bool:
        try:
            if self.are_own:
                await self._client.cluster_autostop(self._name, minutes, is_final=True)
        except SkyError as error:
            self._client.log.warning("Cluster %s is not kept, as it might never go. %s", self._name, error)
            return False
        return self.are_own

    async def release(self, key: str | None = None) -> bool:
        if not self.are_own:
            return False
        try:
            await self.take_down(key=key)
        except SkyError as error:
            self._client.log.warning("Cluster %s is left to its autodown, or to the reaper. %s", self._name, error)
            return False
        return True

    async def take_down(self, purge: bool = False, key: str | None = None) -> None:
        """Take the cluster down. That ends its launches too, but not one of owner ``key`` that is still queued."""
        existed = await self._client.cluster_down(self._name, purge)
        requests = await self._client.in_flight(CLUSTER_LAUNCH) if key and not existed else []
        if queued := [request.request_id for request in requests if key and request.name.endswith(key)]:
            await self._client.cancel_requests(queued)
            existed = await self._client.cluster_down(self._name, purge)
        self._client.log.info("Cluster %s %s.", self._name, "has been taken down" if existed else "does not exist")
