"""Reads what the job of a decorated function has reported."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from airflow_sky.client.retry import Log
from airflow_sky.compat import AirflowFailException, AirflowSkipException
from airflow_sky.errors import SkyError
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.logs.result import Results
from airflow_sky.jobs.watch.outcome import LAST_LINES, Outcome
from airflow_sky.remote.reply import FORMAT, RAISED, REFUSED, RETURNED, SKIPPED, shown
from airflow_sky.remote.values import checksum


def with_traceback(outcome: Outcome) -> Outcome:
    """Return the outcome with the function's traceback in place of the log's last lines.

    The last lines of a deep traceback do not reach back to the function.
    """
    raised = [reply[RAISED] for reply in outcome.results.values if _is_reply(reply) and RAISED in reply]
    if not raised:
        return outcome
    return replace(outcome, message=f"{outcome.message.partition(LAST_LINES)[0].rstrip()}\n{str(raised[0]).rstrip()}")


def returned(
    handle: JobHandle, results: Results, read: Callable[[Any], Any], multiple_outputs: bool, log: Log
) -> list[Any]:
    """Return what each rank's function has returned. ``read`` builds a value from its written form.

    The job has succeeded, so a retry would find it and read the same. So only what could not be read leads to a retry.
    """
    values, replies = [], dict(zip(handle.job_ids, results.values, strict=True))
    for job_id, reply in replies.items():
        job = f"The function of job {job_id} ({handle.name})"
        _check(reply, job)
        if SKIPPED in reply:
            raise AirflowSkipException(f"{job} raised AirflowSkipException.")
        try:
            value = reply[RETURNED] if reply["function"] == 1 else read(reply[RETURNED])  # format 1 is plain JSON
        except SkyError:
            raise
        except Exception as error:
            log.info("%s", shown(reply[RETURNED]))
            raise AirflowFailException(f"{job} has run, but its return value cannot be built here: {error}.") from error
        if multiple_outputs and value is not None and (problem := _why_not_split(value)):
            log.info("%s", shown(value))
            raise AirflowFailException(f"{job} returned {problem}.")
        values.append(value)
    return values


def _why_not_split(value: Any) -> str | None:
    if not isinstance(value, Mapping):
        return f"a {type(value).__name__}, and multiple_outputs needs a dict"
    twice = [name for name, count in Counter(iter(value)).items() if count > 1]
    return f"two keys that are both {twice[0]!r} as text, which multiple_outputs cannot tell apart" if twice else None


def _check(reply: Any, job: str) -> None:
    if not _is_reply(reply) or not reply.keys() & {RETURNED, REFUSED, SKIPPED}:
        raise AirflowFailException(f"{job} ended its process without returning, so it has no return value.")
    if REFUSED in reply:
        raise AirflowFailException(f"{job} has run, but {reply[REFUSED]}.")
    if RETURNED in reply and reply.get("checksum") != checksum(reply[RETURNED]):
        raise AirflowFailException(f"{job} has run, but other output of the job got into its return value.")


def _is_reply(value: Any) -> bool:
    return isinstance(value, dict) and value.get("function") in (1, FORMAT)
