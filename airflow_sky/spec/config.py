"""SkyPilot's client configuration for one launch, which the CLI takes as ``--config``."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterator, Mapping
from typing import Any

from airflow_sky.errors import SkyConfigError
from airflow_sky.spec.parse import parse_text, plain

# Those that decide where a job runs, how it is reached, or what becomes of its logs, with the first API version that
# drops each. The others, such as `api_server` in a copy of a user's config file, mean nothing to a launch.
_SERVERS_OWN = {"allowed_clouds": 0} | dict.fromkeys(
    (
        *("kubernetes.allowed_contexts", "ssh.allowed_node_pools", "slurm.allowed_clusters"),
        *("admin_policy", "logs", "*.ssh_proxy_command"),
    ),
    63,
)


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


def check_not_dropped(config: Mapping[str, Any], api_version: int) -> None:
    """Raise for a setting that a server of that version takes only from its own config, and would silently drop."""
    for pattern, since in _SERVERS_OWN.items():
        if api_version >= since and (found := fnmatch.filter(_paths(config), pattern)):
            advice = " To choose where a job runs, give `infra` in its resources." * ("allowed_" in pattern)
            raise SkyConfigError(
                f"SkyPilot would ignore {found[0]} in sky_config, as it takes that only from the server's own config. "
                f"Remove it from the task and from the connection.{advice}"
            )


def _paths(config: Mapping[str, Any], above: str = "") -> Iterator[str]:
    for key, value in config.items():
        if value is not None:
            yield f"{above}{key}"
        if isinstance(value, Mapping):
            yield from _paths(value, f"{above}{key}.")


def overlaid(below: Mapping[str, Any], above: Mapping[str, Any], only_shared: bool = False) -> dict[str, Any]:
    """Return one configuration over another. With ``only_shared``, no key is added to the lower one."""
    merged = dict(below)
    for key, value in above.items():
        if isinstance(value, Mapping) and isinstance(merged.get(key), Mapping):
            merged[key] = overlaid(merged[key], value, only_shared)
        elif key in merged or not only_shared:
            merged[key] = value
    return merged
