"""The fake's gateway, its job tables, and its answers to the few calls for pools, services and clusters."""

from __future__ import annotations

import json
from collections.abc import AsyncGenerator, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, NoReturn

import yaml

from airflow_sky.client.masking import Masker
from airflow_sky.client.rest import RestClient, Row
from airflow_sky.client.retry import Log
from airflow_sky.client.serve import POOL, Kind
from airflow_sky.client.server import Identity, Server, ServerInfo
from airflow_sky.connections.api_server import identity_on
from airflow_sky.connections.gateway import Gateway
from airflow_sky.connections.reader import SKYLET, SKYPILOT, ConnectionReader, extras
from airflow_sky.errors import SkyConfigError, _MissingConnectionError
from airflow_sky.hooks.skylet import SkyletHook
from airflow_sky.jobs.backends import upload
from airflow_sky.jobs.backends.base import BackendRef, JobBackend, Launches, LostNode, Machines
from airflow_sky.jobs.backends.rows import parse_managed_jobs
from airflow_sky.jobs.model import CLUSTER_STATUSES, MANAGED_STATUSES, JobState, Stage
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.remote.store_urls import StoreUrl
from airflow_sky.spec.bundle import Bundle
from airflow_sky.spec.fingerprint import hash_of
from airflow_sky.spec.git import GitWorkdir
from airflow_sky.spec.model import Spec
from airflow_sky.testing._fake import FakeLaunch, SkyFake
from airflow_sky.testing._job import FakeJob, play
from airflow_sky.testing._service import FakeServices

_URL = "http://sky-fake.invalid"


@dataclass
class _State:
    """What the fake server holds."""

    fake: SkyFake
    services: FakeServices
    jobs: dict[int, FakeJob] = field(default_factory=dict)
    pool_marks: dict[str, Row] = field(default_factory=dict)


class FakeClient(RestClient):
    """Answers from the fake's state. It never opens a socket."""

    def __init__(self, state: _State, identity: Identity, log: Log, mask: Masker, conn_id: str) -> None:
        super().__init__(Server(_URL), identity, log, mask, 0, conn_id=conn_id)
        self.state = state
        self.link.info = ServerInfo("fake", 0, identity.id, identity.name, False)

    async def queue(self, *, wake: bool, **filters: Any) -> dict[str, Any]:
        rows = [row for job in reversed(self.state.jobs.values()) if not job.table for row in job.rows]
        for column, name in (("job_id", "job_ids"), ("status", "statuses")):
            rows = [row for row in rows if filters.get(name) is None or row[column] in filters[name]]
        for column, name in (("job_name", "name_match"), ("pool", "pool_match")):
            rows = [row for row in rows if (filters.get(name) or "") in (row[column] or "")]
        return {"jobs": rows, "total": len(rows), "status_counts": {}}

    async def logs(self, job_id: int, *, stage: int | None = None, **options: Any) -> AsyncGenerator[str, None]:
        yield self.state.jobs[job_id].log(-1 if stage is None else stage)

    async def pool_apply(self, name: str, task: str | None, workers: int | None, *more: Any, **options: Any) -> None:
        if task:
            pool = yaml.safe_load(task)
            workers = pool["pool"].get("workers", pool["pool"].get("min_workers", 1))
            self.state.pool_marks[name] = pool["_metadata"]
        self.state.fake.pools[name] = workers or 0

    async def service_apply(self, name: str, task: str, mode: str | None, *more: Any, **options: Any) -> None:
        self.state.services.apply(name, yaml.safe_load(task))

    async def check_feasible(self, task: str, config: Row) -> None:
        return None

    async def terminate_replica(self, service: str, replica_id: int, purge: bool) -> None:
        self.state.services.try_again(service)

    async def replica_logs(self, kind: Kind, name: str, replica_id: int) -> AsyncGenerator[str, None]:
        yield self.state.services.log(name)

    async def serve_down(self, kind: Kind, pattern: str, purge: bool) -> None:
        (self.state.fake.pools if kind is POOL else self.state.fake.services).pop(pattern, None)

    async def _served(self, kind: Kind, names: Sequence[str] | None, wake: bool = False) -> list[Row]:
        ready = {"status": "READY", "version": 1}
        pools = [
            {"name": name, **ready, "replica_info": [{"replica_id": at + 1, **ready} for at in range(count)]}
            | {"yaml_content": json.dumps({"pool": {"workers": count}, "_metadata": self.state.pool_marks.get(name)})}
            for name, count in self.state.fake.pools.items()
        ]
        records = pools if kind is POOL else self.state.services.records()
        return [record for record in records if names is None or record["name"] in names]

    async def cluster_down(self, cluster: str, purge: bool) -> bool:
        theirs = [job_id for job_id, job in self.state.jobs.items() if job.table == cluster]
        for job_id in theirs:
            self.state.jobs[job_id] = replace(self.state.jobs[job_id], table="gone")
        return bool(theirs)

    async def cost_report(self, days: int, names: Collection[str] | None) -> list[Row]:
        rows = (job.report_row for job in self.state.jobs.values() if job.report_row)
        return [row for row in rows if names is None or row["name"] in names]

    async def enabled_clouds(self) -> list[str]:
        return ["fake"]

    async def offers(self, accelerators: Collection[str], clouds: Sequence[str]) -> list[list[Any]]:
        return [["fake", None, name, 1, None, None, None, 1.0, 1.0, "local"] for name in accelerators]

    async def has_blob(self, blob_id: str) -> bool:
        return True

    async def _requests(self, filters: Row | None = None) -> list[Row]:
        return []

    async def _clusters(self, **filters: Any) -> list[Row]:
        return []

    async def _send(self, method: str, path: str, *more: Any, **options: Any) -> NoReturn:
        raise SkyConfigError(f"sky_fake does not answer {path}. Test this with sky_sandbox.")


