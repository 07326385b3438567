"""What a task keeps in XCom about its job: for itself once it resumes, for the listener, lineage and the web UI.

It is a stored format, so keys are only ever added.

``target``, ``owner``                A job operator's dataclasses of those names, from before its launch.
``ticket``, ``waiting``              The same, from after it.
``launch``                           In place of ``ticket``, while the task is deferred to its launch.
``managed``, ``job_ids``             What a sensor asks about, where its rendered fields may not say.
``site``, ``buckets``                For lineage.
``secrets``, ``credentials``         What names the job's secrets, as in `JobTrigger`.
``ending``                           The ``job`` as it was last seen, and the ``message`` about it. Both are masked.
"""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from airflow_sky.compat import TaskKey, redact, state

if TYPE_CHECKING:
    from airflow_sky.client.retry import Log

RECORD_KEY = "_sky_job"


def as_dict(stored: Any) -> dict[str, Any]:
    """Read a value of Airflow's database that should be a dict. Some releases store its JSON as text."""
    if isinstance(stored, str) and stored.startswith("{"):
        try:
            stored = json.loads(stored)
        except ValueError:
            return {}
    return stored if isinstance(stored, dict) else {}


def keep_for_the_ui(task: TaskKey, record: dict[str, Any], log: Log) -> None:
    """The task's result does not depend on it."""
    try:
        if ending := record.get("ending"):  # Airflow knows of more secrets than ours, such as a password in `envs`
            job = ending["job"] and {**ending["job"], "stages": [redact(stage) for stage in ending["job"]["stages"]]}
            record = {**record, "ending": {"job": job, "message": redact(ending["message"])}}
        state.xcom_set(task, RECORD_KEY, record)
    except Exception as error:
        log.warning("The SkyPilot tab may be incomplete, as Airflow did not store its record: %r", error)
