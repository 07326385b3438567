"""Opens a store from Airflow, which reads and writes only small files there: manifests, results and cache entries."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from airflow_sky.airflow_api.credentials import (
    aws_client_settings,
    aws_endpoint,
    aws_hook,
    connection_of,
    optional_gcp_key,
)
from airflow_sky.compat.state import from_a_task
from airflow_sky.errors import SkyConfigError, SkyUnavailableError
from airflow_sky.remote.store_urls import StoreUrl
from airflow_sky.remote.stores import GCS, S3, Disk, Store
from airflow_sky.remote.transfer import Transfer, TransferError
from airflow_sky.remote.values import UNMOUNTED
from airflow_sky.store.arguments import read_store

_CLOUDS = {"s3": "aws", "gs": "gcp"}


class StoreAccess:
    """Reaches a task's store and its inputs.

    A URL is reached through the connection that it names, or else the store's, or else the one in ``credentials``.
    With none of those, the worker's own identity is used. S3's bucket names are per service, so for another bucket
    than its own, the store's connection counts only if the node's keys are known to be for the same service.
    """

    def __init__(
        self,
        store: StoreUrl | None,
        credentials: Mapping[str, str],
        warn: Callable[[str], None] = lambda message: None,
        patience: float = 0,
        most_listed: int | None = None,
    ) -> None:
        self._store, self._credentials, self._warn, self._patience = store, credentials, warn, patience
        self._endpoint, self._access_key = functools.cache(aws_endpoint), functools.cache(_access_key)
        self._transfers: dict[tuple[str, str, str | None], Transfer] = {}
        self._lock, self._most_listed = threading.Lock(), most_listed
        self.clients: dict[str, dict[str, Any]] = {}  # how a node reaches each bucket that `for_node` has been given

    def for_node(self, place: StoreUrl) -> StoreUrl:
        """Return the place with the endpoint and the region of its connection, and add to `clients`. No key goes."""
        if place.scheme != "s3" or not (conn_id := self._conn_id(place)):
            return place
        endpoint, region = self._endpoint(conn_id)
        if (bucket := str(place._replace(key=""))) not in self.clients:
            self.clients[bucket] = aws_client_settings(conn_id)
            # The job has the endpoint of its `credentials` in a variable, which is not for another connection.
            if not endpoint and (of_task := self._credentials.get("aws")) and self._endpoint(of_task)[0]:
                self.clients[bucket]["config"]["ignore_configured_endpoint_urls"] = True
        return place._replace(endpoint=endpoint, region=region)

    def transfer(self, place: StoreUrl) -> Transfer:
        """Return the calls for a place's bucket or disk."""
        store = self._store
        if store and store.scheme == place.scheme == "file" and not os.path.isdir((store / "runs").key):
            missing = store / "runs" if os.path.isdir(store.key) else store
            if _was_used(store):
                raise TransferError(f"Airflow's worker has no folder {missing.key}. {UNMOUNTED}", may_pass=True)
            if missing == store:
                raise TransferError(f"Airflow's worker has no folder {store.key}")
        with self._lock:
            way = place.scheme, place.bucket, self._conn_id(place)
            if way not in self._transfers:
                (opened := _open(*way)).most_listed = self._most_listed
                self._transfers[way] = Transfer(opened, self._patience, self._warn)
            return self._transfers[way]

    def _conn_id(self, place: StoreUrl) -> str | None:
        store, of_task = self._store, self._credentials.get(_CLOUDS.get(place.scheme, ""))
        if place.conn_id or not (store and store.conn_id and store.scheme == place.scheme):
            return place.conn_id or of_task
        if place.scheme != "s3" or place.bucket == store.bucket:
            return store.conn_id
        service = self._service(of_task) if of_task else ""
        if service == self._service(store.conn_id):
            return store.conn_id
        if of_task:
            if not (key := self._access_key(of_task)) or key != self._access_key(store.conn_id):
                return of_task
            if not service:  # it has the store's keys, and leaves the endpoint to the store
                return store.conn_id
        raise SkyConfigError(
            f"The bucket {place.bucket} may be at the service of the store's connection, or at another. Write "
            f"s3://{store.conn_id}@{place.bucket} for the store's service, or s3://conn_id@{place.bucket} for another."
        )

    def _service(self, conn_id: str) -> str:
        """Return the endpoint of a connection's service, or "" for AWS itself."""
        endpoint = self._endpoint(conn_id)[0].rstrip("/").lower()
        return "" if re.fullmatch(r"https://([\w-]+\.)*s3[\w.-]*\.amazonaws\.com", endpoint) else endpoint


