"""Turns the outcome of a try's jobs into what its task returns or raises."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from airflow_sky.compat import AirflowFailException, AirflowSkipException, AirflowTaskTimeout
from airflow_sky.errors import SkyError, SkyJobFailedError, SkyTimeoutError, SkyTransferError, SkyUnavailableError
from airflow_sky.jobs.account import Account
from airflow_sky.jobs.cost.charges import in_dollars
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.limits import BUDGETS, MAX_RECOVERIES, NO_IMAGE, Stopped
from airflow_sky.jobs.logs.result import Results
from airflow_sky.jobs.model import OOM_KILLED, SUCCEEDED
from airflow_sky.jobs.watch.outcome import Outcome
from airflow_sky.remote.curves import History


class AttemptResult(NamedTuple):
    """What a try has launched, and how that ended. There is no outcome if the task did not wait."""

    handle: JobHandle
    url: str | None
    outcome: Outcome | None
    account: Account = Account()
    outputs: Mapping[str, str | list[str]] = {}
    cached: bool = False
    is_settled: bool = True  # whether it has certainly left nothing running
    kept_until: float | None = None  # when its cluster goes, if that is kept after a failure
    metrics: History = History()


def job_dict(
    handle: JobHandle, url: str | None, outcome: Outcome | None = None, account: Account | None = None
) -> dict[str, Any]:
    """Return the task's return value.

    A result that is unknown is left out, since null would say that the job printed none.
    """
    results, account = outcome.results if outcome else Results(), account or Account()
    return {
        "job_id": handle.job_ids[0],
        "job_ids": handle.job_ids,
        "name": outcome.job.name if outcome and outcome.job else handle.name,
        "status": outcome and outcome.status,
        "exit_codes": outcome and outcome.exit_codes,
        "recoveries": outcome.recoveries if outcome else 0,
        "duration": outcome and outcome.duration,
        "queue_time": account.queue_time,
        "cost": account.cost.dollars,
        "cost_is_estimate": account.cost.is_estimate,
        "resources": account.cost.resources,
        "cluster": account.cost.cluster,
        "url": url,
        **({} if results.unread else {"result": results.last, "results": results.values}),
    }


def last_line(handle: JobHandle, outcome: Outcome, account: Account) -> str:
    """Return the line that ends a try's log: how its jobs ended, where they ran, and what they cost."""
    cost, ids = account.cost, ", ".join(map(str, handle.job_ids))
    amount = None if cost.dollars is None else in_dollars(cost.dollars) + " (estimate)" * cost.is_estimate
    facts = {
        "cost": amount or "unknown",
        "resources": cost.resources,
        "cluster": cost.cluster,
        "queue_time": None if account.queue_time is None else f"{account.queue_time:.0f} s",
        "duration": None if outcome.duration is None else f"{outcome.duration:.0f} s",
    }
    listed = ", ".join(f"{name} {value}" for name, value in facts.items() if value)
    return f"Job {ids} ({handle.name}) ended {outcome.status}: {listed}."


@contextmanager
def naming_the_job(job: Callable[[], dict[str, Any] | None]) -> Iterator[None]:
    """Give an error that ends the task the job's dict as its ``job``, for the task's callbacks."""
    try:
        yield
    except (SkyError, AirflowFailException, AirflowSkipException, AirflowTaskTimeout) as error:
        vars(error)["job"] = job()
        raise


def error_of(
    handle: JobHandle, outcome: Outcome, skip_codes: Collection[int], expect_result: bool = False
) -> BaseException | None:
    """Return the exception that the task raises for an outcome, or None if it succeeds."""
    if outcome.stop:
        return AirflowSkipException(str(Stopped(outcome.stop)))
    if outcome.limit in BUDGETS:  # a retry has nothing left to spend
        return AirflowFailException(outcome.message)
    if outcome.limit in (MAX_RECOVERIES, NO_IMAGE, OOM_KILLED):
        return SkyJobFailedError(outcome.message)
    if outcome.timed_out:
        return SkyTimeoutError(outcome.message)
    if outcome.transfer_failed:
        return SkyTransferError(outcome.message)
    if outcome.asks_to_skip(skip_codes):
        return AirflowSkipException(f"Job {handle.job_ids[0]} exited with {outcome.exit_codes}: skip_on_exit_code.")
    if outcome.status != SUCCEEDED:
        return SkyJobFailedError(outcome.message)
    results = outcome.results
    if results.refused:  # a retry would find the same job, and read the same
        return AirflowFailException(results.refused)
    if misses_result(outcome, expect_result):
        return unread_result(handle, results)
    if expect_result and (silent := _without_result(handle, results)):
        return AirflowFailException(
            f"Job {silent[0]} ({handle.name}) succeeded without printing a result, and the task has expect_result=True."
        )
    return None


def misses_result(outcome: Outcome, expect_result: bool) -> bool:
    """Return whether the task must fail although its job has succeeded, as a result cannot be read."""
    results = outcome.results
    return outcome.status == SUCCEEDED and (results.lost or (results.unread and expect_result))


def unread_result(handle: JobHandle, results: Results) -> Exception:
    """Return the error for a result that could not be read. It allows a retry unless the log is gone."""
    problem = f"Job {handle.job_ids[0]} ({handle.name}) succeeded, but its result could not be read from its log"
    if results.gone:
        advice = "Clear the task to run the job again."
        return AirflowFailException(f"{problem}, which SkyPilot never saved or has cleaned up. {advice}")
    return SkyUnavailableError(f"{problem}. A retry reads it again.")


def _without_result(handle: JobHandle, results: Results) -> list[int]:
    """Return the ids of the jobs in which no stage printed a result."""
    stages = len(results.texts) // len(handle.job_ids)
    printed = [results.texts[rank * stages : (rank + 1) * stages] for rank in range(len(handle.job_ids))]
    return [job_id for job_id, texts in zip(handle.job_ids, printed, strict=True) if not any(texts)]
