"""Gives a function's return value the form in which XCom stores it."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from airflow_sky.compat import allow_in_xcom, serde
from airflow_sky.remote.encoding import Encoder, is_model, is_record, tags_in
from airflow_sky.remote.values import RESERVED_KEYS, flaw, is_storable, texts_in
from airflow_sky.runtime.xcom_value import Value


def for_xcom(value: Any, credentials: Mapping[str, str]) -> Any:
    """Return the value itself where Airflow can store it and read it back, and a `Value` for each part where not."""
    kind = type(value)
    if kind in (list, tuple, set, frozenset):
        return kind(for_xcom(item, credentials) for item in value)
    if kind is dict and all(is_storable(key) and key not in RESERVED_KEYS for key in map(str, value)):
        return {str(key): for_xcom(item, credentials) for key, item in value.items()}
    if isinstance(value, tuple):
        return for_xcom(tuple(value), credentials)
    if kind in (type(None), bool, int, float, str):
        return Value(Encoder().encode(value), {}) if flaw(value, "") else value
    if isinstance(value, Value):
        kinds = [tag[0] for tag in tags_in(value.node)]
        return _table(value) if kinds[0] == "frame" and "stored" not in kinds else value
    node = Encoder().encode(value)
    is_whole = not any(tag[0] in ("array", "complex", "frame", "items", "series", "stored") for tag in tags_in(node))
    return value if is_whole and _comes_back(value) else Value(node, credentials)


def allow_classes_of(function: Any) -> None:
    """Let the tasks of a function's DAG read its values from XCom: ours, and its file's dataclasses and models."""
    from airflow_sky.spec.function.folders import is_users_own

    allow_in_xcom(Value)
    for value in list(getattr(function, "__globals__", {}).values()):
        if isinstance(value, type) and (is_record(value) or is_model(value)) and is_users_own(value.__module__):
            allow_in_xcom(value)


def _table(value: Value) -> Any:
    """Return a DataFrame that is not in a store as itself, which Airflow has a form for if it has pandas."""
    with contextlib.suppress(Exception):
        if _comes_back(frame := Value.deserialize(value.serialize(), Value.__version__)):
            return frame
    return value


def _comes_back(value: Any) -> bool:
    try:
        stored = json.loads(json.dumps(serde().serialize(value), allow_nan=False), parse_int=_small_int)
        serde().deserialize(stored)
    except Exception:
        return False
    return all(map(is_storable, texts_in(stored)))


def _small_int(digits: str) -> int:
    if flaw(number := int(digits), ""):
        raise ValueError(digits)
    return number
