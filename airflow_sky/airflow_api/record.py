"""What a task keeps in XCom about its job. The resumed task, the sweep, lineage and the web UI read it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from airflow_sky.airflow_api.xcom_keys import RECORD_KEY, SEEN_KEY
from airflow_sky.client.retry import Log, best_effort
from airflow_sky.compat import TaskKey, redact, state
from airflow_sky.jobs.backends.base import BackendRef
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.launch.launcher import LaunchState
from airflow_sky.jobs.model import JobState
from airflow_sky.jobs.owner import Owner, masks_digest
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.jobs.snapshot import JobSnapshot
from airflow_sky.jobs.stored import Stored, UnreadableValue
from airflow_sky.jobs.watch.loop import WatchOptions
from airflow_sky.spec.fingerprint import hash_of

JOB, JOB_SENSOR, POOL, SERVICE = "job", "job_sensor", "pool", "service"  # the kinds of task
_MOST_SEEN = 100


@dataclass(frozen=True)
class Ending(Stored):
    """The job as it was last seen, and the task's message about it. Both are masked."""

    job: JobState | None = None
    message: str | None = None


@dataclass(frozen=True)
class FilesRecord(Stored):
    """Where a try's job has its inputs, outputs and results, and what its success is cached under."""

    store: str | None
    folder: str
    stages: int
    inputs: dict[str, str] = field(default_factory=dict)  # URLs, by path
    outputs: list[str] = field(default_factory=list)
    outputs_tag: str = ""
    by_rank: bool = False
    cache_parts: dict[str, str] | None = None
    references: list[tuple[str, str, str]] | None = None  # those of the cache key that are looked up again at the end
    cached_from: Owner | None = None  # the try whose success has made a job needless
    checkpoint: tuple[str, str] | None = None  # its path on the node, and its URL
    metrics: str | None = None  # the URL of the folder that the task's instances share


@dataclass(frozen=True)
class TaskRecord(Stored):
    """One try's record. Users can write XComs, so it may say where to look, but never what anyone may do."""

    stored_names: ClassVar[Mapping[str, str]] = {
        "backend": "target",
        "backend_name": "site",
        "handle": "ticket",
        "options": "waiting",
        "secret_references": "secrets",
    }

    kind: str | None = None
    # A job operator writes these before its launch.
    backend: BackendRef | None = None
    owner: Owner | None = None
    buckets: list[dict[str, Any]] = field(default_factory=list)  # for lineage
    secret_references: list[str] | None = None  # as in `LaunchPlan`
    credentials: dict[str, str] = field(default_factory=dict)
    files: FilesRecord | None = None
    pool: str | None = None
    hardware: str | None = None  # what it asks for, in words
    jobs: list[JobSnapshot] = field(default_factory=list)  # those of earlier tries, and at its end its own
    # It adds these after its launch, with `launch` instead of `handle` while it is deferred to the launch.
    options: WatchOptions | None = None
    launch: LaunchState | None = None
    handle: JobHandle | None = None
    backend_name: str | None = None
    user_name: str | None = None
    # A sensor writes these, because its rendered fields may not say them.
    managed: bool | None = None
    job_ids: list[int] | None = None
    # A task that applies a pool or a service writes this, and the sources of its secrets.
    version: str | None = None  # `mark_of` the version that it has applied
    ending: Ending | None = None
    unsettled: bool | None = None  # in spite of its ending, a job or the task's own cluster may be left
    kept_until: float | None = None  # the reaper leaves the task's own cluster to its autodown until then
    has_replay: bool | None = None  # whether the task has that XCom

    @classmethod
    def of_version(cls, kind: str, spec_hash: str, plan: LaunchPlan) -> TaskRecord:
        """Make the record of a task that has applied a version of a pool or a service."""
        record = cls(kind, secret_references=plan.secret_references, credentials=dict(plan.credentials))
        return replace(record, version=record.mark_of(spec_hash))

    def mark_of(self, spec_hash: str | None) -> str:
        """Hash a version together with the sources of its secrets, so that a list that was edited matches none."""
        return hash_of([spec_hash, masks_digest(self.secret_references, self.credentials)])


def read_record(task: TaskKey) -> TaskRecord | None:
    """Read a task's record from within a task. Raises if Airflow cannot be asked."""
    stored = state.xcom_get(task, RECORD_KEY)
    return TaskRecord.decode(stored) if stored else None


def read_record_in_database(task: TaskKey) -> TaskRecord | None:
    """Read a task's record straight from Airflow's database. One that is damaged counts as none."""
    try:
        return TaskRecord.decode(stored) if (stored := state.as_dict(state.raw_xcom(task, RECORD_KEY))) else None
    except UnreadableValue:
        return None


def write_record(task: TaskKey, record: TaskRecord) -> None:
    """Store a task's record. Raises if Airflow does not take it."""
    stored = record.encode()
    if record.hardware:
        stored["hardware"] = redact(record.hardware)
    if ending := stored.get("ending"):  # Airflow knows of more secrets than we do, such as a password in `envs`
        ending["message"] = redact(ending.get("message"))
        if job := ending.get("job"):
            job["stages"] = [redact(stage) for stage in job["stages"]]
    state.xcom_set(task, RECORD_KEY, stored)


def write_snapshots(task: TaskKey, snapshots: Sequence[JobSnapshot]) -> None:
    """Store how a try's jobs were last seen. The trigger of a cleared try may do that, so it is not in the record."""
    if snapshots:
        state.xcom_set(task, SEEN_KEY, [it.encode() for it in snapshots[:_MOST_SEEN]])


def write_record_for_ui(task: TaskKey, record: TaskRecord, log: Log) -> None:
    """Store a record on which the task's result does not depend. A failure is only logged."""
    with best_effort(log, "The SkyPilot tab may be incomplete, as Airflow did not store its record."):
        write_record(task, record)


def try_to_store(store: Callable[[], None], log: Log) -> bool:
    """Write an XCom that the task can do without, and return whether that worked."""
    with best_effort(log, "The task goes on, although an XCom could not be stored."):
        store()
        return True
    return False
