"""The API server's routes for managed jobs, pools and clusters."""

from __future__ import annotations

import json
import os
import re
from collections.abc import AsyncGenerator, Sequence
from typing import Any

import yaml

from airflow_sky.client.retry import Unclear
from airflow_sky.client.transport import Transport
from airflow_sky.errors import SkyConfigError, SkyProtocolError, SkyRequestError

Row = dict[str, Any]

_BLOCK = 1 << 20
_LABEL = "airflow-sky "  # how a request's command starts, by which we know our own

# The rest of a pool's record holds its YAML, with secrets in clear, and pickled handles.
_POOL_KEYS = ("name", "status", "version", "target_num_replicas", "requested_resources_str")
_WORKER_KEYS = ("replica_id", "name", "status", "version", "used_by")


class RestClient(Transport):
    async def submit_launch(self, task: str, name: str, pool: str | None, blob_id: str | None, ranks: int) -> str:
        """Send a launch and return its request id. Raises `Unclear` rather than risk a second job."""
        body: Row = {
            "task": task,
            "name": None,
            "pool": pool,
            "entrypoint_command": _LABEL + name,
            "file_mounts_blob_id": blob_id,
        }
        body |= {"num_jobs": ranks} if ranks > 1 else {}
        return await self.submit("/jobs/launch", body, "launch the job", idempotent=False)

    async def launched(self, request_id: str) -> list[int]:
        result = await self.result(request_id, "launch the job")
        if not isinstance(result, dict) or not result.get("job_id"):
            raise Unclear("the launch ended without naming a job")
        return sorted(map(int, result["job_id"])) if isinstance(result["job_id"], list) else [int(result["job_id"])]

    async def launches_in_flight(self, kinds: Sequence[str] = ("sky.jobs.launch",)) -> list[str]:
        """The labels of our launches that the server has stored and not yet finished."""
        requests = await self.get("/api/status", "list requests")
        if not isinstance(requests, list):
            raise SkyProtocolError("SkyPilot's list of requests could not be read.")
        bodies = (json.loads(r.get("request_body") or "null") for r in requests if r.get("name") in kinds)
        labels = (str(body.get("entrypoint_command")) for body in bodies if isinstance(body, dict))
        return [label for label in labels if label.startswith(_LABEL)]

    async def queue(self, **filters: Any) -> dict[str, Any]:
        """One row for each stage of each job that matches, newest job first."""
        body = {key: value for key, value in filters.items() if value is not None}
        try:
            result = await self.call("/jobs/queue/v2", body, "read the job queue")
        except SkyRequestError as error:
            if error.kind == "ClusterDoesNotExist":  # `refresh` tried to restart a controller that never existed
                return {"jobs": [], "total": 0, "status_counts": {}}
            raise
        if not isinstance(result, dict) or not isinstance(result.get("jobs"), list):
            raise SkyProtocolError("SkyPilot's job queue could not be read.")
        return result

    async def cancel(self, job_ids: Sequence[int], workspace: str | None = None, wait: bool = True) -> None:
        """Ask for a cancel. SkyPilot reports success even for jobs that it skips, so only the queue confirms it."""
        if not job_ids:
            return
        body: dict[str, Any] = {"job_ids": list(job_ids)}
        if workspace:
            body["override_skypilot_config"] = {"active_workspace": workspace}
        if wait:
            await self.call("/jobs/cancel", body, "cancel the job")
        else:
            await self.submit("/jobs/cancel", body, "cancel the job", idempotent=True)

    def logs(
        self, job_id: int, *, follow: bool, stage: int | None = None, controller: bool = False, tail: int | None = None
    ) -> AsyncGenerator[str, None]:
        body = {"job_id": int(job_id), "follow": follow, "task": stage, "controller": controller, "tail": tail}
        return self.stream("/jobs/logs", body, "read the job's log")

    async def events(self, job_id: int, limit: int | None = None) -> list[Row]:
        return list(await self.call("/jobs/events", {"job_id": job_id, "limit": limit}, "read the job's events") or [])

    async def pool_apply(
        self, name: str, task: str | None, workers: int | None, mode: str, blob_id: str | None = None
    ) -> None:
        """Each apply makes a new version of the pool, so like a launch it is not repeated when its fate is unclear."""
        body = {"pool_name": name, "task": task, "workers": workers, "mode": mode, "file_mounts_blob_id": blob_id}
        what = f"apply pool {name}"
        await self.result(await self.submit("/jobs/pool_apply", body, what, idempotent=False), what)

    async def pool_status(self, names: Sequence[str] | None) -> list[Row]:
        return [_pool(record) for record in await self._pools(names)]

    async def pool_secrets(self, name: str) -> list[str]:
        """To mask a worker's log with."""
        found = (_pool_task(record).get("secrets") for record in await self._pools([name]))
        return [str(value) for secrets in found if isinstance(secrets, dict) for value in secrets.values() if value]

    def pool_logs(self, name: str, worker_id: int) -> AsyncGenerator[str, None]:
        body = {"pool_name": name, "target": "replica", "worker_id": worker_id, "follow": False}
        return self.stream("/jobs/pool_logs", body, "read the worker's log")

    async def _pools(self, names: Sequence[str] | None) -> list[Row]:
        try:
            pools = await self.call("/jobs/pool_status", {"pool_names": names and list(names)}, "read pool status")
        except SkyRequestError as error:
            if error.kind == "ClusterNotUpError":  # a controller does not stop while it has a pool
                return []
            raise
        return list(pools or [])

    async def pool_down(self, name: str, purge: bool) -> None:
        if not name or set(name) & set("*?["):
            raise SkyConfigError(f"{name!r} is not a pool's name. SkyPilot would take down every pool that it matches.")
        await self.call("/jobs/pool_down", {"pool_names": [name], "purge": purge}, f"take down pool {name}")

    async def has_blob(self, blob_id: str) -> bool:
        """Asking also keeps the server from deleting it for another hour."""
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
        """A cluster's jobs. Its job table goes with it, so one that is gone or stopped has none."""
        body = {"cluster_name": cluster, "all_users": all_users}
        try:
            return list(await self.call("/queue", body, f"read the jobs of cluster {cluster}") or [])
        except SkyRequestError as error:
            if error.kind == "ClusterDoesNotExist" or (error.kind == "ClusterNotUpError" and "STOPPED" in str(error)):
                return []
            raise

    async def submit_cluster_launch(self, task: str, name: str, cluster: str, blob_id: str | None) -> str:
        body = {
            "task": task,
            "cluster_name": cluster,
            "entrypoint_command": _LABEL + name,
            "file_mounts_blob_id": blob_id,
        }
        return await self.submit("/launch", body, f"launch on cluster {cluster}", idempotent=False)

    async def cluster_down(self, cluster: str, purge: bool) -> bool:
        """Whether there was one."""
        body = {"cluster_name": cluster, "purge": purge, "entrypoint_command": _LABEL + cluster}
        try:
            await self.call("/down", body, f"take down cluster {cluster}")
        except SkyRequestError as error:
            if error.kind == "ClusterDoesNotExist":
                return False
            raise
        return True

    async def clusters_launched_by_us(self) -> list[str]:
        body = {"all_users": True, "include_credentials": False, "include_handle": False}  # or it sends SSH keys
        return [
            cluster["name"]
            for cluster in await self.call("/status", body, "list clusters") or []
            if cluster.get("status") == "UP"
            and str(cluster.get("last_use")).startswith(_LABEL)
            and self.identity.workspace in (None, cluster.get("workspace"))
        ]

    async def cluster_cancel(self, cluster: str, job_ids: Sequence[int]) -> None:
        if job_ids:  # to the server, none means the latest job
            body = {"cluster_name": cluster, "job_ids": list(job_ids)}
            await self.submit("/cancel", body, "cancel the job", idempotent=True)

    def cluster_logs(self, cluster: str, job_id: int, *, follow: bool) -> AsyncGenerator[str, None]:
        body = {"cluster_name": cluster, "job_id": int(job_id), "follow": follow, "tail": 0}
        return self.stream("/logs", body, "read the job's log")


def _pool(record: Row) -> Row:
    task = _pool_task(record)
    mark = re.fullmatch(r"1-(\w+)", str((task.get("_metadata") or {}).get("airflow_sky_pool")))
    size = (task.get("service") or {}).get("pool") or task.get("pool")
    return _pick(record, _POOL_KEYS) | {
        "replica_info": [_pick(worker, _WORKER_KEYS) for worker in record.get("replica_info") or []],
        "spec_hash": mark and mark[1],
        "workers": size.get("workers") if isinstance(size, dict) else None,
    }


def _pool_task(record: Row) -> Row:
    try:
        task = yaml.safe_load(record.get("yaml_content") or "")
    except yaml.YAMLError:
        return {}
    return task if isinstance(task, dict) else {}


def _pick(record: Row, keys: Sequence[str]) -> Row:
    return {key: record.get(key) for key in keys}
