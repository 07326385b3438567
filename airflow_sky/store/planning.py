"""Adds a task's inputs and outputs to its plan."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import replace

from airflow_sky.airflow_api import settings
from airflow_sky.airflow_api.record import FilesRecord
from airflow_sky.client.masking import Masker
from airflow_sky.client.retry import Log
from airflow_sky.connections.connector import Connector
from airflow_sky.errors import SkyConfigError
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.remote.parts import each
from airflow_sky.remote.store_urls import (
    StoreUrl,
    checkpoint_folder,
    enclosing_output,
    execution_folder,
    metrics_folder,
)
from airflow_sky.remote.transfer import NothingThere
from airflow_sky.spec.files import Checkpoint, Files, Metrics
from airflow_sky.spec.fingerprint import Description
from airflow_sky.spec.model import Spec, secrets_of
from airflow_sky.spec.references import INPUT
from airflow_sky.spec.script import Script
from airflow_sky.store.access import StoreAccess, landmark, optional_store
from airflow_sky.store.arguments import FileOptions, read_checkpoint, read_inputs, read_outputs, read_store
from airflow_sky.store.outputs import place_of

_NO_STORE = StoreUrl("file", "", "")  # of a job that only has inputs


def check_files(plan: LaunchPlan, options: FileOptions) -> None:
    """Check a task's inputs and outputs, without reaching the store."""
    read_inputs(options.inputs, plan.shared_machine is not None, lambda place: place)
    _outputs(plan, options)
    _checkpoint(plan, options)


def _checkpoint(plan: LaunchPlan, options: FileOptions) -> str | None:
    if options.checkpoint is None:
        return None
    if plan.spec.header.get("execution") == "parallel":
        raise SkyConfigError("A job group cannot have a checkpoint, since its tasks end in any order. Use a pipeline.")
    return read_checkpoint(options.checkpoint, options.inputs, plan.shared_machine is not None)


def _outputs(plan: LaunchPlan, options: FileOptions) -> dict[str, str]:
    outputs = read_outputs(options.outputs, plan.shared_machine is not None)
    if outputs and plan.spec.header.get("execution") == "parallel":
        raise SkyConfigError("A job group cannot have outputs, since its tasks end in any order. Use a pipeline.")
    return outputs


def with_files(plan: LaunchPlan, options: FileOptions, owner: Owner, connector: Connector, log: Log) -> LaunchPlan:
    """Add a task's inputs, outputs and cache version to its plan."""
    inputs, shared = options.inputs, plan.shared_machine is not None
    outputs, version = _outputs(plan, options), options.cache_version
    function, checkpoint = plan.spec.function, _checkpoint(plan, options)
    needs: dict[str, object] = {"`outputs`": outputs, "`checkpoint`": checkpoint, "`cache`": version}
    needs |= {"`stop_early`": options.stop_early, "a call of over 1 MB": function and function.upload}
    store = _store(connector, log, needed_by=next((name for name, given in needs.items() if given), None))
    if not (store or inputs or (function and function.stored)):
        return plan
    access, mask = StoreAccess(store, plan.credentials), Masker(plan.secrets)
    # The node can keep a secret out of the store only if it has it in a variable.
    may_keep = bool(store) and not any(
        mask.is_in(function.call if function else it.get("run", "")) for it in plan.spec.tasks
    )
    if options.stop_early and not may_keep:
        raise SkyConfigError(
            "stop_early needs the job's metrics in the store, so its `run` must not hold a secret. "
            "Pass that in `secrets`."
        )
    store = access.for_node(store) if store else _NO_STORE
    folder = execution_folder(store, owner.dag_id, owner.task_id, owner.execution_id)
    saves = checkpoint_folder(store, owner.dag_id, owner.task_id, owner.key)
    places = read_inputs(inputs, shared, access.for_node)
    files = Files(
        store,
        folder,
        owner.try_number,
        settings.retry_timeout(),
        places,
        outputs,
        shared,
        plan.lists_ranks,
        may_keep and options.reads_result,
        _secret_names(plan.spec, mask),
        _arguments(function, folder, access) if function else {},
        access.clients,
        on_cluster=shared and not plan.pool,
        checkpoint=Checkpoint(checkpoint, saves) if checkpoint else None,
        metrics=Metrics(metrics_of(store, owner), owner.map_index, owner.generation, options.stop_early)
        if may_keep
        else None,
    )
    watched = [place for path, place in places.items() if place and path not in plan.ignore_changes]
    files = replace(files, digests=_digests(watched, store, access), landmark=landmark(store))
    return replace(_with(plan, files), cache_version=version)


