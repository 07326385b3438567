"""Looks up what a spec's references stand for now: a bucket's listing, an image's digest, a pool's version."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from airflow_sky.airflow_api import settings
from airflow_sky.airflow_api.credentials import aws_endpoint
from airflow_sky.client.rest import Row
from airflow_sky.client.retry import Log
from airflow_sky.client.serve import POOL, outdated_replicas
from airflow_sky.connections.connector import Connector
from airflow_sky.connections.gateway import gateway
from airflow_sky.errors import SkyConfigError, SkyError, SkyUnavailableError
from airflow_sky.remote.parts import FILES_AT_ONCE
from airflow_sky.remote.store_urls import StoreUrl
from airflow_sky.remote.transfer import Manifest, NothingThere, TransferError
from airflow_sky.spec import references
from airflow_sky.spec.bundle import BYTECODE
from airflow_sky.spec.references import Reference
from airflow_sky.store.access import StoreAccess, optional_store

_BUCKET_PATIENCE = 20.0  # a job can do without Airflow's view of its mounts
_MOST_MOUNTED = 100_000  # files. Listing more would take minutes for each task.
_WHY_UNSEEN = {
    references.VOLUME: "only a node can read it",
    references.CLUSTER: "other jobs can have left anything on it",
    references.SECRET: "a secret's value is never hashed, and only a reference in `secrets` can stand for it",
    references.REQUIREMENT: "its URL has no commit or version in it",
    references.OF_POOL: "the pool was applied without a look at it",
    references.GIT: "git cannot read it from Airflow's worker",
}


class Unseen(str):
    """The reason why a reference's content cannot be seen."""


class Lookup:
    """Looks up the references of a task that has a connection's store and pools.

    :param variables: Gives its envs and secrets, which may have a registry's login.
    """

    def __init__(
        self,
        connector: Connector,
        credentials: Mapping[str, str],
        variables: Callable[[], Mapping[str, str]],
        log: Log,
        warn: Callable[[str], None],
    ) -> None:
        def read_pool(name: str) -> Row | None:
            return connector.call(lambda client: client.serve_status(POOL, [name]), log).get(name)

        self._store = store = optional_store(connector.store_url())
        self._credentials, self._variables, self.read_pool = credentials, variables, functools.cache(read_pool)
        self._inputs = StoreAccess(store, credentials, warn, settings.retry_timeout())
        self._buckets = StoreAccess(None, {}, warn, _BUCKET_PATIENCE, _MOST_MOUNTED + 1)

    def contents(self, wanted: Iterable[Reference]) -> dict[Reference, str]:
        """Return what each stands for, or an `Unseen`. Raises for an input that is missing, or for an outage."""
        readers = {reference: self._reader(reference) for reference in wanted}  # only this thread may call Airflow
        with ThreadPoolExecutor(FILES_AT_ONCE) as threads:
            found = threads.map(lambda it: it if isinstance(it, str) else it(), readers.values())
            return dict(zip(readers, found, strict=True))

    def _reader(self, reference: Reference) -> str | Callable[[], str]:
        """Return a reference's content, or the call that fetches it."""
        kind, _, address = reference
        if kind == references.POOL:
            return _pool(self.read_pool(address))
        if kind == references.IMAGE:
            return self._image(address)
        if kind in _WHY_UNSEEN:
            return Unseen(_WHY_UNSEEN[kind])
        if kind == references.INPUT and not address:  # an empty list
            return ""
        place = StoreUrl.parse(address)
        if kind != references.INPUT and (not place or place.scheme == "file" or "$" in address):
            return Unseen("Airflow can list only a bucket whose s3:// or gs:// URL is written out")
        assert place is not None
        return self._listing(place, is_input=kind == references.INPUT)

    def _listing(self, place: StoreUrl, is_input: bool) -> str | Callable[[], str]:
        """Return the call that hashes what an input or a mounted bucket holds."""
        if not gateway().reaches(place):
            return str(place)
        try:
            transfer = self._inputs.transfer(place) if is_input else self._buckets.transfer(self._of_mount(place))
        except (SkyConfigError, TransferError) as error:
            return Unseen(str(error).rstrip("."))

        def read() -> str:
            try:
                found = transfer.describe(place)
            except TransferError as error:
                if is_input:
                    _raise_unless_only_a_node_can_read(place, error)
                return "" if isinstance(error, NothingThere) and not is_input else Unseen(error)
            if not is_input and len(found.files) > _MOST_MOUNTED:
                return Unseen(f"it has over {_MOST_MOUNTED:,} files")
            return (found if found.try_number else _without_bytecode(found)).digest  # a node checks an output's

        return read

    def _of_mount(self, place: StoreUrl) -> StoreUrl:
        """Name the connection for a mounted bucket. One for another service would show a namesake of SkyPilot's."""
        of_store = self._store.conn_id if self._store and self._store.scheme == place.scheme else None
        conn_ids = filter(None, [self._credentials.get("aws" if place.scheme == "s3" else "gcp"), of_store])
        return place._replace(
            conn_id=next((it for it in conn_ids if place.scheme == "gs" or not aws_endpoint(it)[0]), "")
        )

    def _image(self, image: str) -> str | Callable[[], str]:
        if not image.startswith("docker:"):
            return Unseen("only a container's image has a digest")
        variables = self._variables()

        def read() -> str:
            try:
                return gateway().image_digest(image.removeprefix("docker:"), variables)
            except SkyError as error:
                return Unseen(error)

        return read


def _pool(record: Row | None) -> str:
    if record is None:
        return Unseen("SkyPilot does not list it")
    if not record["made_of"]:
        return Unseen("its version does not say what it is made of, as one from SkyPoolApplyOperator does")
    return Unseen("it still has workers of an older version") if outdated_replicas(record) else str(record["made_of"])


def _without_bytecode(manifest: Manifest) -> Manifest:
    files = {name: file for name, file in manifest.files.items() if BYTECODE not in name.split("/")}
    return manifest._replace(files=files, folders=[it for it in manifest.folders if BYTECODE not in it.split("/")])


def _raise_unless_only_a_node_can_read(place: StoreUrl, error: TransferError) -> None:
    if error.may_pass:
        raise SkyUnavailableError(f"Input {place} cannot be read just now: {error}.") from None
    # A path may be on a volume that only the nodes have.
    if isinstance(error, NothingThere) and (place.scheme != "file" or Path(place.key).parent.is_dir()):
        raise SkyConfigError(f"Nothing is sent to SkyPilot, as an input is missing: {error}.") from None
