"""Says how the latest version of a service or a pool stands. To SkyPilot, either is READY while any version is."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from airflow_sky.client.rest import Row
from airflow_sky.serving.rollout import Version

UPDATING, UPDATE_FAILING, UPDATE_FAILED = "UPDATING", "UPDATE_FAILING", "UPDATE_FAILED"  # not SkyPilot's
_FAILURES = {
    "FAILED": "its setup or run command failed",
    "FAILED_INITIAL_DELAY": "it was not ready within initial_delay_seconds",
    "FAILED_PROBING": "it stopped answering its readiness probe",
    "FAILED_PROVISION": "SkyPilot could not launch its machine",
    "FAILED_CLEANUP": "it has not been taken down, and may still be up",
}


class Standing(NamedTuple):
    """The status to show for a service or a pool. The rest is only for a latest version that failures keep short."""

    status: str
    reasons: tuple[str, ...] = ()
    failed: Row | None = None  # the replica whose log is likely to say most


def standing(record: Row) -> Standing:
    """Judge a service's or a pool's record. Failed replicas that others have replaced are history."""
    version, status = Version(record), str(record["status"])
    is_short = len(version.ready) < (record["target_num_replicas"] or record.get("workers") or 1)
    if not (version.failed and is_short):
        return Standing(UPDATING if status == "READY" and version.older else status)
    if status == "READY" and version.older:
        status = UPDATE_FAILING if version.hopeful else UPDATE_FAILED
    elif status == "NO_REPLICA" and not version.hopeful:  # SkyPilot can leave a pool so after its workers fail
        status = "FAILED"
    counts = sorted(Counter(it["status"] for it in version.failed).items())
    reasons = [f"{count} {name}: {_FAILURES.get(name, 'SkyPilot does not say why')}." for name, count in counts]
    serving = sorted(Counter(it["version"] for it in version.older).items())
    reasons += [f"Version {number} is still in use, with {count} READY." for number, count in serving]
    newest = max(version.failed, key=lambda it: it["replica_id"])
    return Standing(status, (f"Version {version.number} has {len(version.ready)} READY.", *reasons), newest)
