"""Says where the outputs of a try's jobs are."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from airflow_sky.airflow_api.record import FilesRecord
from airflow_sky.errors import SkyError
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.owner import Fingerprint
from airflow_sky.remote.store_urls import StoreUrl, launch_folder


def place_of(url: str | None) -> StoreUrl:
    """Read a URL that we have stored."""
    if not (place := StoreUrl.parse(url or "")):
        raise SkyError("A stored URL is damaged.")
    return place


def folder_of(files: FilesRecord, handle: JobHandle) -> StoreUrl:
    return launch_folder(place_of(files.folder), (handle.fingerprint or Fingerprint()).launch_id)


def output_urls(files: FilesRecord | None, handle: JobHandle) -> dict[str, Any]:
    if not (files and files.outputs):
        return {}
    if files.outputs_tag not in handle.spec_hash:
        raise SkyError(
            f"Job {handle.job_ids[0]} was launched before the task's outputs or its store were changed, so it does not "
            "save what the task now declares. A retry or a clear launches one that does."
        )
    folder = folder_of(files, handle)
    urls = {name: [str(folder / rank / name) for rank in range(len(handle.job_ids))] for name in files.outputs}
    return urls if files.by_rank else {name: url for name, [url] in urls.items()}


def every_url(outputs: Mapping[str, Any]) -> list[str]:
    """List the URLs of all outputs, for all ranks."""
    return [url for urls in outputs.values() for url in ([urls] if isinstance(urls, str) else urls)]