def metrics_of(store: StoreUrl, owner: Owner) -> StoreUrl:
    """Return the folder in which all the instances of an owner's task keep their metrics in its run."""
    return metrics_folder(store, owner.dag_id, owner.task_id, replace(owner, map_index=-1).key)


def _digests(inputs: list[StoreUrl], store: StoreUrl, access: StoreAccess) -> dict[str, str]:
    """Read the digests of the inputs that are outputs in the store. The worker need not have access, so none waits."""
    digests: dict[str, str] = {}
    outputs = [it for it in inputs if it[:2] == store[:2] and enclosing_output(it)]

    def read(place: StoreUrl) -> None:
        with contextlib.suppress(NothingThere):  # its job may still be running
            digests[str(place)] = transfers[place].describe(place).digest

    with contextlib.suppress(Exception):  # such as from a role that only the node may assume
        transfers = {it: access.transfer(it) for it in outputs}  # only this thread may call Airflow
        each(read, outputs)
    return dict(sorted(digests.items()))


def as_described(plan: LaunchPlan, description: Description) -> LaunchPlan:
    """Hold each input that is an output to the content that it has in a description, whenever it is fetched."""
    if not (files := plan.spec.files):
        return plan
    seen = {it.name: digest for it, digest in description.without_doubts().contents.items() if it.kind == INPUT}
    digests = {str(it): seen[path] for path, it in files.inputs.items() if it and path in seen and enclosing_output(it)}
    return replace(plan, spec=replace(plan.spec, files=replace(files, digests=digests)))


def inputs_only(plan: LaunchPlan, inputs: Mapping[str, object], store_url: object) -> LaunchPlan:
    """Add a service's inputs to its plan. Nothing in it differs between runs."""
    access = StoreAccess(optional_store(store_url), plan.credentials)
    places = read_inputs(inputs, False, access.for_node)
    files = Files(_NO_STORE, _NO_STORE, 1, settings.retry_timeout(), places, keeps_result=False, clients=access.clients)
    return _with(plan, files) if places else plan


def _with(plan: LaunchPlan, files: Files) -> LaunchPlan:
    mask = Masker(plan.secrets)
    if leaked := [path for path, place in files.inputs.items() if mask.is_in(str(place))]:
        raise SkyConfigError(f"The URL of input {mask(leaked[0])} holds a secret. Give access with `credentials`.")
    return replace(plan, spec=replace(plan.spec, files=files))


def _arguments(function: Script, folder: StoreUrl, access: StoreAccess) -> dict[str, StoreUrl]:
    places = {digest: access.for_node(place_of(url)) for digest, url in function.stored.items()}
    return places | ({function.upload_name: folder / "calls" / function.upload_name} if function.upload else {})


def _store(connector: Connector, log: Log, needed_by: str | None) -> StoreUrl | None:
    url, where = connector.store_url(), f"The extra `store` of connection {connector.ref.conn_id!r}"
    if url is None and needed_by:
        raise SkyConfigError(f"{where} is not set, and {needed_by} needs it. Set it to a URL such as s3://bucket/sky.")
    try:
        return None if url is None else read_store(url, where)
    except SkyConfigError as error:
        if needed_by:
            raise
        log.warning("%s", error)
        return None


def _secret_names(spec: Spec, mask: Masker) -> list[str]:
    names = {name.removeprefix("secrets:") for task in spec.tasks for name in secrets_of(task)}
    envs = {name for task in spec.tasks for name, value in task.get("envs", {}).items() if mask.is_in(value)}
    return sorted(names | envs)


def files_record(plan: LaunchPlan, cached_from: Owner | None = None) -> FilesRecord | None:
    """Return what a try must remember of its plan's files."""
    if not (files := plan.spec.files):
        return None
    return FilesRecord(
        store=None if files.store == _NO_STORE else str(files.store),
        folder=str(files.folder),
        stages=len(plan.spec.tasks),
        inputs={path: str(place) for path, place in files.inputs.items() if place},
        outputs=list(files.outputs),
        outputs_tag=files.outputs_tag,
        by_rank=files.by_rank,
        cache_parts=plan.cache_key.parts if plan.cache_key else None,
        references=list(plan.cache_key.contents) if plan.cache_key else None,
        cached_from=cached_from,
        checkpoint=(it.path, str(it.folder)) if (it := files.checkpoint) else None,
        metrics=str(files.metrics.folder) if files.metrics else None,
    )
