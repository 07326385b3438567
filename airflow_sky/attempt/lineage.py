"""Describes a job to OpenLineage and to assets. OpenLineage need not be installed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from airflow_sky.airflow_api.record import TaskRecord
from airflow_sky.store.outputs import every_url, place_of


def lineage(record: TaskRecord | None, outputs: Mapping[str, Any]) -> Any:
    """Describe a task's job, the buckets that it mounts, its inputs and its outputs to OpenLineage."""
    from airflow.providers.openlineage.extractors import OperatorLineage
    from openlineage.client.event_v2 import Dataset
    from openlineage.client.facet_v2 import external_query_run

    if not (record and (record.handle or record.ending)):
        return OperatorLineage()
    read = [(it["namespace"], it["name"]) for it in record.buckets if it["read"]]
    read += map(_dataset, record.files.inputs.values() if record.files else ())
    written = [(it["namespace"], it["name"]) for it in record.buckets if it["written"]]
    written += map(_dataset, every_url(outputs))
    facets = {}
    if record.handle:
        ids = ",".join(map(str, record.handle.job_ids))
        facets["externalQuery"] = external_query_run.ExternalQueryRunFacet(ids, str(record.backend_name))
    return OperatorLineage([Dataset(*it) for it in read], [Dataset(*it) for it in written], facets)


def tell_assets(context: Any, outlets: Iterable[Any], outputs: Mapping[str, Any]) -> None:
    """Put the outputs' URLs in the extra of the event of each asset that the task updates."""
    for asset in (outlet for outlet in outlets if outputs and hasattr(outlet, "uri")):
        context["outlet_events"][asset].extra["outputs"] = dict(outputs)


def _dataset(url: str) -> tuple[str, str]:
    place = place_of(url)
    return "file" if place.scheme == "file" else f"{place.scheme}://{place.bucket}", place.key or "/"
