"""The hook for a skylet's two gRPC services."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

from airflow_sky.errors import SkyConfigError, SkyNotFoundError, SkyRequestError
from airflow_sky.hooks._base import SkyBaseHook
from airflow_sky.provider_info import SKYLET_CONNECTION
from airflow_sky.runtime import settings

if TYPE_CHECKING:
    from airflow_sky.client.masking import Masker
    from airflow_sky.client.retry import Log
    from airflow_sky.client.skylet import SkyletClient
    from airflow_sky.jobs.backends.base import BackendRef, JobBackend

__all__ = ["SkyletHook"]


class ManagedJobInfo(TypedDict, total=False):
    """A key that is left out or None is sent as unset, and "" as empty."""

    name: str
    workspace: str
    entrypoint: str
    pool: str | None
    user_id: str | None
    execution: str | None
    tasks: list[dict[str, Any]]


class SkyletHook(SkyBaseHook["SkyletClient"]):
    """Talks to the skylet on a cluster's head node, or on a jobs controller. There is a method for each of its calls.

    Calls have deadlines, and are retried for ``[skypilot] retry_timeout``. Those that add or queue a job are retried
    only if they cannot have arrived, and otherwise raise ``SkyUnavailableError``.

    :param sky_conn_id: A connection of type ``skylet``.
    """

    default_conn_name = "skylet_default"
    conn_type = "skylet"
    hook_name = SKYLET_CONNECTION["hook-name"]
    _description = SKYLET_CONNECTION

    def __init__(self, sky_conn_id: str = default_conn_name) -> None:
        super().__init__(sky_conn_id)

    # jobs.v1.JobsService: the cluster's own jobs

    def add_job(
        self, name: str, *, user_id: str = "airflow", resources: str = "", metadata: Mapping[str, Any] | None = None
    ) -> tuple[int, str]:
        """Insert an INIT job, and return its id and log folder. Queue it within a minute."""
        return self.run_with_client(lambda client: client.add_job(name, user_id, resources, metadata or {}))

    def queue_job(self, job_id: int, codegen: str, log_dir: str, *, managed_job: ManagedJobInfo | None = None) -> None:
        """Run Python source as the job. It must record its own status. Current skylets ignore ``managed_job``."""
        self.run_with_client(lambda client: client.queue_job(job_id, codegen, log_dir, managed_job))

    def update_status(self) -> None:
        """Mark FAILED_DRIVER the jobs whose program has died, or that were never queued."""
        self.run_with_client(lambda client: client.update_status())

    def get_job_queue(self, *, user_id: str | None = None, all_jobs: bool = True) -> list[dict[str, Any]]:
        """The jobs, newest first. Without ``all_jobs``, only those that are pending or running."""
        return self.run_with_client(lambda client: client.job_queue(user_id, all_jobs))

    def cancel_jobs(
        self, job_ids: Sequence[int] = (), *, cancel_all: bool = False, user_id: str | None = None
    ) -> list[int]:
        """Cancel these jobs, or with ``cancel_all`` those of one user or of all. Returns the ids that were live."""
        return self.run_with_client(lambda client: client.cancel_jobs(job_ids, cancel_all, user_id))

    def fail_all_in_progress_jobs(self) -> None:
        """Mark every unfinished job of every user as failed. Their processes are not stopped."""
        self.run_with_client(lambda client: client.fail_all())

    def tail_logs(self, job_id: int, *, follow: bool = False, tail: int = 0) -> Iterator[str]:
        """Yield the log's lines, or its last ``tail``. Following holds one of the skylet's few threads."""
        return self._lines(lambda client: client.tail_logs(job_id, follow=follow, tail=tail))

    def get_job_status(self, job_ids: Sequence[int]) -> dict[int, str | None]:
        """Each job's status, or None for an unknown id."""
        return self.run_with_client(lambda client: client.job_statuses(job_ids))

    def get_job_submitted_timestamp(self, job_id: int) -> float:
        """The protocol rounds this to 128 s. `get_job_queue` has exact times."""
        return self._timestamp(job_id, lambda client: client.submitted_timestamp(job_id))

    def get_job_ended_timestamp(self, job_id: int) -> float:
        """The protocol rounds this to 128 s. `get_job_queue` has exact times."""
        return self._timestamp(job_id, lambda client: client.ended_timestamp(job_id))

    def get_log_dirs_for_jobs(self, job_ids: Sequence[int]) -> dict[int, str]:
        return self.run_with_client(lambda client: client.log_dirs(job_ids))

    def get_job_exit_codes(self, job_id: int) -> list[int] | None:
        """Each node's code. A skylet keeps them for failed jobs only, so None does not mean success."""
        return self.run_with_client(lambda client: client.exit_codes(job_id))

    def set_job_info_without_job_id(
        self,
        name: str,
        *,
        workspace: str = "default",
        user_id: str | None = None,
        sky_pool: str | None = None,
        pool_hash: str | None = None,
        entrypoint: str = "",
        task_names: Sequence[str] | None = None,
        resources: str = "",
        metadata: Mapping[str, str] | None = None,
        num_jobs: int = 1,
    ) -> list[int]:
        """Insert PENDING rows in the managed job table, and return their ids. Nothing will ever start them."""
        names = list(task_names or [name])
        fields = {
            **{"name": name, "workspace": workspace, "user_hash": user_id, "pool": sky_pool, "pool_hash": pool_hash},
            **{"entrypoint": entrypoint, "resources_str": resources, "execution": "serial", "num_jobs": num_jobs},
            "task_ids": list(range(len(names))),
            "task_names": names,
            "metadata_jsons": [json.dumps(dict(metadata or {}))] * len(names),
            "is_primary_in_job_groups": [False] * num_jobs,
        }
        return self.run_with_client(lambda client: client.insert_managed_jobs(**fields))

    # managed_jobs.v1.ManagedJobsService: of use on a jobs controller

    def get_version(self) -> str:
        """The skylet's own version number, such as "42"."""
        return self.run_with_client(lambda client: client.version())

    def get_job_table(
        self,
        job_ids: Sequence[int] | None = None,
        *,
        fields: Sequence[str] | None = None,
        name_match: str | None = None,
        pool_match: str | None = None,
        workspace_match: str | None = None,
        user_ids: Sequence[str] | None = None,
        statuses: Sequence[str] | None = None,
        skip_finished: bool = False,
        page: int | None = None,
        limit: int | None = None,
    ) -> dict[str, Any]:
        """The managed jobs of all users and workspaces, in the shape of ``SkyHook.queue``. Unset values are None."""
        if page is not None and limit is None:
            raise SkyConfigError("`page` needs a `limit`.")
        lists = {"job_ids": job_ids, "user_hashes": user_ids, "statuses": statuses}
        filters: dict[str, Any] = {
            **{name: list(values) for name, values in lists.items() if values is not None},
            **{"name_match": name_match, "pool_match": pool_match, "workspace_match": workspace_match},
            **{"skip_finished": skip_finished, "page": page, "limit": limit},
            "fields": fields and list(dict.fromkeys(["job_id", "task_id", "status", *fields])),
        }
        return self.run_with_client(lambda client: client.job_table(**filters))

    def get_all_job_ids_by_name(self, name: str) -> list[int]:
        """The managed jobs with exactly this name, newest first."""
        return self.run_with_client(lambda client: client.job_ids_by_name(name))

    def cancel_managed_jobs(
        self,
        job_ids: Sequence[int] | None = None,
        *,
        job_name: str | None = None,
        sky_pool: str | None = None,
        all_users: bool = False,
        workspace: str = "default",
    ) -> str:
        """Ask for a cancel in one workspace, by exactly one criterion. The reply is prose: confirm in the table."""
        criteria: dict[str, Any] = {"job_name": job_name or None, "pool_name": sky_pool or None}
        criteria |= {"job_ids": job_ids, "all_users": all_users or None}
        if sum(value is not None for value in criteria.values()) != 1:
            raise SkyConfigError("Give exactly one of job_ids, job_name, sky_pool and all_users.")
        return self.run_with_client(lambda client: client.cancel_managed_jobs(workspace, **criteria))

    def stream_logs(
        self, job_id: int, *, follow: bool = False, controller: bool = False, tail: int | None = None
    ) -> Iterator[str]:
        """Yield a managed job's log. No skylet up to SkyPilot 0.14.1 implements this: use ``SkyHook.logs``."""
        return self._lines(lambda client: client.managed_logs(job_id, follow=follow, controller=controller, tail=tail))

    def _timestamp(self, job_id: int, call: Callable[[SkyletClient], Any]) -> float:
        try:
            return float(self.run_with_client(call))
        except SkyRequestError as error:
            if "no reason given" in str(error):  # how the skylet's NOT_FOUND arrives
                raise SkyNotFoundError(f"The skylet has no such time for job {job_id}.") from None
            raise

    async def _probe(self, client: SkyletClient) -> str:
        version = await client.version()
        return f"Connected to {client} (version {version})."

    def create_client(self, log: Log, mask: Masker, connection: Any = None) -> SkyletClient:
        from airflow_sky.client.skylet import SkyletClient
        from airflow_sky.hooks._skylet_connection import route_of

        address, tunnel = route_of(connection or self._connection())
        return SkyletClient(address, log, mask, settings.retry_timeout(), tunnel, lambda: self._reread(route_of))

    def open_backend(self, ref: BackendRef, log: Log, mask: Masker) -> JobBackend:
        from airflow_sky.jobs.backends.controller import ControllerBackend
        from airflow_sky.jobs.backends.skylet import SkyletBackend

        if ref.cluster:
            raise SkyConfigError(f"Connection {ref.conn_id!r} leads to one cluster's skylet, so leave out `cluster`.")
        client = self.create_client(log, mask)
        return ControllerBackend(client, ref.workspace) if ref.managed else SkyletBackend(client)
