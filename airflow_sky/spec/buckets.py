"""The buckets that a job mounts, named as OpenLineage names datasets."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from airflow_sky.spec.model import Document, Spec, secrets_of
from airflow_sky.spec.mounts import expand

_BUCKET = re.compile(r"([a-z][a-z0-9]*)://(?:[^/@]*@)?([^/?#]+)/*([^?#]*)")  # without any login or signature
_SCHEMES = {"gcs": "gs"}


class Bucket(NamedTuple):
    """A bucket's path as an OpenLineage dataset, and whether the job can read and write it."""

    namespace: str
    name: str
    read: bool
    written: bool


def buckets(spec: Spec) -> list[Bucket]:
    """List the buckets that a spec mounts. An address that holds a secret is left out."""
    is_written: dict[tuple[str, str], bool] = {}
    for task in spec.tasks:
        secrets = {name: value for name, value in secrets_of(task).items() if value}
        for url, is_writable in _mounts(task):
            parts = _BUCKET.match(expand(url, secrets))
            if parts and not any(secret in "/".join(parts.groups()) for secret in spec.secrets if secret):
                key = f"{parts[1]}://{parts[2]}", parts[3].rstrip("/") or "/"
                is_written[key] = is_writable or is_written.get(key, False)
    return [Bucket(*key, read=True, written=it) for key, it in is_written.items()]


def _mounts(task: Document) -> Iterator[tuple[str, bool]]:
    """Yield each mount's address, and whether it can be written.

    SkyPilot does not say what a job does with a mount, so one that can be written counts as read and written.
    """
    for mount in task.get("file_mounts", {}).values():
        if isinstance(mount, str):
            yield mount, False
            continue
        config: Any = mount.get("config") if isinstance(mount.get("config"), dict) else {}
        read_only = any(isinstance(it, dict) and it.get("read_only") for it in config.values())
        writable = str(mount.get("mode") or "MOUNT").upper() != "COPY" and not read_only
        if url := mount_url(mount):
            yield url, writable


def mount_url(mount: Document) -> str | None:
    """Return the address of a mount's bucket, unless SkyPilot chooses it."""
    if isinstance(source := mount.get("source"), str) and "://" in source:
        return source
    store = str(mount.get("store") or "").lower()
    return f"{_SCHEMES.get(store, store)}://{mount['name']}" if store and mount.get("name") else None
