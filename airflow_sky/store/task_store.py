"""What one try asks of its store: a place for a large call before the launch, and results after the job."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import replace

from airflow_sky.airflow_api import settings
from airflow_sky.airflow_api.kill import KillSwitch
from airflow_sky.airflow_api.record import FilesRecord, TaskRecord
from airflow_sky.client.masking import Masker
from airflow_sky.client.retry import Log
from airflow_sky.errors import SkyConfigError
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.logs.result import Results, problem_of
from airflow_sky.jobs.model import FAILED, SUCCEEDED
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.jobs.watch.outcome import Outcome
from airflow_sky.remote.store_urls import result_file
from airflow_sky.remote.transfer import TransferError
from airflow_sky.remote.values import NOT_READY, OUTPUT_MISSING, OUTPUT_NOT_SAVED
from airflow_sky.store.access import StoreAccess, store_errors
from airflow_sky.store.leftovers import what_is_left
from airflow_sky.store.outputs import folder_of, place_of


class TaskStore:
    """The store, for a try's worker. Each method does nothing for a task that has no use for it."""

    def __init__(self, kill: KillSwitch, log: Log) -> None:
        self._kill, self._log = kill, log
        self._access: StoreAccess | None = None

    def upload(self, plan: LaunchPlan) -> None:
        """Put a function's call in the store, if it is too large to go in its job."""
        if (function := plan.spec.function) and function.upload and (files := plan.spec.files):
            place = files.arguments[function.upload_name]
            with store_errors("The function's call cannot be put in the store"):
                self.access_to(str(files.store), plan.credentials).transfer(place).write(place, function.upload)
            self._log.info("The function's call (%.1f MB) goes through %s.", len(function.upload) / 1e6, files.store)

    def complete(
        self,
        record: TaskRecord,
        handle: JobHandle,
        outcome: Outcome,
        expects_result: bool,
        masker: Callable[[], Masker | None],
    ) -> Outcome:
        """Return the outcome with any results that the log has lost, or with the files' part in a failure."""
        if not (files := record.files):
            return outcome
        logged = outcome.results
        is_lost = logged.unread or logged.refused or (expects_result and None in logged.texts)
        if files.store and outcome.status == SUCCEEDED and is_lost:
            access = self.access_to(files.store, record.credentials)
            if results := stored_results(files, handle, access, masker, self._log):
                return replace(outcome, results=results)
        if outcome.status != SUCCEEDED and (files.outputs or files.checkpoint):
            outcome = outcome.saying(
                *what_is_left(files, handle, StoreAccess(place_of(files.store), record.credentials))
            )
        return with_blame(outcome, files)

    def access_to(self, store: str | None, credentials: Mapping[str, str]) -> StoreAccess:
        self._access = self._access or StoreAccess(place_of(store), credentials, self.warn, settings.retry_timeout())
        return self._access

    def warn(self, message: str) -> None:
        """Log that a call to the store is repeated, unless the task has been killed."""
        self._kill.check()
        self._log.warning("%s", message)


def with_blame(outcome: Outcome, files: FilesRecord) -> Outcome:
    """Return the outcome with a message that says so if the files, and not the program, have failed the job."""
    if outcome.status != FAILED or outcome.timed_out or not (files.inputs or files.outputs or files.checkpoint):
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
