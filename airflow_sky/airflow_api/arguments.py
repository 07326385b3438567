"""Checks arguments when the task runs: before that, they may be templates or other tasks' outputs."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

from airflow_sky.compat import AirflowFailException
from airflow_sky.errors import SkyConfigError, SkyError, _MissingConnectionError

T = TypeVar("T")


def is_bad_input(error: BaseException) -> bool:
    """Return whether an error comes from input that a retry cannot fix. A missing connection does not count."""
    return isinstance(error, SkyConfigError) and not isinstance(error, _MissingConnectionError)


@contextmanager
def no_retry_on_bad_input() -> Iterator[None]:
    """Turn an error from bad input into `AirflowFailException`, so that Airflow does not retry the task."""
    try:
        yield
    except SkyConfigError as error:
        if is_bad_input(error):
            raise without_retry(error) from error
        raise


def without_retry(error: SkyError) -> AirflowFailException:
    """Return the exception that fails a task for good, with the message and the ``job`` of one of ours."""
    final = AirflowFailException(str(error))
    vars(final)["job"] = error.job
    return final


def resources_argument_error() -> SkyConfigError:
    """Return the error for a task that was given ``resources`` instead of ``sky_resources``."""
    return SkyConfigError("`resources` is Airflow's own argument, and never reaches SkyPilot. Pass sky_resources.")


def optional(read: Callable[[str, object], T], name: str, value: object) -> T | None:
    """Read an argument that may be None."""
    return None if value is None else read(name, value)


def seconds(name: str, value: object) -> float:
    """Read a timedelta or a number as seconds above 0."""
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(number, bool) or not isinstance(number, int | float) or not 0 < number < float("inf"):
        raise SkyConfigError(f"{name} must be a timedelta or a number of seconds above 0, not {value!r}.")
    return float(number)


def dollars(name: str, value: object) -> float:
    """Read an amount of money above 0, also from the text that a rendered template gives."""
    with suppress(ValueError):
        if 0 < float(str(value)) < float("inf"):
            return float(str(value))
    raise SkyConfigError(f"{name} must be a number of dollars above 0, not {value!r}.")


def whole_number(name: str, value: object, least: int = 0) -> int:
    """Read a whole number, also from the text that a rendered template gives."""
    if isinstance(value, bool) or not str(value).strip().isdecimal() or int(str(value)) < least:
        raise SkyConfigError(f"{name} must be a whole number{f' from {least} up' if least else ''}, not {value!r}.")
    return int(str(value))


def count(name: str, value: object) -> int:
    """Read a whole number from 1 up."""
    return whole_number(name, value, least=1)


def text(value: object) -> str | None:
    """Return a name as text, or None if it is empty. Native templates and connection URIs turn "123" into a number."""
    return None if value is None else str(value).strip() or None


def flag(name: str, value: object) -> bool:
    """Read True or False, and refuse anything else."""
    if not isinstance(value, bool):  # the text "False" would count as true
        raise SkyConfigError(f"{name} must be True or False, not {value!r}.")
    return value


def name(argument: str, value: object) -> str:
    """Read the name of a pool, a service or a cluster."""
    if not isinstance(value, str) or not re.fullmatch(r"[a-zA-Z]([-_.a-zA-Z0-9]*[a-zA-Z0-9])?", value):
        raise SkyConfigError(f"{argument} must start with a letter, and hold letters, digits and -_. only: {value!r}.")
    return value


def exit_codes(name: str, value: object) -> frozenset[int]:
    """Read one exit code, several, or None as a set."""
    codes = value if isinstance(value, Collection) and not isinstance(value, str) else () if value is None else [value]
    return frozenset(whole_number(name, code) for code in codes)


def statuses(name: str, value: object) -> list[str]:
    """Read one status or several as a sorted list in upper case."""
    given = [value] if isinstance(value, str) else value
    if not isinstance(given, Collection) or not given or not all(isinstance(status, str) for status in given):
        raise SkyConfigError(f"{name} must be a status or a list of them, such as ['RUNNING'], not {value!r}.")
    return sorted({status.strip().upper() for status in given})


def names(name: str, value: object) -> frozenset[str]:
    """Read one name, several, or None as a set. A path is there also in its normal form, as an input's is."""
    given = [value] if isinstance(value, str) else () if value is None else value
    if not isinstance(given, list | tuple | set | frozenset) or not all(isinstance(it, str) for it in given):
        raise SkyConfigError(f'{name} must be a list of names, such as ["/data"], not {value!r}.')
    return frozenset(given).union(map(posixpath.normpath, given))


def mapping(name: str, value: object) -> Mapping[str, Any]:
    """Read a dict. None gives an empty one."""
    if value is not None and not isinstance(value, Mapping):
        raise SkyConfigError(f"{name} must be a dict, not {type(value).__name__}.")
    return value or {}


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    """Read a value that must be one of ``choices``."""
    if not isinstance(value, str) or value not in choices:
        raise SkyConfigError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
    return value


def texts(name: str, given: object) -> list[str]:
    """Read one text or path, several, or None as a list."""
    items = [given] if isinstance(given, str | os.PathLike) else given or []
    if not isinstance(items, list | tuple | set) or not all(isinstance(it, str | os.PathLike) and it for it in items):
        raise SkyConfigError(f"{name} must be a list of texts, none of which is empty.")
    return list(map(os.fspath, sorted(items) if isinstance(items, set) else items))
