"""From how a try's jobs ended to what its task returns or raises."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from airflow_sky.compat import AirflowFailException, AirflowSkipException
from airflow_sky.errors import SkyJobFailedError, SkyTimeoutError, SkyUnavailableError
from airflow_sky.jobs.model import SUCCEEDED
from airflow_sky.jobs.outcome import Outcome
from airflow_sky.jobs.result import Results
from airflow_sky.jobs.site import Ticket


def summary(ticket: Ticket, url: str | None, outcome: Outcome | None) -> dict[str, Any]:
    results = outcome.results if outcome else Results()
    return {
        "job_id": ticket.job_ids[0],
        "job_ids": ticket.job_ids,
        "name": ticket.name,
        "status": outcome and outcome.status,
        "exit_codes": outcome and outcome.exit_codes,
        "recoveries": outcome.recoveries if outcome else 0,
        "duration": outcome and outcome.duration,
        "url": url,
        "result": results.last,
        "results": results.values,
    }


def error_of(ticket: Ticket, outcome: Outcome, skip_codes: Collection[int]) -> BaseException | None:
    if outcome.timed_out:
        return SkyTimeoutError(outcome.message)
    if outcome.asks_to_skip(skip_codes):
        return AirflowSkipException(f"Job {ticket.job_ids[0]} exited with {outcome.exit_codes}: skip_on_exit_code.")
    if outcome.status != SUCCEEDED:
        return SkyJobFailedError(outcome.message)
    if outcome.results.refused:  # a retry would find the same job, and read the same
        return AirflowFailException(outcome.results.refused)
    return unread_result(ticket) if outcome.results.lost else None


def unread_result(ticket: Ticket) -> SkyUnavailableError:
    return SkyUnavailableError(
        f"Job {ticket.job_ids[0]} ({ticket.name}) succeeded, but its result could not be read from its log. "
        "A retry reads it again."
    )
