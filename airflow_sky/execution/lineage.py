"""What OpenLineage is told of a job, and a job of OpenLineage. Its provider is imported only if it is installed."""

from __future__ import annotations

import importlib.util
from typing import Any


def parent_run(ti: Any) -> dict[str, str]:
    """The variables by which OpenLineage's tools inside a job file their runs under the task's."""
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


def lineage(record: dict[str, Any] | None) -> Any:
    """``record`` is what `Attempt` keeps of its launch."""
    from airflow.providers.openlineage.extractors import OperatorLineage
    from openlineage.client.event_v2 import Dataset
    from openlineage.client.facet_v2 import external_query_run

    if not record or "ticket" not in record:
        return OperatorLineage()
    ids, buckets = record["ticket"]["job_ids"], record["buckets"]
    job = external_query_run.ExternalQueryRunFacet(externalQueryId=",".join(map(str, ids)), source=record["site"])
    return OperatorLineage(
        inputs=[Dataset(bucket["namespace"], bucket["name"]) for bucket in buckets if bucket["read"]],
        outputs=[Dataset(bucket["namespace"], bucket["name"]) for bucket in buckets if bucket["written"]],
        run_facets={"externalQuery": job},
    )
