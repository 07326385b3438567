"""Keeps what a service serves where it does not expire: the outputs that its replicas fetch, and its local files.

Replicas start for as long as a version is up, and a rollback needs the files of an earlier one.
"""

from __future__ import annotations

import base64
import contextlib
import copy
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from airflow_sky.airflow_api import settings
from airflow_sky.errors import SkyConfigError
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.remote.made import sha256_of
from airflow_sky.remote.parts import each
from airflow_sky.remote.store_urls import StoreUrl, enclosing_output, manifest_file
from airflow_sky.remote.transfer import File, Manifest, NothingThere, Transfer, TransferError
from airflow_sky.serving.definitions import Upload
from airflow_sky.spec.bundle import Bundle
from airflow_sky.store.access import StoreAccess, optional_store, store_errors
from airflow_sky.store.outputs import place_of

_SMALL_UPLOAD = 250_000  # bytes


class ServedFiles:
    """One service's folder in the store's ``served``. ``copies`` lists what a task has put there, or found there."""

    def __init__(
        self, name: str, store_url: object, credentials: Mapping[str, str], warn: Callable[[str], None]
    ) -> None:
        self._store, self._warn = optional_store(store_url), warn
        self._folder = self._store and self._store / "served" / name
        self._access = StoreAccess(self._store, credentials, warn, settings.retry_timeout())
        self.copies: list[str] = []

    def with_inputs(self, plan: LaunchPlan) -> LaunchPlan:
        """Return a service's plan in which each input from the store's ``runs`` is replaced by its copy."""
        if not ((files := plan.spec.files) and (store := self._store) and self._folder):
            return plan
        served, runs = {}, (store / "runs").key
        for path, place in files.inputs.items():
            found = place and place[:2] == store[:2] and enclosing_output(place)
            if not (place and found and place.key.startswith(f"{runs}/")):
                continue
            with store_errors(f"The service is left as it is, as input {path} cannot be kept in {self._folder}"):
                if seen := self._look_at(place):
                    # The path ends as an output's does, so that a replica checks the copy against its manifest.
                    folder = self._folder / seen[1].digest[:16]
                    served[path] = place._replace(key=(folder / "runs").key + found[0].key.removeprefix(runs))
                    _copy_output(*seen, place, served[path])
                    self.copies.append(str(folder))
        inputs = copy.copy(files.inputs)
        assert isinstance(inputs, dict)
        inputs.update(served)
        return replace(plan, spec=replace(plan.spec, files=replace(files, inputs=inputs)))

    def keep(self, bundle: Bundle) -> Upload | None:
        """Keep a version's local files. Return None if they are large, and there is no store that takes them."""
        with tempfile.NamedTemporaryFile() as file:
            bundle.write(file)
            file.flush()
            size, path = file.tell(), Path(file.name)
            upload = Upload(bundle.blob_id, size, sha256_of(path))
            with contextlib.suppress(SkyConfigError), store_errors("The service's files cannot be kept"):
                if self._folder:
                    place = self._folder / f"{bundle.blob_id[:16]}.zip"
                    if (transfer := self._access.transfer(place)).lacks(place, {"": size}):
                        transfer.remove_file(place)
                        transfer.upload(path, place)
                    self.copies.append(str(place))
                    return replace(upload, url=str(place))
            return (
                replace(upload, packed=base64.b64encode(path.read_bytes()).decode()) if size <= _SMALL_UPLOAD else None
            )

    @contextlib.contextmanager
    def fetched(self, upload: Upload) -> Iterator[Path]:
        """Give the zip of an earlier version's local files for a block."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "upload.zip")
            if upload.url:
                place, manifest = place_of(upload.url), Manifest({"": File(upload.size, upload.checksum)}, [], 1)
                with store_errors("its local files cannot be read from the store"):
                    self._access.transfer(place).fetch_files(manifest, path, lambda name: place)
            else:
                path.write_bytes(upload.content)
            yield path

    def remove(self, urls: Iterable[str]) -> list[str]:
        """Remove copies, and list those that have gone. Nothing outside this service's folder is touched."""
        removed = []
        for url in (it for it in urls if it.rpartition("/")[0] == str(self._folder) and it.strip(".")[-1] != "/"):
            try:
                self._access.transfer(place := place_of(url)).remove(place)
                removed.append(url)
            except (SkyConfigError, TransferError) as error:
                self._warn(f"{url} is no longer needed, and could not be removed: {error}")
        return removed

    def _look_at(self, place: StoreUrl) -> tuple[Transfer, Manifest] | None:
        """Read an input's manifest, unless the input is missing or only the nodes can reach the store."""
        try:
            return (transfer := self._access.transfer(place)), transfer.describe(place)
        except NothingThere:  # the service's description fails for that
            return None
        except (SkyConfigError, TransferError) as error:
            if isinstance(error, TransferError) and error.may_pass:
                raise
            self._warn(f"Keep {place} from expiring for as long as it is served, since Airflow cannot copy it: {error}")
            return None


def _copy_output(transfer: Transfer, manifest: Manifest, source: StoreUrl, target: StoreUrl) -> None:
    """Copy the files that are not there yet, and then write the manifest."""
    sizes = {name: file.size for name, file in manifest.files.items()}
    each(lambda name: transfer.copy(source / name, target / name), transfer.lacks(target, sizes))
    if damaged := transfer.lacks(target, sizes):
        raise TransferError(f"{source / damaged[0]} is damaged: its size is not what was saved")
    if transfer.manifest(target) is None:
        transfer.publish(target, manifest)
    if "expiry-date" in (expiry := transfer.expiry(manifest_file(target))):
        raise TransferError(
            f"a lifecycle rule would delete it there too ({expiry}). Limit that rule to runs/ and cache/"
        )
