"""The hook for SkyPilot's API server."""

from __future__ import annotations

import copy
import os
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from airflow_sky.airflow_api import arguments, settings
from airflow_sky.errors import SkyConfigError
from airflow_sky.hooks._base import SkyBaseHook
from airflow_sky.provider_info import SKYPILOT_CONNECTION

if TYPE_CHECKING:
    from airflow_sky.client.masking import Masker
    from airflow_sky.client.rest import RestClient
    from airflow_sky.connections.connector import Connector
    from airflow_sky.jobs.backends.base import JobBackend

__all__ = ["SkyHook"]

SpecSource = str | Mapping[str, Any] | list[Mapping[str, Any]]


class SkyHook(SkyBaseHook["RestClient"]):
    """Launches, reads and cancels managed jobs and pools through a SkyPilot API server.

    A call that is safe to repeat is retried for ``[skypilot] retry_timeout``. Besides the errors that each method
    names, any of them raises `SkyConfigError` for a wrong connection, `SkyAuthError` for refused credentials,
    `SkyUnavailableError` if the server cannot be reached in that time, and `SkyRequestError` for a request that fails.

    .. code-block:: python

        SkyHook("skypilot_default", workspace="research")

    :param sky_conn_id: A connection of type ``skypilot``.
    :param user_id: The SkyPilot user to act as. The default is the connection's user.
    :param user_name: That user's name. If it is given without ``user_id``, it decides the id.
    :param workspace: The SkyPilot workspace. The default is the connection's workspace.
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
        """Launch one managed job, without waiting for it.

        The job does not belong to the calling task: a retry launches another one, and nothing cancels it.

        :param yaml_file: A SkyPilot task file, as a path or a URL. A relative path starts at the working directory.
        :param spec: Instead of a file: a task as a dict, a pipeline as a list of dicts, or YAML text.
        :param name: The start of the job's name. A random suffix is added, by which the job is found if a reply is
            lost.
        :param envs: Environment variables. They override those of the file.
        :param secrets: Like ``envs``, but masked in what the hook logs and raises.
        :param sky_resources: Overrides for the ``resources`` of every stage.
        :param sky_pool: The SkyPilot pool to run on.
        :param base_dir: The folder in which the task's relative paths start. The default is the task file's folder.
        :return: The job's id.
        :raises SkyConfigError: If the task or its files are wrong.
        :raises SkyUnavailableError: If no launch could be confirmed in ``[skypilot] retry_timeout``.
        """
        import uuid

        from airflow_sky.airflow_api.exposure import without_open_secrets
        from airflow_sky.airflow_api.metrics import count_launches
        from airflow_sky.content.description import pin
        from airflow_sky.jobs.launch.launcher import Launcher
        from airflow_sky.jobs.launch.source import find_spec
        from airflow_sky.jobs.owner import Owner
        from airflow_sky.jobs.plan import LaunchPlan
        from airflow_sky.spec.load import Overrides

        overrides = Overrides(envs or {}, secrets or {}, sky_resources or {})
        job = find_spec(yaml_file, spec, overrides, self.log, base_dir=base_dir)
        owner = Owner(settings.deployment(), "", uuid.uuid4().hex, "", -1, time.time(), 0, 1, waited=False)
        plan = pin(without_open_secrets(LaunchPlan(job, name_prefix=name, pool=sky_pool)))

        async def launch(client: RestClient) -> int:
            launcher = Launcher(self._managed_jobs(client), owner, client.retry_timeout)
            handle = await launcher.launch(plan)
            count_launches(1, None)
            await launcher.cancel_surplus(handle)
            return handle.job_ids[0]

        return self.connector().call(launch, self.log, job.secrets)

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
        """Read the managed job queue. This restarts a stopped jobs controller.

        :param job_ids: Only these jobs.
        :param fields: The keys that each row has, besides ``job_id``, ``task_id`` and ``status``.
        :param name_match: Only jobs whose name contains this text.
        :param pool_match: Only jobs whose pool's name contains this text.
        :param statuses: Only jobs in these statuses.
        :param all_users: If False, only the jobs of the hook's own user.
        :param page: Which page to return, from 1. It needs ``limit``.
        :param limit: The number of jobs on a page.
        :return: A dict of ``jobs`` (one row for each stage, newest job first), ``total`` and ``status_counts``.
        :raises SkyConfigError: If ``page`` is given without ``limit``.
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
        result = self._call(lambda client: client.queue(all_users=all_users, wake=True, **filters))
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
        """Read a managed job's log. The server does not answer until the job has started.

        :param job_id: The job's id.
        :param follow: Go on until the job ends.
        :param stage: The index of one stage of a pipeline, from 0.
        :param controller: Read the log of the job's controller instead.
        :param tail: Only this many of the last lines. A job that is still running may give one more.
        :return: An iterator over the lines that are not blank, without colour codes.
        :raises SkyUnavailableError: If the server cannot be reached, or the log breaks off.
        """
        from airflow_sky.spec.once import END_MARK

        count = tail + 1 if tail and not controller else tail  # the mark is the last line of a job that has ended
        lines = self._lines(lambda it: it.logs(job_id, follow=follow, stage=stage, controller=controller, tail=count))
        return (line for line in lines if not END_MARK.search(line))

    def events(self, job_id: int, *, limit: int | None = None) -> list[dict[str, Any]]:
        """List a managed job's changes of status.

        :param job_id: The job's id.
        :param limit: Only this many of the latest events.
        :return: The events, newest first. The list is empty if the jobs controller is a separate cluster.
        """
        return self._call(lambda client: client.events(job_id, limit))

    def cancel(self, job_ids: int | Sequence[int], *, timeout: float = 300) -> None:
        """Cancel managed jobs, in whichever workspace they are, and wait until they have stopped.

        :param job_ids: One id or several. A job that has already ended is left as it is.
        :param timeout: Seconds to wait for the jobs to stop.
        :raises SkyNotFoundError: If one of the jobs does not exist. Then none is cancelled.
        :raises SkyTimeoutError: If a job has not stopped in time.
        """
        from airflow_sky.jobs.backends.base import require_jobs
        from airflow_sky.jobs.cancel import cancel_and_confirm

        ids = [job_ids] if isinstance(job_ids, int) else list(job_ids)

        async def cancel(client: RestClient) -> None:
            backend = self._managed_jobs(client)
            await cancel_and_confirm(backend, await require_jobs(backend, ids), "as asked", timeout, strict=True)

        self._call(cancel)

    def pool_apply(
        self,
        sky_pool: str,
        *,
        yaml_file: str | os.PathLike[str] | None = None,
        spec: SpecSource | None = None,
        workers: int | None = None,
        update_mode: str = "rolling",
        ignore_changes: Collection[str] | None = None,
    ) -> None:
        """Create, update or resize a pool, without waiting for its workers. The same spec again changes nothing.

        :param sky_pool: The pool's name.
        :param yaml_file: The pool's YAML file, as a path or a URL.
        :param spec: Instead of a file: the pool as a dict, or YAML text.
        :param workers: The number of workers. If it is given without ``yaml_file`` or ``spec``, the pool is resized.
        :param update_mode: How an update replaces the workers: ``rolling`` or ``blue_green``.
        :param ignore_changes: The names of what is no reason for new workers, as for `SkyPoolApplyOperator`.
        :raises SkyConfigError: If the spec is wrong, or there is no pool to resize.
        :raises SkyTimeoutError: If no apply could be confirmed in ``[skypilot] retry_timeout``.
        """
        import uuid

        from airflow_sky.airflow_api.exposure import without_open_secrets
        from airflow_sky.jobs.launch.source import find_spec
        from airflow_sky.jobs.plan import LaunchPlan
        from airflow_sky.request.expiry import check_keys_for_replacements
        from airflow_sky.serving.common import UPDATE_MODES
        from airflow_sky.serving.shared_pools import apply_pool_plan
        from airflow_sky.spec.load import Overrides

        arguments.one_of("update_mode", update_mode, UPDATE_MODES)
        resize = yaml_file is None and spec is None
        pool = None if resize else find_spec(yaml_file, spec, Overrides(), self.log, kind="pool")
        ignored = arguments.names("ignore_changes", ignore_changes)
        plan = without_open_secrets(LaunchPlan(pool, secrets=pool.secrets, ignore_changes=ignored)) if pool else None
        if plan:
            check_keys_for_replacements(plan, "pool")
        apply_pool_plan(self.connector(), sky_pool, plan, workers, update_mode, uuid.uuid4().hex, None, self.log)

    def pool_status(self, sky_pool: str | None = None) -> list[dict[str, Any]]:
        """Read the status of one pool, or of all of them.

        :param sky_pool: The pool's name, or None for every pool.
        :return: One dict for each pool, with its workers under ``replica_info``. An unknown pool gives an empty list.
        """
        return self._call(lambda client: client.pool_status(None if sky_pool is None else [sky_pool]))

    def pool_down(self, sky_pool: str, *, purge: bool = False) -> None:
        """Ask SkyPilot to take a pool down. It leaves a pool that has live jobs, so confirm with `pool_status`.

        :param sky_pool: The pool's name.
        :param purge: Make SkyPilot forget a pool that has failed, even if its workers may still exist.
        :raises SkyConfigError: If the name is empty or has a wildcard.
        """
        from airflow_sky.client.serve import POOL
        from airflow_sky.serving.common import send_down

        self._call(lambda client: send_down(client, POOL, sky_pool, purge))

    def connector(self, **user: Any) -> Connector:
        own = {name: arguments.text(getattr(self, name)) for name in ("user_id", "user_name", "workspace")}
        taken = ["workspace"] if own["user_id"] or own["user_name"] else list(own)
        own |= {name: own[name] or user.get(name) for name in taken}
        vars(hook := copy.copy(self)).update(own)  # a subclass may choose its connection by them
        return super(SkyHook, hook).connector(**own)

    async def _probe(self, client: RestClient) -> str:
        info = await client.info()
        await client.get("/api/status", "list requests", {"limit": 1})  # the health route lets anyone in
        return f"Connected to SkyPilot {info.version} as {info.user_name} ({info.user_id})."

    def _client(self, mask: Masker) -> RestClient:
        return self.connector().api_client(self.log, mask)

    def _managed_jobs(self, client: RestClient) -> JobBackend:
        from airflow_sky.connections.gateway import gateway

        return gateway().api_jobs(client, self.connector().ref, None, client.mask)
