"""Gives a function's return value the form in which XCom stores it."""

from __future__ import annotations

import contextlib
import decimal
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from airflow_sky.compat import allow_in_xcom, serde
from airflow_sky.remote.encoding import Encoder, is_bulky, is_model, is_record, tags_in
from airflow_sky.remote.sameness import is_same
from airflow_sky.remote.values import RESERVED_KEYS, flaw, is_storable, texts_in
from airflow_sky.runtime.xcom_value import Entries, Items, Value


def for_xcom(value: Any, credentials: Mapping[str, str]) -> Any:
    """Return the value itself where XCom gives it back the same, and a `Value` for each part where not."""
    kind = type(value)
    if kind in (list, tuple, set, frozenset):
        return kind(for_xcom(item, credentials) for item in value)
    if kind is dict and all(type(key) is str and is_storable(key) and key not in RESERVED_KEYS for key in value):
        return {key: for_xcom(item, credentials) for key, item in value.items()}
    if kind in (type(None), bool, int, float, str):
        return value if _is_kept(value) else Value(Encoder(room=math.inf).encode(value), {})
    if isinstance(value, Value):
        kinds = [tag[0] for tag in tags_in(value.node)]
        return _table(value) if kinds[0] in ("frame", "table") and "stored" not in kinds else value
    node = Encoder(room=math.inf).encode(value)
    if isinstance(value, dict):
        return Entries(node, credentials, value, lambda item: for_xcom(item, credentials))
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray):
        return Items(node, credentials, len(value))
    return value if not is_bulky(node) and _comes_back(value) else Value(node, credentials)


def allow_classes_of(function: object) -> None:
    """Let the tasks of a function's DAG read its values from XCom: ours, and its file's dataclasses and models."""
    from airflow_sky.functions.folders import is_users_own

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
        text = json.dumps(serde().serialize(value), allow_nan=False)
        stored = json.loads(text, parse_int=lambda it: _kept(int(it)), parse_float=lambda it: _kept(float(it)))
        return all(map(is_storable, texts_in(stored))) and is_same(value, serde().deserialize(stored))
    except Exception:
        return False


def _is_kept(scalar: Any) -> bool:
    """Return whether a database keeps a scalar. PostgreSQL gives 1e+23 back as an integer, which differs from it."""
    if flaw(scalar, ""):
        return False
    return type(scalar) is not float or abs(scalar) < 1e16 or int(decimal.Decimal(repr(scalar))) == scalar


def _kept(number: float) -> float:
    if not _is_kept(number):
        raise ValueError(number)
    return number