class FakeBackend(JobBackend, Launches, Machines):
    """One of the fake's job tables. It is also its own launches and machines."""

    statuses = (*MANAGED_STATUSES, *CLUSTER_STATUSES)

    def __init__(self, state: _State, client: RestClient, table: str, ref: BackendRef) -> None:
        super().__init__(self)
        self._state, self._client, self._table, self.log, self.mask = state, client, table, client.log, client.mask
        self.launches = self.machines = self
        self.cluster, self.are_own = ref.cluster, ref.down

    async def states(self, job_ids: Sequence[int]) -> list[JobState]:
        jobs = [job for job in self._all() if job.job_id in job_ids]
        if any(self._state.jobs[job.job_id].is_lost for job in jobs):
            await self._client.cluster_down(self._table, False)
            raise LostNode(f"Cluster {self._table} has lost a node.")
        return jobs

    async def search(self, text: str, *, mine: bool) -> list[JobState]:
        return [job for job in self._all() if text in job.name]

    async def live(self) -> list[JobState]:
        return [job for job in self._all() if not job.ended]

    async def live_on_pool(self, pool: str) -> list[JobState]:
        return [job for job in await self.live() if job.pool == pool]

    def output(self, job: JobState, stage: Stage, *, follow: bool) -> AsyncGenerator[str, None]:
        return self._client.logs(job.job_id, follow=False, stage=stage.index)

    def url(self, job_id: int) -> str | None:
        return self._client.server.dashboard(f"jobs/{job_id}")

    async def submit(self, plan: LaunchPlan, owner: Owner) -> str:
        spec, _ = await upload.prepare(
            self._client, plan.spec, f"a job for {self._table}" if self._table else str(plan)
        )
        fake, identity, first = self._state.fake, self._client.identity, len(self._state.jobs) + 1
        task_id, job_ids = owner.task_id or plan.name_prefix or "", list(range(first, first + plan.ranks))
        columns = {
            "job_name": owner.job_name(plan.name_prefix),
            "metadata": replace(owner, ranks=plan.ranks).to_metadata(),
            **{"pool": plan.pool, "user_hash": identity.id, "workspace": identity.workspace or "default"},
        }
        ending = fake.next_ending(task_id, owner.map_index)
        for rank, job_id in enumerate(job_ids):
            self._state.jobs[job_id] = play(plan, ending, rank, self._table, job_id=job_id, **columns)
        fake.launches.append(
            launch_of(self._client, plan, spec, replace(owner, task_id=task_id), job_ids, self.cluster)
        )
        return json.dumps(job_ids)

    async def launched(self, request_id: str) -> list[int]:
        return list(json.loads(request_id))

    async def cancel(self, job_ids: Sequence[int], workspace: str | None) -> None:
        for job_id in job_ids:
            self._state.jobs[job_id].cancel()

    async def keep_for(self, minutes: int) -> bool:
        return self.are_own

    async def release(self, key: str | None = None) -> bool:
        return self.are_own and await self._client.cluster_down(self._table, False)

    async def aclose(self) -> None:
        await self._client.aclose()

    def __str__(self) -> str:
        return "sky_fake"

    def _all(self) -> list[JobState]:
        rows = [row for job in self._state.jobs.values() if job.table == self._table for row in job.rows]
        return parse_managed_jobs(rows, self.mask)


