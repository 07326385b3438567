"""What the sandbox ignores in a task, and what it refuses."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Mapping
from typing import Any

MOST_NODES = 32
# Removed before SkyPilot reads them, since it would look them up in a cloud's catalog or ask for its credentials.
DROPPED = frozenset(
    {"infra", "cloud", "region", "zone", "instance_type", "image_id", "accelerator_args"}
    | {"disk_tier", "network_tier", "local_disk", "max_hourly_cost"}
)
# Left in place, so that the queue shows them, but any node satisfies them.
_SHOWN = frozenset({"accelerators", "gpus", "cpus", "memory", "use_spot", "disk_size"})


def ignored(task: Mapping[str, Any]) -> list[str]:
    """List the keys of the task's ``resources`` that have no effect here."""
    useless = DROPPED | _SHOWN | (set() if is_service(task) else {"ports"})
    return sorted({key for choice in _choices(task.get("resources")) for key in choice if key in useless})


def is_service(task: Mapping[str, Any]) -> bool:
    """Return whether the task is a service's. A pool's has that section too."""
    return isinstance(service := task.get("service"), dict) and "pool" not in service


def without_ports(resources: Any) -> Any:
    """Return a task's ``resources`` with no ports, so that its node keeps the usual address."""
    if isinstance(resources, list):
        return [without_ports(choice) for choice in resources]
    if not isinstance(resources, dict):
        return resources
    choices = {key: without_ports(resources[key]) for key in ("any_of", "ordered") if key in resources}
    return {key: value for key, value in resources.items() if key != "ports"} | choices


def refusals(task: Mapping[str, Any]) -> list[str]:
    """List what the task needs that the sandbox cannot give. What is only malformed is left for SkyPilot to report."""
    found = []
    if isinstance(nodes := task.get("num_nodes"), int) and nodes > MOST_NODES:
        found.append(f"more than {MOST_NODES} nodes (num_nodes: {nodes})")
    mounts = task.get("file_mounts")
    for target in mounts if isinstance(mounts, dict) else ():
        if str(target).startswith("/"):
            found.append(f"a mount at an absolute path (file_mounts: {target}; use a path under ~)")
        elif _leaves_home(str(target)):
            found.append(f"a mount outside the home folder (file_mounts: {target}; use a path under ~)")
    if task.get("volumes") or any(choice.get("volumes") for choice in _choices(task.get("resources"))):
        found.append("a volume (volumes)")
    return found


def _leaves_home(target: str) -> bool:
    inside = target[2:] if target.startswith("~/") else f"sky_workdir/{target}"
    return posixpath.normpath(inside).split("/")[0] in ("..", "")


def _choices(resources: Any) -> Iterator[dict[str, Any]]:
    if isinstance(resources, dict):
        yield {key: value for key, value in resources.items() if value is not None}
        for key in ("any_of", "ordered"):
            for choice in resources[key] if isinstance(resources.get(key), list) else ():
                yield from _choices(choice)
