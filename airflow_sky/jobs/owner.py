"""Which task a job belongs to. A launch has no idempotency key, so this is written into the job itself.

The name and the metadata are stored formats: later releases must read what is written here.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from airflow_sky.jobs.stored import Stored, UnreadableValue

METADATA_KEY = "airflow_sky"
_READABLE_LENGTH = 40
_HOST_LABEL = 63  # a job group's name is a part of its members' host names


@dataclass(frozen=True)
class Fingerprint(Stored):
    """Hashes of what a job was launched with. Each is None if it is unknown, or if the job has no such thing."""

    arguments: str | None = None  # hashes of the names and values of what it works on, as in `name=value name=value`
    uploads: str | None = None
    commits: str | None = None
    cache_key: str | None = None
    contents: str | None = None  # of the references in that key
    launch_id: str | None = None  # names the folder in the store that only this launch writes to

    def has_other_arguments(self, other: Fingerprint) -> bool:
        """Return whether an argument that both have is not the same. One that has come or gone is new code."""
        own, others = (dict(re.findall(r"(\w+)=(\w+)", it.arguments or "")) for it in (self, other))
        return any(others.get(name, value) != value for name, value in own.items())

    def differs_in(self, other: Fingerprint, *fields: str) -> bool:
        """Return whether one of these fields is known on both sides, and is not the same."""
        pairs = ((getattr(self, name), getattr(other, name)) for name in fields)
        return any(own and others and own != others for own, others in pairs)


@dataclass(frozen=True)
class Owner(Stored):
    """The task instance and the try that launched a job."""

    deployment: str
    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    # The generation is what an automatic retry keeps, and what a clear, or a new run under an old id, changes.
    run_started: float
    max_tries: int
    try_number: int
    spec_hash: str = ""
    waited: bool = True  # whether the task stays to see the job end
    ranks: int = 1
    send_id: str = ""
    sent_at: float = 0.0
    fallback: str | None = None  # what the fallbacks in force have set
    masks: str | None = None  # `masks_digest` of the job's secrets, if they all have references
    fingerprint: Fingerprint | None = None
    airflow_id: str | None = None  # which releases up to 0.2.0 did not have

    @classmethod
    def of_any_try(cls, deployment: str, task: tuple[str, str, str, int], airflow_id: str | None = None) -> Owner:
        """Build an owner that names only the task instance, which is enough for the key and the names."""
        return cls(deployment, *task, 0.0, 0, 0, airflow_id=airflow_id)

    @property
    def key(self) -> str:
        """What names the task instance of one Airflow. It is the end of the name of each of its jobs."""
        return f"{self.airflow_id}-{self.task_key}" if self.airflow_id else self.task_key

    @property
    def task_key(self) -> str:
        """A hash of the task instance, which is the same in an Airflow that has the same name and ids."""
        place = [self.deployment, self.dag_id, self.run_id, self.task_id, self.map_index]
        return hashlib.sha256(json.dumps(place).encode()).hexdigest()[:12]

    @property
    def generation(self) -> tuple[float, int]:
        return self.run_started, self.max_tries

    @property
    def may_retry(self) -> bool:
        """Whether Airflow has a retry left after this try."""
        return self.try_number <= self.max_tries

    @property
    def execution_id(self) -> str:
        """An id that is the same for every job of one generation."""
        return hashlib.sha256(json.dumps([self.key, *self.generation]).encode()).hexdigest()[:16]

    @property
    def turn(self) -> tuple[float, int]:
        """A sort key for one task instance's tries. Try numbers keep rising through clears; ``max_tries`` may not."""
        return self.run_started, self.try_number

    def job_name(self, prefix: str | None = None) -> str:
        """Return a name that SkyPilot accepts, and that is safe unquoted in file names and scripts."""
        index = f"-{self.map_index}" if self.map_index >= 0 else ""
        words = re.findall(r"[a-zA-Z0-9]+", prefix or f"{self.dag_id}-{self.task_id}")
        room = min(_READABLE_LENGTH, _HOST_LABEL - len(f"{index}-{self.key}"))
        readable = "-".join(words)[:room].rstrip("-")
        if not readable[:1].isalpha():
            readable = f"job-{readable}".rstrip("-")
        return f"{readable}{index}-{self.key}"

    def cluster_name(self) -> str:
        """Return a name for the task's cluster. It is the same for every try, so each finds what the last left."""
        return self.job_name(self.task_id[:20]).lower()

    def to_metadata(self) -> dict[str, str]:
        """Return the owner as a job's metadata. It is one string, because gRPC carries metadata as a map of strings."""
        return {METADATA_KEY: json.dumps(self.encode(), separators=(",", ":"))}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any] | None) -> Owner | None:
        """Read the owner from a job's metadata.

        Return None for a job that is not ours, or whose owner cannot be read. Such a job is never touched.
        """
        try:
            return cls.decode(json.loads((metadata or {})[METADATA_KEY]))
        except (KeyError, TypeError, ValueError, UnreadableValue):
            return None


def task_label(task_id: str, map_index: int) -> str:
    """Return a task instance's name within its run, as in ``train[3]``."""
    return f"{task_id}[{map_index}]" if map_index >= 0 else task_id


def masks_digest(references: Sequence[str] | None, credentials: Mapping[str, str]) -> str | None:
    """Return a hash of where a job's secrets come from. In the job, it vouches for the list that XCom has."""
    sources = json.dumps([sorted(references or ()), sorted(credentials.items())])
    return None if references is None else hashlib.sha256(sources.encode()).hexdigest()[:16]
