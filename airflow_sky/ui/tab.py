"""What the tab of one task instance shows."""

from __future__ import annotations

import contextlib
import json
import re
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from airflow_sky.airflow_api import identity
from airflow_sky.airflow_api.arguments import text
from airflow_sky.airflow_api.record import JOB, JOB_SENSOR, POOL, SERVICE, Ending, TaskRecord
from airflow_sky.airflow_api.xcom_keys import LINK_KEY, MARKS_KEY
from airflow_sky.client import serve
from airflow_sky.client.masking import HideAll
from airflow_sky.compat import ENDED_STATES, TaskKey
from airflow_sky.compat.state import as_dict, raw_xcom
from airflow_sky.errors import SkyConfigError, SkyError
from airflow_sky.jobs.backends.base import BackendRef
from airflow_sky.jobs.cost.charges import Cost
from airflow_sky.jobs.model import CANCELLED, CANCELLING, ENDED, SUCCEEDED, JobState, waiting_stages
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.sensing.selection import JobSelection
from airflow_sky.request.job_selection import selection_of
from airflow_sky.store.outputs import output_urls
from airflow_sky.ui import database, masks, sky
from airflow_sky.ui.access import Viewer
from airflow_sky.ui.cache import Reading
from airflow_sky.ui.checkpoints import LastSave, last_save
from airflow_sky.ui.costs import with_costs
from airflow_sky.ui.gather import Served
from airflow_sky.ui.gauges import Gauge, gauges
from airflow_sky.ui.lines import Line, job_query, key_of
from airflow_sky.ui.metrics import TaskCharts, task_charts
from airflow_sky.ui.records import Records
from airflow_sky.ui.service_history import PastVersion, past_versions
from airflow_sky.ui.timeline import Timeline, recorded_events, timeline
from airflow_sky.ui.versions import standing

T = TypeVar("T")

_LONGEST_RESULT = 20_000
_CANCEL_REASON = re.compile(r"\nReason: Cancellation requested by user .*")  # which is only the connection's
_KINDS = {
    **dict.fromkeys(("SkyJobOperator", "SkyClusterJobOperator", "SkyletJobOperator", "@task.sky"), JOB),
    **dict.fromkeys(("SkyJobStatusSensor", "SkyJobExitCodeSensor"), JOB_SENSOR),
    **dict.fromkeys(("SkyPoolApplyOperator", "SkyPoolDownOperator", "SkyPoolSensor"), POOL),
    **dict.fromkeys(
        ("SkyServiceApplyOperator", "SkyServiceDownOperator", "SkyServiceRollbackOperator", "SkyServiceSensor"), SERVICE
    ),
    **dict.fromkeys(("SkyCancelOperator", "SkyClusterDownOperator", "SkyReapOperator")),
}
_SKIP = "This task does not run or watch a SkyPilot job."
_ASKING = "Asking SkyPilot..."
_NOT_RUN = {
    **{state: f"This task is {state}, and has not run." for state in ENDED_STATES},
    **{state: f"This task was marked {state}, and has not run." for state in ("success", "failed")},
    "upstream_failed": "This task has not run, as a task before it has failed.",
}


@dataclass
class Tab:
    """The values that the tab's template shows."""

    note: str | None = None  # in place of a job
    notice: str | None = None  # why what is shown is Airflow's record, or is old
    problem: str | None = None
    pending: bool = False  # whether more is on its way
    read_at: float | None = None  # if SkyPilot's word is shown
    line: Line | None = None  # the job that is shown, unmasked
    job: JobState | None = None
    where: str | None = None
    url: str | None = None
    exit_codes: list[int] | None = None
    report: str | None = None  # what the task said of its job's end, with the last lines
    withheld: bool = False
    cancelled_by: str | None = None
    timeline: Timeline | None = None
    cost_read_at: float | None = None  # if the cost is SkyPilot's word
    gauges: list[Gauge] = field(default_factory=list)
    metrics: TaskCharts | None = None
    fallback: str | None = None
    inputs: dict[str, str] = field(default_factory=dict)
    outputs: dict[str, Any] = field(default_factory=dict)  # None for one that has not been saved
    checkpoint: tuple[str, Reading[LastSave]] | None = None  # with its path
    cached_from: Owner | None = None
    origin_exists: bool = False
    result: str | None = None
    current: list[Line] = field(default_factory=list)  # the ranks, or the jobs that a sensor watches
    earlier: list[Line] = field(default_factory=list)
    pools: list[Served] = field(default_factory=list)
    services: list[Served] = field(default_factory=list)
    history: Reading[list[PastVersion]] | None = None  # of its service

    @property
    def is_asking(self) -> bool:
        """Whether it has nothing to show until SkyPilot's answer comes."""
        return self.note == _ASKING


