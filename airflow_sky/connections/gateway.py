"""The one way from Airflow to all that is outside it. `sky_fake` puts a gateway of its own in its place."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from airflow_sky.airflow_api import arguments, metrics
from airflow_sky.client import registry
from airflow_sky.client.masking import Masker
from airflow_sky.client.rest import RestClient
from airflow_sky.client.retry import Log
from airflow_sky.connections.api_server import identity_on, server_of
from airflow_sky.connections.reader import SKYLET, ConnectionReader, extras, own_hook
from airflow_sky.connections.skylet import route_of
from airflow_sky.errors import SkyConfigError, SkyNotFoundError
from airflow_sky.jobs.backends import upload
from airflow_sky.jobs.backends.base import BackendRef, JobBackend
from airflow_sky.jobs.backends.cluster import ClusterBackend
from airflow_sky.jobs.backends.managed import ManagedBackend
from airflow_sky.jobs.cost.meter import Meter
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.remote.store_urls import StoreUrl
from airflow_sky.spec.git import GitWorkdir

if TYPE_CHECKING:
    from airflow_sky.client.skylet import SkyletClient


@dataclass(frozen=True)
class OpenConnection:
    """What a `BackendRef` leads to. Through a skylet, that is only its jobs."""

    jobs: JobBackend
    meter: Meter | None = None
    api: RestClient | None = None  # for pools, services and whatever else of the API server is no job's

    @property
    def user_name(self) -> str | None:
        """The user whom the API server takes us for, once it has been asked anything."""
        return self.api.link.info.user_name if self.api and self.api.link.info else None

    @contextlib.asynccontextmanager
    async def shared(self) -> AsyncIterator[OpenConnection]:
        """Give the same through the connections that this event loop already has open, and close it afterwards."""
        async with self.jobs.shared() as jobs:
            yield OpenConnection(jobs, self.meter and replace(self.meter, jobs=jobs), self.api)

    async def aclose(self) -> None:
        await self.jobs.aclose()

    def require_api(self) -> RestClient:
        """Return the API server's client, and raise for a skylet."""
        if self.api is None:
            raise SkyNotFoundError("This needs a connection to an API server.")
        return self.api


class Gateway:
    """Opens the real SkyPilot, registries and repositories.

    A refusal of credentials that ``has_worked`` counts as an outage, since they have been rotated.
    """

    def connection(self, reader: ConnectionReader) -> Any:
        """Return the connection that a reader names."""
        return reader.read()

    def open(
        self, reader: ConnectionReader, ref: BackendRef, log: Log, mask: Masker, has_worked: bool
    ) -> OpenConnection:
        """Read the connection, and open the job table that an address means there."""
        connection = self.connection(reader)
        if (ref.conn_type or connection.conn_type) == SKYLET:
            if ref.cluster:
                raise SkyConfigError(
                    f"Connection {ref.conn_id!r} leads to one cluster's skylet, so leave out `cluster`."
                )
            return OpenConnection(self.skylet_jobs(reader, connection, ref, log, mask, has_worked))
        if ref.cluster and ref.managed:
            raise SkyConfigError("`cluster` asks for a cluster's own job, so it cannot go with managed=True.")
        client, extra = self.api_client(reader, connection, ref, log, mask), extras(connection)
        if has_worked:
            client.expect_access()
        jobs = self.api_jobs(client, ref, arguments.text(extra.get("controller_conn_id")), mask)
        return OpenConnection(jobs, Meter(client, jobs, extra.get("prices")), client)

    def api_client(
        self, reader: ConnectionReader, connection: Any, ref: BackendRef, log: Log, mask: Masker
    ) -> RestClient:
        """Make a client for an API server, which acts as the address's user."""
        server, reread = server_of(connection), functools.partial(reader.reread, server_of)
        client = RestClient(server, identity_on(connection, ref), log, mask, reader.retry_timeout, reread, ref.conn_id)
        client.default_config = extras(connection).get("sky_config")
        metrics.count_retried_calls()
        return client

    def api_jobs(self, client: RestClient, ref: BackendRef, controller: str | None, mask: Masker) -> JobBackend:
        """Return a cluster's jobs, or the managed jobs. ``controller`` is the connection that gives their status."""
        if ref.cluster:
            return ClusterBackend(client, ref.cluster, ref.down)
        if controller:
            from airflow_sky.jobs.backends.controller import FastStatusBackend  # it loads gRPC

            reader = ConnectionReader(controller, SKYLET, own_hook(SKYLET).get_connection, client.retry_timeout)
            try:
                return FastStatusBackend(client, self.skylet_client(reader, self.connection(reader), client.log, mask))
            except SkyConfigError as error:  # a job must stay within reach of its task
                client.log.warning("Status comes from the API server, as controller_conn_id cannot be used. %s", error)
        return ManagedBackend(client)

    def skylet_client(self, reader: ConnectionReader, connection: Any, log: Log, mask: Masker) -> SkyletClient:
        """Make a client for a skylet."""
        from airflow_sky.client.skylet import SkyletClient

        metrics.count_retried_calls()
        address, tunnel = route_of(connection)
        return SkyletClient(address, log, mask, reader.retry_timeout, tunnel, lambda: reader.reread(route_of))

    def skylet_jobs(
        self, reader: ConnectionReader, connection: Any, ref: BackendRef, log: Log, mask: Masker, has_worked: bool
    ) -> JobBackend:
        """Return the jobs of a skylet's cluster, or on a jobs controller its managed jobs."""
        from airflow_sky.jobs.backends.controller import ControllerBackend
        from airflow_sky.jobs.backends.skylet import SkyletBackend

        client = self.skylet_client(reader, connection, log, mask)
        if has_worked:
            client.expect_access()
        return ControllerBackend(client, ref.workspace) if ref.managed else SkyletBackend(client)

    def store_url(self, reader: ConnectionReader) -> Any:
        """Return the connection's extra ``store``, or None."""
        return extras(self.connection(reader)).get("store")

    def resolved(self, repository: GitWorkdir) -> GitWorkdir:
        """Return a git workdir with its commit, if git can read the repository from here."""
        return upload.resolved(repository)

    def image_digest(self, image: str, variables: Mapping[str, str]) -> str:
        """Ask a registry for an image's digest."""
        return registry.image_digest(image, variables)

    def reaches(self, place: StoreUrl) -> bool:
        """Return whether a URL is listed to learn its content. One that is not stands for itself."""
        return True

    def settle_time(self, seconds: float) -> float:
        """Return how long to wait for another process, which cannot be asked whether it has acted."""
        return seconds

    def will_apply(self, client: RestClient, plan: LaunchPlan, owner: Owner) -> None:
        """Take note of the plan that a task is about to apply as a service. SkyPilot is not told whose it is."""


_gateways = [Gateway()]


def gateway() -> Gateway:
    """Return the gateway that is in use."""
    return _gateways[-1]


@contextlib.contextmanager
def using_gateway(other: Gateway) -> Iterator[None]:
    """Have the whole process use another gateway during a block."""
    _gateways.append(other)
    try:
        yield
    finally:
        _gateways.remove(other)
