"""Copies the outputs that a service serves to where they do not expire. Replicas start for as long as it is up."""

from __future__ import annotations

import copy
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from airflow_sky.airflow_api import settings
from airflow_sky.errors import SkyConfigError
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.remote.parts import FILES_AT_ONCE
from airflow_sky.remote.store_urls import StoreUrl, enclosing_output, manifest_file
from airflow_sky.remote.transfer import Manifest, NothingThere, Transfer, TransferError
from airflow_sky.store.access import StoreAccess, optional_store, store_errors


def with_served_inputs(plan: LaunchPlan, service: str, store_url: object, warn: Callable[[str], None]) -> LaunchPlan:
    """Return a service's plan in which each input from the store's ``runs`` is replaced by its copy in ``served``."""
    if not ((files := plan.spec.files) and (store := optional_store(store_url))):
        return plan
    access, runs = StoreAccess(store, plan.credentials, warn, settings.retry_timeout()), (store / "runs").key
    served = {}
    for path, place in files.inputs.items():
        found = place and place[:2] == store[:2] and enclosing_output(place)
        if not (place and found and place.key.startswith(f"{runs}/")):
            continue
        with store_errors(f"Service {service} is left as it is, as input {path} cannot be kept in {store / 'served'}"):
            if seen := _look_at(place, access, warn):
                # The path ends as an output's does, so that a replica checks the copy against its manifest.
                folder = store / "served" / service / seen[1].digest[:16] / "runs"
                served[path] = place._replace(key=folder.key + found[0].key.removeprefix(runs))
                _copy_output(*seen, place, served[path])
    inputs = copy.copy(files.inputs)
    assert isinstance(inputs, dict)
    inputs.update(served)
    return replace(plan, spec=replace(plan.spec, files=replace(files, inputs=inputs)))


def _look_at(place: StoreUrl, access: StoreAccess, warn: Callable[[str], None]) -> tuple[Transfer, Manifest] | None:
    """Read an input's manifest, unless the input is missing or only the nodes can reach the store."""
    try:
        return (transfer := access.transfer(place)), transfer.describe(place)
    except NothingThere:  # the service's description fails for that
        return None
    except (SkyConfigError, TransferError) as error:
        if isinstance(error, TransferError) and error.may_pass:
            raise
        warn(f"Keep {place} from expiring for as long as it is served, since Airflow cannot copy it: {error}")
        return None


def _copy_output(transfer: Transfer, manifest: Manifest, source: StoreUrl, target: StoreUrl) -> None:
    """Copy the files that are not there yet, and then write the manifest."""
    sizes = {name: file.size for name, file in manifest.files.items()}
    with ThreadPoolExecutor(FILES_AT_ONCE) as threads:
        list(threads.map(lambda name: transfer.copy(source / name, target / name), transfer.lacks(target, sizes)))
    if damaged := transfer.lacks(target, sizes):
        raise TransferError(f"{source / damaged[0]} is damaged: its size is not what was saved")
    if transfer.manifest(target) is None:
        transfer.publish(target, manifest)
    if "expiry-date" in (expiry := transfer.expiry(manifest_file(target))):
        raise TransferError(
            f"a lifecycle rule would delete it there too ({expiry}). Limit that rule to runs/ and cache/"
        )