def tab_of(task: database.Task, viewer: Viewer, chosen: str) -> Tab:
    """Build a task's tab. ``chosen`` picks one among the task's own jobs, by its id or its `job_query`."""
    kind = _kind_of(task)
    if task.record == TaskRecord() and "sky_conn_id" not in task.rendered:
        ours = task.operator.startswith(("Sky", "@task.sky")) and not task.try_number
        return Tab(note=_NOT_RUN.get(task.state or "", "This task has not started yet.") if ours else _SKIP)
    return Tab(note=_SKIP) if kind is None else _Builder(task, kind, viewer, chosen).build()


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
    def __init__(self, task: database.Task, kind: str, viewer: Viewer, chosen: str) -> None:
        self._task, self._kind, self._viewer, self._chosen, self._tab = task, kind, viewer, chosen, Tab()
        self._handle, self._ending = task.record.handle, task.record.ending or Ending()
        self._recorded, self._launches = self._ending.job, kind == JOB
        self._sees_logs, self._sees_xcoms = viewer.sees_logs(task.key.dag_id), viewer.sees_xcoms(task.key.dag_id)

    def build(self) -> Tab:
        tab, ref, files = self._tab, self._backend_ref(), self._task.record.files
        if self._kind == POOL:
            return self._served(ref, serve.POOL, "sky_pool", tab.pools)
        if self._kind == SERVICE:
            return self._served(ref, serve.SERVICE, "service", tab.services)
        if self._launches and self._sees_xcoms:
            tab.metrics = task_charts(ref, self._task)
            tab.pending |= tab.metrics.pending
        if files and files.cached_from:
            return self._cached(files.cached_from)
        reading = self._use(sky.listing(ref)) if ref else Reading(error="Airflow no longer knows its server.")
        self._collect(listing := reading.value)
        if (line := self._focus()) is None:
            unstarted = "This try has not launched a job." if self._launches else "No job that it watches was found."
            tab.note, tab.problem = _waiting(ref, reading) if reading.is_stale else unstarted, reading.error
            return tab
        if line.ref and listing:
            self._describe_live(line, listing)
        else:
            self._describe_recorded(line)
        if why := self._why_old(line, ref, reading):
            source = f", so this is what {'SkyPilot said last' if line.ref else 'Airflow recorded'}"
            tab.notice, tab.problem = f"{why}{'' if line.job.status == ENDED else source}.", reading.error
        self._describe(line)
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

    def _served(self, ref: BackendRef | None, kind: serve.Kind, argument: str, shown: list[Served]) -> Tab:
        tab, name = self._tab, text(self._task.rendered.get(argument))
        if not (ref and name):
            return Tab(note=_SKIP)
        reading = self._use(sky.served(ref, kind))
        shown[:], tab.problem = [it for it in Served.all_in(reading) if it.record["name"] == name], reading.error
        if reading.value is None:
            tab.note = _waiting(ref, reading)
        elif reading.is_stale:
            tab.notice = f"{_why_not_live(ref, reading)}, so this is what it said last."
        if reading.value is not None and not shown:
            tab.note, tab.read_at = f"{kind.noun.capitalize()} {name} does not exist.", reading.at
        self._describe_version(ref, kind, shown)
        tab.history = self._use(past_versions(ref, name, self._viewer)) if kind is serve.SERVICE else None
        return tab

    def _describe_version(self, ref: BackendRef, kind: serve.Kind, shown: list[Served]) -> None:
        """Add why the task's version has failed: in the task's own words, or else from a failed replica's log."""
        tab, record = self._tab, self._task.record
        ours = next((it.record for it in shown if record.version == record.mark_of(it.record["spec_hash"])), None)
        if record.version and shown and not ours and shown[0].record["spec_hash"]:
            tab.note = f"The {kind.noun}'s latest version is not the one that this task has applied."
        if not self._sees_logs:
            return
        tab.report = self._ending.message
        if not tab.report and ours and (replica := standing(ours).failed):
            mask = self._use(masks.masker(self._task, str(record.version))).value
            tab.report = self._use(sky.failed_log(ref, kind, ours, replica, mask)).value if mask else None
            tab.withheld = not (mask or tab.pending)

    def _cached(self, origin: Owner) -> Tab:
        tab = self._tab
        tab.note = "This try launched no job, and cost nothing: the cache had the result and the outputs of"
        if self._viewer.sees_tasks(origin.dag_id):
            tab.cached_from, tab.origin_exists = origin, bool(database.existing([TaskKey.of(origin)]))
        else:
            tab.note += " an earlier run."
        self._describe_data()
        return tab

    def _collect(self, listing: sky.Listing | None) -> None:
        """Find the task's jobs, in Airflow's record and in SkyPilot's table, and tell this try's from earlier ones."""
        tab, handle = self._tab, self._handle
        if not self._launches:
            tab.current = [self._line_of(job, listing) for job in self._watched(listing)] if listing else []
            if self._recorded:
                recorded = self._line_of(self._recorded, None)
                same = recorded.job.job_id, recorded.job.name
                laid = [it.over(recorded) if (it.job.job_id, it.job.name) == same else it for it in tab.current]
                tab.current = laid or [recorded]
            return
        lines = {line.key: line for line in Records(**self._task.key._asdict()).refresh()}
        for line in (self._line_of(job, listing) for job in self._launched(listing)) if listing else ():
            lines[line.key] = line.over(lines[line.key]) if line.key in lines else line
        lines = {key: listing.concluded(line) for key, line in lines.items()} if listing else lines

        def is_current(line: Line) -> bool:
            if handle:
                return line.job.job_id in handle.job_ids and handle.send_id in ("", line.owner.send_id)
            return line.owner.try_number == self._task.try_number

        ordered, readings = with_costs(sorted(lines.values(), key=lambda it: (it.owner.sent_at, it.job.job_id)))
        tab.cost_read_at = min((self._use(it).at for it in readings), default=None)
        tab.current, tab.earlier = list(filter(is_current, ordered)), [it for it in ordered[::-1] if not is_current(it)]

    def _line_of(self, job: JobState, listing: sky.Listing | None) -> Line:
        owner = job.owner or replace(Owner.of_any_try("", self._task.key), sent_at=job.submitted_at or 0.0)
        if listing:
            return Line.of_live(job, owner, listing.read_at, listing.ref, listing.url(job.job_id))
        return Line(key_of(job, owner), job, owner, job.deciding.ended_at or job.deciding.started_at or 0.0)

    def _launched(self, listing: sky.Listing) -> list[JobState]:
        keys, ids = identity.of_server().keys_of(self._task.key), self._handle.job_ids if self._handle else []
        jobs = sorted((job for key in keys for job in listing.by_task.get(key, [])), key=lambda job: job.job_id)
        old = self._use(sky.old_jobs(listing.ref, ids)).value or [] if ids and listing.is_before(ids[0]) else []
        return [*(job for job in old if job.owner and job.owner.key in keys), *jobs]

    def _watched(self, listing: sky.Listing) -> list[JobState]:
        task, rendered = self._task, self._task.rendered
        try:
            selection = selection_of(*map(rendered.get, ("job_id", "job_name", "submitted_after")))
        except SkyConfigError:  # Airflow renders a long or lazy list as a remark. The record counts only for own jobs.
            this = identity.of_server()
            jobs = JobSelection(task.record.job_ids or []).among(listing.jobs)
            return [job for job in jobs if job.owner and this.owns(job.owner) and job.owner.dag_id == task.key.dag_id]
        jobs = selection.among(listing.jobs)
        if selection.job_ids is not None:
            return jobs
        workspace = text(rendered.get("workspace")) or listing.workspace
        jobs = [job for job in jobs if None in (workspace, job.workspace) or workspace == job.workspace]
        # Since the sensor's result, a newer job may have taken the name.
        return [job for job in jobs if not self._recorded or job.job_id == self._recorded.job_id][-1:]

    def _focus(self) -> Line | None:
        tab = self._tab
        chosen = [it for it in (*tab.current, *tab.earlier) if self._chosen in (str(it.job.job_id), job_query(it.job))]
        by_urgency = sorted(tab.current, key=lambda it: (it.job.status in (SUCCEEDED, CANCELLED), not it.job.ended))
        return next(iter([*chosen, *by_urgency, *tab.earlier]), None)

    def _describe_live(self, line: Line, listing: sky.Listing) -> None:
        tab, job = self._tab, line.job
        tab.read_at, tab.where, tab.url = listing.read_at, listing.where, line.url
        why = self._use(sky.explanation(listing.ref, job)).value if listing.table and waiting_stages(job) else None
        tab.job, pending = masks.masked(job, self._task, self._viewer, why)
        tab.pending |= pending
        tab.withheld = self._sees_logs and not tab.pending and bool(job.deciding.reason) and not tab.job.deciding.reason
        events = recorded_events(line.seen)
        if listing.table and job.interruptions and not events:
            if (read := self._use(sky.events(listing.ref, job))).value is None and read.pending:
                job = replace(job, stages=tuple(replace(it, ran=None) for it in job.stages))  # or they are lumped
            events = read.value or []
        tab.timeline = timeline(job, job.created_at, events, line.as_of)

    def _why_old(self, line: Line, ref: BackendRef | None, reading: Reading[sky.Listing]) -> str | None:
        """Say why what is shown of a job is not SkyPilot's word of just now, if it is not."""
        listing, backend = reading.value, self._task.record.backend
        if listing is None or reading.is_stale:
            return _why_not_live(ref, reading)
        if line.ref and not listing.is_gone:
            return None
        if listing.is_too_early_for(line):
            return "SkyPilot has not listed this job yet"
        if backend and backend.down and line.job.ended:
            return "Its cluster has been taken down"
        return "Its cluster is stopped or gone" if listing.is_gone else "SkyPilot no longer has this job"

    def _describe_recorded(self, line: Line) -> None:
        tab = self._tab
        told = self._recorded if self._is_the_deciding_job(line) else None  # this one has the reasons
        job = told if told and told.status == line.job.status else line.job
        tab.job = job if self._sees_logs else job.masked(HideAll())
        tab.where = self._task.record.backend_name
        tab.url = raw_xcom(self._task.key, LINK_KEY) if line in tab.current[:1] else None
        tab.timeline = timeline(line.job, line.owner.sent_at, recorded_events(line.seen), line.as_of)

    def _describe(self, line: Line) -> None:
        """Add what is the same whether the job is SkyPilot's word or Airflow's."""
        tab, job, options = self._tab, line.job, self._task.record.options
        recorded = line.seen.job if line.seen else self._recorded if self._is_the_deciding_job(line) else None
        tab.line, tab.exit_codes = line, list(job.exit_codes or (recorded and recorded.exit_codes) or ()) or None
        if job.status in (CANCELLED, CANCELLING, ENDED):
            person = database.who_cancelled(TaskKey.of(line.owner), job.job_id, job.name)
            recorded_by = line.seen.cancelled_by if line.seen else None
            tab.cancelled_by = f"{person}, on Airflow's SkyPilot page" if person else recorded_by or job.cancelled_by
        shows_report = job.status != SUCCEEDED and self._sees_logs and (self._launches or tab.notice)
        if shows_report and self._is_the_deciding_job(line):
            tab.report = _CANCEL_REASON.sub("", self._ending.message or "")
        tab.fallback = job.owner.fallback if self._launches and job.owner else None
        if line not in tab.current:
            return
        self._describe_data()
        if (files := self._task.record.files) and files.checkpoint and self._sees_xcoms and job.status != SUCCEEDED:
            self._describe_checkpoint(files.checkpoint[0], job)
        if self._launches and self._handle and options:
            tab.fallback = tab.fallback or self._handle.fallback
            dollars = Cost().with_others([it.cost or Cost() for it in tab.current]).dollars
            marks = as_dict(raw_xcom(self._task.key, MARKS_KEY))
            tab.gauges = gauges(options, job, line.owner.sent_at, dollars, marks, line.as_of)

    def _describe_checkpoint(self, path: str, job: JobState) -> None:
        ids = self._handle.job_ids if self._handle else []
        if self._task.record.owner and (ref := self._backend_ref()):
            rank = ids.index(job.job_id) if job.job_id in ids else 0
            self._tab.checkpoint = path, self._use(last_save(ref, self._task, rank))

    def _describe_data(self) -> None:
        """Add the inputs, the outputs and the result, which are all in XCom."""
        tab, files = self._tab, self._task.record.files
        if self._sees_xcoms:
            tab.result = self._result()
            tab.inputs = files.inputs if files else {}
            tab.outputs = {it: raw_xcom(self._task.key, f"outputs.{it}") for it in (files.outputs if files else ())}
            if self._handle and tab.current and all(it.job.status == SUCCEEDED for it in tab.current):
                with contextlib.suppress(SkyError):  # the job has saved them, and its task may not have said so yet
                    saved = output_urls(files, self._handle)
                    tab.outputs = {name: url or saved[name] for name, url in tab.outputs.items()}

    def _is_the_deciding_job(self, line: Line) -> bool:
        is_same = self._recorded and (self._recorded.job_id, self._recorded.name) == (line.job.job_id, line.job.name)
        return bool(is_same) and line in self._tab.current

    def _result(self) -> str | None:
        name = "results" if self._handle and len(self._handle.job_ids) > 1 else "result"
        value = raw_xcom(self._task.key, "return_value" if self._task.operator == "@task.sky" else name)
        whole = json.dumps(value, indent=2, ensure_ascii=False)
        cut = whole[:_LONGEST_RESULT] + "\n... The XCom tab has the rest."
        return None if value is None else cut if len(whole) > _LONGEST_RESULT else whole

    def _use(self, reading: Reading[T]) -> Reading[T]:
        self._tab.pending |= reading.pending
        return reading


def _why_not_live(ref: BackendRef | None, reading: Reading[Any]) -> str:
    if ref and database.is_missing(ref.conn_id):
        return f"Airflow has no connection {ref.conn_id}"
    return "SkyPilot cannot be reached" if reading.error and not reading.is_late else "SkyPilot has not answered yet"


def _waiting(ref: BackendRef | None, reading: Reading[Any]) -> str:
    return f"{_why_not_live(ref, reading)}, and nothing is recorded." if reading.error else _ASKING
