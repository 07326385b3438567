"""The hook for SkyPilot's API server."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from airflow_sky.errors import SkyConfigError
from airflow_sky.hooks._base import SkyBaseHook
from airflow_sky.hooks.skylet import SkyletHook
from airflow_sky.provider_info import SKYPILOT_CONNECTION
from airflow_sky.runtime import arguments, settings

if TYPE_CHECKING:
    from airflow_sky.client.masking import Masker
    from airflow_sky.client.rest import RestClient
    from airflow_sky.client.retry import Log
    from airflow_sky.jobs.backends.base import BackendRef, JobBackend

__all__ = ["SkyHook"]

SpecSource = str | Mapping[str, Any] | list[Mapping[str, Any]]


class SkyHook(SkyBaseHook["RestClient"]):
    """Talks to a SkyPilot API server. Calls that are safe to repeat are retried for ``[skypilot] retry_timeout``.

    :param sky_conn_id: A connection of type ``skypilot``.
    :param user_id: Whom to act as. The user and the workspace default to the connection's.
    :param user_name: That user's name. Given alone, it decides the id.
    :param workspace: The SkyPilot workspace to act in.
    """

    default_conn_name = "skypilot_default"
    conn_type = "skypilot"
    hook_name = SKYPILOT_CONNECTION["hook-name"]
    _description = SKYPILOT_CONNECTION

    def __init__(
        self,
        sky_conn_id: str = default_conn_name,
        *,
        user_id: str | None = None,
        user_name: str | None = None,
        workspace: str | None = None,
    ) -> None:
        super().__init__(sky_conn_id)
        self.user_id = user_id
        self.user_name = user_name
        self.workspace = workspace

    def launch(
        self,
        *,
        yaml_file: str | os.PathLike[str] | None = None,
        spec: SpecSource | None = None,
        name: str | None = None,
        envs: Mapping[str, Any] | None = None,
        secrets: Mapping[str, str] | None = None,
        sky_resources: Mapping[str, Any] | None = None,
        sky_pool: str | None = None,
        base_dir: str | os.PathLike[str] | None = None,
    ) -> int:
        """Launch one managed job, and return its id without waiting for it.

        The job's name is ``name`` and a random suffix, by which it is found if a reply is lost.
        """
        import uuid

        from airflow_sky.jobs.backends.managed import ManagedBackend
        from airflow_sky.jobs.launch.launcher import Launcher
        from airflow_sky.jobs.launch.source import find_spec
        from airflow_sky.jobs.owner import Owner
        from airflow_sky.jobs.plan import LaunchPlan
        from airflow_sky.spec.load import Overrides

        overrides = Overrides(envs or {}, secrets or {}, sky_resources or {})
        job = find_spec(yaml_file, spec, overrides, self.log, base_dir=base_dir)
        owner = Owner(settings.deployment(), "", uuid.uuid4().hex, "", -1, time.time(), 0, 1, waited=False)

        async def launch(client: RestClient) -> int:
            launcher = Launcher(ManagedBackend(client), owner, client.retry_timeout)
            handle = await launcher.launch(LaunchPlan(job, name_prefix=name, pool=sky_pool))
            await launcher.cancel_surplus(handle)
            return handle.job_ids[0]

        return self.run_with_client(launch, job.secrets)

    def queue(
        self,
        job_ids: Sequence[int] | None = None,
        *,
        fields: Sequence[str] | None = None,
        name_match: str | None = None,
        pool_match: str | None = None,
        statuses: Sequence[str] | None = None,
        all_users: bool = True,
        page: int | None = None,
        limit: int | None = None,
    ) -> dict[str, Any]:
        """Read the managed job queue: ``jobs`` (a row for each stage, newest job first), ``total``, ``status_counts``.

        ``name_match`` and ``pool_match`` match substrings. ``limit`` counts jobs, and ``page`` starts at 1.
        """
        from airflow_sky.jobs.backends.rows import FIELDS

        if page is not None and limit is None:
            raise SkyConfigError("`page` needs a `limit`.")
        wanted = list(dict.fromkeys(["job_id", "task_id", "status", *(fields or (*FIELDS, "user_name"))]))
        filters = {
            "job_ids": None if job_ids is None else list(job_ids),
            "fields": wanted,
            "name_match": name_match,
            "pool_match": pool_match,
            "statuses": None if statuses is None else list(statuses),
            "page": page,
            "limit": limit,
        }
        result = self.run_with_client(lambda client: client.queue(all_users=all_users, wake=True, **filters))
        rows = [{key: row.get(key) for key in wanted} for row in result["jobs"]]  # before 0.14, the rest is filler
        return {"jobs": rows, "total": result.get("total"), "status_counts": result.get("status_counts")}

    def logs(
        self,
        job_id: int,
        *,
        follow: bool = False,
        stage: int | None = None,
        controller: bool = False,
        tail: int | None = None,
    ) -> Iterator[str]:
        """Yield the lines of a job's log, or of its controller's. The server holds the call until the job starts."""
        return self._lines(lambda it: it.logs(job_id, follow=follow, stage=stage, controller=controller, tail=tail))

    def events(self, job_id: int, *, limit: int | None = None) -> list[dict[str, Any]]:
        """A job's changes of status, newest first. Empty if the jobs controller is a separate cluster."""
        return self.run_with_client(lambda client: client.events(job_id, limit))

    def cancel(self, job_ids: int | Sequence[int], *, timeout: float = 300) -> None:
        """Cancel managed jobs, in whichever workspace they are, and wait until they have stopped."""
        from airflow_sky.jobs.backends.base import require_jobs
        from airflow_sky.jobs.backends.managed import ManagedBackend
        from airflow_sky.jobs.cancel import cancel_and_confirm

        ids = [job_ids] if isinstance(job_ids, int) else list(job_ids)

        async def cancel(client: RestClient) -> None:
            backend = ManagedBackend(client)
            await cancel_and_confirm(backend, await require_jobs(backend, ids), "as asked", timeout, strict=True)

        self.run_with_client(cancel)

    def pool_apply(
        self,
        sky_pool: str,
        *,
        yaml_file: str | os.PathLike[str] | None = None,
        spec: SpecSource | None = None,
        workers: int | None = None,
        update_mode: str = "rolling",
    ) -> None:
        """Create or update a pool, or resize it with ``workers`` alone. It returns before the workers are ready."""
        from airflow_sky.jobs.launch.source import find_spec
        from airflow_sky.jobs.pools import UPDATE_MODES, apply_pool
        from airflow_sky.spec.load import Overrides

        arguments.one_of("update_mode", update_mode, UPDATE_MODES)
        resize = yaml_file is None and spec is None
        pool = None if resize else find_spec(yaml_file, spec, Overrides(), self.log, pool=True)
        self.run_with_client(
            lambda client: apply_pool(client, sky_pool, pool, workers, update_mode), pool.secrets if pool else ()
        )

    def pool_status(self, sky_pool: str | None = None) -> list[dict[str, Any]]:
        """One pool or all of them, each with its workers under ``replica_info``. An unknown pool gives []."""
        return self.run_with_client(lambda client: client.pool_status(None if sky_pool is None else [sky_pool]))

    def pool_down(self, sky_pool: str, *, purge: bool = False) -> None:
        """Ask SkyPilot to take a pool down. It leaves a pool that has live jobs, so confirm with `pool_status`."""
        self.run_with_client(lambda client: client.pool_down(sky_pool, purge))

    @property
    def _identity(self) -> dict[str, str | None]:
        return {name: arguments.text(getattr(self, name)) for name in ("user_id", "user_name", "workspace")}

    async def _probe(self, client: RestClient) -> str:
        info = await client.info()
        await client.get("/api/status", "list requests", {"limit": 1})  # the health route lets anyone in
        return f"Connected to SkyPilot {info.version} as {info.user_name} ({info.user_id})."

    def create_client(self, log: Log, mask: Masker, connection: Any = None) -> RestClient:
        from airflow_sky.client.rest import RestClient
        from airflow_sky.hooks._connection import extras, identity_of, server_of

        connection = connection or self._connection()
        identity = identity_of(self._identity).over(identity_of(extras(connection)))
        server, timeout = server_of(connection), settings.retry_timeout()
        return RestClient(server, identity, log, mask, timeout, lambda: self._reread(server_of), self.sky_conn_id)

    def open_backend(self, ref: BackendRef, log: Log, mask: Masker) -> JobBackend:
        from airflow_sky.hooks._connection import extras
        from airflow_sky.jobs.backends.cluster import ClusterBackend
        from airflow_sky.jobs.backends.managed import ManagedBackend

        if ref.cluster and ref.managed:
            raise SkyConfigError("`cluster` asks for a cluster's own job, so it cannot go with managed=True.")
        connection = self._connection()
        client = self.create_client(log, mask, connection)
        if ref.cluster:
            return ClusterBackend(client, ref.cluster, ref.down)
        if controller := arguments.text(extras(connection).get("controller_conn_id")):
            from airflow_sky.jobs.backends.controller import FastStatusBackend  # it loads gRPC

            try:
                return FastStatusBackend(client, SkyletHook(controller).create_client(log, mask))
            except SkyConfigError as error:  # a job must stay within reach of its task
                log.warning("Status comes from the API server, as controller_conn_id cannot be used. %s", error)
        return ManagedBackend(client)

    def backend_ref(self, **options: Any) -> BackendRef:
        return super().backend_ref(**options | self._identity)

    @classmethod
    def from_ref(cls, ref: BackendRef) -> SkyHook:
        return cls(ref.conn_id, user_id=ref.user_id, user_name=ref.user_name, workspace=ref.workspace)
