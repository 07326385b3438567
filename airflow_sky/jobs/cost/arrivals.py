"""Reads when clusters got their machines. On Kubernetes that is when their pods got a node, and with it its GPUs."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import anyio

from airflow_sky.client.rest import RestClient, Row
from airflow_sky.errors import SkyError, SkyUnavailableError

_PATIENCE, _AT_ONCE = 30.0, 4  # it takes a call for each cluster
_MOST_KEPT, _SOON = 50_000, 600.0
# SkyPilot gives a reason for a pending pod, such as the pull of its image, only once all pods are scheduled.
_HAS_COME = re.compile(r"Launching \(\d+ pod\(s\) pending due to|Instances launched|Cluster successfully provisioned")
_known: dict[str, float | None] = {}  # the answers that cannot change, by cluster hash, which is a UUID


class Cluster(NamedTuple):
    """A cluster whose launch may have waited in a queue."""

    cluster_hash: str
    launched_at: float
    is_up: bool


async def read_arrivals(client: RestClient, clusters: Sequence[Cluster], or_raise: bool) -> dict[str, float]:
    """Return the times by cluster hash, with infinity for one that has no machines. Unknown ones are left out."""
    if len(_known) > _MOST_KEPT:
        _known.clear()
    found = {it.cluster_hash: _known[it.cluster_hash] for it in clusters if it.cluster_hash in _known}
    unread, problems = [it for it in clusters if it.cluster_hash not in found], list[SkyError]()
    left = iter(unread)

    async def read() -> None:
        try:
            for cluster_hash, launched_at, is_up in left:
                came = found[cluster_hash] = _arrival(await client.cluster_events(cluster_hash), launched_at)
                if came not in (None, math.inf) or not is_up:
                    _known[cluster_hash] = came
        except SkyError as error:
            problems.append(error)

    with anyio.move_on_after(_PATIENCE):
        async with anyio.create_task_group() as group:
            for _ in unread[:_AT_ONCE]:
                group.start_soon(read)
    if or_raise and any(it.cluster_hash not in found for it in unread):
        raise problems[0] if problems else SkyUnavailableError("SkyPilot did not send its clusters' events in time.")
    return {cluster_hash: came for cluster_hash, came in found.items() if came is not None}


def _arrival(events: Sequence[Row], launched_at: float) -> float | None:
    """Return when the machines came. None if the first launch's events have expired, as they do after 30 days."""
    asked = (it["transitioned_at"] for it in events if it["reason"].startswith("Provisioning on"))
    if min(asked, default=math.inf) > launched_at + _SOON:
        return None
    return min((float(it["transitioned_at"]) for it in events if _HAS_COME.match(it["reason"])), default=math.inf)
