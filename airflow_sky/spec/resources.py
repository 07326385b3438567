"""Overrides a task's ``resources`` as the flags of ``sky jobs launch`` do: in every candidate."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from airflow_sky.errors import SkyConfigError

_CHOICES = ("any_of", "ordered")
_PLACE = ("cloud", "region", "zone")
# An override of one of these takes the place of its whole group.
_GROUPS = (("accelerators", "gpus"), ("priority", "priority_class"), _CHOICES)


def override(resources: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    """Apply the overrides to ``resources`` in place, and remove the keys that they replace from every candidate."""
    values = dict(_typed(key, value) for key, value in overrides.items())
    if "infra" in values and values.keys() & set(_PLACE):
        raise SkyConfigError("sky_resources takes either infra, or cloud, region and zone.")
    replaced = {*values, *(key for group in _GROUPS if values.keys() & set(group) for key in group)}
    if "infra" in values:
        replaced.update(_PLACE)
    elif values.keys() & set(_PLACE):
        _spell_out(resources, {})
    for level in list(_levels(resources)):
        for key in replaced:
            level.pop(key, None)
    resources.update({key: value for key, value in values.items() if value is not None})


def _levels(resources: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield resources
    for choice in _choices(resources):
        yield from _levels(choice)


def _choices(level: dict[str, Any]) -> list[dict[str, Any]]:
    lists = [level[key] for key in _CHOICES if isinstance(level.get(key), list)]
    return [choice for choices in lists for choice in choices if isinstance(choice, dict)]


def _spell_out(level: dict[str, Any], inherited: Mapping[str, Any]) -> None:
    """Give each candidate its own cloud, region and zone in place of `infra`, so that one of them can be replaced."""
    place = _split(str(level.pop("infra") or "")) if "infra" in level else dict(inherited)
    place |= {key: level.pop(key) for key in _PLACE if key in level}
    for choice in _choices(level):
        _spell_out(choice, place)
    if not _choices(level):
        level.update({key: value for key, value in place.items() if value is not None})


def _typed(key: str, value: Any) -> tuple[str, Any]:
    """Convert an override that is text to its type. A rendered template is text, as a flag is."""
    if not isinstance(value, str):
        return key, value
    word = value.strip().lower()
    if word == "none" or (word == "*" and key in ("infra", *_PLACE)):
        return key, None
    if key == "use_spot":
        if word not in ("true", "false"):
            raise SkyConfigError(f"use_spot in sky_resources must be True or False, not {value!r}.")
        return key, word == "true"
    if key in ("priority", "disk_size") and word.removeprefix("-").isdecimal():
        return key, int(word)
    return ("priority_class", value.strip() or None) if key == "priority" else (key, value)


def _split(infra: str) -> dict[str, str | None]:
    parts = [part.strip() for part in infra.strip().strip("/").split("/")]
    cloud, rest = parts[0].lower(), "/".join(parts[1:])
    if cloud in ("k8s", "kubernetes"):  # a context's name may hold slashes
        parts = ["kubernetes", rest]
    elif cloud == "ssh":
        parts = [cloud, rest and f"ssh-{rest}"]
    return {key: None if part in ("", "*") else part for key, part in zip(_PLACE, [*parts, "", ""], strict=False)}
