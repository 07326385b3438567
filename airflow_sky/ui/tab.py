"""What the tab of one task instance shows."""

from __future__ import annotations

import json
import time
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from airflow_sky.client.masking import HideAll
from airflow_sky.client.rest import Row
from airflow_sky.compat import TaskKey
from airflow_sky.compat.state import raw_xcom
from airflow_sky.errors import SkyConfigError
from airflow_sky.jobs.backends.base import BackendRef
from airflow_sky.jobs.model import CANCELLED, SUCCEEDED, JobState, Stage
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.sensing.selection import JobSelection
from airflow_sky.runtime import settings
from airflow_sky.runtime.arguments import text
from airflow_sky.runtime.job_selection import selection_of
from airflow_sky.runtime.record import JOB, JOB_SENSOR, POOL, Ending, TaskRecord
from airflow_sky.runtime.secrets import is_reference
from airflow_sky.runtime.xcom_keys import LINK_KEY
from airflow_sky.ui import database, sky
from airflow_sky.ui.access import Viewer
from airflow_sky.ui.cache import Reading
from airflow_sky.ui.timeline import Timeline, timeline

T = TypeVar("T")

_LONGEST_RESULT = 20_000
_SLOW = 60.0  # a copy of the table that is older than this is not passed off as live
_KINDS = {
    **dict.fromkeys(("SkyJobOperator", "SkyClusterJobOperator", "SkyletJobOperator", "@task.sky"), JOB),
    **dict.fromkeys(("SkyJobStatusSensor", "SkyJobExitCodeSensor"), JOB_SENSOR),
    **dict.fromkeys(("SkyPoolApplyOperator", "SkyPoolDownOperator", "SkyPoolSensor"), POOL),
    **dict.fromkeys(("SkyCancelOperator", "SkyClusterDownOperator", "SkyReapOperator")),
}
_SKIP = "This task does not run or watch a SkyPilot job."


@dataclass
class Tab:
    """The values that the tab's template shows."""

    note: str | None = None  # in place of a job
    notice: str | None = None  # why what is shown is Airflow's record
    problem: str | None = None
    pending: bool = False  # whether more is on its way
    read_at: float | None = None
    job: JobState | None = None
    where: str | None = None
    url: str | None = None
    exit_codes: list[int] | None = None
    report: str | None = None  # what the task said of its job's end, with the last lines
    withheld: bool = False
    timeline: Timeline | None = None
    result: str | None = None
    current: list[JobState] = field(default_factory=list)  # the ranks, or the jobs that a sensor watches
    earlier: list[JobState] = field(default_factory=list)
    pools: list[Row] = field(default_factory=list)


def tab_of(task: database.Task, viewer: Viewer, chosen: int | None) -> Tab:
    """Build a task's tab. ``chosen`` picks one among the task's own jobs."""
    kind = _kind_of(task)
    if task.record == TaskRecord() and "sky_conn_id" not in task.rendered:
        ours = task.operator.startswith(("Sky", "@task.sky")) and not task.try_number
        return Tab(note="This task has not started yet." if ours else _SKIP)
    if kind is None:
        return Tab(note=_SKIP)
    if origin := task.record.files and task.record.files.cached_from:
        run = f"run {origin.run_id} of {origin.dag_id}" if viewer.sees_logs(origin.dag_id) else "an earlier run"
        return Tab(note=f"This try launched no job: the cache had the result and the outputs of {run}.")
    return _Builder(task, kind, viewer, chosen).build()


def _kind_of(task: database.Task) -> str | None:
    """Return what a task does. A user's subclass has a name of its own, so its record says that."""
    if task.operator in _KINDS:
        return _KINDS[task.operator]
    if task.record.kind:
        return task.record.kind
    # The subclass has failed before it wrote a record, or has run under release 0.1.0, which wrote no kind.
    if task.record.handle or task.rendered.keys() & {"job_name_prefix", "idle_minutes", "command"}:
        return JOB
    if task.record.ending or "submitted_after" in task.rendered:
        return JOB_SENSOR
    return POOL if "sky_pool" in task.rendered and "job_id" not in task.rendered else None


