"""Reads the arguments that say which job is meant, as templates and upstream tasks deliver them."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping
from datetime import datetime, timezone
from typing import Any

from airflow_sky.airflow_api.arguments import text, whole_number
from airflow_sky.errors import SkyConfigError
from airflow_sky.jobs.sensing.selection import JobSelection

_LARGEST_ID = 2**31 - 1


def selection_of(job_id: Any, job_name: Any, submitted_after: Any = None, sky_pool: Any = None) -> JobSelection:
    """Build a `JobSelection` from a task's rendered arguments."""
    if job_id is not None:
        if job_name is not None or submitted_after is not None:
            raise SkyConfigError("job_id goes with neither job_name nor submitted_after.")
        found = list(_jobs(job_id))
        names = {str(number): name for number, name in found if name}
        return JobSelection(sorted({number for number, _ in found}), names=names)
    if not (text(job_name) or text(sky_pool)):
        raise SkyConfigError("No job is named. If another task should supply it, that task has pushed no value.")
    return JobSelection(None, text(job_name), _time(submitted_after), text(sky_pool))


def _jobs(value: Any) -> Iterable[tuple[int, str | None]]:
    """Yield each id, with the job's name where that is known."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):  # a list or a dict, rendered as text
        try:
            value = ast.literal_eval(value.strip())
        except (ValueError, SyntaxError, TypeError):
            raise SkyConfigError(f"job_id must be an id, a list of ids or a task's result, not {value!r}.") from None
    if isinstance(value, Mapping):
        ids = value.get("job_ids") or [value.get("job_id")]
        yield from ((number, value.get("name")) for number, _ in _jobs(ids))
    elif isinstance(value, Iterable) and not isinstance(value, str):
        for item in value:
            yield from _jobs(item)
    elif (number := whole_number("job_id", value)) <= _LARGEST_ID:
        yield number, None
    else:
        raise SkyConfigError(f"job_id {number} is too large to be one.")


def _time(value: Any) -> float | None:
    if value is None:
        return None
    try:
        moment = value if isinstance(value, datetime) else datetime.fromisoformat(value.strip().replace("Z", "+00:00"))
    except (AttributeError, ValueError):
        raise SkyConfigError(f"submitted_after must be a datetime or ISO 8601 text, not {value!r}.") from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)).timestamp()