def launch_of(
    client: RestClient, plan: LaunchPlan, sent: Spec, owner: Owner, job_ids: list[int], cluster: str | None = None
) -> FakeLaunch:
    """Describe what a task has sent."""
    spec, files, identity = plan.spec.hidden(client.mask), plan.spec.files, client.identity
    first = spec.tasks[0]
    return FakeLaunch(
        *(owner.dag_id, owner.task_id, owner.map_index, owner.try_number, job_ids),
        stages=spec.tasks,
        resources=first.get("resources", {}),
        envs={name: value for name, value in first.get("envs", {}).items() if name not in spec.run_envs},
        num_nodes=first.get("num_nodes", 1),
        run=None if spec.function else first.get("run"),
        sky_pool=plan.pool,
        cluster=cluster,
        user_name=identity.name,
        workspace=identity.workspace,
        sky_config=sent.config,
        files=Bundle(spec.sources).paths(),
        inputs={path: str(place) for path, place in files.inputs.items() if place} if files else {},
        outputs=dict(files.outputs) if files else {},
        checkpoint=files.checkpoint.path if files and files.checkpoint else None,
        arguments=dict(spec.function.arguments) if spec.function else {},
    )


class FakeGateway(Gateway):
    """Opens the fake's backends. A connection need not exist, and gives only its user and its settings."""

    def __init__(self, fake: SkyFake) -> None:
        self._state = _State(fake, FakeServices(fake))

    def connection(self, reader: ConnectionReader) -> Any:
        try:
            return reader.read()
        except _MissingConnectionError:
            kind = reader.conn_type or (SKYLET if reader.conn_id == SkyletHook.default_conn_name else SKYPILOT)
            return SimpleNamespace(conn_id=reader.conn_id, conn_type=kind, extra=None)

    def api_client(
        self, reader: ConnectionReader, connection: Any, ref: BackendRef, log: Log, mask: Masker
    ) -> FakeClient:
        client = FakeClient(self._state, identity_on(connection, ref), log, mask, ref.conn_id)
        client.default_config = extras(connection).get("sky_config")
        return client

    def api_jobs(self, client: RestClient, ref: BackendRef, controller: str | None, mask: Masker) -> FakeBackend:
        return FakeBackend(self._state, client, ref.cluster or "", ref)

    def skylet_client(self, reader: ConnectionReader, connection: Any, log: Log, mask: Masker) -> NoReturn:
        raise SkyConfigError("sky_fake does not answer a SkyletHook's own calls. Test them with sky_sandbox.")

    def skylet_jobs(
        self, reader: ConnectionReader, connection: Any, ref: BackendRef, log: Log, mask: Masker, has_worked: bool
    ) -> FakeBackend:
        client = self.api_client(reader, connection, ref, log, mask)
        return FakeBackend(self._state, client, "" if ref.managed else ref.conn_id, ref)

    def store_url(self, reader: ConnectionReader) -> str:
        return f"file://{self._state.fake.store}"

    def resolved(self, repository: GitWorkdir) -> GitWorkdir:
        return replace(repository, commit=hash_of(repository.address))

    def image_digest(self, image: str, variables: Mapping[str, str]) -> str:
        return image

    def reaches(self, place: StoreUrl) -> bool:
        return place.scheme == "file"

    def settle_time(self, seconds: float) -> float:
        return 0.0  # `dag.test()` has no scheduler and no other run, and the fake no load balancer

    def will_apply(self, client: RestClient, plan: LaunchPlan, owner: Owner) -> None:
        self._state.services.launch = launch_of(client, plan, upload.with_default_config(client, plan.spec), owner, [])
