"""Reads when clusters got their machines. On Kubernetes that is when their pods got a node, and with it its GPUs."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence

import anyio

from airflow_sky.client.rest import RestClient, Row
from airflow_sky.errors import SkyError, SkyUnavailableError

_PATIENCE, _AT_ONCE = 30.0, 4  # it takes a call for each cluster
_MOST_KEPT = 50_000
# SkyPilot gives a reason for a pending pod, such as the pull of its image, only once all pods are scheduled.
_HAS_COME = re.compile(r"Launching \(\d+ pod\(s\) pending due to|Instances launched|Cluster successfully provisioned")
_known: dict[str, float | None] = {}  # the answers that cannot change, by cluster hash, which is a UUID


async def read_arrivals(client: RestClient, is_up: Mapping[str, bool], or_raise: bool) -> dict[str, float]:
    """Return the times by cluster hash, with infinity for one that has no machines. Unknown ones are left out."""
    if len(_known) > _MOST_KEPT:
        _known.clear()
    found = {it: _known[it] for it in is_up if it in _known}
    left, problems = iter([it for it in is_up if it not in found]), list[SkyError]()

    async def read() -> None:
        try:
            for cluster in left:
                came = found[cluster] = _arrival(await client.cluster_events(cluster))
                if came not in (None, math.inf) or not is_up[cluster]:
                    _known[cluster] = came
        except SkyError as error:
            problems.append(error)

    with anyio.move_on_after(_PATIENCE):
        async with anyio.create_task_group() as group:
            for _ in range(min(_AT_ONCE, len(is_up) - len(found))):
                group.start_soon(read)
    if or_raise and len(found) < len(is_up):
        raise problems[0] if problems else SkyUnavailableError("SkyPilot did not send its clusters' events in time.")
    return {cluster: came for cluster, came in found.items() if came is not None}


def _arrival(events: Sequence[Row]) -> float | None:
    """Return when the machines came. None if the launch's events have expired, as they do after 30 days."""
    if not any(it["reason"].startswith("Provisioning on") for it in events):
        return None
    return min((float(it["transitioned_at"]) for it in events if _HAS_COME.match(it["reason"])), default=math.inf)
