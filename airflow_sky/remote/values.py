"""The values that may pass between a task and its job: JSON that Airflow can store and read back unchanged."""

from __future__ import annotations

import json
import math
import re
import zlib
from typing import Any, Iterable

MARKER = "::sky-result::"
GCP_KEY = "AIRFLOW_SKY_GCP_KEY"  # the secret that holds the key of a Google connection
SECRET_NAMES = "AIRFLOW_SKY_SECRET_NAMES"  # tells a function's job which of its variables are secrets
WITH_PDB = "AIRFLOW_SKY_PDB"  # is set for a function that is being debugged
UNMOUNTED = "Mount the store's volume there, or make that folder if the store is new or has been emptied"
OWN_FOLDER = ".airflow-sky"  # in a node's home, for what a running job needs. Programs empty /tmp and ~/.cache.
LARGEST = 1 << 20  # bytes of JSON
LARGEST_CALL = 1 << 30  # bytes of a function's arguments, constants and files
# The exit codes of a job whose files have failed it: before its program, or after that has succeeded.
NOT_READY, OUTPUT_MISSING, OUTPUT_NOT_SAVED = 240, 241, 242
FILE_CODES = frozenset({NOT_READY, OUTPUT_MISSING, OUTPUT_NOT_SAVED})
FAILED_FOR_GOOD = 243  # a function has raised AirflowFailException
DEEPEST = 100
_SHORTEST_PART = 8  # of a secret
_SHORTEST_PIN = 100_000  # a smaller number is no secret, whatever a secret may be
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")  # PostgreSQL refuses both
# XCom takes a dict with one of these for an object to build.
RESERVED_KEYS = ("__classname__", "__id__", "__version__", "__var")


def is_storable(text: str) -> bool:
    return not _UNSTORABLE.search(text)


def type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}".replace("builtins.", "", 1)


def flaw(value: Any, name: str, depth: int = 0) -> str | None:
    """Return what keeps ``value`` from passing, and where in it that is."""
    if depth > DEEPEST:
        return f"{name[:60]}... is nested more than {DEEPEST} deep"
    if isinstance(value, dict):
        return _flaw_in_dict(value, name, depth)
    if isinstance(value, (list, tuple)):
        return next(filter(None, (flaw(item, f"{name}[{at}]", depth + 1) for at, item in enumerate(value))), None)
    if isinstance(value, str):
        return None if is_storable(value) else f"{name} holds a NUL or an unpaired surrogate"
    if isinstance(value, float):
        return None if math.isfinite(value) else f"{name} is {value}, which JSON does not have"
    if isinstance(value, int):
        return None if -(2**63) <= value < 2**63 else f"{name} is an integer of more than 64 bits"
    return None if value is None else f"{name} is of type {type_name(value)}, which is not JSON"


def _flaw_in_dict(value: dict[Any, Any], name: str, depth: int) -> str | None:
    for key, item in value.items():
        if not isinstance(key, str):
            return f"{name} has a key of type {type(key).__name__}, and JSON's keys are text"
        if key in RESERVED_KEYS:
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


def secret_parts(secrets: Iterable[str]) -> set[str]:
    """Return the secrets, and those of their lines and fields that are long enough to tell."""
    wholes = {secret for secret in secrets if secret}
    parts = {part for secret in wholes for whole in _texts(secret) for part in whole.splitlines()}
    return wholes | {part for part in parts if len(part) >= _SHORTEST_PART}


def holds_a_secret(text: str, secrets: Iterable[str]) -> bool:
    """Return whether a result has one of the secrets in it, or a line or a field of one."""
    wanted = secret_parts(secrets)
    return bool(wanted) and any(secret in found for found in _texts(text) for secret in wanted)


def _texts(text: str) -> set[str]:
    try:
        return {text, *texts_in(json.loads(text))}
    except (ValueError, RecursionError):
        return {text}
