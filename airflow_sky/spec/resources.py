"""Overrides a task's ``resources`` as the flags of ``sky jobs launch`` do: in every candidate."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from airflow_sky.errors import SkyConfigError

_CHOICES = ("any_of", "ordered")
_PLACE = ("cloud", "region", "zone")
# An override of one of these takes the place of its whole group.
_GROUPS = (("accelerators", "gpus"), ("priority", "priority_class"), _CHOICES)
SHOWN = (*_GROUPS[0], *_GROUPS[1], *_CHOICES, *_PLACE, "cpus", "infra", "instance_type", "memory", "use_spot")
_COUNT = re.compile(r"\s*\+?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?\+?\s*")
_PORT_RANGE = re.compile(r"\b(\d{1,5})(?:-(\d{1,5}))?\b")
_MEMORY = re.compile(r"(?i)\d[\d.]*\s*[kmgtp]?b\+?")  # as in nvidia:80GB+:8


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
    for level in list(levels(resources)):
        for key in replaced:
            level.pop(key, None)
    resources.update({key: value for key, value in values.items() if value is not None})


def bad_accelerator(resources: dict[str, Any]) -> str | None:
    """Return an accelerator that no SkyPilot can read, if there is one."""
    for given in (level.get(key) for level in levels(resources) for key in _GROUPS[0]):
        if isinstance(given, dict):
            given = [name if count is None else f"{name}:{count}" for name, count in given.items()]
        for text in map(str, given if isinstance(given, list) else [] if given is None else [given]):
            name, *rest = text.split(":")
            counts = [part for part in rest if not _MEMORY.fullmatch(part)]
            is_counted = all(_COUNT.fullmatch(it) and float(it.strip("+ ")) > 0 for it in counts)
            if len(counts) > 1 or not is_counted or name.strip() in ("", "None"):
                return text
    return None


def describe(resources: dict[str, Any]) -> str:
    """Return the hardware that a task asks for, in a line."""
    shown = {key: value for key, value in resources.items() if value is not None and key in SHOWN}
    text = ", ".join(f"{key} {in_words(value)}" for key, value in shown.items())
    has_accelerators = any(level.get(key) for level in levels(resources) for key in (*_GROUPS[0], "instance_type"))
    return text if has_accelerators else f"no accelerators{', ' if text else ''}{text}"


def in_words(value: Any) -> str:
    """Return the value of a resource as text."""
    if isinstance(value, dict):
        shown = {key: it for key, it in value.items() if not str(key).startswith("_")}  # one can be a registry's login
        return ", ".join(str(key) if it is None else f"{key}:{in_words(it)}" for key, it in shown.items())
    return f"[{' | '.join(map(in_words, value))}]" if isinstance(value, list) else str(value)


def levels(resources: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the resources, and each candidate in them."""
    yield resources
    for choice in _choices(resources):
        yield from levels(choice)


def cloud_of(resources: Mapping[str, Any]) -> str | None:
    """Return the cloud that one level of ``resources`` names, in lower case."""
    return _split(str(resources.get("infra") or resources.get("cloud") or "").lower())["cloud"]


def service_port(resources: dict[str, Any], chosen: Any) -> int:
    """Return the port that a service's requests go to: the one ``chosen``, or else the only one that is opened."""
    opened = list(_ports(resources, None))
    if not all(opened):
        raise SkyConfigError("A service needs the port that its server listens on, in `resources.ports`.")
    if chosen is None:
        chosen, *others = set.union(*opened)
        if others:
            raise SkyConfigError("The service opens several ports. Name the one that gets requests in `service.ports`.")
    if not isinstance(chosen, int) or not all(chosen in ports for ports in opened):
        raise SkyConfigError(f"`service.ports` must be one number that is among `resources.ports`, not {chosen!r}.")
    return chosen


def _ports(level: dict[str, Any], inherited: Any) -> Iterator[set[int]]:
    """Yield the ports that each candidate opens."""
    given = level.get("ports", inherited)
    for choice in _choices(level):
        yield from _ports(choice, given)
    if not _choices(level):
        ranges = _PORT_RANGE.findall(str(given))
        yield {port for first, last in ranges for port in range(int(first), int(last or first) + 1)}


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
