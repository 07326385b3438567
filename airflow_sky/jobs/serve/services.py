"""Applies a version of a service, deals with one that has not become ready, and takes a service down."""

from __future__ import annotations

import json
import re

import anyio

from airflow_sky.client.rest import RestClient, Row
from airflow_sky.client.serve import KEPT, SERVICE, balancer_settings, service_hash
from airflow_sky.errors import SkyConfigError, SkyRequestError
from airflow_sky.jobs.backends.upload import prepare
from airflow_sky.jobs.serve import common
from airflow_sky.jobs.serve.rollout import Rollout, Version
from airflow_sky.spec.fingerprint import Description
from airflow_sky.spec.model import Spec, marked_yaml, secrets_of
from airflow_sky.spec.references import INPUT

_STOP_WAIT = 600.0  # SkyPilot drains a replica for two minutes


async def apply_service(client: RestClient, name: str, spec: Spec, description: Description, mode: str) -> Rollout:
    """Create or update a service unless it is already as asked, and return the version to wait for."""
    ready, blob_id = await prepare(client, spec, f"service {name}, for each replica")
    task = ready.as_service()
    if common.ROLE_KEYS[-1] in secrets_of(task):
        client.log.warning("The service's AWS keys expire. A replica that starts after that cannot use them.")
    # The steps that fetch the inputs differ between releases, which is no reason for new replicas.
    inputs = [
        (it.name, it.address if content in ("", it.address) else f"{it.address} {content}")
        for it, content in description.contents.items()
        if it.kind == INPUT
    ]
    runs = task | {"service": None, "run": [spec.tasks[0]["run"], sorted(inputs)]}
    runs["file_mounts"] = [list(it) for it in (task.get("file_mounts") or {}).items()]  # one can overwrite another
    mark = common.digest_of(common.with_sorted_keys(runs), spec, blob_id, description)
    fixed = {"sky_config": common.settings_hash(ready.config), "tls": description.own.get("tls", "")}
    fixed |= balancer_settings(task["service"])
    wanted, is_new, earlier = service_hash(mark, task["service"]), False, list[int]()

    async def change(record: Row | None) -> None:
        nonlocal is_new
        if record and record["status"] in common.BROKEN_STATUSES:
            raise SkyConfigError(
                f"Service {name} is {record['status']}, and cannot be updated. Check the cloud for its replicas, then "
                "take it down with purge=True."
            )
        kept = common.kept_settings(SERVICE, name, record, fixed, description.ignored)
        if not common.needs_recording(client.log, SERVICE, record, kept) and record and record["spec_hash"] == wanted:
            client.log.info("Service %s already has this spec, as version %d.", name, record["version"])
            version = Version(record)
            is_new, earlier[:] = is_new or not version.serves_alone, [it["replica_id"] for it in version.failed]
            await _try_again(client, name, version)
            return
        is_new = True
        if record and description.unseen:
            client.log.warning("Service %s gets a new version. %s", name, description.blind_spots())
        text = marked_yaml(task, {SERVICE.mark: f"1-{mark}", KEPT: json.dumps(kept, sort_keys=True)})
        await client.check_feasible(text, ready.config)  # SkyPilot would try for ever, and cannot withdraw a version
        await client.service_apply(name, text, mode if record else None, blob_id, ready.config)
        client.log.info("Service %s has been %s.", name, "updated" if record else "created")

    await common.apply(client, SERVICE, name, change)
    return Rollout(name, wanted, is_new, earlier)


async def _try_again(client: RestClient, name: str, version: Version) -> None:
    """Have SkyPilot start new replicas for a version whose failure has stopped that. It needs no new version."""
    for replica in () if version.ready else version.failed:
        client.log.info("Replica %d has failed, and is removed to make room for another.", replica["replica_id"])
        await _terminate(client, name, replica, purge=True)


async def give_up(client: RestClient, rollout: Rollout) -> str:
    """Stop what is left of a version that has failed, and say what state the service is in, with a replica's log."""
    name, wait = rollout.service, common.Waiting(client.log)

    async def read() -> Version | None:
        record = await common.find(client, SERVICE, name)
        is_ours = record and record["spec_hash"] == rollout.spec_hash
        return rollout.version_in(record) if record and is_ours else None

    if (version := await read()) is None:
        return ""
    telling = next(reversed(version.failed or version.replicas), None)
    log = await common.replica_log(client, SERVICE, name, telling) if telling else ""
    if (version := await read()) and version.has_stopped_scaling:  # then nothing takes their place
        for replica in version.hopeful:
            await _terminate(client, name, replica, purge=False)
        stopping = {it["replica_id"] for it in (*version.hopeful, *version.having("SHUTTING_DOWN"))}
        with anyio.move_on_after(_STOP_WAIT):
            while version and stopping & {it["replica_id"] for it in version.replicas if it not in version.failed}:
                await wait.saying(f"Waiting until the replicas of version {version.number} have been taken down.")
                version = await read()
    return "\n".join(filter(None, [_state_after_failure(version) if version else "", log]))


async def _terminate(client: RestClient, name: str, replica: Row, purge: bool) -> None:
    try:
        await client.terminate_replica(name, replica["replica_id"], purge)
    except SkyRequestError as error:  # as when it has just failed, or gone
        client.log.warning("%s", error)


def _state_after_failure(version: Version) -> str:
    older = ", ".join(map(str, sorted({it["version"] for it in version.older})))
    said = [f"Version {older} goes on serving, with {len(version.older)} READY." if older else "No older one serves."]
    if stuck := version.having("FAILED_CLEANUP", "SHUTTING_DOWN"):
        said.append(f"Check the cloud for {', '.join(str(it['name']) for it in stuck)}, which may still be up.")
    if version.is_dead:
        said.append("SkyPilot replaces no replica, old or new, until a version becomes ready.")
    else:
        said.append(
            f"SkyPilot goes on starting replicas of version {version.number}, and switches to them if they become "
            "ready. To end that, apply another spec or take the service down."
        )
    return " ".join(said)


async def take_down(client: RestClient, name: str, purge: bool) -> None:
    """Take a service down and wait until it has gone, after any request of ours that may still create it."""
    await client.await_requests(SERVICE.applies, name.__eq__, f"apply service {name}")
    await common.take_down(client, SERVICE, name, purge)


def endpoint_problem(endpoint: str | None, server_url: str) -> str | None:
    """Say why others cannot use a service's endpoint, if they cannot."""
    if not endpoint:
        return "SkyPilot has no endpoint for the service yet. Check that the serve controller's ports can be opened."
    if is_loopback(endpoint):
        return (
            f"The endpoint {endpoint} can be reached only on the machine of the API server ({server_url}), which runs "
            "the load balancer (serve.controller.consolidation_mode). From elsewhere, expose that port first."
        )
    return None


def is_loopback(endpoint: str | None) -> bool:
    """Return whether an endpoint is one that SkyPilot gives for a load balancer inside the API server."""
    return re.match(r"https?://localhost:", endpoint or "") is not None
