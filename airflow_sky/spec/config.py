"""SkyPilot's client configuration for one launch, which the CLI takes as ``--config``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from airflow_sky.errors import SkyConfigError
from airflow_sky.spec.parse import parse_text, plain


def read_config(given: Any, origin: str) -> dict[str, Any]:
    """Read a dict, or the YAML or JSON text of one. A key at its top may be a path, such as ``gcp.vpc_name``."""
    example = "{'kubernetes.provision_timeout': 600}"
    problem = SkyConfigError(f"{origin} must be a dict of SkyPilot's settings, such as {example}.")
    if isinstance(given, str) and given.strip():
        try:
            [given] = (document.values for document in parse_text(given, origin))
        except (SkyConfigError, ValueError):
            raise problem from None
    if given and not isinstance(given, Mapping):
        raise problem
    config: dict[str, Any] = {}
    for key, value in plain(given or {}, origin).items():
        for name in reversed(str(key).split(".")):
            value = {name: value}
        config = overlaid(config, value)
    if "active_workspace" in config:
        raise SkyConfigError(f"{origin} cannot set active_workspace. Give it as `workspace`.")
    return config


def overlaid(below: Mapping[str, Any], above: Mapping[str, Any], only_shared: bool = False) -> dict[str, Any]:
    """Return one configuration over another. With ``only_shared``, no key is added to the lower one."""
    merged = dict(below)
    for key, value in above.items():
        if isinstance(value, Mapping) and isinstance(merged.get(key), Mapping):
            merged[key] = overlaid(merged[key], value, only_shared)
        elif key in merged or not only_shared:
            merged[key] = value
    return merged
