"""What a task is about to launch."""

from __future__ import annotations

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from airflow_sky.errors import SkyConfigError
from airflow_sky.jobs.owner import Fingerprint
from airflow_sky.spec.fallback import Fallback
from airflow_sky.spec.fingerprint import Parts, hash_of, key_of
from airflow_sky.spec.model import Spec
from airflow_sky.spec.references import Reference

FROM_CREDENTIALS = "credentials"  # the source of a secret that the task's `credentials` have given
_NOT_ON_A_POOL = ("setup", "file_mounts", "volumes", "volume_mounts")


class CacheKey(NamedTuple):
    """What a job's success is cached under."""

    parts: Parts
    contents: Mapping[Reference, str]  # of what can still change while the job runs


@dataclass(frozen=True)
class LaunchPlan:
    """Everything that a backend needs to launch a task's job. It holds secrets, so it is never stored."""

    spec: Spec
    name_prefix: str | None = None  # the readable part of the job's name
    pool: str | None = None
    ranks: int = 1
    launches_in_flight: int | None = None  # wait while the server is working on this many launches of ours
    extra_idle_minutes: int = 0  # added to the spec's autostop. They depend on a setting, so are not in the digest.
    secrets: list[str] = field(default_factory=list, repr=False)  # the values to mask
    secret_references: list[str] | None = field(default_factory=list)  # their templates. None if one has no template.
    secret_sources: dict[str, str] = field(default_factory=dict)  # what says where a secret is from, by its name
    credentials: dict[str, str] = field(default_factory=dict)  # connection ids, by cloud
    lists_ranks: bool = False  # whether the task asks for ranks, even if only one
    shared_machine: str | None = None  # the pool or the cluster, in words, if other jobs run there too
    cluster: str | None = None  # if the task names one
    has_a_down_task: bool = False  # the DAG has a task that may take its cluster down
    arguments: Mapping[str, Any] = field(default_factory=dict, repr=False)  # what it works on, as opposed to its code
    ignore_changes: frozenset[str] = frozenset()
    cache_version: str | None = None
    cache_key: CacheKey | None = None
    fallbacks: Sequence[Fallback] = ()  # they are not in the digest, so a retry attaches to a job that has one
    fallback: str | None = None  # what those in force have set in `spec`

    def __post_init__(self) -> None:
        if self.pool and (ignored := [key for key in _NOT_ON_A_POOL if any(it.get(key) for it in self.spec.tasks)]):
            raise SkyConfigError(
                f"SkyPilot would ignore the `{'` and `'.join(ignored)}` of a job on pool {self.pool}. Put that in the "
                "pool's own spec, or else commands in `run` and files in `inputs`."
            )

    def __str__(self) -> str:
        jobs = "a managed job" if self.ranks == 1 else f"{self.ranks} managed jobs"
        return f"{jobs} for pool {self.pool}" if self.pool else jobs

    def for_one_launch(self) -> LaunchPlan:
        """Return the plan with a folder in the store that no other launch has, of this Airflow or of any other."""
        files = self.spec.files and replace(self.spec.files, launch_id=uuid.uuid4().hex[-16:])
        return replace(self, spec=replace(self.spec, files=files))

    @property
    def digest(self) -> str:
        """A hash that is the same for two plans that would run the same thing."""
        return self.spec.digest + (f"x{self.ranks}" if self.ranks > 1 else "")

    @property
    def fingerprint(self) -> Fingerprint:
        """What the digest does not show, as far as it is known."""
        spec, key = self.spec, self.cache_key
        given = {**self.arguments, "files": [self.ranks, spec.files.tags if spec.files else ""]}
        commits = [it.commit for it in spec.repositories.values()]
        return Fingerprint(
            " ".join(f"{hash_of(name)[:6]}={hash_of(value)[:8]}" for name, value in given.items()),
            spec.bundle.contents.digest[:12] if spec.bundle and spec.sources else None,
            hash_of(commits)[:12] if commits and all(commits) else None,
            key_of(key.parts) if key else None,
            contents_hash(key.contents) if key else None,
            spec.files.launch_id if spec.files else None,
        )


def contents_hash(contents: Mapping[Reference, str]) -> str:
    return hash_of(sorted(contents.items()))[:12]
