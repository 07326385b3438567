"""The typed requests of the tasks that apply a pool or a service."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from airflow_sky.airflow_api.credentials import credential_masks
from airflow_sky.airflow_api.secrets import secrets_in
from airflow_sky.errors import SkyConfigError
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.request.context import TaskContext
from airflow_sky.request.reading import Reading
from airflow_sky.request.source import TaskSource, plan_version
from airflow_sky.serving.pools import check_pool
from airflow_sky.store.arguments import read_inputs


@dataclass(frozen=True)
class PoolRequest:
    """The arguments of `SkyPoolApplyOperator`."""

    name: str
    update_mode: str
    source: TaskSource | None  # None: the pool is only resized
    workers: int | None
    is_temporary: bool  # a later task takes it down

    def plan(self, task: TaskContext) -> LaunchPlan | None:
        """Read what the arguments name, and return what would be sent."""
        plan = plan_version(self.source, task, "pool") if self.source else None
        check_pool(plan.spec if plan else None, self.workers)
        return plan


@dataclass(frozen=True)
class ServiceVersion:
    """What a task applies as a service."""

    name: str
    update_mode: str
    source: TaskSource
    inputs: Mapping[str, object]
    check: Callable[[str], object] | None

    def plan(self, task: TaskContext) -> LaunchPlan:
        """Read what the arguments name, and return what would be sent."""
        read_inputs(self.inputs, False, lambda place: place)
        (plan := plan_version(self.source, task, "service")).spec.as_service()
        for path, mount in (plan.spec.tasks[0].get("file_mounts") or {}).items() if self.check else ():
            is_named = isinstance(mount, dict) and mount.get("name")
            if is_named and (mount.get("persistent") is False or "://" not in str(mount.get("source") or "://")):
                raise SkyConfigError(
                    f"check cannot be used with the mount at {path}: the candidate would change or delete the bucket "
                    f"{mount['name']}, which production uses too. Mount the local folder itself, or a lasting bucket."
                )
        return plan


@dataclass(frozen=True)
class Rollback:
    """The earlier version of a service that a task brings back."""

    name: str
    update_mode: str
    to_version: int | None  # None: the good one before the latest
    ignore_changes: frozenset[str]


@dataclass(frozen=True)
class ServiceRequest:
    """The arguments of `SkyServiceApplyOperator` or of `SkyServiceRollbackOperator`."""

    version: Reading[ServiceVersion | Rollback]
    credentials: Mapping[str, str]
    poll_interval: float
    time_limit: float | None
    deferrable: bool

    def masks(self, task: TaskContext) -> list[str]:
        """Read the secrets that a replica's log may have, besides those that SkyPilot has stored."""
        looked_up = secrets_in(task.templates.lookups, task.context) or {}
        return [*credential_masks(self.credentials), *looked_up.values()]
