"""A try's dealings with the store: plans its job's inputs and outputs, and reads what the job has left there."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Protocol

from airflow_sky.client.masking import Masker
from airflow_sky.client.retry import Log
from airflow_sky.errors import SkyConfigError, SkyError, SkyUnavailableError
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.logs.result import Results, problem_of
from airflow_sky.jobs.model import FAILED, SUCCEEDED
from airflow_sky.jobs.owner import Fingerprint, Owner
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.jobs.watch.outcome import Outcome
from airflow_sky.remote.parts import each
from airflow_sky.remote.places import Place, enclosing_output, execution_folder, launch_folder, result_file
from airflow_sky.remote.transfer import NothingThere, TransferError
from airflow_sky.remote.values import NOT_READY, OUTPUT_MISSING, OUTPUT_NOT_SAVED
from airflow_sky.runtime import arguments, settings
from airflow_sky.runtime.record import FilesRecord
from airflow_sky.runtime.store import StoreAccess, landmark, optional_store
from airflow_sky.spec.files import Files, read_inputs, read_outputs, read_store
from airflow_sky.spec.fingerprint import Description
from airflow_sky.spec.model import Spec, secrets_of
from airflow_sky.spec.references import INPUT
from airflow_sky.spec.script import Script

_NO_STORE = Place("file", "", "")  # of a job that only has inputs


class FileArguments(Protocol):
    """The attributes of an operator that concern the store."""

    inputs: Any
    outputs: Any
    cache: Any
    logs: Any
    wait_for_completion: Any
    sky_conn_id: str

    @property
    def log(self) -> Any: ...


def check_files(plan: LaunchPlan, task: FileArguments) -> None:
    """Check the arguments about the store, without reaching it."""
    read_inputs(arguments.mapping("inputs", task.inputs), plan.shared_machine is not None, lambda place: place)
    _outputs_and_version(plan, task)


def _outputs_and_version(plan: LaunchPlan, task: FileArguments) -> tuple[dict[str, str], str | None]:
    outputs = read_outputs(arguments.mapping("outputs", task.outputs), plan.shared_machine is not None)
    if outputs and plan.spec.header.get("execution") == "parallel":
        raise SkyConfigError("A job group cannot have outputs, since its tasks end in any order. Use a pipeline.")
    return outputs, _cache_version(task)


def with_files(plan: LaunchPlan, task: FileArguments, owner: Owner, store_url: Any) -> LaunchPlan:
    """Add a task's inputs, outputs and cache version to its plan. ``store_url`` is the connection's extra."""
    inputs, shared = arguments.mapping("inputs", task.inputs), plan.shared_machine is not None
    outputs, version = _outputs_and_version(plan, task)
    function = plan.spec.function
    needs = {"`outputs`": outputs, "`cache`": version, "a call of over 1 MB": function and function.upload}
    store = _store(task, store_url, needed_by=next((name for name, given in needs.items() if given), None))
    keeps_result = store is not None and task.logs != "off"
    if not (inputs or outputs or version or keeps_result or (function and function.stored)):
        return plan
    access, mask = StoreAccess(store, plan.credentials), Masker(plan.secrets)
    store = access.for_node(store) if store else _NO_STORE
    folder = execution_folder(store, owner.dag_id, owner.task_id, owner.execution_id)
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
        # The node can keep a secret out of the store only if it has it in a variable.
        keeps_result
        and not any(mask.is_in(function.call if function else it.get("run", "")) for it in plan.spec.tasks),
        _secret_names(plan.spec, mask),
        _arguments(function, folder, access) if function else {},
        access.clients,
        on_cluster=shared and not plan.pool,
    )
    watched = [place for path, place in places.items() if place and path not in plan.ignore_changes]
    files = replace(files, digests=_digests(watched, store, access), landmark=landmark(store))
    return replace(_with(plan, files), cache_version=version)


def _digests(inputs: list[Place], store: Place, access: StoreAccess) -> dict[str, str]:
    """Read the digests of the inputs that are outputs in the store. The worker need not have access, so none waits."""
    digests: dict[str, str] = {}
    outputs = [it for it in inputs if it[:2] == store[:2] and enclosing_output(it)]

    def read(place: Place) -> None:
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


def inputs_only(plan: LaunchPlan, inputs: Any, store_url: Any) -> LaunchPlan:
    """Add a service's inputs to its plan. Nothing in it differs between runs."""
    access = StoreAccess(optional_store(store_url), plan.credentials)
    places = read_inputs(arguments.mapping("inputs", inputs), False, access.for_node)
    files = Files(_NO_STORE, _NO_STORE, 1, settings.retry_timeout(), places, keeps_result=False, clients=access.clients)
    return _with(plan, files) if places else plan


