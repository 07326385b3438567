"""A task's envs and secrets, as the text that the job gets."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from airflow_sky.errors import SkyConfigError
from airflow_sky.spec.parse import Parsed

LONGEST_VARIABLE = 131_070  # bytes of its name and its value. Linux starts no program that is given a longer one.
_NAME = re.compile(r"[a-zA-Z_][a-zA-Z0-9_]*")
# Each pattern starts with fixed text, by which it is found at the speed of reading.
_RUN_VARIABLES = [re.compile(it) for it in (rb"AIRFLOW_(?:CTX|SKY_EXECUTION)_\w*", rb"OPENLINEAGE_\w*PARENT_ID")]
EXECUTION_ID = "AIRFLOW_SKY_EXECUTION_ID"


def variable_text(name: Any, value: Any) -> str:
    """Return a variable's value as text. A dict or a list becomes JSON."""
    try:
        is_json = isinstance(value, Mapping | list | tuple)
        text = json.dumps(value, ensure_ascii=False, default=_for_json) if is_json else str(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise SkyConfigError(f"The value of {name} cannot be written as text ({type(error).__name__}).") from None
    if "\0" in text:
        raise SkyConfigError(f"The value of {name} holds a NUL, which no program can be given.")
    if (size := len(f"{name}{text}".encode(errors="replace"))) > LONGEST_VARIABLE:
        raise SkyConfigError(
            f"The variable {str(name)[:80]} has {size:,} bytes. With one of over {LONGEST_VARIABLE:,}, each program "
            'fails with "Argument list too long". Put the value in a file, and give that in file_mounts or `inputs`.'
        )
    return text


def run_variables_in(text: bytes) -> set[str]:
    """Return the names in a text that are those of a run's variables, or the start of some."""
    return {name.decode() for pattern in _RUN_VARIABLES for name in pattern.findall(text)}


def name_problem(name: str, section: str) -> str | None:
    """Say why a key cannot name a variable. It is quoted only up to its fault, as a secret may follow an ``=``."""
    if _NAME.fullmatch(name):
        return None
    end = valid.end() + 1 if (valid := _NAME.match(name)) else 1
    return f"{name[: min(end, 80)] + '...' * (len(name) > end)!r} in `{section}` cannot name a variable."


def merge_variables(task: Parsed, section: str, extra: Mapping[str, Any]) -> dict[str, str]:
    """Merge overrides into ``envs`` or ``secrets``, and return what has a value. A null secret is the server's."""
    own = task.values.get(section, {})
    if section == "secrets" and isinstance(own, list):
        own = _references(task, own)
    if not isinstance(own, dict):
        raise task.error(f"`{section}` must map names to values, as in `NAME: value`.", section)
    merged: dict[str, str | None] = {}
    for key, value in {**own, **extra}.items():
        name = str(key)
        if (value is not None or section == "envs") and (problem := name_problem(name, section)):
            raise SkyConfigError(problem) if key in extra else task.error(problem, section, name)
        if section == "envs" and value is None:
            raise task.error(f'env {name} has no value. Give it one here or in `envs`; "" is empty.', section, name)
        merged[name] = None if value is None else variable_text(name, value)
    if extra or isinstance(task.values.get(section), dict):
        task.values[section] = merged
    return {name: value for name, value in merged.items() if value is not None}


def _references(task: Parsed, items: list[Any]) -> dict[str, None]:
    if not all(isinstance(item, str) and item.startswith("secrets:") for item in items):
        raise task.error("a list of secrets holds only `secrets:NAME`. For values, write `NAME: value`.", "secrets")
    return dict.fromkeys(items)


def _for_json(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else str(value)
