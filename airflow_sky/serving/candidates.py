"""Runs a version as a service of its own, with one replica, so that it is checked before it has any user's request."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace

import anyio

from airflow_sky.airflow_api import settings
from airflow_sky.airflow_api.record import SERVICE, TaskRecord
from airflow_sky.client import serve
from airflow_sky.client.rest import RestClient
from airflow_sky.errors import SkyError, SkyRequestError
from airflow_sky.jobs.owner import Owner
from airflow_sky.serving import common
from airflow_sky.serving.deployment import Deployment, Planned
from airflow_sky.serving.rollout import Rollout, Version
from airflow_sky.serving.services import apply_service, endpoint_problem, take_down

Check = Callable[[str], object]

_HURRY = 45.0  # a killed task has 60 s on Airflow 2, and 5 s on Airflow 3
_READABLE = 12


class CheckFailed(Exception):
    """A check has returned False, or had no endpoint to be called with."""


def candidate_name(service: str, owner: Owner) -> str:
    """Return a name that is the same for every try of a task, so that each finds what the last has left."""
    return f"{service[:_READABLE].rstrip('-_.')}-check-{owner.key}"


@dataclass
class Candidate:
    """One task's candidate. Its ``owner`` has this Airflow's id, by which the reaper knows it."""

    deployment: Deployment
    owner: Owner
    has_gone: bool = False

    @property
    def name(self) -> str:
        return candidate_name(self.deployment.name, self.owner)

    def announce(self) -> None:
        """Have the scheduler look for it if the task ends with this record. An earlier try may have left it."""
        self.deployment.keeper.note(TaskRecord(SERVICE, self.deployment.connector.ref, self.owner))

    def apply(self, planned: Planned) -> Rollout | None:
        """Start the candidate, unless the service already has this version."""
        service = self.deployment
        service.keeper.hold(planned.files.copies)

        async def send(client: RestClient) -> Rollout | None:
            new, record = await service.prepare(client, planned), await common.find(client, serve.SERVICE, service.name)
            common.kept_settings(serve.SERVICE, service.name, record, new.fixed, new.description.ignored)
            is_needless = bool(record and record["spec_hash"] == new.spec_hash)
            own, left = new.as_candidate(self.owner.to_metadata()), await common.find(client, serve.SERVICE, self.name)
            if left and (is_needless or left["spec_hash"] != own.spec_hash):
                await take_down(client, self.name, purge=False)
            if is_needless:
                return None
            client.log.info("The new version is checked first, as service %s.", self.name)
            return await apply_service(client, self.name, own, "rolling", is_tried=True)

        rollout = service.connector.call(send, service.log, planned.plan.secrets)
        return rollout and replace(
            rollout, outage_timeout=settings.outage_timeout(), inputs=planned.inputs, copies=planned.files.copies
        )

    def check(self, check: Check, endpoint: str | None) -> None:
        """Call the user's check. It raises whatever that raises."""
        if not endpoint:
            raise CheckFailed(endpoint_problem(None, ""))
        self.deployment.log.info("Calling the check with %s.", endpoint)
        said = check(endpoint)
        if (asyncio.run(said) if inspect.iscoroutine(said) else said) is False:
            raise CheckFailed("it returned False")

    def read_log(self) -> str:
        """Return the end of its replica's log."""

        async def read(client: RestClient) -> str:
            record = await common.find(client, serve.SERVICE, self.name)
            replica = Version(record).most_telling if record else None
            return await common.replica_log(client, serve.SERVICE, self.name, replica) if replica else ""

        try:
            return self.deployment.connector.call(read, self.deployment.log, self.deployment.masks())
        except SkyError as error:
            return f"The replica's log could not be read: {error}"

    def take_down(self) -> None:
        """Take it down, and wait until it has gone."""
        self.deployment.connector.call(lambda client: take_down(client, self.name, purge=False), self.deployment.log)
        self.has_gone = True

    def abandon(self) -> None:
        """Send its down, as far as that can be done soon. The reaper sees to the rest."""

        async def send(client: RestClient) -> None:
            with anyio.fail_after(_HURRY):
                await send_candidate_down(client, self.name)

        try:
            self.deployment.connector.call(send, self.deployment.log)
        except Exception as error:
            self.deployment.log.warning("Service %s may still be up, until the reaper finds it: %r", self.name, error)


async def send_candidate_down(client: RestClient, name: str) -> None:
    """Ask for a candidate's down at once, and again after any request that may still create it."""
    client.log.info("Taking service %s down.", name)
    with contextlib.suppress(SkyRequestError):  # it does not exist yet
        await client.serve_down(serve.SERVICE, name, purge=False)
    await client.await_requests(serve.SERVICE.applies, name.__eq__, f"apply service {name}")
    if (record := await common.find(client, serve.SERVICE, name)) and record["status"] != "SHUTTING_DOWN":
        await client.serve_down(serve.SERVICE, name, purge=False)
