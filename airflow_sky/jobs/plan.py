"""What a task is about to launch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from airflow_sky.spec.fallback import Fallback
from airflow_sky.spec.fingerprint import Parts, key_of
from airflow_sky.spec.model import Spec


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
    credentials: dict[str, str] = field(default_factory=dict)  # connection ids, by cloud
    lists_ranks: bool = False  # whether the task asks for ranks, even if only one
    shared_machine: str | None = None  # the pool or the cluster, in words, if other jobs run there too
    cache_version: str | None = None
    cache_parts: Parts | None = None
    fallbacks: Sequence[Fallback] = ()  # they are not in the digest, so a retry attaches to a job that has one
    fallback: str | None = None  # what those in force have set in `spec`

    def __str__(self) -> str:
        jobs = "a managed job" if self.ranks == 1 else f"{self.ranks} managed jobs"
        return f"{jobs} for pool {self.pool}" if self.pool else jobs

    @property
    def digest(self) -> str:
        """A hash that is the same for two plans that would run the same thing."""
        ranks = f"x{self.ranks}" if self.ranks > 1 else ""
        return self.spec.digest + ranks + (cache_tag(self.cache_parts) if self.cache_parts else "")


def cache_tag(parts: Parts) -> str:
    """Return the part of a launch's digest that shows which cache key its job has."""
    return f".k{key_of(parts)[:12]}"
