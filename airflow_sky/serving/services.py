"""Applies a version of a service, deals with one that has not become ready, and takes a service down."""

from __future__ import annotations

import json
import re
from dataclasses import replace

import anyio

from airflow_sky.client.patience import answer_within
from airflow_sky.client.rest import RestClient, Row
from airflow_sky.client.serve import KEPT, SERVICE, balancer_settings, service_hash
from airflow_sky.errors import SkyConfigError, SkyError, SkyRequestError
from airflow_sky.jobs.backends.upload import prepare
from airflow_sky.serving import common
from airflow_sky.serving.rollout import Rollout, Version
from airflow_sky.spec.fingerprint import Description
from airflow_sky.spec.model import Document, Spec, marked_yaml
from airflow_sky.spec.references import INPUT

_STOP_WAIT = 600.0  # SkyPilot drains a replica for two minutes


async def apply_service(
    client: RestClient, name: str, spec: Spec, description: Description, mode: str, is_tried: bool = False
) -> Rollout:
    """Create or update a service unless it is already as asked, and return the version to wait for.

    :param is_tried: Whether the task has just seen the trial of a version that scales to zero succeed.
    """
    ready, blob_id = await prepare(client, spec, f"service {name}, for each replica")
    task = ready.as_service()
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
    rollout = Rollout(name, "", is_new=False)

    async def change(record: Row | None) -> None:
        nonlocal rollout
        if record and record["status"] in common.BROKEN_STATUSES:
            raise SkyConfigError(
                f"Service {name} is {record['status']}, and cannot be updated. Check the cloud for its replicas, then "
                "take it down with purge=True."
            )
        kept = common.kept_settings(SERVICE, name, record, fixed, description.ignored)
        section = task["service"]
        if not is_tried and not (record and record["spec_hash"] == service_hash(mark, section)):
            section = _for_a_trial(client, section, can_update=bool(record) or not blob_id)
        wanted = service_hash(mark, section)
        rollout = replace(rollout, spec_hash=wanted, is_trial=section != task["service"])
        if not common.needs_recording(client.log, SERVICE, record, kept) and record and record["spec_hash"] == wanted:
            client.log.info("Service %s already has this spec, as version %d.", name, record["version"])
            version = Version(record)
            earlier = [it["replica_id"] for it in version.failed]
            rollout = replace(rollout, is_new=rollout.is_new or not version.serves_alone, earlier_failures=earlier)
            await _try_again(client, name, version)
            return
        rollout = replace(rollout, is_new=True)
        if record and description.unseen:
            client.log.warning("Service %s gets a new version. %s", name, description.blind_spots())
        marks = {SERVICE.mark: f"1-{mark}", KEPT: json.dumps(kept, sort_keys=True)}
        text = marked_yaml(task | {"service": section}, marks)
        await client.check_feasible(text, ready.config)  # SkyPilot would try for ever, and cannot withdraw a version
        await client.service_apply(name, text, mode if record else None, blob_id, ready.config)
        client.log.info("Service %s has been %s.", name, "updated" if record else "created")

    await common.apply(client, SERVICE, name, change)
    return rollout


def _for_a_trial(client: RestClient, asked: Document, can_update: bool) -> Document:
    """Return a ``service`` section that asks for one replica in place of none, to show that the version works."""
    policy = asked.get("replica_policy")
    if not isinstance(policy, dict) or policy.get("min_replicas") != 0 or not policy.get("max_replicas"):
        return asked
    if not can_update:  # the trial's replica might have to stay for ever
        client.log.warning("No replica is tried. A new service with local files may not be able to scale back to zero.")
        return asked
    client.log.info("One replica is tried first. Once it is ready, the service gets min_replicas: 0.")
    return asked | {"replica_policy": policy | {"min_replicas": 1}}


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
    telling = version.most_telling
    log = await common.replica_log(client, SERVICE, name, telling) if telling else ""
    if (version := await read()) and version.has_never_served:
        return "\n".join(filter(None, [await _take_down_unused(client, name), log]))
    if version and version.has_stopped_scaling:  # then nothing takes their place
        for replica in version.hopeful:
            await _terminate(client, name, replica, purge=False)
        stopping = {it["replica_id"] for it in (*version.hopeful, *version.having("SHUTTING_DOWN"))}
        with anyio.move_on_after(_STOP_WAIT):
            while version and stopping & {it["replica_id"] for it in version.replicas if it not in version.failed}:
                await wait.saying(f"Waiting until the replicas of version {version.number} have been taken down.")
                version = await read()
    return "\n".join(filter(None, [_state_after_failure(version) if version else "", log]))


async def _take_down_unused(client: RestClient, name: str) -> str:
    """Take down a service that has never served, which would keep its controller up, and say how that has ended."""
    try:
        with answer_within(_STOP_WAIT, "Its shutdown has not ended yet."):
            await common.take_down(client, SERVICE, name, purge=False)
    except SkyError as error:
        return f"The service has never served, so it is to be taken down, but its replicas may still be up. {error}"
    return "The service has never served, so it has been taken down."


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
