"""Deals with a version of a service that has not become ready."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

import anyio

from airflow_sky.client.patience import answer_within
from airflow_sky.client.rest import RestClient
from airflow_sky.client.serve import SERVICE
from airflow_sky.errors import SkyError
from airflow_sky.serving import common
from airflow_sky.serving.rollout import Rollout, Version
from airflow_sky.serving.services import terminate

# Applies the last good version again if it can. It returns whether it has, and a remark.
Restore = Callable[[], Awaitable[tuple[bool, str]]]

_STOP_WAIT = 600.0  # SkyPilot drains a replica for two minutes


async def give_up(client: RestClient, rollout: Rollout, restore: Restore | None = None) -> str:
    """Replace a version that has failed or stop what is left of it, and say how the service stands, with a log."""
    name, wait = rollout.service, common.Waiting(client.log)

    async def read() -> Version | None:
        record = await common.find(client, SERVICE, name)
        is_ours = record and record["spec_hash"] == rollout.spec_hash
        return rollout.version_in(record) if record and is_ours else None

    if (version := await read()) is None:
        return ""
    telling = version.most_telling
    log = await common.replica_log(client, SERVICE, name, telling) if telling else ""
    version = await read()
    is_restored, remark = await restore() if restore and version else (False, "")
    if is_restored:
        return "\n".join([remark, log]).rstrip()
    if version and version.has_never_served:
        return "\n".join(filter(None, [await _take_down_unused(client, name), log]))
    if version and version.has_stopped_scaling:  # then nothing takes their place
        for replica in version.hopeful:
            await terminate(client, name, replica, purge=False)
        stopping = {it["replica_id"] for it in (*version.hopeful, *version.having("SHUTTING_DOWN"))}
        with anyio.move_on_after(_STOP_WAIT):
            while version and stopping & {it["replica_id"] for it in version.replicas if it not in version.failed}:
                await wait.saying(f"Waiting until the replicas of version {version.number} have been taken down.")
                version = await read()
    return "\n".join(filter(None, [f"{remark} {_state_after_failure(version)}".lstrip() if version else "", log]))


async def _take_down_unused(client: RestClient, name: str) -> str:
    """Take down a service that has never served, which would keep its controller up, and say how that has ended."""
    try:
        with answer_within(_STOP_WAIT, "Its shutdown has not ended yet."):
            await common.take_down(client, SERVICE, name, purge=False)
    except SkyError as error:
        return f"The service has never served, so it is to be taken down, but its replicas may still be up. {error}"
    return "The service has never served, so it has been taken down."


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