class _Builder:
    def __init__(self, task: database.Task, kind: str, viewer: Viewer, chosen: int | None) -> None:
        self._task, self._kind, self._viewer, self._chosen, self._tab = task, kind, viewer, chosen, Tab()
        self._handle, self._ending = task.record.handle, task.record.ending or Ending()
        self._recorded, self._launches = self._ending.job, kind == JOB

    def build(self) -> Tab:
        tab, ref = self._tab, self._backend_ref()
        if self._kind == POOL:
            return self._pool(ref)
        reading = self._use(sky.listing(ref)) if ref else Reading(error="Airflow no longer knows its server.")
        listing = None if reading.error or time.time() - reading.at > _SLOW else reading.value
        if ref and listing:
            tab.read_at, tab.where = reading.at, listing.where
            jobs = self._launched(ref, listing) if self._launches else (self._watched(listing), [])
            tab.current, tab.earlier = jobs
            if job := self._focus():
                self._describe_live(job, ref, listing)
                return tab
        tab.problem = reading.error
        self._describe_recorded(reading, answered=listing is not None)
        return tab

    def _backend_ref(self) -> BackendRef | None:
        rendered, recorded = self._task.rendered, self._task.record.backend
        if "sky_conn_id" in rendered:
            # A generated cluster name is only in the record. There, a job counts only if it names this task as owner.
            cluster = rendered.get("cluster") or (recorded.cluster if recorded and self._launches else None)
            return database.backend_ref_for(rendered["sky_conn_id"], rendered, cluster, self._task.record.managed)
        if recorded is None:
            return None
        ref = database.backend_ref_for(recorded.conn_id, recorded.encode(), recorded.cluster)
        used = {source.ref for source in database.sources(self._task.key.dag_id)}
        return ref if self._launches and replace(ref, cluster=None) in used else None

    def _pool(self, ref: BackendRef | None) -> Tab:
        tab, name = self._tab, text(self._task.rendered.get("sky_pool"))
        if not (ref and name):
            return Tab(note=_SKIP)
        reading = self._use(sky.pools(ref))
        tab.pools, tab.problem = [pool for pool in reading.value or () if pool["name"] == name], reading.error
        if not tab.pools:
            tab.note = f"Pool {name} does not exist now." if reading.value is not None else _waiting(reading)
        return tab

    def _launched(self, ref: BackendRef, listing: sky.Listing) -> tuple[list[JobState], list[JobState]]:
        key = Owner.of_any_try(settings.deployment(), self._task.key).key
        jobs, ids = listing.by_task.get(key, []), self._handle.job_ids if self._handle else []
        if ids and listing.is_before(ids[0]):
            old = self._use(sky.old_jobs(ref, ids)).value or []
            jobs = [*(job for job in old if job.owner and job.owner.key == key and job not in jobs), *jobs]

        def is_current(job: JobState) -> bool:
            assert job.owner is not None
            if self._handle:
                return job.job_id in ids and self._handle.send_id in ("", job.owner.send_id)
            return job.owner.try_number == self._task.try_number

        return [job for job in jobs if is_current(job)], [job for job in reversed(jobs) if not is_current(job)]

    def _watched(self, listing: sky.Listing) -> list[JobState]:
        task, rendered = self._task, self._task.rendered
        try:
            selection = selection_of(*map(rendered.get, ("job_id", "job_name", "submitted_after")))
        except SkyConfigError:  # Airflow renders a long or lazy list as a remark. The record counts only for own jobs.
            ours = settings.deployment(), task.key.dag_id
            jobs = JobSelection(task.record.job_ids or []).among(listing.jobs)
            return [job for job in jobs if job.owner and (job.owner.deployment, job.owner.dag_id) == ours]
        jobs = selection.among(listing.jobs)
        if selection.job_ids is not None:
            return jobs
        workspace = text(rendered.get("workspace")) or listing.workspace
        jobs = [job for job in jobs if None in (workspace, job.workspace) or workspace == job.workspace]
        # Since the sensor's result, a newer job may have taken the name.
        return [job for job in jobs if not self._recorded or job.job_id == self._recorded.job_id][-1:]

    def _focus(self) -> JobState | None:
        tab = self._tab
        chosen = [job for job in (*tab.current, *tab.earlier) if job.job_id == self._chosen]
        by_urgency = sorted(tab.current, key=lambda job: (job.status in (SUCCEEDED, CANCELLED), not job.ended))
        return next(iter([*chosen, *by_urgency]), None)

    def _describe_live(self, job: JobState, ref: BackendRef, listing: sky.Listing) -> None:
        tab, logs = self._tab, self._viewer.sees_logs(self._task.key.dag_id)
        tab.job = self._masked(job) if logs else job.masked(HideAll())
        tab.exit_codes = list(job.exit_codes or ()) or None
        tab.url = listing.url(job.job_id)
        tab.withheld = logs and not tab.pending and bool(job.deciding.reason) and not tab.job.deciding.reason
        recovered = listing.table and (job.recoveries or job.status == "RECOVERING")
        events = self._use(sky.events(ref, job)).value if recovered else None
        tab.timeline = timeline(job, job.created_at, events or (), time.time())
        if self._recorded and (self._recorded.job_id, self._recorded.name) == (job.job_id, job.name):
            tab.exit_codes = tab.exit_codes or list(self._recorded.exit_codes or ()) or None
            tab.report = self._report(job) if self._launches else None
        if job in tab.current:
            tab.result = self._result()

    def _masked(self, job: JobState) -> JobState:
        """Return the job with its secrets masked.

        Only the try that launched a job, or attached to it, says what its secrets are.
        """
        owner = job.owner
        if owner is None or owner.deployment != settings.deployment():  # the sensor's log has the same reason
            return replace(job, stages=tuple(replace(stage, links=()) for stage in job.stages))
        task = self._task if TaskKey.of(owner) == self._task.key else database.task(TaskKey.of(owner))
        record = task.record if task and self._viewer.sees_logs(owner.dag_id) else TaskRecord()
        references = record.secret_references
        if not task or references is None or not record.handle or record.handle.send_id != owner.send_id:
            return job.masked(HideAll())
        # Airflow masks more than `secrets`, and the rendered fields show where it has.
        known = all(map(is_reference, references)) and "***" not in json.dumps(task.rendered)
        mask = self._use(sky.masker(references, record.credentials, owner.send_id)).value if known else None
        return job.masked(mask or HideAll())

    def _describe_recorded(self, reading: Reading[Any], answered: bool) -> None:
        tab, handle, job = self._tab, self._handle, self._recorded
        if not job and handle:
            stage = Stage(0, handle.name, "LAUNCHED", ended=False)
            job = JobState(handle.job_ids[0], handle.name, (stage,), workspace=handle.workspace)
        if not job:
            unstarted = "This try has not launched a job." if self._launches else "No job that it watches was found."
            tab.note = unstarted if answered else _waiting(reading)
            return
        if not answered:
            why = "SkyPilot cannot be reached" if reading.error else "SkyPilot has not answered yet"
        else:
            newer = handle and reading.at < handle.attached_at + _SLOW and not self._recorded
            why = "SkyPilot has not listed this job yet" if newer else "SkyPilot no longer has this job"
        tab.notice, tab.read_at = f"{why}, so this is what Airflow recorded.", None
        tab.job = job if self._viewer.sees_logs(self._task.key.dag_id) else job.masked(HideAll())
        tab.where, tab.url = self._task.record.backend_name, raw_xcom(self._task.key, LINK_KEY)
        tab.exit_codes, tab.report, tab.result = list(job.exit_codes or ()) or None, self._report(job), self._result()
        tab.timeline = timeline(job, handle.launched_at if handle else None, (), 0.0)

    def _report(self, job: JobState) -> str | None:
        shown = job.status != SUCCEEDED and self._viewer.sees_logs(self._task.key.dag_id)
        return self._ending.message if shown else None

    def _result(self) -> str | None:
        if not self._viewer.sees_xcoms(self._task.key.dag_id):
            return None
        name = "results" if self._handle and len(self._handle.job_ids) > 1 else "result"
        value = raw_xcom(self._task.key, "return_value" if self._task.operator == "@task.sky" else name)
        whole = json.dumps(value, indent=2, ensure_ascii=False)
        cut = whole[:_LONGEST_RESULT] + "\n... The XCom tab has the rest."
        return None if value is None else cut if len(whole) > _LONGEST_RESULT else whole

    def _use(self, reading: Reading[T]) -> Reading[T]:
        self._tab.pending |= reading.pending
        return reading


def _waiting(reading: Reading[Any]) -> str:
    return "SkyPilot cannot be reached, and Airflow has recorded nothing." if reading.error else "Asking SkyPilot..."