def _with(plan: LaunchPlan, files: Files) -> LaunchPlan:
    mask = Masker(plan.secrets)
    if leaked := [path for path, place in files.inputs.items() if mask.is_in(str(place))]:
        raise SkyConfigError(f"The URL of input {mask(leaked[0])} holds a secret. Give access with `credentials`.")
    return replace(plan, spec=replace(plan.spec, files=files))


def _arguments(function: Script, folder: Place, access: StoreAccess) -> dict[str, Place]:
    places = {digest: access.for_node(place_of(url)) for digest, url in function.stored.items()}
    return places | ({function.upload_name: folder / "calls" / function.upload_name} if function.upload else {})


def _cache_version(task: FileArguments) -> str | None:
    if task.cache is None:
        return None
    if isinstance(task.cache, bool) or not isinstance(task.cache, str | int | float) or not str(task.cache).strip():
        raise SkyConfigError(f'cache must be a version such as "v1", or None for no cache, not {task.cache!r}.')
    if not task.wait_for_completion:
        raise SkyConfigError("cache needs to see the job succeed, so it does not go with wait_for_completion=False.")
    return str(task.cache)


def _store(task: FileArguments, url: Any, needed_by: str | None) -> Place | None:
    where = f"The extra `store` of connection {task.sky_conn_id!r}"
    if url is None and needed_by:
        raise SkyConfigError(f"{where} is not set, and {needed_by} needs it. Set it to a URL such as s3://bucket/sky.")
    try:
        return None if url is None else read_store(url, where)
    except SkyConfigError as error:
        if needed_by:
            raise
        task.log.warning("%s", error)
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
    )


@contextlib.contextmanager
def store_errors(what: str) -> Iterator[None]:
    """Raise our own error for a store that cannot be used. For the cache that is no miss, which would launch a job."""
    try:
        yield
    except TransferError as error:
        raise (SkyUnavailableError if error.may_pass else SkyConfigError)(f"{what}: {error}.") from None


def place_of(url: str | None) -> Place:
    """Read a URL that we have stored."""
    if not (place := Place.parse(url or "")):
        raise SkyError("A stored URL is damaged.")
    return place


def folder_of(files: FilesRecord, handle: JobHandle) -> Place:
    """Return the folder that these jobs write to."""
    return launch_folder(place_of(files.folder), (handle.fingerprint or Fingerprint()).launch_id)


def output_urls(files: FilesRecord | None, handle: JobHandle) -> dict[str, Any]:
    """Return the URLs of the outputs that these jobs save."""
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


def with_blame(outcome: Outcome, files: FilesRecord) -> Outcome:
    """Return the outcome with a message that says so if the files, and not the program, have failed the job."""
    if outcome.status != FAILED or outcome.timed_out or not (files.inputs or files.outputs):
        return outcome
    names = ", ".join(files.outputs)
    causes = {
        NOT_READY: "A transfer failed, so the program was not started: an input or the store could not be used.",
        OUTPUT_NOT_SAVED: f"The program succeeded, but a transfer failed: not every output ({names}) could be saved.",
        OUTPUT_MISSING: f"The program succeeded, but did not make every declared output ({names}).",
    }
    if not (code := next((code for code in causes if code in (outcome.exit_codes or ())), None)):
        return outcome
    return replace(outcome, message=f"{causes[code]}\n{outcome.message}", transfer_failed=code != OUTPUT_MISSING)


def lacks_result(outcome: Outcome, expects_result: bool) -> bool:
    """Return whether the store may have a result that the log has lost or damaged."""
    results = outcome.results
    is_lost = results.unread or bool(results.refused) or (expects_result and None in results.texts)
    return outcome.status == SUCCEEDED and is_lost


def stored_results(
    files: FilesRecord, handle: JobHandle, access: StoreAccess, masker: Callable[[], Masker | None], log: Log
) -> Results | None:
    """Read the result of every stage of every job from the store. Return None unless it has them all."""
    folder, texts = folder_of(files, handle), []
    try:
        transfer = access.transfer(folder)
        for rank in range(len(handle.job_ids)):
            for stage in range(files.stages):
                if (content := transfer.read(result_file(folder, rank, handle.try_number, stage))) is None:
                    return None
                texts.append(None if (text := json.loads(content)["text"]) is None else str(text))
    except (KeyError, SkyConfigError, TransferError, TypeError, ValueError) as error:
        log.warning("The job's result could not be read from the store: %s", error)
        return None
    if (mask := masker()) is None:
        return None
    if problem := next(filter(None, (problem_of(text, mask) for text in texts if text is not None)), None):
        return Results([None] * len(texts), f"The result of job {handle.job_ids[0]} cannot be used: {problem}.")
    if any(texts):
        log.info("The job's result was read from the store, as its log did not give it.")
    return Results(texts)
