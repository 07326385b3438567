"""Decides how much of a job's own text a page may show, outside the task that knows its secrets."""

from __future__ import annotations

import json
from dataclasses import replace

from airflow_sky.airflow_api import identity
from airflow_sky.airflow_api.secrets import is_reference
from airflow_sky.client.masking import HideAll, Masker
from airflow_sky.compat import TaskKey
from airflow_sky.jobs.model import JobState
from airflow_sky.jobs.owner import masks_digest
from airflow_sky.jobs.watch.explanation import Explanation
from airflow_sky.ui import database, sky
from airflow_sky.ui.access import Viewer
from airflow_sky.ui.cache import Reading


def masked(
    job: JobState, shown_for: database.Task, viewer: Viewer, why: Explanation | None = None
) -> tuple[JobState, bool]:
    """Return the job with ``why`` it waits and with its secrets masked, and whether those are still being read.

    Only the try that launched a job, or attached to it, says what its secrets are. The job says if it has none.
    """
    owner, why = job.owner, why or Explanation()
    if not viewer.sees_logs(shown_for.key.dag_id):
        return job.masked(HideAll()), False
    if owner is None or not identity.of_server().owns(owner):  # the sensor's log has the same reason
        return why.applied_to(replace(job, stages=tuple(replace(it, links=()) for it in job.stages)), Masker()), False
    task = shown_for if TaskKey.of(owner) == shown_for.key else database.task(TaskKey.of(owner))
    mask = Reading[Masker]()
    if task and viewer.sees_logs(owner.dag_id):
        record = task.record
        # Users can write XComs, so the job itself has to vouch for the list.
        is_vouched = masks_digest(record.secret_references, record.credentials) == owner.masks
        if owner.masks == masks_digest([], {}) and not _has_masked_fields(task):
            mask = Reading(Masker())
        elif is_vouched and record.handle and record.handle.send_id == owner.send_id:
            mask = masker(task, owner.send_id)
    hide = mask.value or HideAll()
    return why.applied_to(job, hide).masked(hide), mask.pending


def masker(task: database.Task, launch: str) -> Reading[Masker]:
    """Return the masker for the secrets in a task's record. There is none unless they can all be looked up."""
    references = task.record.secret_references
    if references is None or not all(map(is_reference, references)) or _has_masked_fields(task):
        return Reading()
    return sky.masker(references, task.record.credentials, launch)


def _has_masked_fields(task: database.Task) -> bool:
    """Return whether Airflow has masked something of a task's, which may be more than its ``secrets``."""
    return "***" in json.dumps(task.rendered)
