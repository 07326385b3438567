"""Opens a store from Airflow, which reads and writes only small files there: manifests, results and cache entries."""

from __future__ import annotations

import functools
import os
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from airflow_sky.errors import SkyConfigError
from airflow_sky.remote.places import Place
from airflow_sky.remote.stores import GCS, S3, Disk, Store
from airflow_sky.remote.transfer import Transfer, TransferError
from airflow_sky.runtime.credentials import aws_endpoint, aws_hook, optional_gcp_key
from airflow_sky.spec.files import read_store

_CLOUDS = {"s3": "aws", "gs": "gcp"}


class StoreAccess:
    """Reaches a task's store and its inputs.

    A URL is reached through the connection that it names, or else the store's, or else the one in ``credentials``.
    With none of those, the worker's own identity is used.
    """

    def __init__(
        self,
        store: Place | None,
        credentials: Mapping[str, str],
        warn: Callable[[str], None] = lambda message: None,
        patience: float = 0,
    ) -> None:
        self._store, self._credentials, self._warn, self._patience = store, credentials, warn, patience
        self._endpoint, self._open = functools.cache(aws_endpoint), functools.cache(_open)

    def for_node(self, place: Place) -> Place:
        """Return the place with the endpoint and the region of its connection. No key goes with it."""
        if place.scheme != "s3" or not (conn_id := self._conn_id(place)):
            return place
        endpoint, region = self._endpoint(conn_id)
        return place._replace(endpoint=endpoint, region=region)

    def transfer(self, place: Place) -> Transfer:
        """Return the calls for a place's bucket or disk."""
        store = self._store
        if store and store.scheme == place.scheme == "file" and not os.path.isdir(store.key):
            raise TransferError(f"Airflow's worker has no folder {store.key}")
        opened = self._open(place.scheme, place.bucket, self._conn_id(place))
        return Transfer(opened, self._patience, self._warn)

    def _conn_id(self, place: Place) -> str | None:
        of_store = self._store.conn_id if self._store and self._store.scheme == place.scheme else None
        return place.conn_id or of_store or self._credentials.get(_CLOUDS.get(place.scheme, ""))


def optional_store(url: Any) -> Place | None:
    """Read a connection's store where it only says which connection reaches its own URLs, so that none is needed."""
    try:
        return read_store(url, "The store")
    except SkyConfigError:
        return None


def try_store(store: Place) -> None:
    """Write a file to a store, list it, read it and remove it. Raises `TransferError` if any of that fails."""
    transfer, folder = StoreAccess(store, {}).transfer(store), store / f"check-{uuid.uuid4().hex}"
    transfer.write(folder / "file", b"airflow-sky")
    try:
        if list(transfer.describe(folder).files) != ["file"] or transfer.read(folder / "file") != b"airflow-sky":
            raise TransferError(f"{store} does not give back what was written to it")
    finally:
        transfer.remove(folder)


def _open(scheme: str, bucket: str, conn_id: str | None) -> Store:
    try:
        if scheme == "s3":
            return S3(_s3_client(conn_id), bucket)
        return _gcs(bucket, conn_id) if scheme == "gs" else Disk()
    except ImportError:
        extra = _CLOUDS[scheme]
        raise SkyConfigError(
            f"To read {scheme}:// URLs, Airflow needs the extra `{extra}`: airflow-sky[{extra}]."
        ) from None


def _s3_client(conn_id: str | None) -> Any:
    import boto3

    if conn_id is None:
        return boto3.Session().client("s3", config=S3.settings())
    hook = aws_hook(conn_id, "s3")
    settings = S3.settings().merge(hook.config)
    if hook.conn_config.endpoint_url and hasattr(settings, "request_checksum_calculation"):
        settings.request_checksum_calculation = "when_required"  # as on a node
    return hook.get_client_type(config=settings)


def _gcs(bucket: str, conn_id: str | None) -> Store:
    from google.auth.exceptions import DefaultCredentialsError

    try:
        return GCS(optional_gcp_key(conn_id) if conn_id else None, bucket)
    except DefaultCredentialsError:
        raise TransferError(f"Airflow's worker has no usable Google credentials for gs://{bucket}") from None
