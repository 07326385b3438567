"""Reaches the jobs and serve controllers: tells an idle one from one that is starting, and restarts a stopped one."""

from __future__ import annotations

from typing import Any

from airflow_sky.client.replies import ClusterNotUp, ControllerIdle, NoSuchCluster
from airflow_sky.client.retry import Refused
from airflow_sky.client.serve import JOBS_CONTROLLER, SERVE_CONTROLLER, Row
from airflow_sky.client.transport import Transport
from airflow_sky.errors import SkyAuthError

_IS_DOWN = object()


class MayNotWake(SkyAuthError):
    """The jobs controller is not up, and our user may not restart it."""


class ControllerClient(Transport):
    """Makes the requests that a controller answers. When it does not, its cluster's record says why."""

    async def controller(self, prefix: str = JOBS_CONTROLLER) -> Row | None:
        """Read the record of a controller, if that is a cluster of its own and our user may see it."""
        records = await self._clusters(cluster_names=[f"{prefix}*"])
        return max(records, key=lambda record: record.get("launched_at") or 0, default=None)

    async def _clusters(self, **filters: Any) -> list[Row]:
        body = {"all_users": True, "include_credentials": False, "include_handle": False}  # or it sends SSH keys
        records = list(await self.call("/status", body | filters, "list clusters") or [])
        for record in records:
            self._name_workspace(record)
        return records

    def _name_workspace(self, row: object) -> None:
        """Put the workspace's name in a row, unless we were given its id. From SkyPilot 0.14.3 a row has the id."""
        if isinstance(row, dict) and row.get("workspace_name") and row.get("workspace") != self.identity.workspace:
            row["workspace"] = row["workspace_name"]

    async def _call_controller(self, path: str, body: Row, what: str, prefix: str = JOBS_CONTROLLER) -> Any:
        """Make a request that a controller answers. The server has one error for idle and for starting."""

        async def attempt() -> Any:
            if (result := await self._call_if_up(path, body, what)) is not _IS_DOWN:
                return result
            record = await self.controller(prefix)
            if record and record["status"] != "STOPPED" and record.get("cluster_ever_up"):
                raise Refused(f"the {prefix.split('-')[1]} controller is {record['status']}, and does not answer yet")
            raise ControllerIdle("The jobs controller is not up. It stops when no job is live, until a launch.")

        return await self.retry(attempt, what)

    async def _queue_waking(self, path: str, body: Row, what: str) -> Any:
        """Read the queue, and restart a stopped controller. One that was never up has no rows, and is not awaited."""
        if (result := await self._call_if_up(path, body, what)) is not _IS_DOWN:
            return result
        record = await self.controller()
        if (not record or record.get("cluster_ever_up")) and await self._wake_controller():
            return await self._call_controller(path, body, what)
        return {"jobs": [], "total": 0, "status_counts": {}}

    async def _call_if_up(self, path: str, body: Row, what: str) -> Any:
        try:
            return await self.call(path, body, what)
        except ClusterNotUp:
            return _IS_DOWN

    async def _wake_controller(self) -> bool:
        """Restart a jobs controller that is not up, and say whether there is one.

        Only this request carries ``refresh``, which puts it in the server's queue of launches.
        """
        body = {"refresh": True, "limit": 1, "fields": ["job_id", "status"]}
        try:
            await self.call("/jobs/queue/v2", body, "restart the jobs controller")
        except NoSuchCluster:
            return False
        except ClusterNotUp:  # the server ignores a viewer's `refresh`
            raise MayNotWake(
                "The jobs controller is not up, and SkyPilot does not let a viewer restart it. Give the "
                "connection's user the role `user`, or turn off the controller's autostop."
            ) from None
        return True

    async def _wake_serve_controller(self) -> bool:
        """Restart a serve controller that is not up, and say whether there is one. It has no ``refresh``."""
        if not (record := await self.controller(SERVE_CONTROLLER)) or not record.get("cluster_ever_up"):
            return False
        self.log.info("The serve controller has stopped. It is restarted, since only it knows its services.")
        where = {"active_workspace": record.get("workspace") or "default"}
        body = {"cluster_name": record["name"], "override_skypilot_config": where}
        try:
            await self.call("/start", body, "restart the serve controller")
        except NoSuchCluster:
            return False
        return True
