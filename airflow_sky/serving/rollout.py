"""Judges how far a service's latest version has come.

SkyPilot has no status for that: a service is READY while any version serves. It takes a replica that fails down by
itself. If none of that version has been ready yet, it then stops scaling the service until the failure is purged.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from airflow_sky.client.rest import Row
from airflow_sky.client.serve import HOPEFUL, outdated_replicas
from airflow_sky.jobs.stored import Stored

SETUP_FAILED = ("FAILED", "FAILED_INITIAL_DELAY")  # a replica whose launch has failed is tried again; these are not
_STOPS_SCALING = (*SETUP_FAILED, "FAILED_CLEANUP")
_MOST_FAILURES = 3  # for each replica that is wanted, where SkyPilot would go on replacing them for ever


@dataclass(frozen=True)
class Rollout(Stored):
    """The version of a service that a task waits for."""

    service: str
    spec_hash: str
    is_new: bool = True  # otherwise it was already serving alone when the task came
    earlier_failures: list[int] = field(default_factory=list)  # the replicas that had failed by then
    outage_timeout: float | None = None
    is_trial: bool = False  # it has one replica in place of none, and the task applies again once that is ready
    version: int | None = None  # its number, as it was expected when it was sent
    restores: int | None = None  # the earlier version that it is another of
    candidate_of: str | None = None  # the service that it is checked for
    inputs: dict[str, str] | None = None  # a candidate's, for that service's history
    copies: list[str] | None = None  # of those, in the store

    def version_in(self, record: Row) -> Version:
        """Return the latest version. Its earlier failures count only while no replica has taken their place."""
        version = Version(record, self.earlier_failures)
        return version if version.replicas else Version(record)


class Version:
    """The replicas of a service's latest version, less those that are ``ignored``."""

    def __init__(self, record: Row, ignored: Collection[int] = ()) -> None:
        self._record, self.number = record, record["version"]
        every = [it for it in record["replica_info"] if it["replica_id"] not in ignored]
        self.replicas = [it for it in every if it["version"] == self.number]
        self.older = [it for it in every if it["version"] != self.number and it["status"] == "READY"]
        self.outdated = [it for it in outdated_replicas(record) if it["replica_id"] not in ignored]
        self.ready, self.hopeful = self.having("READY"), self.having(*HOPEFUL)
        self.failed = [it for it in self.replicas if it["status"].startswith("FAILED")]

    def having(self, *statuses: str) -> list[Row]:
        return [it for it in self.replicas if it["status"] in statuses]

    @property
    def wanted(self) -> int | None:
        """How many replicas it needs. None while the service's controller does not answer."""
        target, least = self._record["target_num_replicas"], self._record.get("min_replicas")
        return None if target is None else max(target, 1 if least is None else least)

    @property
    def serves_alone(self) -> bool:
        """Whether it has all its replicas, and no older one gets requests. One that has scaled to zero needs none."""
        if not self.wanted:
            return self.wanted == 0 and not self.older
        is_active = self.number in (self._record["active_versions"] or ())
        return is_active and len(self.ready) >= self.wanted and not self.older

    @property
    def has_taken_over(self) -> bool:
        """Whether it answers every request, though it may lack a replica for the moment."""
        return self.serves_alone or bool(self.ready and not self.older)

    @property
    def has_stopped_scaling(self) -> bool:
        """Whether SkyPilot has probably stopped replacing replicas. It does not say if one has been ready before."""
        # FAILED_CLEANUP hides what has failed. If that was the launch, SkyPilot goes on.
        stops = self.having(*SETUP_FAILED) if self.keeps_failing else self.having(*_STOPS_SCALING)
        return 0 < len(stops) < self._most_failures and not self.having("READY", "NOT_READY")

    @property
    def has_failed_to_start(self) -> bool:
        """Whether no replica is ready, and after a failure none is likely to be."""
        is_hopeless = self.having(*_STOPS_SCALING) or (self.failed and not self.hopeful) or self.is_failing_now
        return bool(is_hopeless) and not self.ready

    @property
    def is_dead(self) -> bool:
        """Whether every replica has failed, and SkyPilot has finished taking them down."""
        return self.has_stopped_scaling and not self.hopeful and not self.having("SHUTTING_DOWN", "PREEMPTED")

    @property
    def keeps_failing(self) -> bool:
        """Whether so many replicas have failed that more tries are not worth waiting for."""
        return len(self.failed) >= self._most_failures

    @property
    def is_failing_now(self) -> bool:
        """Whether as many have failed in a row. SkyPilot keeps old failures, but no replica that was scaled down."""
        statuses = {it["replica_id"]: it["status"] for it in self.replicas}
        newest_first = (statuses.get(number, "READY") for number in range(max(statuses, default=0), 0, -1))
        since_success = takewhile(lambda status: status not in ("READY", "NOT_READY"), newest_first)
        return sum(status.startswith("FAILED") for status in since_success) >= self._most_failures

    @property
    def has_never_served(self) -> bool:
        """Whether it is the service's first version, and no replica has ever been ready."""
        return self.number == 1 and not self._record["uptime"] and not self.having("READY", "NOT_READY")

    @property
    def most_telling(self) -> Row | None:
        """The replica whose log best says what is wrong. That of one which is FAILED_CLEANUP may not be saved yet."""
        cleaned = [it for it in self.failed if it["status"] != "FAILED_CLEANUP"]
        candidates = self.having(*SETUP_FAILED) or cleaned or self.failed or self.replicas
        return max(candidates, key=lambda it: it["replica_id"], default=None)

    @property
    def _most_failures(self) -> int:
        return _MOST_FAILURES * (self.wanted or 1)

    def result(self, replicas: int) -> dict[str, Any]:
        """Return what a task returns of a service that has so many ready replicas."""
        record = self._record
        return {"service": record["name"], "endpoint": record["endpoint"], "version": self.number, "replicas": replicas}

    def __str__(self) -> str:
        counts = Counter(it["status"] for it in self.replicas)
        said = ", ".join(f"{count} {status}" for status, count in sorted(counts.items())) or "none yet"
        older = f" Older versions have {len(self.older)} READY." if self.older else ""
        return f"Version {self.number} of service {self._record['name']} has replicas: {said}.{older}"
