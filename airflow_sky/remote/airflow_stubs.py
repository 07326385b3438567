"""What a function finds of Airflow in a job that has none: its exceptions, its context, and its logging."""

from __future__ import annotations

import logging
from typing import Any, NoReturn

from .metric_lines import log_metrics

# A function may import these from any of Airflow's modules, and of ours.
__all__ = [
    "AirflowException",
    "AirflowFailException",
    "AirflowSkipException",
    "Context",
    "get_current_context",
    "log_metrics",
]

Context = dict
context: dict[str, Any] = {}


class AirflowException(Exception):
    """Fails the task."""


class AirflowFailException(AirflowException):
    """Fails the task, with no retry."""


class AirflowSkipException(AirflowException):
    """Skips the task."""


def get_current_context() -> dict[str, Any]:
    return context


def is_airflows(error: BaseException, cls: type) -> bool:
    """Return whether an error is of our class, or of Airflow's own in an image that has Airflow."""
    return any(it.__name__ == cls.__name__ for it in type(error).__mro__)


class Unavailable:
    """Stands for something that has stayed in Airflow, and fails by name when it is used, except for its ``fields``."""

    def __init__(self, name: str, fields: dict[str, Any]) -> None:
        vars(self).update(fields, _name=name)

    def __repr__(self) -> str:
        return f"<{self._name}, which stays in Airflow>"

    def __getattr__(self, attribute: str) -> NoReturn:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        raise RuntimeError(stays_in_airflow(f"{self._name}.{attribute}"))

    def _fail(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise RuntimeError(stays_in_airflow(self._name))

    __call__ = __contains__ = __getitem__ = __iter__ = __len__ = __setitem__ = _fail


def stays_in_airflow(name: str) -> str:
    return f"{name} cannot go to a job. Pass what the function needs of it as an argument, or in `secrets`."


def show_logging() -> None:
    """Print records from INFO up, in a way that leaves the function's own `logging.basicConfig` its effect."""
    logging.getLogger().setLevel(logging.INFO)
    logging.lastResort = logging.StreamHandler()
    logging.lastResort.setFormatter(logging.Formatter(logging.BASIC_FORMAT))
