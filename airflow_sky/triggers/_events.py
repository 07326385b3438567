"""Carries values and errors between a task and its trigger, which may run different releases."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from airflow_sky import errors
from airflow_sky.jobs.outcome import Outcome
from airflow_sky.jobs.result import Results

T = TypeVar("T")


def restore(cls: type[T], stored: Mapping[str, Any]) -> T:
    """Rebuild a dataclass, less the fields that a later release has added."""
    known = {field.name for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    return cls(**{name: value for name, value in stored.items() if name in known})


def restore_outcome(stored: Mapping[str, Any]) -> Outcome:
    return restore(Outcome, {**stored, "results": restore(Results, stored.get("results") or {})})


def error_event(error: errors.SkyError) -> dict[str, Any]:
    public = next(cls.__name__ for cls in type(error).__mro__ if cls.__name__ in errors.__all__)
    return {"error": public, "message": str(error)}


def raise_any_error(event: Mapping[str, Any]) -> None:
    if "error" in event:
        raise getattr(errors, event["error"] if event["error"] in errors.__all__ else "SkyError")(event["message"])
