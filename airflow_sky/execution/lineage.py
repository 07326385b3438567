"""Describes a job to OpenLineage, and its task's run to the job. That provider is imported only if it is installed."""

from __future__ import annotations

import importlib.util
from typing import Any

from airflow_sky.runtime.record import TaskRecord


def parent_run(ti: Any) -> dict[str, str]:
    """Return the variables by which OpenLineage's tools inside a job file their runs under the task's."""
    if importlib.util.find_spec("airflow.providers.openlineage") is None:
        return {}
    from airflow.providers.openlineage import conf

    if conf.is_disabled():
        return {}
    from airflow.providers.openlineage.plugins import macros

    found = {"OPENLINEAGE_PARENT_ID": macros.lineage_parent_id(ti)}
    if hasattr(macros, "lineage_root_parent_id"):
        found["OPENLINEAGE_ROOT_PARENT_ID"] = macros.lineage_root_parent_id(ti)
    return found


def lineage(record: TaskRecord | None) -> Any:
    """Describe a task's job, and the buckets that it mounts, to OpenLineage."""
    from airflow.providers.openlineage.extractors import OperatorLineage
    from openlineage.client.event_v2 import Dataset
    from openlineage.client.facet_v2 import external_query_run

    if not (record and record.handle):
        return OperatorLineage()
    ids, buckets = record.handle.job_ids, record.buckets
    job = external_query_run.ExternalQueryRunFacet(
        externalQueryId=",".join(map(str, ids)), source=str(record.backend_name)
    )
    return OperatorLineage(
        inputs=[Dataset(bucket["namespace"], bucket["name"]) for bucket in buckets if bucket["read"]],
        outputs=[Dataset(bucket["namespace"], bucket["name"]) for bucket in buckets if bucket["written"]],
        run_facets={"externalQuery": job},
    )