def landmark(store: StoreUrl) -> str | None:
    """Return the folder that tells a store on a disk from the bare one that it is mounted on, if a worker has seen it.

    A new store is as empty as that, so the folder is made at the first use, and a Variable remembers that it was.
    """
    if store.scheme != "file" or not store.key:
        return None
    runs = (store / "runs").key
    if _was_used(store):
        return runs
    with contextlib.suppress(OSError):  # the worker need not have the disk
        os.mkdir(runs)
        above = os.stat(store.key)  # a node that may write to the store can be another user than the worker
        os.chmod(runs, above.st_mode)
        os.chown(runs, above.st_uid if os.geteuid() == 0 else -1, above.st_gid)
    if not os.path.isdir(runs):
        return None
    with contextlib.suppress(Exception):  # nor need it be allowed to write Variables
        if (airflow := from_a_task()).has_api or airflow.has_database:
            airflow.variables.set(_variable_of(store), store.key)
    return runs


def _was_used(store: StoreUrl) -> bool:
    airflow = from_a_task()
    try:
        return bool((airflow.has_api or airflow.has_database) and airflow.variables.get(_variable_of(store), None))
    except Exception:  # it may have been, and then no folder must be made
        return True


def _variable_of(store: StoreUrl) -> str:
    return f"airflow_sky_store_{hashlib.sha256(store.key.encode()).hexdigest()[:8]}"


def optional_store(url: object) -> StoreUrl | None:
    """Read a connection's store where it only says which connection reaches its own URLs, so that none is needed."""
    try:
        return read_store(url, "The store")
    except SkyConfigError:
        return None


def try_store(store: StoreUrl) -> None:
    """Write a file to a store, list it, read it and remove it. Raises `TransferError` if any of that fails."""
    transfer, folder = StoreAccess(store, {}).transfer(store), store / f"check-{uuid.uuid4().hex}"
    transfer.write(folder / "file", b"airflow-sky")
    try:
        if list(transfer.describe(folder).files) != ["file"] or transfer.read(folder / "file") != b"airflow-sky":
            raise TransferError(f"{store} does not give back what was written to it")
    finally:
        transfer.remove(folder)


def _access_key(conn_id: str) -> str | None:
    connection = connection_of(conn_id)
    return connection.login or connection.extra_dejson.get("aws_access_key_id") or None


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
    from botocore.config import Config

    if conn_id is None:
        return boto3.Session().client("s3", config=S3.settings())
    hook = aws_hook(conn_id, "s3")
    settings = S3.settings()
    if aws_endpoint(conn_id)[0] and hasattr(settings, "request_checksum_calculation"):
        settings = settings.merge(Config(request_checksum_calculation="when_required"))  # as on a node
    return hook.get_client_type(config=settings.merge(hook.config))


def _gcs(bucket: str, conn_id: str | None) -> Store:
    from google.auth.exceptions import DefaultCredentialsError

    try:
        return GCS(optional_gcp_key(conn_id) if conn_id else None, bucket)
    except DefaultCredentialsError:
        raise TransferError(f"Airflow's worker has no usable Google credentials for gs://{bucket}") from None


@contextlib.contextmanager
def store_errors(what: str) -> Iterator[None]:
    """Raise our own error for a store that cannot be used. For the cache that is no miss, which would launch a job."""
    try:
        yield
    except TransferError as error:
        raise (SkyUnavailableError if error.may_pass else SkyConfigError)(f"{what}: {error}.") from None
