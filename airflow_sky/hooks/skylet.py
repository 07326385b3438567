"""The hook for a skylet's two gRPC services."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

from airflow_sky.errors import SkyConfigError, SkyNotFoundError, SkyRequestError
from airflow_sky.hooks._base import SkyBaseHook
from airflow_sky.provider_info import SKYLET_CONNECTION

if TYPE_CHECKING:
    from airflow_sky.client.masking import Masker
    from airflow_sky.client.skylet import SkyletClient

__all__ = ["SkyletHook"]


class ManagedJobInfo(TypedDict, total=False):
    """Describes a managed job to `queue_job`. A key that is left out or None is sent as unset, and "" as empty."""

    name: str
    workspace: str
    entrypoint: str
    pool: str | None
    user_id: str | None
    execution: str | None
    tasks: list[dict[str, Any]]


class SkyletHook(SkyBaseHook["SkyletClient"]):
    """Calls the gRPC services of the skylet on a cluster's head node, or on a jobs controller.

    There is one method for each call. A call has a deadline, and is retried for ``[skypilot] retry_timeout`` if that
    is safe. Besides the errors that each method names, any of them raises `SkyConfigError` for a wrong connection,
    `SkyUnavailableError` if the skylet cannot be reached in that time, `SkyVersionError` if it lacks the call, and
    `SkyRequestError` for a call that fails there.

    .. code-block:: python

        SkyletHook("gpu_box")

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
        """Add a job with the status INIT to the cluster's table. Queue it within a minute, with `queue_job`.

        :param name: The job's name, of letters, digits, ``.``, ``_`` and ``-``.
        :param user_id: The user under whom the job is filed.
        :param resources: The text that the job queue shows as the job's resources.
        :param metadata: JSON values to store with the job.
        :return: The job's id, and the folder for its log.
        :raises SkyConfigError: If the name has another character.
        :raises SkyUnavailableError: If the skylet cannot be reached, or does not answer. A call that may have
            arrived is not sent again.
        """
        return self._call(lambda client: client.add_job(name, user_id, resources, metadata or {}))

    def queue_job(self, job_id: int, codegen: str, log_dir: str, *, managed_job: ManagedJobInfo | None = None) -> None:
        """Run Python source as a job that has been added. The source must record the job's status itself.

        :param job_id: The id that `add_job` has returned.
        :param codegen: The program's source.
        :param log_dir: The folder that `add_job` has returned.
        :param managed_job: The managed job that this job belongs to. Current skylets ignore it.
        :raises SkyConfigError: If the source is over 4 MB.
        :raises SkyUnavailableError: If the skylet cannot be reached, or does not answer. A call that may have
            arrived is not sent again.
        """
        self._call(lambda client: client.queue_job(job_id, codegen, log_dir, managed_job))

    def update_status(self) -> None:
        """Set to FAILED_DRIVER the jobs whose program has died, or that were never queued."""
        self._call(lambda client: client.update_status())

    def get_job_queue(self, *, user_id: str | None = None, all_jobs: bool = True) -> list[dict[str, Any]]:
        """List the cluster's jobs.

        :param user_id: Only this user's jobs.
        :param all_jobs: If False, only the jobs that are pending or running.
        :return: One dict for each job, newest first.
        """
        return self._call(lambda client: client.job_queue(user_id, all_jobs))

    def cancel_jobs(
        self, job_ids: Sequence[int] = (), *, cancel_all: bool = False, user_id: str | None = None
    ) -> list[int]:
        """Cancel jobs of the cluster.

        :param job_ids: The jobs to cancel.
        :param cancel_all: Also cancel every unfinished job.
        :param user_id: With ``cancel_all``, only this user's jobs.
        :return: The ids of the jobs that were live.
        """
        return self._call(lambda client: client.cancel_jobs(job_ids, cancel_all, user_id))

    def fail_all_in_progress_jobs(self) -> None:
        """Mark every unfinished job of every user as failed. Their processes are not stopped."""
        self._call(lambda client: client.fail_all())

    def tail_logs(self, job_id: int, *, follow: bool = False, tail: int = 0) -> Iterator[str]:
        """Read the log of one of the cluster's jobs.

        :param job_id: The job's id.
        :param follow: Go on until the job ends. This holds one of the skylet's few threads.
        :param tail: Only this many of the last lines. 0 means all.
        :return: An iterator over the lines that are not blank, without colour codes.
        :raises SkyUnavailableError: If the skylet cannot be reached, or the log breaks off.
        """
        return self._lines(lambda client: client.tail_logs(job_id, follow=follow, tail=tail))

    def get_job_status(self, job_ids: Sequence[int]) -> dict[int, str | None]:
        """Read the statuses of the cluster's jobs.

        :param job_ids: The jobs' ids.
        :return: The status for each id, or None for an unknown one.
        """
        return self._call(lambda client: client.job_statuses(job_ids))

    def get_job_submitted_timestamp(self, job_id: int) -> float:
        """Read when a job was submitted. The protocol rounds this to 128 s, and `get_job_queue` has the exact time.

        :param job_id: The job's id.
        :return: Seconds since the epoch.
        :raises SkyNotFoundError: If the skylet has no such time for the job.
        """
        return self._timestamp(job_id, lambda client: client.submitted_timestamp(job_id))

    def get_job_ended_timestamp(self, job_id: int) -> float:
        """Read when a job ended. The protocol rounds this to 128 s, and `get_job_queue` has the exact time.

        :param job_id: The job's id.
        :return: Seconds since the epoch.
        :raises SkyNotFoundError: If the skylet has no such time for the job.
        """
        return self._timestamp(job_id, lambda client: client.ended_timestamp(job_id))

    def get_log_dirs_for_jobs(self, job_ids: Sequence[int]) -> dict[int, str]:
        """Find the folders that hold jobs' logs on the head node.

        :param job_ids: The jobs' ids.
        :return: The folder for each id that exists.
        """
        return self._call(lambda client: client.log_dirs(job_ids))

    def get_job_exit_codes(self, job_id: int) -> list[int] | None:
        """Read the exit codes of a job that has failed.

        :param job_id: The job's id.
        :return: One code for each node, or None. A skylet keeps codes only for failed jobs, so None does not mean
            success.
        """
        return self._call(lambda client: client.exit_codes(job_id))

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
        """Add PENDING rows to the managed job table. Nothing will ever start them.

        :param name: The job's name.
        :param workspace: The job's workspace.
        :param user_id: The user under whom the job is filed.
        :param sky_pool: The name of the job's pool.
        :param pool_hash: The hash by which SkyPilot knows that pool.
        :param entrypoint: The command line that the job queue shows for the job.
        :param task_names: One name for each stage. The default is one stage, with the job's name.
        :param resources: The text that the job queue shows as the job's resources.
        :param metadata: Text values to store with every stage.
        :param num_jobs: How many such jobs to add.
        :return: The jobs' ids.
        :raises SkyUnavailableError: If the skylet cannot be reached, or does not answer. A call that may have
            arrived is not sent again.
        """
        names = list(task_names or [name])
        fields = {
            **{"name": name, "workspace": workspace, "user_hash": user_id, "pool": sky_pool, "pool_hash": pool_hash},
            **{"entrypoint": entrypoint, "resources_str": resources, "execution": "serial", "num_jobs": num_jobs},
            "task_ids": list(range(len(names))),
            "task_names": names,
            "metadata_jsons": [json.dumps(dict(metadata or {}))] * len(names),
            "is_primary_in_job_groups": [False] * num_jobs,
        }
        return self._call(lambda client: client.insert_managed_jobs(**fields))

    # managed_jobs.v1.ManagedJobsService: of use on a jobs controller

    def get_version(self) -> str:
        """Read the skylet's own version.

        :return: A number as text, such as ``"42"``.
        """
        return self._call(lambda client: client.version())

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
        """Read the managed jobs of all users and workspaces.

        :param job_ids: Only these jobs.
        :param fields: The keys that each row has, besides ``job_id``, ``task_id`` and ``status``. The default is all.
        :param name_match: Only jobs whose name contains this text.
        :param pool_match: Only jobs whose pool's name contains this text.
        :param workspace_match: Only jobs whose workspace's name contains this text.
        :param user_ids: Only these users' jobs.
        :param statuses: Only jobs in these statuses.
        :param skip_finished: Leave out the jobs that have ended.
        :param page: Which page to return, from 1. It needs ``limit``.
        :param limit: The number of jobs on a page.
        :return: A dict in the shape of `SkyHook.queue`. A value that is not set is None.
        :raises SkyConfigError: If ``page`` is given without ``limit``.
        """
        if page is not None and limit is None:
            raise SkyConfigError("`page` needs a `limit`.")
        lists = {"job_ids": job_ids, "user_hashes": user_ids, "statuses": statuses}
        filters: dict[str, Any] = {
            **{name: list(values) for name, values in lists.items() if values is not None},
            **{"name_match": name_match, "pool_match": pool_match, "workspace_match": workspace_match},
            **{"skip_finished": skip_finished, "page": page, "limit": limit},
            "fields": fields and list(dict.fromkeys(["job_id", "task_id", "status", *fields])),
        }
        return self._call(lambda client: client.job_table(**filters))

    def get_all_job_ids_by_name(self, name: str) -> list[int]:
        """Find managed jobs by their exact name.

        :param name: The name.
        :return: The jobs' ids, newest first.
        """
        return self._call(lambda client: client.job_ids_by_name(name))

    def cancel_managed_jobs(
        self,
        job_ids: Sequence[int] | None = None,
        *,
        job_name: str | None = None,
        sky_pool: str | None = None,
        all_users: bool = False,
        workspace: str = "default",
    ) -> str:
        """Ask for managed jobs of one workspace to be cancelled. Confirm the effect with `get_job_table`.

        :param job_ids: These jobs.
        :param job_name: The live job with this name.
        :param sky_pool: The jobs on this pool.
        :param all_users: The jobs of every user.
        :param workspace: The workspace in which the jobs are.
        :return: The skylet's message, which is written for a person.
        :raises SkyConfigError: Unless exactly one of ``job_ids``, ``job_name``, ``sky_pool`` and ``all_users`` is
            given.
        """
        criteria: dict[str, Any] = {"job_name": job_name or None, "pool_name": sky_pool or None}
        criteria |= {"job_ids": job_ids, "all_users": all_users or None}
        if sum(value is not None for value in criteria.values()) != 1:
            raise SkyConfigError("Give exactly one of job_ids, job_name, sky_pool and all_users.")
        return self._call(lambda client: client.cancel_managed_jobs(workspace, **criteria))

    def stream_logs(
        self, job_id: int, *, follow: bool = False, controller: bool = False, tail: int | None = None
    ) -> Iterator[str]:
        """Read a managed job's log. No skylet up to SkyPilot 0.14.3 has this call, so use `SkyHook.logs`.

        :param job_id: The job's id.
        :param follow: Go on until the job ends.
        :param controller: Read the log of the job's controller instead.
        :param tail: Only this many of the last lines.
        :return: An iterator over the lines that are not blank, without colour codes.
        :raises SkyVersionError: If the skylet does not have this call.
        """
        return self._lines(lambda client: client.managed_logs(job_id, follow=follow, controller=controller, tail=tail))

    def _timestamp(self, job_id: int, call: Callable[[SkyletClient], Any]) -> float:
        try:
            return float(self._call(call))
        except SkyRequestError as error:
            if "no reason given" in str(error):  # how the skylet's NOT_FOUND arrives
                raise SkyNotFoundError(f"The skylet has no such time for job {job_id}.") from None
            raise

    async def _probe(self, client: SkyletClient) -> str:
        version = await client.version()
        return f"Connected to {client} (version {version})."

    def _client(self, mask: Masker) -> SkyletClient:
        return self.connector().skylet_client(self.log, mask)
