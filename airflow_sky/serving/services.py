"""Applies a version of a service, and takes a service down."""

from __future__ import annotations

import json
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace

from airflow_sky.client.rest import RestClient, Row
from airflow_sky.client.serve import KEPT, SERVICE, balancer_settings, service_hash
from airflow_sky.errors import SkyConfigError, SkyRequestError
from airflow_sky.jobs.backends.upload import prepare
from airflow_sky.serving import common
from airflow_sky.serving.rollout import Rollout, Version
from airflow_sky.spec.fingerprint import Description
from airflow_sky.spec.model import Document, Spec, marked_yaml
from airflow_sky.spec.references import INPUT

# Is given the service's record, the task and its version, and whether that is about to be sent or is there already.
Note = Callable[[Row | None, Document, Rollout, bool], Awaitable[None]]
AGAIN = "airflow_sky_again"


@dataclass(frozen=True)
class NewVersion:
    """A version that is ready to be sent. It holds secrets."""

    task: Document
    config: Document
    blob_id: str | None
    mark: str  # a hash of what its replicas run
    fixed: dict[str, str]  # hashes of the settings that no update can change
    description: Description

    @classmethod
    async def prepare(cls, client: RestClient, name: str, spec: Spec, description: Description) -> NewVersion:
        """Log what is being sent, and upload its files."""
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
        return cls(task, ready.config, blob_id, mark, fixed | balancer_settings(task["service"]), description)

    @property
    def spec_hash(self) -> str:
        return service_hash(self.mark, self.task["service"])

    def as_candidate(self, owner: Mapping[str, str]) -> NewVersion:
        """Return the version with one replica, and with its owner in its metadata."""
        section = {key: it for key, it in self.task["service"].items() if key != "replica_policy"} | {"replicas": 1}
        return replace(
            self, task=self.task | {"service": section, "_metadata": {**self.task.get("_metadata", {}), **owner}}
        )


async def apply_service(
    client: RestClient,
    name: str,
    new: NewVersion,
    mode: str,
    is_tried: bool = False,
    note: Note | None = None,
    may_differ: bool = False,
) -> Rollout:
    """Create or update a service unless it is already as asked, and return the version to wait for.

    :param is_tried: Whether a version that scales to zero has been seen to work.
    :param may_differ: Whether the service's version may be another although it has this one's hash.
    """
    rollout, task, description = Rollout(name, "", is_new=False), new.task, new.description

    async def change(record: Row | None) -> None:
        nonlocal rollout
        _check_not_broken(name, record)
        kept, section = common.kept_settings(SERVICE, name, record, new.fixed, description.ignored), task["service"]
        if not is_tried and not (record and record["spec_hash"] == new.spec_hash):
            section = _for_a_trial(client, section, can_update=bool(record) or not new.blob_id)
        rollout = replace(rollout, spec_hash=service_hash(new.mark, section), is_trial=section != task["service"])
        marks = {SERVICE.mark: f"1-{new.mark}", KEPT: json.dumps(kept, sort_keys=True)}
        sent = task | {"service": section, "_metadata": {**task.get("_metadata", {}), **marks}}
        is_there = not common.needs_recording(client.log, SERVICE, record, kept) and _has(record, rollout)
        is_there &= rollout.is_new or not may_differ
        if record and description.unseen and not is_there:
            client.log.warning("Service %s gets a new version. %s", name, description.blind_spots())
        rollout = _expected(rollout, record, is_there)
        await _send(client, record, rollout, sent, new.config, new.blob_id, mode, is_there, note)

    await common.apply(client, SERVICE, name, change)
    return rollout


async def apply_again(
    client: RestClient,
    rollout: Rollout,
    task: Document,
    config: Document,
    blob_id: str | None,
    mode: str,
    over: str | None,
    keeps_replicas: bool,
    note: Note,
) -> Rollout:
    """Apply an earlier version's task again. With ``over``, do that only in place of the version that has this hash.

    New replicas are safer than ``keeps_replicas``. SkyPilot renumbers those that run the same task, and until its next
    probe, its load balancer takes them for inactive and can refuse every request.
    """
    rollout = replace(rollout, is_new=False)

    async def change(record: Row | None) -> None:
        nonlocal rollout
        _check_not_broken(rollout.service, record)
        is_there = _has(record, rollout)
        if not record or not (is_there or over in (None, record["spec_hash"])):
            raise SkyConfigError("someone has changed the service meanwhile")
        rollout = _expected(rollout, record, is_there)
        sent = task if keeps_replicas else with_replicas_of(task, str(rollout.version))
        await _send(client, record, rollout, sent, config, blob_id, mode, is_there, note)

    await common.apply(client, SERVICE, rollout.service, change)
    return rollout


def with_replicas_of(task: Document, version: str) -> Document:
    """Return a task that differs from all but the one that was applied again as this version."""
    return task | {"_metadata": {**task.get("_metadata", {}), AGAIN: version}}


def _has(record: Row | None, rollout: Rollout) -> bool:
    return record is not None and record["spec_hash"] == rollout.spec_hash


def _check_not_broken(name: str, record: Row | None) -> None:
    if record and record["status"] in common.BROKEN_STATUSES:
        raise SkyConfigError(
            f"Service {name} is {record['status']}, and cannot be updated. Check the cloud for its replicas, then "
            "take it down with purge=True."
        )


def _expected(rollout: Rollout, record: Row | None, is_there: bool) -> Rollout:
    """Return a version with its number, and with what the service has of it so far."""
    if not (record and is_there):
        return replace(rollout, is_new=True, version=record["version"] + 1 if record else 1)
    version = Version(record)
    earlier = [it["replica_id"] for it in version.failed]
    is_new = rollout.is_new or not version.serves_alone
    return replace(rollout, is_new=is_new, earlier_failures=earlier, version=version.number)


async def _send(
    client: RestClient,
    record: Row | None,
    rollout: Rollout,
    task: Document,
    config: Document,
    blob_id: str | None,
    mode: str,
    is_there: bool,
    note: Note | None,
) -> None:
    """Send a version. If it is there already, give it another chance."""
    name, text = rollout.service, marked_yaml(task, {})
    if not is_there:
        await client.check_feasible(text, config)  # SkyPilot would try for ever, and cannot withdraw a version
    if note:
        await note(record, task, rollout, not is_there)
    if record and is_there:
        client.log.info("Service %s already has this spec, as version %d.", name, record["version"])
        await _try_again(client, name, Version(record))
    else:
        await client.service_apply(name, text, mode if record else None, blob_id, config)
        client.log.info("Service %s has been %s.", name, "updated" if record else "created")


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
        await terminate(client, name, replica, purge=True)


async def terminate(client: RestClient, name: str, replica: Row, purge: bool) -> None:
    """Take one replica down."""
    try:
        await client.terminate_replica(name, replica["replica_id"], purge)
    except SkyRequestError as error:  # as when it has just failed, or gone
        client.log.warning("%s", error)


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
