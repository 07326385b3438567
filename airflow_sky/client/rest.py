"""The API server's routes for managed jobs, pools, services and clusters."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import re
from collections.abc import AsyncGenerator, Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from airflow_sky.client.controllers import ControllerClient
from airflow_sky.client.label import Label
from airflow_sky.client.replies import ClusterNotUp, ClusterStopped, ControllerIdle, NoSuchCluster, RequestLost, refusal
from airflow_sky.client.retry import OutcomeUnknown
from airflow_sky.client.serve import (
    JOBS_CONTROLLER,
    POOL,
    SERVE_CONTROLLER,
    SERVICE,
    Kind,
    definition_in,
    pick,
    read_record,
    secrets_in,
)
from airflow_sky.client.transport import QUEUED
from airflow_sky.errors import SkyConfigError, SkyProtocolError, SkyRequestError

Row = dict[str, Any]

# What the server calls the requests that we look for again.
JOB_LAUNCH = "sky.jobs.launch"
CLUSTER_LAUNCH, CLUSTER_EXEC, CLUSTER_START, CLUSTER_DOWN = "sky.launch", "sky.exec", "sky.start", "sky.down"
_JOB_CANCEL, _CLUSTER_CANCEL = "sky.jobs.cancel", "sky.cancel"
_LATEST_REQUESTS = 1000

_BLOCK = 1 << 20
_SEVERAL_EVENT_TYPES = 56  # the API version of SkyPilot 0.13.0

_COST_KEYS = (  # the rest of a row holds the task, and a pickle
    *("name", "usage_intervals", "duration", "total_cost", "resources_str", "user_hash", "user_name"),
    *("last_event", "last_creation_command", "cloud", "region", "status", "cluster_hash"),
)
_REPLICAS = {  # how the task of a worker or a replica shows in that report
    POOL.noun: re.compile(r"(?m)^(?:service:\n(?: .*\n)*?  )?pool:(?! false)"),
    SERVICE.noun: re.compile(r"(?m)^service:"),
}


class Request(NamedTuple):
    """A request of ours that the server has stored and not yet finished."""

    request_id: str
    name: str  # its label's
    values: Mapping[str, str]  # likewise


class RestClient(ControllerClient):
    """The API server's client. Where an error can mean either "none" or "cannot tell", it finds out which."""

    async def submit_launch(
        self, task: str, label: Label, pool: str | None, blob_id: str | None, ranks: int, config: Row | None = None
    ) -> str:
        """Send a launch and return its request id. Raises `OutcomeUnknown` rather than risk a second job."""
        body = self._launch_body(task, label, blob_id, config) | {"name": None, "pool": pool}
        body |= {"num_jobs": ranks} if ranks > 1 else {}
        return await self.submit("/jobs/launch", body, "launch the job", idempotent=False)

    async def validate(self, task: str, config: Row | None = None) -> str | None:
        """Return why the server would refuse a task, by its schema, its admin policy and its volumes."""
        body = {"dag": task, "request_options": None, **self._with_config(config)}
        response = await self.post("/validate", body, "validate the task")
        return None if response.status_code == 200 else refusal(response, self.mask)

    async def check_feasible(self, task: str, config: Row) -> None:
        """Raise if no cloud of the server offers what a task asks for. That says nothing of today's capacity."""
        body = {"dag": task, "request_options": None, **self._with_config(config)}
        await self.call("/optimize", body, "find resources for the task")

    async def launched(self, request_id: str) -> list[int]:
        """Wait for a launch request, and return the ids of its jobs."""
        result = await self.result(request_id, "launch the job")
        if not isinstance(result, dict) or not result.get("job_id"):
            raise OutcomeUnknown("the launch ended without naming a job")
        return sorted(map(int, result["job_id"])) if isinstance(result["job_id"], list) else [int(result["job_id"])]

    async def in_flight(self, *kinds: str) -> list[Request]:
        """List our active requests of these kinds."""
        found = []
        for request in await self._requests():
            if request.get("name") in kinds and (label := Label.parse(_body(request).get("entrypoint_command"))):
                found.append(Request(request["request_id"], label.name, label.values))
        return found

    async def requests_on(self, clusters: Collection[str], kind: str) -> dict[str, str]:
        """List the active requests of a kind on these clusters, whoever has sent them: each one's cluster, by id."""
        requests = (it for it in await self._requests() if it.get("name") == kind)
        return {it["request_id"]: it["cluster_name"] for it in requests if it.get("cluster_name") in clusters}

    async def await_requests(self, kinds: Sequence[str], is_meant: Callable[[str], bool], what: str) -> None:
        """Wait until no request of ours is active whose name ``is_meant``. How each one ends is only logged."""
        if (await self.info()).acts_as and self.impersonates:  # a try from before `impersonate` may have sent one
            await self.as_caller().await_requests(kinds, is_meant, what)
        while requests := [request for request in await self.in_flight(*kinds) if is_meant(request.name)]:
            self.log.info("Waiting for a request to %s that SkyPilot is still working on.", what)
            try:
                await self.result(requests[0].request_id, what)
            except (RequestLost, SkyRequestError, SkyConfigError) as error:
                self.log.warning("That request has not succeeded: %s", error)
                await asyncio.sleep(1)

    async def recently_cancelled(self) -> set[int]:
        """List the managed jobs that the server's latest requests have cancelled. That takes up to 15 s to show."""
        latest = {"all_status": True, "limit": _LATEST_REQUESTS, "fields": ["request_id", "name", "status"]}
        requests = [it for it in await self._requests(latest) if it.get("name") == _JOB_CANCEL]
        ids = [it["request_id"] for it in requests if it.get("status") not in ("FAILED", "CANCELLED")]
        batches = [await self._requests({"request_ids": ids[at : at + 50]}) for at in range(0, len(ids), 50)]
        return {job_id for batch in batches for request in batch for job_id in _body(request).get("job_ids") or ()}

    async def being_cancelled_on(self, cluster: str) -> set[int]:
        """List a cluster's jobs for which a cancel is in flight. It shows by the time that its request ends."""
        bodies = (_body(request) for request in await self._requests() if request.get("name") == _CLUSTER_CANCEL)
        return {job_id for it in bodies if it.get("cluster_name") == cluster for job_id in it.get("job_ids") or ()}

    async def _requests(self, filters: Row | None = None) -> list[Row]:
        requests = await self.get("/api/status", "list requests", filters)
        if not isinstance(requests, list):
            raise SkyProtocolError("SkyPilot's list of requests could not be read.")
        return requests

    async def cancel_requests(self, request_ids: Sequence[str]) -> None:
        if request_ids:  # to the server, none means all
            await self.call("/api/cancel", {"request_ids": list(request_ids)}, "withdraw the launch")

    async def withdraw(self, request_id: str) -> None:
        """Cancel a request unless a worker has it. One that is cut off half way can leave machines running."""
        if (await self.retry(lambda: self._request_record(request_id), "find the launch")).get("status") in QUEUED:
            await self.cancel_requests([request_id])

    async def queue(self, *, wake: bool, **filters: Any) -> dict[str, Any]:
        """Read one row for each stage of each job that matches, newest job first.

        A stopped jobs controller is restarted if ``wake``, and otherwise raises `ControllerIdle`.
        """
        body, what = {key: value for key, value in filters.items() if value is not None}, "read the job queue"
        result = await (self._queue_waking if wake else self._call_controller)("/jobs/queue/v2", body, what)
        if not isinstance(result, dict) or not isinstance(result.get("jobs"), list):
            raise SkyProtocolError("SkyPilot's job queue could not be read.")
        for row in result["jobs"]:
            self._name_workspace(row)
        return result

    async def cancel(self, job_ids: Sequence[int], workspace: str | None = None) -> None:
        """Ask for a cancel. SkyPilot reports success even for jobs that it skips, so only the queue confirms it."""
        if not job_ids:
            return
        body: dict[str, Any] = {"job_ids": list(job_ids)}
        if workspace:
            body["override_skypilot_config"] = {"active_workspace": workspace}
        with contextlib.suppress(ControllerIdle):
            await self._call_controller("/jobs/cancel", body, "cancel the job")

    async def logs(
        self, job_id: int, *, follow: bool, stage: int | None = None, controller: bool = False, tail: int | None = None
    ) -> AsyncGenerator[str, None]:
        """Yield a job's log, restarting the jobs controller that holds it if that has stopped."""
        body = {"job_id": int(job_id), "follow": follow, "task": stage, "controller": controller, "tail": tail}
        for woken in (False, True):
            try:
                async with contextlib.aclosing(self.stream("/jobs/logs", body, "read the job's log")) as chunks:
                    async for chunk in chunks:
                        yield chunk
                return
            except ClusterNotUp:
                if woken:
                    raise
            await self._wake_controller()

    async def events(self, job_id: int, limit: int | None = None, of_clusters: bool = False) -> list[Row]:
        """Read a managed job's events, newest first. With ``of_clusters``, those of its clusters are among them."""
        body = {"job_id": job_id, "limit": limit} | ({"include_cluster_events": True} if of_clusters else {})
        return list(await self.call("/jobs/events", body, "read the job's events") or [])

    async def pool_apply(
        self,
        name: str,
        task: str | None,
        workers: int | None,
        mode: str,
        blob_id: str | None = None,
        config: Row | None = None,
    ) -> None:
        """Apply a pool, and wait for the request.

        Each apply makes a new version of the pool, so like a launch it is not repeated when its outcome is unknown.
        """
        body = self._launch_body(task, Label(name), blob_id, config)
        body |= {"pool_name": name, "workers": workers, "mode": mode}
        what = f"apply pool {name}"
        await self.result(await self.submit("/jobs/pool_apply", body, what, idempotent=False), what)

    async def service_apply(self, name: str, task: str, mode: str | None, blob_id: str | None, config: Row) -> None:
        """Create a service, or with a ``mode`` update it, and wait for the request, as `pool_apply` does."""
        body = self._launch_body(task, Label(name), blob_id, config)
        body |= {"service_name": name} | ({"mode": mode} if mode else {})
        route, what = "/serve/update" if mode else "/serve/up", f"apply service {name}"
        await self.result(await self.submit(route, body, what, idempotent=False), what)

    async def serve_status(self, kind: Kind, names: Sequence[str] | None, wake: bool = False) -> dict[str, Row]:
        """Read the records of those of these pools or services that exist, or of all, by name.

        A controller that has one does not stop by itself, but its cloud can stop it. ``wake`` restarts it to be sure.
        """
        return {raw["name"]: read_record(kind, raw) for raw in await self._served(kind, names, wake)}

    async def pool_status(self, names: Sequence[str] | None) -> list[Row]:
        return list((await self.serve_status(POOL, names)).values())

    async def serve_secrets(self, kind: Kind, name: str, version: int) -> list[str] | None:
        """Read the values of a version's secrets, to mask them in a log. SkyPilot shows only the latest version's."""
        found = (raw for raw in await self._served(kind, [name]) if (raw["name"], raw["version"]) == (name, version))
        return next(map(secrets_in, found), None)

    async def serve_definition(self, kind: Kind, name: str) -> Row:
        """Read the task of the latest version, with its secrets. It is empty if it cannot be had."""
        return next((definition_in(raw) for raw in await self._served(kind, [name]) if raw["name"] == name), {})

    def replica_logs(self, kind: Kind, name: str, replica_id: int) -> AsyncGenerator[str, None]:
        body = {f"{kind.noun}_name": name, "target": "replica", f"{kind.replica}_id": replica_id, "follow": False}
        return self.stream(f"{kind.route}logs", body, f"read the {kind.replica}'s log")

    async def terminate_replica(self, service: str, replica_id: int, purge: bool) -> None:
        body = {"service_name": service, "replica_id": replica_id, "purge": purge}
        await self.call("/serve/terminate-replica", body, f"take replica {replica_id} down")

    async def serve_down(self, kind: Kind, pattern: str, purge: bool) -> None:
        """Ask for a down of the pools or services that match. Only their status confirms it."""
        body = {f"{kind.noun}_names": [pattern], "purge": purge}
        await self.call(f"{kind.route}down", body, f"take down {kind.noun} {pattern}")

    async def _served(self, kind: Kind, names: Sequence[str] | None, wake: bool = False) -> list[Row]:
        body, what = {f"{kind.noun}_names": names and list(names)}, f"read {kind.noun} status"
        try:
            return list(await self._call_controller(f"{kind.route}status", body, what, kind.controller) or [])
        except ControllerIdle:
            restart = self._wake_controller if kind is POOL else self._wake_serve_controller
            return await self._served(kind, names) if wake and await restart() else []

    async def has_blob(self, blob_id: str) -> bool:
        """Return whether the server has an upload. Asking also keeps the server from deleting it for another hour."""
        params = {"user_hash": (await self.info()).user_id, "blob_id": blob_id}
        reply = await self.get("/upload_v2/blob", "look for an earlier upload", params)
        return isinstance(reply, dict) and reply.get("exists") is True

    async def upload_chunk(self, blob_id: str, index: int, count: int, file: int, span: range) -> bool:
        """Send part of an open file, and say whether the server now has the whole upload."""

        async def body() -> AsyncGenerator[bytes, None]:
            for offset in span[::_BLOCK]:
                yield os.pread(file, min(_BLOCK, span.stop - offset), offset)

        user = (await self.info()).user_id
        params = {"user_hash": user, "upload_id": blob_id, "chunk_index": index, "total_chunks": count}
        reply = await self.send_bytes("/upload_v2", params, body, len(span), f"upload part {index + 1} of {count}")
        return isinstance(reply, dict) and reply.get("status") == "completed"

    async def cluster_queue(self, cluster: str, all_users: bool) -> list[Row]:
        """List a cluster's jobs. Its job table goes with it, so one that is gone or stopped has none."""
        body = {"cluster_name": cluster, "all_users": all_users}
        try:
            return list(await self.call("/queue", body, f"read the jobs of cluster {cluster}") or [])
        except (NoSuchCluster, ClusterStopped):
            return []

    async def submit_cluster_launch(
        self, task: str, label: Label, cluster: str, blob_id: str | None, config: Row | None = None
    ) -> str:
        """Send a launch on a cluster, and return its request id. Raises `OutcomeUnknown` as `submit_launch` does."""
        body = self._launch_body(task, label, blob_id, config) | {"cluster_name": cluster}
        return await self.submit("/launch", body, f"launch on cluster {cluster}", idempotent=False)

    async def submit_cluster_start(self, cluster: str, label: Label) -> str:
        body = {"cluster_name": cluster, "entrypoint_command": str(label)}
        return await self.submit("/start", body, f"start cluster {cluster}", idempotent=True)

    async def cluster_autostop(self, cluster: str, idle_minutes: int, is_final: bool = False) -> None:
        """Have a cluster stop when it has been idle. If that ``is_final``, it goes then, whatever runs on it."""
        body = {"cluster_name": cluster, "idle_minutes": idle_minutes, "down": is_final}
        body |= {"wait_for": "none"} if is_final else {}
        await self.call("/autostop", body, f"set the autostop of cluster {cluster}")

    async def cluster_down(self, cluster: str, purge: bool) -> bool:
        """Take a cluster down, and say whether there was one. A second down would break the lock of the first."""
        body = {"cluster_name": cluster, "purge": purge, "entrypoint_command": str(Label(cluster))}
        what = f"take down cluster {cluster}"

        async def attempt() -> None:
            await self.await_requests([CLUSTER_DOWN], cluster.__eq__, what)
            await self.result(await self.submit("/down", body, what, idempotent=False), what)

        try:
            await self.retry(attempt, what)
        except NoSuchCluster:
            return False
        return True

    async def cluster(self, name: str, refresh: bool = False) -> Row | None:
        """Read a cluster's record. With ``refresh``, the server asks the cloud and the cluster first."""
        records = await self._clusters(cluster_names=[name], refresh="FORCE" if refresh else "NONE")
        return next((record for record in records if record["name"] == name), None)

    async def clusters_launched_by_us(self) -> list[Row]:
        """List the clusters, not stopped, on which the last launch was ours. A controller is SkyPilot's own."""
        return [
            cluster
            for cluster in await self._clusters()
            if cluster.get("status") in ("UP", "INIT")
            and Label.parse(cluster.get("last_use"))
            and not cluster["name"].startswith((JOBS_CONTROLLER, SERVE_CONTROLLER))
            and self.identity.workspace in (None, cluster.get("workspace"))
        ]

    async def cluster_cancel(self, cluster: str, job_ids: Sequence[int]) -> None:
        if not job_ids:  # to the server, none means the latest job
            return
        with contextlib.suppress(NoSuchCluster, ClusterStopped):
            await self.call("/cancel", {"cluster_name": cluster, "job_ids": list(job_ids)}, "cancel the job")

    def cluster_logs(self, cluster: str, job_id: int, *, follow: bool, tail: int = 0) -> AsyncGenerator[str, None]:
        body = {"cluster_name": cluster, "job_id": int(job_id), "follow": follow, "tail": tail}
        return self.stream("/logs", body, "read the job's log")

    async def cost_report(self, days: int, names: Collection[str] | None) -> list[Row]:
        """Read the uptime and cost of the clusters with these names, or of all. An older server always sends all."""
        if names is not None and not names:
            return []
        body = {"days": days, "cluster_names": names and sorted(names)}
        rows = await self.call("/cost_report", body, "read the cost report") or []
        return [_cost_row(row) for row in rows if names is None or row.get("name") in names]

    async def cluster_events(self, cluster_hash: str) -> list[Row]:
        """Read the changes of a cluster's status, and the progress of its launch. They outlast the cluster."""
        has_progress = (await self.info()).api_version >= _SEVERAL_EVENT_TYPES
        kinds = "STATUS_CHANGE,LAUNCH_PROGRESS" if has_progress else "STATUS_CHANGE"
        body = {"cluster_hash": cluster_hash, "event_type": kinds, "include_timestamps": True}
        return list(await self.call("/cluster_events", body, "read the cluster's events") or [])

    async def enabled_clouds(self) -> list[str]:
        """List the clouds that our workspace can use, in lower case."""
        what, params = "list its clouds", {"workspace": self.identity.workspace} if self.identity.workspace else {}

        async def attempt() -> Any:  # a stored request like any other, but for its method
            return await self.result(await self._store("GET", "/enabled_clouds", params=params), what)

        await self.info()
        return [str(cloud).lower() for cloud in await self.retry(attempt, what) or []]

    async def offers(self, accelerators: Collection[str], clouds: Sequence[str]) -> list[list[Any]]:
        """Read the rows of these clouds' catalogues for these accelerators, in each region."""
        pattern = "|".join(f"^{re.escape(name)}$" for name in sorted(accelerators))
        body = {"name_filter": pattern, "clouds": clouds, "gpus_only": False, "case_sensitive": False}
        found = await self.call("/list_accelerators", body | {"all_regions": True}, "read its catalogue") or {}
        return [row for rows in found.values() for row in rows]

    def _launch_body(self, task: str | None, label: Label, blob_id: str | None, config: Row | None) -> Row:
        """Return what is the same in each request that starts machines for a task."""
        body = {"task": task, "entrypoint_command": str(label), "file_mounts_blob_id": blob_id}
        return body | self._with_config(config)


def _cost_row(row: Row) -> Row:
    task = row.get("last_creation_yaml") or ""
    return pick(row, *_COST_KEYS) | {"replica_of": next((it for it in _REPLICAS if _REPLICAS[it].search(task)), None)}


def _body(request: Row) -> Row:
    """Return a request's body. It is empty for another user's request, where the server sends null."""
    body = json.loads(request.get("request_body") or "null")
    return body if isinstance(body, dict) else {}
