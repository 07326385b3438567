"""Reads SkyPilot's cost report, which has a row for each time that a cluster was made."""

from __future__ import annotations

import math
import time
from collections.abc import Collection
from dataclasses import dataclass, replace

from airflow_sky.client.label import Label
from airflow_sky.client.rest import Row
from airflow_sky.errors import SkyProtocolError
from airflow_sky.jobs.backends.cluster_machines import GOES_WITH_TASK
from airflow_sky.jobs.backends.hardware import Hardware
from airflow_sky.jobs.cost.arrivals import Cluster, read_arrivals
from airflow_sky.jobs.cost.meter import Meter, Prices, dearest
from airflow_sky.jobs.owner import Owner

_DAY = 86_400
# SkyPilot bills each attempt to get machines, also one that gets none. A long wait for capacity makes hundreds.
_GOT_NO_MACHINES = "Provision failed"
# These have no price list. One attempt to get machines can wait there for hours, and SkyPilot counts that as uptime.
OWN_HARDWARE = ("kubernetes", "slurm", "ssh")


@dataclass(frozen=True)
class Rental:
    """One cluster, from its launch to its end. Points in time are the server's."""

    name: str
    spans: tuple[tuple[float, float], ...]  # for which it was up
    is_up: bool  # then its last span ends now
    resources: str | None
    hardware: Hardware | None
    hourly: float | None
    launched_at: float = 0.0
    infra: str | None = None
    user: str | None = None
    user_name: str | None = None
    # Only a report on named clusters says these three.
    owner: Owner | None = None  # of the last launch on it
    goes_with_task: bool = False  # that launch's task takes it down
    replica_of: str | None = None  # the noun of a pool or a service
    may_have_queued: bool = False  # then its spans may be far longer than it has had machines
    is_coming: bool = False  # SkyPilot has asked for its machines, and may not have them
    exists: bool = False  # if only stopped
    cluster_hash: str | None = None

    @property
    def is_one_tasks(self) -> bool:
        """Whether it has a generated name and goes with its task, so that no other job has used it."""
        return self.goes_with_task and self.owner is not None and self.name.endswith(self.owner.key)

    def held_from(self, came: float) -> Rental:
        """Return the cluster with only the time since its machines came."""
        is_held = came < math.inf
        spans = tuple((min(max(start, came), end), end) for start, end in self.spans if is_held)
        return replace(self, spans=spans, is_up=self.is_up and is_held, may_have_queued=False, is_coming=False)


async def read_rentals(
    meter: Meter, since: float, names: Collection[str] | None = None, or_raise: bool = False
) -> list[Rental]:
    """List the clusters that have been up since then, oldest first: those with these names, or else all.

    A wait in a queue is taken off, as far as its end can be read soon. With ``or_raise``, a failure to read it raises.
    """
    prices = meter.prices
    rows = await meter.client.cost_report(math.ceil(max(0, time.time() - since) / _DAY) + 1, names)
    try:
        rentals = sorted((_rental(row, prices) for row in rows), key=lambda rental: rental.launched_at)
    except (KeyError, TypeError, ValueError) as error:
        raise SkyProtocolError(f"SkyPilot's cost report could not be read ({type(error).__name__}).") from None
    queued = [it for it in rentals if it.may_have_queued and it.spans and (it.is_up or it.spans[-1][1] >= since)]
    longest_first = sorted(queued, key=lambda it: it.spans[0][0] - it.spans[-1][1])
    clusters = [Cluster(it.cluster_hash, it.launched_at, it.is_up) for it in longest_first if it.cluster_hash]
    came = await read_arrivals(meter.client, clusters, or_raise)
    return [it.held_from(came[it.cluster_hash]) if it.cluster_hash in came else it for it in rentals]


def _rental(row: Row, prices: Prices) -> Rental:
    intervals = [(start, end) for start, end in row["usage_intervals"] or () if start is not None]
    seconds, is_up = float(row["duration"] or 0), any(end is None for _, end in intervals)
    open_for = seconds - sum(end - start for start, end in intervals if end is not None)
    spans = tuple((start, start + open_for if end is None else end) for start, end in intervals if end != start)
    is_empty = not is_up and str(row.get("last_event")).startswith(_GOT_NO_MACHINES)
    hardware, label = Hardware.parse(row.get("resources_str")), Label.parse(row.get("last_creation_command"))
    total = float(row.get("total_cost") or 0)  # 0 is what it says when it has no price
    return Rental(
        name=row["name"],
        spans=() if is_empty else spans,
        is_up=is_up,
        resources=row["resources_str"] if hardware else None,
        hardware=hardware,
        hourly=total / seconds * 3600 if total > 0 and seconds else dearest(row.get("resources_str"), prices.hourly),
        launched_at=intervals[0][0] if intervals else 0.0,
        infra=f"{row['cloud']} ({row['region']})" if row.get("cloud") and row.get("region") else None,
        user=row.get("user_hash"),
        user_name=row.get("user_name"),
        owner=Owner.from_metadata(label.values) if label else None,
        goes_with_task=label is not None and GOES_WITH_TASK in label.values,
        replica_of=None if label else row.get("replica_of"),
        may_have_queued=str(row.get("cloud")).lower() in OWN_HARDWARE,
        is_coming=row.get("status") == "INIT",
        exists=row.get("status") is not None,
        cluster_hash=row.get("cluster_hash"),
    )
