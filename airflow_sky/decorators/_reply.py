"""Reads what the job of a decorated function has reported."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from airflow_sky.compat import AirflowFailException
from airflow_sky.execution.conclusion import unread_result
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.logs.result import Results
from airflow_sky.jobs.watch.outcome import LAST_LINES, Outcome
from airflow_sky.remote.call import FORMAT, RAISED, REFUSED, RETURNED
from airflow_sky.remote.values import checksum


def with_traceback(outcome: Outcome) -> Outcome:
    """Return the outcome with the function's traceback in place of the log's last lines.

    The last lines of a deep traceback do not reach back to the function.
    """
    raised = [reply[RAISED] for reply in outcome.results.values if _is_reply(reply) and RAISED in reply]
    if not raised:
        return outcome
    return replace(outcome, message=f"{outcome.message.partition(LAST_LINES)[0].rstrip()}\n{str(raised[0]).rstrip()}")


def returned(handle: JobHandle, results: Results, ranks: bool, multiple_outputs: bool) -> Any:
    """Return what the function returned, or with ``ranks`` a list of that for each rank.

    The job has succeeded, so a retry would find it and read the same. So only a log that was not read leads to a retry.
    """
    if results.unread or not results.texts:
        raise unread_result(handle, results)
    values = []
    for job_id, reply in zip(handle.job_ids, results.values, strict=True):
        job = f"The function of job {job_id} ({handle.name})"
        if not _is_reply(reply) or not reply.keys() & {RETURNED, REFUSED}:
            raise AirflowFailException(f"{job} ended its process without returning, so it has no return value.")
        if REFUSED in reply:
            raise AirflowFailException(f"{job} has run, but {reply[REFUSED]}.")
        if reply.get("checksum") != checksum(reply[RETURNED]):
            raise AirflowFailException(f"{job} has run, but other output of the job got into its return value.")
        if multiple_outputs and not isinstance(reply[RETURNED], dict | None):
            kind = type(reply[RETURNED]).__name__
            raise AirflowFailException(f"{job} returned a {kind}, and multiple_outputs needs a dict.")
        values.append(reply[RETURNED])
    return values if ranks else values[0]


def _is_reply(value: Any) -> bool:
    return isinstance(value, dict) and value.get("function") == FORMAT
