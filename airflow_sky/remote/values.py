"""The values that may pass between a task and its job: JSON that Airflow can store and read back unchanged."""

from __future__ import annotations

import json
import math
import re
import zlib
from typing import Any

MARKER = "::sky-result::"
GCP_KEY = "AIRFLOW_SKY_GCP_KEY"  # the secret that holds the key of a Google connection
LARGEST = 1 << 20  # bytes of JSON
# The exit codes of a job whose files have failed it: before its program, or after that has succeeded.
NOT_READY, OUTPUT_MISSING, OUTPUT_NOT_SAVED = 240, 241, 242
FILE_CODES = frozenset({NOT_READY, OUTPUT_MISSING, OUTPUT_NOT_SAVED})
_DEEPEST = 100
_SHORTEST_PIN = 100_000  # a smaller number is no secret, whatever a secret may be
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")  # PostgreSQL refuses both
_RESERVED = ("__classname__", "__id__", "__version__", "__var")  # XCom takes a dict with these for an object to build


def flaw(value: Any, name: str, depth: int = 0) -> str | None:
    """Return what keeps ``value`` from passing, and where in it that is."""
    if depth > _DEEPEST:
        return f"{name[:60]}... is nested more than {_DEEPEST} deep"
    if isinstance(value, dict):
        return _flaw_in_dict(value, name, depth)
    if isinstance(value, (list, tuple)):
        return next(filter(None, (flaw(item, f"{name}[{at}]", depth + 1) for at, item in enumerate(value))), None)
    if isinstance(value, str):
        return f"{name} holds a NUL or an unpaired surrogate" if _UNSTORABLE.search(value) else None
    if isinstance(value, float):
        return None if math.isfinite(value) else f"{name} is {value}, which JSON does not have"
    if isinstance(value, int):
        return None if -(2**63) <= value < 2**63 else f"{name} is an integer of more than 64 bits"
    kind = f"{type(value).__module__}.{type(value).__qualname__}".replace("builtins.", "", 1)
    return None if value is None else f"{name} is of type {kind}, which is not JSON"


def _flaw_in_dict(value: dict[Any, Any], name: str, depth: int) -> str | None:
    for key, item in value.items():
        if not isinstance(key, str):
            return f"{name} has a key of type {type(key).__name__}, and JSON's keys are text"
        if key in _RESERVED:
            return f"{name} has the key {key}, which Airflow reserves"
        found = flaw(key, f"a key of {name}") or flaw(item, f"{name}[{key[:60]!r}]", depth + 1)
        if found:
            return found
    return None


def checksum(value: Any) -> int:
    """Return a CRC of the value. Another process can write into the middle of a long line, and leave it valid JSON."""
    return zlib.crc32(json.dumps(value).encode())


def texts_in(value: Any) -> set[str]:
    """Return the keys, texts and long numbers in a value, among which a secret could be."""
    found, left = set(), [value]
    while left:
        item = left.pop()
        if isinstance(item, str):
            found.add(item)
        elif isinstance(item, int) and item >= _SHORTEST_PIN:
            found.add(str(item))
        elif isinstance(item, (list, dict)):
            left += [*item, *item.values()] if isinstance(item, dict) else item
    return found
